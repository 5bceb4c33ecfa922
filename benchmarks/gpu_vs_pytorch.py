"""Time the cl backend beside PyTorch on an NVIDIA GPU, in float32, from a host array to a host array.

    python benchmarks/gpu_vs_pytorch.py [--tune] [--profile]

Needs torch, torchvision, onnx and armlite-cl. PyTorch runs cuDNN with its own tuner on and TF32 off, replayed as a CUDA
graph, and is given the fastest of its two memory formats and two ways to copy. It is timed as torchvision defines the
model, and again with batch norm folded into the convolutions. The weights are seeded random numbers.
Exits 1 if the two disagree.
"""

from __future__ import annotations

import argparse
import copy
import io
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import armlite

CASES = [("mobilenet_v2", 1), ("resnet18", 1), ("resnet50", 1), ("resnet50", 32)]
ROUNDS = 7
SECONDS_PER_TURN = 0.03
TOLERANCE = 1e-4

Runner = Callable[[np.ndarray], np.ndarray]


def make_module(name: str) -> torch.nn.Module:
    """Batch norm takes its statistics from random pictures, or the activations would vanish or explode."""
    torch.manual_seed(0)
    module = torchvision.models.get_model(name)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.randn(4, 3, 224, 224))
    return module.eval()


def to_network(module: torch.nn.Module, batch: int) -> armlite.Network:
    file, example, axes = io.BytesIO(), torch.zeros(1, 3, 224, 224), {"image": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, file, input_names=["image"], dynamic_axes=axes, dynamo=False)
    return armlite.load(file.getvalue(), shapes={"image": (batch, 3, 224, 224)})


@torch.no_grad()
def graph_runners(module: torch.nn.Module, batch: int, layout: torch.memory_format) -> list[Runner]:
    """The module as a CUDA graph, fed from the caller's memory and through page-locked memory."""
    module = copy.deepcopy(module).cuda().to(memory_format=layout)
    image = torch.randn(batch, 3, 224, 224, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            module(image.contiguous(memory_format=layout))
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores = module(image.contiguous(memory_format=layout))
    staging = torch.empty(image.shape, pin_memory=True)

    def replay(source: torch.Tensor, _keep_weights: torch.nn.Module = module) -> np.ndarray:
        image.copy_(source, non_blocking=True)
        graph.replay()
        return scores.cpu().numpy()

    return [lambda x: replay(torch.from_numpy(x)), lambda x: replay(staging.copy_(torch.from_numpy(x)))]


def median_seconds(runners: list[Runner], image: np.ndarray) -> list[float]:
    """The runners take turns, so that a drift in clocks or load touches them alike."""
    rounds: list[list[float]] = [[] for _ in runners]
    for _ in range(ROUNDS):
        time.sleep(0.3)  # PyTorch comes last, and its idle threads spin for a while
        for run, medians in zip(runners, rounds):
            times, end = [], time.perf_counter() + SECONDS_PER_TURN
            while len(times) < 5 or time.perf_counter() < end:
                start = time.perf_counter()
                run(image)
                times.append(time.perf_counter() - start)
            medians.append(statistics.median(times))
    return [statistics.median(medians) for medians in rounds]


def compare(name: str, batch: int, tune: bool, profile: bool) -> bool:
    module = make_module(name)
    network = to_network(module, batch)
    choices = {"cl": {}, "cl tuned": {"tune": True}} if tune else {"cl": {}}
    models = {key: armlite.optimize(network, ["cl"], fallback=False, options={"cl": o}) for key, o in choices.items()}
    runners = [(key, lambda x, model=model: next(iter(model.run(x).values()))) for key, model in models.items()]
    for key, variant in (("PyTorch", module), ("PyTorch folded", fuse(module))):
        for layout in (torch.contiguous_format, torch.channels_last):
            runners += [(key, run) for run in graph_runners(variant, batch, layout)]

    image = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    expected = runners[len(models)][1](image)
    error = max(np.linalg.norm(run(image) - expected) / np.linalg.norm(expected) for _, run in runners[: len(models)])
    best: dict[str, float] = {}
    for (key, _), seconds in zip(runners, median_seconds([run for _, run in runners], image)):
        best[key] = min(seconds, best.get(key, seconds))
    times = "  ".join(f"{key} {seconds * 1e3:.3f} ms" for key, seconds in best.items())
    print(f"{name} at batch {batch}: {best['PyTorch'] / best['cl']:.2f}x  {times}  error {error:.1e}", flush=True)
    if profile:
        print(models["cl"].profile(image))
    return bool(error <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tune", action="store_true", help="also time cl with its tuner on")
    parser.add_argument("--profile", action="store_true", help="show where cl spends its time")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    device = next(status.device or status.reason for status in armlite.available_backends() if status.name == "cl")
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; cl on {device}")
    agreed = [compare(name, batch, args.tune, args.profile) for name, batch in CASES]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
