"""Rearranging the lanes of several vectors."""

from __future__ import annotations

from collections.abc import Sequence

from armlite_cpu.ir.values import Pointer, Value, join

SEGMENT_BYTES = 16
"""Shuffles are cheapest while they stay within stretches of this size."""


def pick(sources: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """A vector from pairs of a source's position and a lane in it. The sources have one type."""
    used = list(dict.fromkeys(source for source, _ in picks))
    lanes = sources[0].type.lanes
    if len(used) <= 2:
        order = [lane + lanes * used.index(source) for source, lane in picks]
        return sources[used[0]].shuffle(order, sources[used[1]] if len(used) == 2 else None)
    result = sources[used[0]].shuffle(lane if source == used[0] else None for source, lane in picks)
    for position in used[1:]:
        placed = sources[position].shuffle(lane if source == position else None for source, lane in picks)
        blend = [index + len(picks) * (source == position) for index, (source, _) in enumerate(picks)]
        result = result.shuffle(blend, placed)
    return result


def interleave(rows: Sequence[Value], segment: int) -> list[Value]:
    """Within each `segment` lanes, the first lane of every row, then the second, and so on through the results.

    The number of rows is a power of two.
    """
    lanes, half = rows[0].type.lanes, len(rows) // 2
    low = [at + lane // 2 + lane % 2 * lanes for at in range(0, lanes, segment) for lane in range(segment)]
    orders = low, [lane + segment // 2 for lane in low]
    for _ in range(half.bit_length()):
        rows = [a.shuffle(order, b) for a, b in zip(rows[:half], rows[half:]) for order in orders]
    return list(rows)


def load_columns(rows: Sequence[Pointer], count: int) -> list[Value]:
    """The first `count` elements of each row, as a vector for each column. Both numbers are powers of two."""
    if len(rows) == 1:
        return [(rows[0] + column).load() for column in range(count)]
    if count == 1:
        return [join([row.load() for row in rows])]
    if len(rows) >= count:
        return interleave([join([row.load(count) for row in rows[first::count]]) for first in range(count)], count)
    mixed = interleave([row.load(count) for row in rows], count)
    return [vector.part(at, len(rows)) for vector in mixed for at in range(0, count, len(rows))]


def sum_each(vectors: Sequence[Value], run: int = 1) -> Value:
    """Of as many vectors as lanes, lane `n` is the sum of the lanes of vector `n`.

    That can go in two stages: for each `run` of the vectors, and then for those results.
    """
    lanes = vectors[0].type.lanes
    while len(vectors) > 1:
        # Of every two neighbouring runs of lanes, the first gets their sum in `a`, and the second their sum in `b`.
        kept = [lane + (lanes if lane & run else 0) for lane in range(lanes)]
        crossed = [index ^ run for index in kept]
        vectors = [a.shuffle(kept, b) + a.shuffle(crossed, b) for a, b in zip(vectors[::2], vectors[1::2])]
        run *= 2
    return vectors[0]
