"""Choosing among the variants of each kernel by timing them on the device.

Round `n` runs the `n`th variant of every kernel that has one, in the model's order. So each is timed with the caches
much as a real run leaves them, and the number of programs to build does not grow with the model.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyopencl as cl
from tqdm import tqdm  # type: ignore[import-untyped]

from armlite.backends import DiskCache
from armlite_cl.device import Device
from armlite_cl.kernels.code import Kernel
from armlite_cl.memory import Arena, View, driver
from armlite_cl.program import BuildError, Program
from armlite_cl.schedule import Schedule, Step
from armlite_cl.workload import ClWorkload

ROUNDS = 12
REPEATS = 5
_WORTHWHILE = 0.97
"""A later variant must beat an earlier one by more than timings wander."""


def tuned_kernels(schedule: Schedule, device: Device) -> list[Kernel]:
    cache, steps = DiskCache("cl-tuning"), schedule.steps
    keys = [_key(step, device) for step in steps]
    best = {key: (cache.get(key) or b"").decode(errors="replace") for key in keys}
    open_keys = [None if best[key] in step.variants else key for key, step in zip(keys, steps)]
    if any(open_keys):
        for key, timings in _measure(schedule, device, open_keys).items():
            best[key] = _fastest(timings)
            cache.put(key, best[key].encode())
    return [step.variants[best[key]]() for key, step in zip(keys, steps)]


def _key(step: Step, device: Device) -> str:
    return "\n".join([device.identity, step.default.name, *step.variants])


def _measure(schedule: Schedule, device: Device, keys: Sequence[str | None]) -> dict[str, dict[str, float]]:
    """The seconds of each variant, by key. Steps that are alike share a key, and those without one are settled."""
    steps = schedule.steps
    candidates = [list(step.variants)[: ROUNDS if key else 0] for key, step in zip(keys, steps)]
    timings: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    bench = _Bench(schedule, device)
    for turn in tqdm(range(max(map(len, candidates))), "tuning OpenCL kernels", unit="round", leave=False):
        trial = {index: names[turn] for index, names in enumerate(candidates) if turn < len(names)}
        seconds = bench.time({index: steps[index].variants[name]() for index, name in trial.items()})
        for index, name in trial.items():
            timings[keys[index] or ""][name] += seconds.get(index, math.inf)
    return {key: dict(found) for key, found in timings.items()}


def _fastest(timings: dict[str, float]) -> str:
    best = next(iter(timings))
    for name, seconds in timings.items():
        if seconds < timings[best] * _WORTHWHILE:
            best = name
    return best


class _Bench:
    """Memory for a subgraph, in which to run any choice of its kernels."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self._schedule, self._device = schedule, device
        subgraph = schedule.subgraph
        self._inputs = [_zeros(device, tensor.info.nbytes) for tensor in subgraph.inputs]
        self._outputs = [_zeros(device, tensor.info.nbytes) for tensor in subgraph.outputs]
        self._scratch = _zeros(device, schedule.plan_scratch(device.alignment)[1])
        self._latest: ClWorkload | None = None

    def time(self, kernels: dict[int, Kernel]) -> dict[int, float]:
        """The seconds of each kernel that the device can run, by the number of its step."""
        try:
            program = Program(self._device, kernels.values())
        except BuildError:
            return {}
        usable = {index: kernel for index, kernel in kernels.items() if program.can_run(kernel)}
        # Holding each workload until the next exists keeps the weights on the device.
        self._latest = ClWorkload(self._schedule, usable, program)
        launcher = self._latest.launcher(self._inputs, self._outputs, self._scratch)
        return dict(zip(usable, np.min([launcher.time() for _ in range(REPEATS)], axis=0).tolist()))


def _zeros(device: Device, nbytes: int) -> View:
    arena = Arena(device, nbytes)
    with driver("prepare for tuning"):
        cl.enqueue_fill_buffer(arena.queue, arena.buffer, np.zeros(1, np.uint8), 0, max(nbytes, 1)).wait()
    return View(arena, 0)
