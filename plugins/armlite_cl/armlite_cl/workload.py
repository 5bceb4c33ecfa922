"""A compiled subgraph."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from armlite import Tensor
from armlite.backends import DiskCache, Group, Slot, Task, Workload, derive
from armlite.sizes import hint, mapped
from armlite_cl.building import Program
from armlite_cl.device import Device
from armlite_cl.kernels.code import Constant, Kernel
from armlite_cl.kernels.target import Target
from armlite_cl.launches import Schedule
from armlite_cl.memory import Allocation, Arena, Image, View, driver, upload
from armlite_cl.relaying import build_relay
from armlite_cl.running.launcher import Launcher
from armlite_cl.running.open_sizes import OpenLauncher
from armlite_cl.running.relays import Relay
from armlite_cl.running.script import Script
from armlite_cl.saving.stored import saved, saved_relay

_TIMED_RUNS = 15


class ScriptedWorkload(Workload):
    """What runs, whether it was just compiled or read from a file."""

    keeps_slots = True

    def __init__(
        self, script: Script, program: Program, constants: Sequence[Allocation], outputs: Sequence[Tensor]
    ) -> None:
        self._script, self._program, self._constants, self._outputs = script, program, constants, outputs
        self.scratch_bytes = script.scratch_bytes
        self.replays = False
        """Whether its tasks use a command buffer, if the device has them. It is set before any is bound."""
        self.relay: Relay | None = None
        """So is this."""

    def bind(self, inputs: Sequence[View | Slot], outputs: Sequence[View | Slot], scratch: View) -> Task:
        launcher = self.launcher([*inputs, *outputs], scratch)
        return Task(launcher.run, None, launcher.held_bytes)

    def launcher(self, ports: Sequence[View | Slot], scratch: View) -> Launcher:
        parts = self._script, self._program, self._constants, ports, scratch, self.relay
        if self._script.is_open:
            return OpenLauncher(*parts, self._outputs)
        launcher = Launcher(*parts)
        if self.replays:
            launcher.record()
        return launcher


class ClWorkload(ScriptedWorkload):
    """One that was just compiled. It knows its layers, and so can be profiled and saved."""

    def __init__(self, schedule: Schedule, kernels: Mapping[int, Kernel], program: Program) -> None:
        """`kernels` has the variant chosen for each launch, by the launch's number."""
        device, subgraph = program.device, schedule.subgraph
        script, self._recipes = schedule.script(kernels, device)
        super().__init__(script, program, [_resident(constant, device) for constant in self._recipes], subgraph.outputs)
        self._subgraph, self._kernels, self._replays_slowly = subgraph, list(kernels.values()), False
        place = {chain: index for index, chain in enumerate(schedule.chains)}
        self._group_of_launch = [place[schedule.launches[index].chain] for index in kernels]
        labels: list[dict[str, None]] = [{} for _ in schedule.chains]
        for group, kernel in zip(self._group_of_launch, kernels.values()):
            labels[group][kernel.label] = None
        self.groups = [Group(chain, " + ".join(names) or "view") for chain, names in zip(schedule.chains, labels)]

    def bind(self, inputs: Sequence[View | Slot], outputs: Sequence[View | Slot], scratch: View) -> Task:
        launcher = self.launcher([*inputs, *outputs], scratch)

        def profile() -> list[float]:
            times = np.bincount(self._group_of_launch, launcher.time(), len(self.groups)).tolist()
            launcher.check_indices()
            return list(times)

        return Task(launcher.run, profile, launcher.held_bytes)

    def save(self) -> dict[str, Any]:
        record = saved(self._script, self._program, self._recipes, self._subgraph.layers, self._replays_slowly)
        return record | saved_relay(self.relay)

    def add_relay(self, target: Target) -> None:
        self.relay = build_relay(self._script, self._kernels, self._program.device, target)

    def trial(self) -> Launcher:
        """One with memory of its own, for the sizes at hand. The inputs are zeros, which are sound indices."""
        device, ports = self._program.device, list[View | Slot]()
        for tensor in self._subgraph.inputs + self._subgraph.outputs:
            ports.append(port := _zeros(device, tensor.info.nbytes) if tensor.info.is_fixed else Slot())
            if isinstance(port, Slot):
                port.give(np.zeros(mapped(tensor.info.sizes, hint), tensor.dtype))
        return self.launcher(ports, _zeros(device, self.scratch_bytes))

    def tune_replay(self) -> None:
        """Keep the command buffer only if whole runs are no slower with it."""
        (without := copy.copy(self)).replays = False
        self._replays_slowly = self._is_slower_than(without, "command buffer")
        self.replays = not self._replays_slowly

    def tune_relay(self) -> None:
        (without := copy.copy(self)).relay = None
        if self.relay and self._is_slower_than(without, "relay"):
            self.relay = None

    def _is_slower_than(self, other: ClWorkload, feature: str) -> bool:
        if self._script.is_open:
            return False
        cache = DiskCache("cl-tuning")
        key = "\n".join([self._program.device.identity, feature, repr(self._script.calls)])
        if (verdict := cache.get(key)) is None:
            launchers = other.trial(), self.trial()
            theirs, ours = np.median([[each.time_whole() for each in launchers] for _ in range(_TIMED_RUNS)], axis=0)
            cache.put(key, verdict := b"slower" if ours > theirs else b"no slower")
        return verdict == b"slower"


def _zeros(device: Device, nbytes: int) -> View:
    arena = Arena(device, nbytes)
    with driver("prepare for tuning"):
        cl.enqueue_fill_buffer(arena.queue, arena.buffer, np.zeros(1, np.uint8), 0, max(nbytes, 1)).wait()
    return View(arena, 0)


def _resident(constant: Constant, device: Device) -> Allocation:
    """The constant on the device, shared with every other plan that uses it."""
    kind = Image if constant.image else upload
    return derive((device, constant.recipe, constant.image), constant.sources, lambda: kind(device, constant.make()))
