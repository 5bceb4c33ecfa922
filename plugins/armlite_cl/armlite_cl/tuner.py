"""Choosing among the variants of each kernel by timing them on the device.

Round `n` runs the `n`th variant of every kernel that has one, in the model's order. So each is timed with the caches
much as a real run leaves them, and the number of programs to build does not grow with the model.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

from armlite.backends import DiskCache
from armlite.sizes import RunSizes, hint
from armlite_cl.building import BuildError, Program
from armlite_cl.device import Device
from armlite_cl.kernels.code import Kernel
from armlite_cl.launches import Launch, Schedule
from armlite_cl.workload import ClWorkload

ROUNDS = 12
REPEATS = 5
_WORTHWHILE = 0.97
"""A later variant must beat an earlier one by more than timings wander."""


def tuned_kernels(schedule: Schedule, device: Device) -> list[Kernel]:
    cache, launches = DiskCache("cl-tuning"), schedule.launches
    keys = [_key(launch, device) for launch in launches]
    best = {key: (cache.get(key) or b"").decode(errors="replace") for key in keys}
    best |= {key: next(iter(launch.variants)) for key, launch in zip(keys, launches) if not _can_be_timed(launch)}
    open_keys = [None if best[key] in launch.variants else key for key, launch in zip(keys, launches)]
    if any(open_keys):
        for key, timings in _measure(schedule, device, open_keys).items():
            best[key] = _fastest(timings)
            cache.put(key, best[key].encode())
    return [launch.variants[best[key]]() for key, launch in zip(keys, launches)]


def _can_be_timed(launch: Launch) -> bool:
    return launch.default.is_tunable and hint(launch.default.groups) > 0


def _key(launch: Launch, device: Device) -> str:
    return "\n".join([device.identity, launch.default.name, str(hint(launch.default.groups)), *launch.variants])


def _measure(schedule: Schedule, device: Device, keys: Sequence[str | None]) -> dict[str, dict[str, float]]:
    """The seconds of each variant, by key. Steps that are alike share a key, and those without one are settled."""
    launches = schedule.launches
    candidates = [list(launch.variants)[: ROUNDS if key else 0] for key, launch in zip(keys, launches)]
    timings: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    bench = _Bench(schedule, device)
    for turn in tqdm(range(max(map(len, candidates))), "tuning OpenCL kernels", unit="round", leave=False):
        trial = {index: names[turn] for index, names in enumerate(candidates) if turn < len(names)}
        seconds = bench.time({index: launches[index].variants[name]() for index, name in trial.items()})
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
    """Runs any choice of a subgraph's kernels, at the sizes at hand."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self._schedule, self._device = schedule, device
        self._sizes = {symbol: symbol.hint for layer in schedule.subgraph.layers for symbol in layer.symbols}
        self._latest: ClWorkload | None = None

    def time(self, kernels: dict[int, Kernel]) -> dict[int, float]:
        """The seconds of each kernel that the device can run, by the number of its launch."""
        try:
            program = Program(self._device, kernels.values())
        except BuildError:
            return {}
        usable = {index: kernel for index, kernel in kernels.items() if program.can_run(kernel)}
        # Holding each workload until the next exists keeps the weights on the device.
        self._latest = ClWorkload(self._schedule, usable, program)
        launcher = self._latest.trial()
        with RunSizes(values=dict(self._sizes)):
            return dict(zip(usable, np.min([launcher.time() for _ in range(REPEATS)], axis=0).tolist()))
