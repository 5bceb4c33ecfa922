"""Running neighbouring operations together, a band of rows at a time.

What passes between them then stays in the core's own cache and takes no room in the arena, and threads meet once
for the whole chain. Rows that the next band needs again slide to the top of their buffer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from armlite_cpu.kernels.base import ceil_div
from armlite_cpu.kernels.memory import CopyBytes
from armlite_cpu.program import Chunk, Operation, Rows

_LONGEST_CHAIN = 6
_SPILL_CYCLES_PER_BYTE = 0.15
"""What it costs that a tensor leaves the core's cache between being written and read."""
_SLIDE_CYCLES_PER_BYTE = 0.04
_CALL_CYCLES = 200
_BARRIER_CYCLES = 5000

Span = tuple[int, int]


def fuse_bands(operations: Sequence[Operation], threads: int, cache_bytes: int) -> list[Operation]:
    """The operations, with chains replaced wherever a rough model says that it pays."""
    targets = {operation.jump for operation in operations}
    # The greatest saving for each prefix of the list, with the last operation of the plan that gives it.
    best: list[tuple[float, int, int]] = [(0, 0, 0)]
    for stop in range(1, len(operations) + 1):
        best.append((best[-1][0], stop - 1, 0))
        for start in range(stop - 2, max(stop - _LONGEST_CHAIN, 0) - 1, -1):
            first, second = operations[start : start + 2]
            if not _feeds(first, second) or first in targets or second in targets:
                break
            saving, band = _assess(operations[start:stop], threads, cache_bytes)
            best[-1] = max(best[-1], (best[start][0] + saving, start, band))
    fused, stop = [], len(operations)
    while stop:
        _, start, band = best[stop]
        fused.append(_fuse(operations[start:stop], band, threads) if band else operations[start])
        stop = start
    return fused[::-1]


def _feeds(first: Operation, second: Operation) -> bool:
    a, b = first.rows, second.rows
    if a is None or b is None or first.jump or second.jump or first.error or second.error:
        return False
    return b.source is a.result and b.private and a.output.buffer.is_free and not a.output.offset


def _stages(chain: Sequence[Operation]) -> list[Rows]:
    return [operation.rows for operation in chain if operation.rows]


def _spans(stages: Sequence[Rows], start: int, stop: int) -> list[Span]:
    """The rows of each stage's output that these rows of the last stage's come from."""
    spans = [(start, stop)]
    for stage in reversed(stages[1:]):
        first, end = spans[-1]
        spans.append(stage.needs(first, end) if first < end else (0, 0))
    return spans[::-1]


def _halos(stages: Sequence[Rows]) -> list[float]:
    """How many rows of each stage's output a band shares with the next."""
    last = stages[-1]
    middle = last.result.info.sizes[1] // 2
    spans = _spans(stages, middle, middle + 1)
    return [max(end - first - stage.count / last.count, 0) for (first, end), stage in zip(spans, stages)]


def _cut_cycles(chain: Sequence[Operation]) -> float:
    """What each further share costs: it computes the halo again, and reads all the weights."""
    stages = _stages(chain)
    halo = sum(operation.cycles * rows / stage.count for operation, rows, stage in zip(chain, _halos(stages), stages))
    return halo + sum(stage.weight_bytes for stage in stages) * _SLIDE_CYCLES_PER_BYTE


def _assess(chain: Sequence[Operation], threads: int, cache_bytes: int) -> tuple[float, int]:
    """The cycles that fusing saves, and the rows of the last output in a band."""
    stages = _stages(chain)
    rows = stages[-1].count
    room = cache_bytes * 3 // 4 - sum(stage.weight_bytes for stage in stages)
    if rows < 2 * threads:
        return -math.inf, 0
    paces = [stage.count / rows for stage in stages]
    halos = _halos(stages)
    halo_bytes = sum(halo * stage.row_bytes for halo, stage in zip(halos, stages))
    band = int((room - halo_bytes) / sum(pace * stage.row_bytes for pace, stage in zip(paces, stages)))
    if band < 1 or (band >= rows and threads == 1):  # a lone band holds every tensor whole, and all at once
        return -math.inf, 0
    slides = max(ceil_div(rows, band) - threads, 0)
    uneven = sum(operation.cycles for operation in chain) * (ceil_div(rows, threads) * threads / rows - 1)
    cost = (
        uneven
        + _cut_cycles(chain) * (threads - 1)
        + slides * (halo_bytes * _SLIDE_CYCLES_PER_BYTE + len(chain) * _CALL_CYCLES)
    )
    cost += slides * sum(stage.call_cycles for stage in stages)
    passed = [stage.count * stage.row_bytes for stage in stages[:-1]]
    spilt = sum(size * min(2 * size / threads / cache_bytes, 1) ** 2 for size in passed)
    return spilt * _SPILL_CYCLES_PER_BYTE + len(passed) * _BARRIER_CYCLES * (threads - 1) - cost, band


def _fuse(chain: Sequence[Operation], band: int, threads: int) -> Operation:
    stages = _stages(chain)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        count = ceil_div(stop - start, band)
        edges = [start + (stop - start) * index // count for index in range(count + 1)]
        bands = [_spans(stages, *edge) for edge in itertools.pairwise(edges)]
        heights = [max(end - first for first, end in column) for column in zip(*bands)]
        buffers = [chunk.hold(height * stage.row_bytes) for height, stage in zip(heights, stages[:-1])]
        held: list[Span] = [(0, 0)] * len(buffers)
        for *spans, last in bands:
            for index, (stage, buffer, (first, end)) in enumerate(zip(stages, buffers, spans)):
                (old_first, old_end), held[index] = held[index], (first, end)
                kept = max(min(old_end, end) - first, 0) if first >= old_first else 0
                if kept and first > old_first:
                    above = (first - old_first) * stage.row_bytes
                    chunk.call(CopyBytes(), kept * stage.row_bytes, buffer + above, buffer)
                chunk.moved[stage.output.buffer] = buffer + -first * stage.row_bytes
                if first + kept < end:
                    stage.emit(chunk, first + kept, end)
            stages[-1].emit(chunk, *last)

    layers = tuple(layer for operation in chain for layer in operation.layers)
    name = "bands of " + ", ".join(operation.kernel for operation in chain)
    cycles = sum(operation.cycles for operation in chain)
    affordable = int(0.02 * cycles / threads / (_cut_cycles(chain) + _CALL_CYCLES))
    shares = max(min(affordable, stages[-1].count // (8 * threads), 4), 1)
    return Operation(layers, name, stages[-1].count, cycles, emit, shares_per_thread=shares)
