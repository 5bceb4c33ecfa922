"""A compiled subgraph: one call into native code runs all of it."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from functools import partial

from armlite import ArmliteError
from armlite.backends import Array, Group, Layer, Subgraph, Task, Workload
from armlite_cpu.native import jit
from armlite_cpu.native.arena import plan_buffers
from armlite_cpu.native.pool import POOL
from armlite_cpu.native.runner import FAILED, Entry, Header
from armlite_cpu.native.table import Table
from armlite_cpu.program import Step
from armlite_cpu.targets.base import Target

_CYCLES_BETWEEN_PAUSES = 100_000_000
"""Python gets to see Ctrl-C about this often."""


class NativeWorkload(Workload):
    def __init__(self, steps: Sequence[Step], subgraph: Subgraph, target: Target, threads: int, kept: object) -> None:
        self._kept = kept
        self.kernels = list({kernel: None for step in steps for chunk in step.chunks for kernel, _ in chunk.calls})
        self._functions = jit.load([Entry(), *self.kernels], target)
        self._threads = min(threads, max((len(step.chunks) for step in steps), default=1)) or 1
        if self._threads > 1:
            POOL.prepare(target)
        ports = subgraph.inputs + subgraph.outputs
        layout = plan_buffers(steps, {n for n, tensor in enumerate(ports) if tensor in subgraph.private}, self._threads)
        self.scratch_bytes, self.housed = layout.size, {ports[port]: at for port, at in layout.housed.items()}
        self._table = Table(steps, self._functions, layout, self._threads)
        operations = [step.operation for step in steps]
        self._errors = [f"layer {op.layers[0].name!r}: {op.error}" if op.error else None for op in operations]
        self._is_brief = sum(op.cycles for op in operations) < _CYCLES_BETWEEN_PAUSES / 2 and not any(
            op.error or op.jump for op in operations
        )
        self.groups, self._group_of_step = _group(steps, subgraph.layers)

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> Task:
        words = self._table.bind([*inputs, *outputs], scratch)
        threads = self._threads
        words[Header.POOL] = POOL.address
        words[Header.BUDGET] = _CYCLES_BETWEEN_PAUSES
        # With no declared argument types, ctypes has the least to do on each call.
        function = ctypes.CFUNCTYPE(ctypes.c_int)(self._functions[Entry()].address)
        function.keeps_alive = self, words, inputs, outputs, scratch  # type: ignore[attr-defined]
        enter = partial(function, ctypes.byref(ctypes.c_int64.from_buffer(words.data)))
        header = words.data

        def advance() -> int:
            if threads > 1:
                POOL.wake(threads)
            outcome: int = enter()
            if outcome == FAILED:
                raise ArmliteError(self._errors[header[Header.POSITION]])
            return outcome

        def run() -> None:
            header[Header.POSITION] = 0
            while advance():
                pass

        def profile() -> list[float]:
            seconds = [0.0] * len(self.groups)
            outcome = bool(self._group_of_step) and 1
            header[Header.POSITION], header[Header.BUDGET] = 0, 0
            try:
                while outcome:
                    group = self._group_of_step[header[Header.POSITION]]
                    start = time.perf_counter()
                    outcome = advance()
                    seconds[group] += time.perf_counter() - start
            finally:
                header[Header.POSITION] = 0
                header[Header.BUDGET] = _CYCLES_BETWEEN_PAUSES
            return seconds

        return Task(enter if self._is_brief and threads == 1 else run, profile)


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
