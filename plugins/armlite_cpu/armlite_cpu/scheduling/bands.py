"""Running neighbouring operations together, a band of rows at a time.

What passes between them then stays in the core's own cache and takes no room in the arena, and threads meet once
for the whole chain. Rows that the next band needs again slide to the top of their buffer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from armlite.sizes import Dim, evaluate, greatest, least, symbols_in
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.movement.byte_kernel import CopyBytes
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, Rows, filled, scaled

_LONGEST_CHAIN = 8
_SPILL_CYCLES_PER_BYTE = 0.15
"""What it costs that a tensor leaves the core's cache between being written and read."""
_SLIDE_CYCLES_PER_BYTE = 0.04
_CALL_CYCLES = 200
_BARRIER_CYCLES = 5000
_USUAL_SIDE = 384
_LEAST_BAND_SLIDES = 8
"""A band computes at least this many times the bytes that slide."""

Span = tuple[int, int]


def usual_sizes(*sides: object) -> Callable[[int], int]:
    """Gives numbers to choose by, for pictures with these heights and widths.

    A plan that is made for a tiny picture may go on to serve large ones, where its choices matter more.
    """

    def usual(size: int) -> int:
        if type(size) is int:
            return size
        spatial = symbols_in(sides)
        value = evaluate(size, lambda symbol: max(symbol.hint, _USUAL_SIDE if symbol in spatial else 1))
        # A crop can come out empty, where its start is a guess.
        return _USUAL_SIDE if isinstance(size, Dim) and value < 1 else value

    return usual


def fuse_bands(operations: Sequence[Operation], threads: int, cache_bytes: int) -> list[Operation]:
    """The operations, with chains replaced wherever a rough model says that it pays."""
    targets = {operation.jump for operation in operations}
    # The greatest saving for each prefix of the list, with where the last operation of the plan that gives it starts.
    best: list[tuple[float, int]] = [(0, 0)]
    for stop in range(1, len(operations) + 1):
        best.append((best[-1][0], stop - 1))
        for start in range(stop - 2, max(stop - _LONGEST_CHAIN, 0) - 1, -1):
            first, second = operations[start : start + 2]
            if not _feeds(first, second) or first in targets or second in targets:
                break
            best[-1] = max(best[-1], (best[start][0] + _saving(operations[start:stop], threads, cache_bytes), start))
    fused, stop = [], len(operations)
    while stop:
        _, start = best[stop]
        fused.append(_fuse(operations[start:stop], threads, cache_bytes) if stop - start > 1 else operations[start])
        stop = start
    return fused[::-1]


def _feeds(first: Operation, second: Operation) -> bool:
    a, b = first.rows, second.rows
    if a is None or b is None or first.jump or second.jump or first.error or second.error or a.by_pixel != b.by_pixel:
        return False
    return b.source is a.result and b.private and a.output.buffer.is_free and not a.output.offset


def _stages(chain: Sequence[Operation]) -> list[Rows]:
    return [operation.rows for operation in chain if operation.rows]


def _usual(stages: Sequence[Rows]) -> Callable[[int], int]:
    return usual_sizes(*(stage.result.shape[1:3] for stage in stages))


def _spans(stages: Sequence[Rows], start: int, stop: int, let: Callable[[int, int], int]) -> list[Span]:
    """The rows of each stage's output that these rows of the last stage's come from."""
    spans = [(start, stop)]
    for stage in reversed(stages[1:]):
        first, end = spans[-1]
        any_rows = least(end - first, 1)
        first, end = (let(row * any_rows, 0) for row in stage.needs(first, end))
        spans.append((first, first + let(end - first, 0)))
    return spans[::-1]


def _halos(stages: Sequence[Rows]) -> list[float]:
    """How many rows of each stage's output two neighbouring bands both depend on."""
    last, usual = stages[-1], _usual(stages)
    middle = usual(last.height) // 2
    spans = _spans(stages, middle, middle + 1, lambda size, _: usual(size))
    return [max(end - first - usual(stage.count) / usual(last.count), 0) for (first, end), stage in zip(spans, stages)]


def _overlaps(stages: Sequence[Rows]) -> list[float]:
    """How many of those slide: the ones that the very next stage reads again."""
    return [_halos(stages[index : index + 2])[0] for index in range(len(stages))]


def _cycles(chain: Sequence[Operation]) -> list[float]:
    usual = _usual(_stages(chain))
    return [usual(each.cycles) if isinstance(each.cycles, Dim) else each.cycles for each in chain]


def _cut_cycles(chain: Sequence[Operation]) -> float:
    """What each further share costs: it computes the halo again, and reads all the weights."""
    stages = _stages(chain)
    counts = map(_usual(stages), (stage.count for stage in stages))
    halo = sum(cycles * rows / count for cycles, rows, count in zip(_cycles(chain), _halos(stages), counts))
    return halo + sum(stage.weight_bytes for stage in stages) * _SLIDE_CYCLES_PER_BYTE


def _band(stages: Sequence[Rows], cache_bytes: int) -> tuple[int, int]:
    """The rows of the last output in a band that fits the cache, and the bytes that it shares with the next."""
    usual = _usual(stages)
    room = cache_bytes * 3 // 4 - sum(stage.weight_bytes for stage in stages)
    halo_bytes = sum(scaled(stage.row_bytes, halo) for halo, stage in zip(_overlaps(stages), stages) if halo)
    each = sum(scaled(stage.row_bytes, usual(stage.count) / usual(stages[-1].count)) for stage in stages)
    band = (room - halo_bytes) // greatest(each, 1)
    if usual(band) >= 1:  # for a wide picture, it is cheaper to overflow the cache than to slide at every row
        band = greatest(band, ceil_div(_LEAST_BAND_SLIDES * usual(halo_bytes), max(usual(each), 1)))
    return band, halo_bytes


def _saving(chain: Sequence[Operation], threads: int, cache_bytes: int) -> float:
    """The cycles that fusing saves, for usual sizes."""
    stages = _stages(chain)
    usual = _usual(stages)
    rows = usual(stages[-1].count)
    if rows < 2 * threads or any(usual(stage.count) < 1 for stage in stages):
        return -math.inf
    band, halo_bytes = map(usual, _band(stages, cache_bytes))
    is_open = any(stage.result.info.is_open for stage in stages)
    if band < 1 or (band >= rows and threads == 1 and not is_open):  # a lone band holds every tensor whole at once
        return -math.inf
    slides = max(ceil_div(rows, band) - threads, 0)
    uneven = sum(_cycles(chain)) * (ceil_div(rows, threads) * threads / rows - 1)
    cost = (
        uneven
        + _cut_cycles(chain) * (threads - 1)
        + slides * (halo_bytes * _SLIDE_CYCLES_PER_BYTE + len(chain) * _CALL_CYCLES)
    )
    cost += slides * sum(stage.call_cycles for stage in stages)
    passed = [usual(stage.count * stage.row_bytes) for stage in stages[:-1]]
    spilt = sum(size * min(2 * size / threads / cache_bytes, 1) ** 2 for size in passed)
    return spilt * _SPILL_CYCLES_PER_BYTE + len(passed) * _BARRIER_CYCLES * (threads - 1) - cost


def _slide(chunk: Chunk, stage: Rows, reader: Rows, buffer: Address, old: Span, new: Span, readers_first: int) -> int:
    """Move a stage's buffer on from one span of rows to the next. Gives the first row that is yet to be computed.

    Of the rows that the spans share, it keeps those that the reader needs from its own first new row on.
    """
    (old_first, old_end), (first, end), size = old, new, stage.row_bytes
    moved = first - old_first
    fresh = chunk.let(first + greatest(least(old_end, end) - first, 0) * filled(greatest(moved + 1, 0)), 0)
    chunk.moved[stage.output.buffer] = origin = buffer + -first * size
    needed = chunk.let(greatest(reader.needs(readers_first, readers_first + 1)[0], first), 0)
    for _ in chunk.when(least(fresh - needed, moved)):
        chunk.call(CopyBytes(), (fresh - needed) * size, origin + (needed + moved) * size, origin + needed * size)
    return fresh


def _fuse(chain: Sequence[Operation], threads: int, cache_bytes: int) -> Operation:
    stages = _stages(chain)
    band = greatest(least(_band(stages, cache_bytes)[0], stages[-1].count), 1)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        length, count = stop - start, chunk.let(ceil_div(stop - start, band), 1)
        heights = [band if chunk.varies(length) else ceil_div(length, count)]
        for stage in reversed(stages[1:]):
            heights.insert(0, stage.most(heights[0]))
        buffers = [chunk.hold(height * stage.row_bytes) for height, stage in zip(heights, stages[:-1])]
        for index in chunk.loop(0, count):
            above, top, bottom = (chunk.let(start + length * greatest(index + n, 0) // count, 0) for n in (-1, 0, 1))
            olds, spans = _spans(stages, above, top, chunk.let), _spans(stages, top, bottom, chunk.let)
            fresh = [top]
            for stage, reader, buffer, old, new in reversed(list(zip(stages, stages[1:], buffers, olds, spans))):
                fresh.insert(0, _slide(chunk, stage, reader, buffer, old, new, fresh[0]))
            for stage, first, (_, end) in zip(stages[:-1], fresh, spans):
                for rows in chunk.stretch(first, end):
                    stage.emit(chunk, *rows)
            for rows in chunk.stretch(top, bottom, at_least=1):
                stages[-1].emit(chunk, *rows)

    layers = tuple(layer for operation in chain for layer in operation.layers)
    name = "bands of " + ", ".join(operation.kernel for operation in chain)
    cycles = sum(each.cycles if isinstance(each.cycles, Dim) else int(each.cycles) for each in chain)
    affordable = int(0.02 * sum(_cycles(chain)) / threads / (_cut_cycles(chain) + _CALL_CYCLES))
    shares = max(min(affordable, _usual(stages)(stages[-1].count) // (8 * threads), 4), 1)
    last = chain[-1]
    return Operation(
        layers, name, stages[-1].count, cycles, emit, shares_per_thread=shares, needed=last.needed, scopes=last.scopes
    )
