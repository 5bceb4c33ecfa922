"""What the benchmark scripts share: their models, inputs and options."""

import argparse
import json
from pathlib import Path

import numpy as np

from armlite import TensorInfo
from armlite.tools.benchmark import Benchmark
from armlite.tools.images import read_image

SETTINGS, PICTURE = "shapes.json", "picture.jpg"


def parser(description, rounds):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    beside = f"a {SETTINGS} beside one may give its input shapes, and a {PICTURE} its picture"
    parser.add_argument("models", nargs="+", type=Path, help=beside)
    parser.add_argument("--backend", default="cpu", help="armlite's backend (cpu)")
    parser.add_argument("--threads", type=int, default=1, help="for every runtime (1)")
    parser.add_argument("--rounds", type=int, default=rounds, help=f"turns for each runtime ({rounds})")
    return parser


def settings(model):
    """shapes.json holds {"FILE NAME": {"shapes": {"INPUT": [SIZES]}, "values": {"INPUT": NUMBER}}}."""
    sidecar = model.with_name(SETTINGS)
    return json.loads(sidecar.read_text()).get(model.name, {}) if sidecar.exists() else {}


def shapes(model):
    return settings(model).get("shapes")


def benchmark(model, threads):
    """Its inputs are noise, but for those with a stated value and those that take the picture."""
    bench = Benchmark(model, shapes=shapes(model), threads=threads)
    values, picture = settings(model).get("values", {}), model.with_name(PICTURE)
    for name, noise in bench.inputs.items():
        if name in values:
            bench.inputs[name] = np.full_like(noise, values[name])
        elif picture.exists() and noise.ndim == 4 and len(noise) == 1 and 3 in noise.shape[1::2]:
            bench.inputs[name] = read_image(picture, TensorInfo(noise.shape, noise.dtype))
    return bench


def own_runtime(model):
    return "onnxruntime" if model.suffix == ".onnx" else "litert"
