"""What the benchmark scripts share: their models and their options."""

import argparse
import json
from pathlib import Path

from armlite.tools.benchmark import Benchmark


def parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="a shapes.json beside one may give its input shapes")
    parser.add_argument("--backend", default="cpu", help="armlite's backend (cpu)")
    parser.add_argument("--threads", type=int, default=1, help="for every runtime (1)")
    parser.add_argument("--rounds", type=int, default=3, help="fresh processes for each runtime (3)")
    return parser


def shapes(model):
    """shapes.json holds {"FILE NAME": {"shapes": {"INPUT": [SIZES]}}}."""
    sidecar = model.with_name("shapes.json")
    return json.loads(sidecar.read_text()).get(model.name, {}).get("shapes") if sidecar.exists() else None


def benchmark(model, threads):
    return Benchmark(model, shapes=shapes(model), threads=threads)


def own_runtime(model):
    return "onnxruntime" if model.suffix == ".onnx" else "litert"
