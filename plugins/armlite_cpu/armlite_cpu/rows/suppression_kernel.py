"""Kernels that hold a contest of boxes for each item, and write its picks.

Their arguments start with the `Round`, the first and the end item, the boxes, the scores, the thresholds, and the
states of all the contests.
"""

from __future__ import annotations

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32, I32, I64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.rounds import Round
from armlite_cpu.rows.contest import Box, Contest, ContestCode, Entrants
from armlite_cpu.targets.base import Target


class SuppressBoxes(Kernel, frozen=True):
    """An item is a row of scores, and `classes` of them share boxes `[count, 4]`. It writes indices and scores."""

    contest: Contest
    classes: int
    gives_scores: bool
    counted: bool
    """Then indices are not padded, and a last argument takes the int64 number of each item's."""

    def emit(self, b: Builder, target: Target) -> None:
        round, first, end = Round(b), b.integer(), b.integer()
        boxes, scores, thresholds, states, indices, kept = map(b.pointer, (F32, F32, F32, F32, I32, F32))
        count, limit = self.contest.count, self.contest.limit
        counts = b.pointer(I64) if self.counted else None
        with b.loop(first, end) as item:
            boxes += item // self.classes * (4 * count)
            indices, kept = indices + item * limit, kept + item * limit
            with b.when(round.is_first):
                if not self.counted:
                    _clear(b, indices, limit, -1)
                if self.gives_scores:
                    _clear(b, kept, limit)

            def box(at: Value) -> Box:
                y, x, other_y, other_x = ((boxes + at * 4 + side).load() for side in range(4))
                # A NaN shows on one side or the other, so that its box has no area.
                return [y.min(other_y), x.min(other_x), other_y.max(y), other_x.max(x)]

            def record(rank: Value, _: Value, position: Value, score: Value) -> None:
                (indices + rank).store(position.to(I32))
                if self.gives_scores:
                    (kept + rank).store(score)

            entrants = Entrants(box, scores + item * count, thresholds)
            picked = ContestCode(b, self.contest, entrants, states + item * sum(self.contest.parts)).run(round, record)
            if counts is not None:
                (counts + item).store(picked)


class PickDetections(Kernel, frozen=True):
    """An item is a picture, with boxes `[4, count]`. Its own arguments are the stored scores and the four outputs.

    With one row, the class of a pick is looked up in the stored scores, whose last `classes` columns count.
    """

    contest: Contest
    stored: Type
    columns: int
    classes: int
    places: int
    """In each picture's outputs."""

    def emit(self, b: Builder, target: Target) -> None:
        round, first, end = Round(b), b.integer(), b.integer()
        boxes, scores, thresholds, states, stored = map(b.pointer, (F32, F32, F32, F32, self.stored))
        corners, kinds, kept, counts = (b.pointer(F32) for _ in range(4))
        count, rows = self.contest.count, self.contest.rows
        with b.loop(first, end) as picture:
            boxes, start = boxes + picture * (4 * count), picture * self.places
            with b.when(round.is_first):
                for output, width in (corners, 4), (kinds, 1), (kept, 1):
                    _clear(b, output + start * width, self.places * width)

            def box(at: Value) -> Box:
                return [(boxes + side * count + at).load() for side in range(4)]

            def record(rank: Value, row: Value, position: Value, score: Value) -> None:
                if rows == 1:
                    own = stored + (picture * count + position) * self.columns + (self.columns - self.classes)
                    row = _first_greatest(b, own, self.classes)
                for side, value in enumerate(box(position)):
                    (corners + (start + rank) * 4 + side).store(value)
                (kinds + start + rank).store(row.to(F32))
                (kept + start + rank).store(score)

            entrants = Entrants(box, scores + picture * (rows * count), thresholds)
            contest = ContestCode(b, self.contest, entrants, states + picture * sum(self.contest.parts))
            (counts + picture).store(contest.run(round, record).to(F32))


def _first_greatest(b: Builder, values: Pointer, count: int) -> Value:
    found = b.variable(0)
    with b.loop(1, count) as at:
        found.value = ((values + at).load() > (values + found.value).load()).select(at, found.value)
    return found.value


def _clear(b: Builder, output: Pointer, count: int, value: int = 0) -> None:
    in_pieces(b, count, 16, lambda at, length: (output + at).store(b.constant(output.type.times(length), value)))
