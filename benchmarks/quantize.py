"""armlite.quantize beside ONNX Runtime's per-channel quantize_static, on the same samples.

The samples are the pictures of one folder and crops of them, and the error is judged on those of another. Each file is
run by both runtimes. A TFLite model is first saved as ONNX for quantize_static.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from turns import take_turns

import armlite
from armlite.quantizer.judging import error
from armlite.tools.images import read_image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime import quantization


def pictures(folder, count, info, options):
    """Each picture whole, and then seeded crops and flips of them."""
    files, random = sorted(folder.iterdir()), np.random.default_rng(0)
    for index in range(count):
        picture = Image.open(files[index % len(files)]).convert("RGB")
        if index >= len(files):
            share = random.uniform(0.5, 0.9)
            corner = random.uniform(0, 1 - share, 2)
            picture = picture.crop(tuple(np.concatenate([corner, corner + share]) * (picture.size * 2)))
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else picture
        yield read_image(picture, info, options.mean, options.std)


def quantize_static(source, target, feeds, head_convolutions):
    class Reader(quantization.CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    head = []
    if head_convolutions is None:
        quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
        source = target
    else:
        nodes = onnx.load(source).graph.node
        last = [index for index, node in enumerate(nodes) if node.op_type == "Conv"][-1 - head_convolutions]
        head = [node.name for node in nodes[last + 1 :]]
    quantization.quantize_static(source, target, Reader(), per_channel=True, nodes_to_exclude=head)


def in_onnxruntime(path, feeds):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    return [session.run(None, feed)[0] for feed in feeds]


def in_armlite(model, feeds):
    return [next(iter(model.run(feed).values())) for feed in feeds]


def cpu_seconds(model, feed):
    start = time.thread_time()
    model.run(feed)
    return time.thread_time() - start


def compare(path, options, folder):
    network = armlite.load(path)
    ((name, tensor),) = network.inputs.items()
    samples, others = (
        [{name: array} for array in pictures(source, options.samples, tensor.info, options)]
        for source in (options.calibrate, options.judge)
    )
    if path.suffix != ".onnx":
        armlite.save(network, path := folder / "float.onnx")
    files = {"armlite": folder / "armlite.onnx", "quantize_static": folder / "static.onnx"}
    armlite.save(armlite.quantize(network, samples, threads=1), files["armlite"])
    quantize_static(path, files["quantize_static"], samples, options.head)
    wanted = in_onnxruntime(path, others)
    models = [armlite.optimize(armlite.load(file), threads=1, fallback=False) for file in files.values()]
    answers = [(in_armlite(model, others), in_onnxruntime(file, others)) for model, file in zip(models, files.values())]
    times = take_turns([lambda model=model: cpu_seconds(model, others[0]) for model in models], options.rounds)
    for (maker, file), got, seconds in zip(files.items(), answers, times):
        here, there = (statistics.mean(map(error, wanted, each)) for each in got)
        ratio = file.stat().st_size / path.stat().st_size
        print(
            f"  {maker:16} {here:8.2%} {there:12.2%} {ratio:6.3f} {statistics.median(seconds) * 1e3:9.2f}", flush=True
        )


def main():
    def numbers(text):
        return [float(part) for part in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="float models that take one picture")
    parser.add_argument("--calibrate", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--judge", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--samples", type=int, default=24, help="how many are made of each folder (24)")
    parser.add_argument("--mean", type=numbers, help="as for armlite run")
    parser.add_argument("--std", type=numbers, help="as for armlite run")
    parser.add_argument("--head", type=int, help="have quantize_static leave a head with so many convolutions float")
    parser.add_argument("--rounds", type=int, default=50, help="timed turns for each file (50)")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"{'Error in':18} {'armlite':>8} {'onnxruntime':>12} {'size':>6} {'ms a run':>9}")
    for path in options.models:
        print(path.name)
        with tempfile.TemporaryDirectory() as folder:
            compare(path, options, Path(folder))


if __name__ == "__main__":
    main()
