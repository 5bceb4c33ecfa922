"""Recording each operation as a step, whose items the native runner cuts into shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from armlite.native import MAX_THREADS
from armlite.native import SLICE_CYCLES as SLICE_CYCLES
from armlite.sizes import Dim, Symbol, surely_at_least
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation

_PROGRAM_CYCLES = 80_000
"""A thread with less of a program than this does not repay its keep."""
THREAD_CYCLES = 7_000
"""The same for one step."""
SHARE_CYCLES = 30_000


class Step(NamedTuple):
    operation: Operation
    chunk: Chunk
    share: tuple[Symbol, Symbol] | None
    """The start and the length of a share, unless the step always runs as one."""


def most_threads(operations: Sequence[Operation]) -> int:
    cycles = [operation.cycles for operation in operations]
    if any(isinstance(each, Dim) for each in cycles):
        return MAX_THREADS
    return max(min(MAX_THREADS, int(sum(cycles) // _PROGRAM_CYCLES)), 1)


def record(operations: Sequence[Operation], threads: int) -> list[Step]:
    return [_record(operation, threads) for operation in operations]


def _record(operation: Operation, threads: int) -> Step:
    chunk, count, grain, cycles = Chunk(), operation.count, operation.grain, operation.cycles
    if not isinstance(count, Dim):
        is_light = not isinstance(cycles, Dim) and cycles < (SLICE_CYCLES if threads == 1 else 2 * THREAD_CYCLES)
        if is_light or surely_at_least(2 * grain - 1, count):
            if count:
                operation.emit(chunk, 0, count)
            return Step(operation, chunk, None)
    start = chunk.symbol()
    length = chunk.symbol(grain if not isinstance(grain, Dim) and surely_at_least(count, grain) else 1)
    operation.emit(chunk, start.size, start.size + length.size)
    return Step(operation, chunk, (start, length))
