"""Sharing each operation out among threads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from armlite_cpu.kernels.base import ceil_div
from armlite_cpu.program import Chunk, Operation, Step

_PROGRAM_CYCLES = 80_000
"""A thread with less of a program than this does not repay its keep."""
_THREAD_CYCLES = 7_000
_SHARE_CYCLES = 30_000


def usable_threads(operations: Sequence[Operation], threads: int) -> int:
    return max(min(threads, int(sum(operation.cycles for operation in operations) // _PROGRAM_CYCLES)), 1)


def schedule(operations: Sequence[Operation], threads: int) -> list[Step]:
    steps = []
    for operation in operations:
        steps.append(Step(operation))
        for start, stop in itertools.pairwise(_boundaries(operation, threads)):
            steps[-1].chunks.append(Chunk())
            operation.emit(steps[-1].chunks[-1], start, stop)
    return steps


def _boundaries(operation: Operation, threads: int) -> list[int]:
    if not operation.count:
        return []
    grains = max(operation.count // operation.grain, 1)
    threads = max(min(threads, grains, int(operation.cycles // _THREAD_CYCLES)), 1)
    # Several shares for each thread let a quick one take over from a slow one.
    each = min(operation.shares_per_thread, int(operation.cycles // (threads * _SHARE_CYCLES)), grains // threads)
    shares = threads * max(each, 1) if threads > 1 else 1
    return [*(ceil_div(grains * share, shares) * operation.grain for share in range(shares)), operation.count]
