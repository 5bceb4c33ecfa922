"""A compiled subgraph: one call into native code runs all of it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from armlite.backends import Array, Group, Layer, Subgraph, Task, Workload
from armlite.native import SLICE_CYCLES, Binding, Executable, Header, NativeCode
from armlite.sizes import Guards
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.native import jit
from armlite_cpu.native.arena import plan_buffers
from armlite_cpu.native.assembler import assemble
from armlite_cpu.scheduling.shares import Step


class NativeWorkload(Workload):
    def __init__(self, steps: Sequence[Step], subgraph: Subgraph, lowering: Lowering, most_threads: int) -> None:
        """The program is tuned for the lowering's threads, and can run on any number up to `most_threads`."""
        self._kept, self._target = lowering.kept, lowering.target
        most_threads = most_threads if any(step.share for step in steps) else 1
        self.threads = min(lowering.threads, most_threads)
        tensors = subgraph.inputs + subgraph.outputs
        private = {port for port, tensor in enumerate(tensors) if tensor in subgraph.private}
        layout = plan_buffers(steps, lowering.ports, private, self.threads)
        self.scratch_bytes = layout.size + self.threads * layout.thread_bytes
        self.housed = {tensors[port]: at for port, at in layout.housed.items()}
        self._kernels = jit.Names(self._target)
        self.program, self._step_at = assemble(steps, layout, subgraph, most_threads, self._kernels)
        self.checks_guards = subgraph.is_open
        self._has_all_guards = partial(_is_unchanged, subgraph.guards, subgraph.guards.sizes)
        self.groups, self._group_of_step = _group(steps, subgraph.layers)

    def load(self) -> None:
        """Make it ready to be bound. Its target must be one that this process can run."""
        functions = jit.load(self._kernels, self._target)
        self._executable = Executable(self.program, functions, self.threads, self._has_all_guards)

    def save(self) -> NativeCode:
        return NativeCode(self.program, jit.objects(self._kernels, self._target), self._target.needs)

    def __getstate__(self) -> tuple[dict[str, Any], Mapping[str, bytes]]:
        """For the cache of plans. Object code stands in for the kernels, whose modules then need no import."""
        left_out = "_kept", "_kernels", "_target", "_executable"
        return {name: value for name, value in vars(self).items() if name not in left_out}, self.save().objects

    def __setstate__(self, state: tuple[dict[str, Any], Mapping[str, bytes]]) -> None:
        own, objects = state
        vars(self).update(own)
        functions = jit.functions(objects, lambda missing: {symbol: objects[symbol] for symbol in missing})
        self._executable = Executable(self.program, functions, self.threads, self._has_all_guards)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Array) -> Task:
        binding = Binding(self._executable, [*inputs, *outputs], scratch)
        return binding.task(partial(self._profile, binding))

    def _profile(self, binding: Binding) -> list[float]:
        seconds, header = [0.0] * len(self.groups), binding.header

        def timed() -> int:
            step, start = self._step_at[header[Header.POSITION]], time.perf_counter()
            outcome = binding.advance()
            seconds[self._group_of_step[step] if self._group_of_step else 0] += time.perf_counter() - start
            return outcome

        header[Header.BUDGET] = 0
        try:
            binding.run(timed)
        finally:
            header[Header.BUDGET] = SLICE_CYCLES
            binding.rewind()
        return seconds


def _is_unchanged(guards: Guards, sizes: tuple[int, ...]) -> bool:
    """Whether no later backend has added any."""
    return guards.sizes is sizes


def _group(steps: Sequence[Step], layers: Sequence[Layer]) -> tuple[list[Group], list[int]]:
    """One group for each set of layers that share steps, and one for each layer that needs no step at all."""
    order = {layer: index for index, layer in enumerate(layers)}
    leader: dict[Layer, Layer] = {}
    kernels: dict[Layer, dict[str, None]] = {}
    for step in steps:
        members = step.operation.layers
        first = next((leader[layer] for layer in members if layer in leader), members[0])
        leader |= {layer: first for layer in members if layer not in leader}
        kernels.setdefault(first, {})[step.operation.kernel] = None
    grouped: dict[Layer, list[Layer]] = {}
    for layer in order:
        grouped.setdefault(leader.get(layer, layer), []).append(layer)
    positions = {first: index for index, first in enumerate(grouped)}
    groups = [Group(tuple(members), ", ".join(kernels.get(first, ["view"]))) for first, members in grouped.items()]
    return groups, [positions[leader[step.operation.layers[0]]] for step in steps]
