"""Time the cl backend beside PyTorch on an NVIDIA GPU, from a host array to a host array.

    python benchmarks/gpu_vs_pytorch.py [MODEL ...] [--precision fp32|fp16] [--tune] [--profile]
    python benchmarks/gpu_vs_pytorch.py --bytes resnet50_batch_32

Needs torch, torchvision, timm, transformers, onnx and armlite-cl. PyTorch runs cuDNN with its own tuner on and TF32
off, replayed as a CUDA graph, and is given the fastest of its two memory formats and two ways to copy. In fp16 both
take and give float32. --bytes quantises a model with onnxruntime, and times cl in 8 bits beside cl in float32.
Exits 1 if cl disagrees with PyTorch's float32, or in 8 bits with ref.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gpu_models
import numpy as np
import torch
from turns import median_times

import armlite

ROUNDS = 7
SECONDS_PER_TURN = 0.02
REST = 0.2  # PyTorch comes last in a round, and its idle threads spin for a while
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-2}
TYPES = {"fp32": torch.float32, "fp16": torch.float16}

Runner = Callable[[np.ndarray], np.ndarray]


@torch.no_grad()
def graph_runners(
    module: torch.nn.Module, x: np.ndarray, dtype: torch.dtype, layout: torch.memory_format
) -> list[Runner]:
    """The module as a CUDA graph, fed from the caller's memory and through page-locked memory."""
    module = copy.deepcopy(module).to("cuda", dtype, memory_format=layout)
    given = torch.from_numpy(x).cuda()

    def forward() -> torch.Tensor:
        return module(given.to(dtype, memory_format=layout) if given.is_floating_point() else given).float()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = forward()
    staging = torch.from_numpy(x).pin_memory()

    def replay(source: torch.Tensor, _keep_weights: torch.nn.Module = module) -> np.ndarray:
        given.copy_(source, non_blocking=True)
        graph.replay()
        return result.cpu().numpy()

    return [lambda x: replay(torch.from_numpy(x)), lambda x: replay(staging.copy_(torch.from_numpy(x)))]


def on_cl(network: armlite.Network, **options: object) -> armlite.Model:
    return armlite.optimize(network, ["cl"], fallback=False, options={"cl": options})


def only_output(model: armlite.Model, x: np.ndarray) -> np.ndarray:
    return next(iter(model.run(x).values()))


def fastest(runners: list[tuple[str, Runner]], x: np.ndarray) -> dict[str, float]:
    """The milliseconds of the best runner of each name."""
    medians = median_times([partial(run, x) for _, run in runners], ROUNDS, SECONDS_PER_TURN, calls=5, rest=REST)
    return {name: 1e3 * min(t for (other, _), t in zip(runners, medians) if other == name) for name, _ in runners}


def compare(name: str, precisions: list[str], tune: bool, profile: bool) -> dict[str, tuple[float, bool]]:
    """For each precision, PyTorch's time over cl's, and whether they agree."""
    module, x = gpu_models.make(name)
    network = armlite.load(gpu_models.to_onnx(module, x))
    layouts = [torch.contiguous_format, torch.channels_last][: 2 if x.ndim == 4 else 1]
    with torch.no_grad():
        expected = copy.deepcopy(module).cuda()(torch.from_numpy(x).cuda()).cpu().numpy()
    found = {}
    for precision in precisions:
        models = {"cl": on_cl(network, precision=precision)}
        if tune:
            models["cl tuned"] = on_cl(network, precision=precision, tune=True)
        runners = [(key, partial(only_output, model)) for key, model in models.items()]
        runners += [
            ("PyTorch", run) for layout in layouts for run in graph_runners(module, x, TYPES[precision], layout)
        ]
        errors = {key: np.linalg.norm(run(x) - expected) / np.linalg.norm(expected) for key, run in runners}
        times = fastest(runners, x)
        found[precision] = times["PyTorch"] / times["cl"], all(errors[key] <= TOLERANCES[precision] for key in models)
        figures = "  ".join(f"{key} {times[key]:.3f} ms (error {errors[key]:.0e})" for key in times)
        print(f"{name:20}{precision}  {found[precision][0]:.2f}x  {figures}", flush=True)
        if profile:
            print(models["cl"].profile(x))
    return found


def quantised(onnx_file: bytes, x: np.ndarray) -> armlite.Network:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "bytes.onnx")
        source.write_bytes(onnx_file)
        quantization.quantize_static(source, target, Samples(), per_channel=True)
        return armlite.load(target.read_bytes())


def compare_bytes(name: str, profile: bool) -> bool:
    module, x = gpu_models.make(name)
    onnx_file = gpu_models.to_onnx(module, x)
    network = quantised(onnx_file, x)
    models = {"8 bits": on_cl(network), "float32": on_cl(armlite.load(onnx_file))}
    times = fastest([(key, partial(only_output, model)) for key, model in models.items()], x)
    same = np.array_equal(only_output(models["8 bits"], x), only_output(armlite.optimize(network, ["ref"]), x))
    figures = "  ".join(f"{key} {time:.3f} ms" for key, time in times.items())
    print(f"{name:20}{times['float32'] / times['8 bits']:.2f}x  {figures}  {'the' if same else 'NOT the'} bytes of ref")
    if profile:
        print(models["8 bits"].profile(x))
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(gpu_models.MODELS)}")
    parser.add_argument("--precision", choices=list(TYPES), help="only this one")
    parser.add_argument("--bytes", action="store_true", help="time cl in 8 bits beside its float32")
    parser.add_argument("--tune", action="store_true", help="also time cl with its tuner on")
    parser.add_argument("--profile", action="store_true", help="show where cl spends its time")
    args = parser.parse_args()
    names, precisions = args.models or gpu_models.USUAL, [args.precision] if args.precision else list(TYPES)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    device = next(status.device or status.reason for status in armlite.available_backends() if status.name == "cl")
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; cl on {device}")
    if args.bytes:
        return sum(not compare_bytes(name, args.profile) for name in names) > 0
    results = [compare(name, precisions, args.tune, args.profile) for name in names]
    for precision in precisions:
        ratios = [result[precision][0] for result in results]
        print(f"{precision}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    return not all(agrees for result in results for _, agrees in result.values())


if __name__ == "__main__":
    sys.exit(main())
