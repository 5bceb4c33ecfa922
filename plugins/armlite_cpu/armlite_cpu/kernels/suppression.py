"""Non-maximum suppression. Each pick sweeps all the boxes once, so the time does not depend on the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from armlite_cpu.ir import functions
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, I32, I64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel, round_up
from armlite_cpu.targets.base import Target

Judge = Callable[[Value, Value, Value], tuple[Value, Value]]
"""From a position, the indices there and their scores: which of the boxes stay, and their new scores."""


@dataclass(frozen=True)
class Contest:
    """Boxes `[4, count]` compete within each of several rows of scores. A box that is out scores minus infinity.

    `thresholds` points at the score to exceed and the overlap not to exceed. If it is `soft`, a third number follows:
    each pick multiplies the other scores by `exp(number * overlap**2)`.
    """

    count: int
    rows: int
    lanes: int
    soft: bool = False

    @property
    def pitch(self) -> int:
        return round_up(self.count, self.lanes)

    @property
    def work_bytes(self) -> int:
        return 4 * self.rows * (self.pitch + 3)

    def run(
        self,
        b: Builder,
        places: tuple[Pointer, Pointer, Pointer, Pointer],
        limits: tuple[Value, Value],
        record: Callable[[Value, Value, Value, Value], None],
    ) -> Value:
        """Call `record(rank, row, box, score)` for each pick, best first, and give their number.

        `places` has the boxes, the scores, the thresholds and the work memory; `limits` is in all and for each row.
        """
        (boxes, scores, thresholds, work), (limit, row_limit) = places, limits
        bests = work + self.rows * self.pitch
        leaders, tallies = (bests + self.rows).cast(I32), (bests + 2 * self.rows).cast(I32)

        def sweep(row: Value, source: Pointer, judge: Judge) -> None:
            best, leader = self._sweep(b, source, work + row * self.pitch, judge)
            (bests + row).store(best)
            (leaders + row).store(leader)

        with b.loop(0, self.rows) as row:
            sweep(
                row,
                scores + row * self.count,
                lambda _, index, score: ((index < self.count) & (score > thresholds.load()), score),
            )
            (tallies + row).store(0)
        picked = b.variable(0)
        with b.forever() as done:
            row = first_greatest(b, bests, self.rows)
            score, box = (bests + row).load(), (leaders + row).load()
            b.leave(done, (picked.value >= limit) | score.equals(-math.inf))
            record(picked.value, row, box.to(I64), score)
            picked.value, tally = picked.value + 1, (tallies + row).load() + 1
            (tallies + row).store(tally)
            corners = [(boxes + side * self.count + box).broadcast(self.lanes) for side in range(4)]

            def judge(at: Value, index: Value, old: Value) -> tuple[Value, Value]:
                overlap = _overlap(corners, [(boxes + side * self.count + at).load(self.lanes) for side in range(4)])
                stays = ~(overlap > (thresholds + 1).load()) & index.differs(box)
                if not self.soft:
                    return stays, old
                new = old * functions.exp_of_negative(overlap * (thresholds + 2).load() * overlap)
                return stays & (new > thresholds.load()), new

            sweep(row, work + row * self.pitch, judge)
            with b.when(tally.to(I64) >= row_limit):
                (bests + row).store(-math.inf)
        return picked.value

    def _sweep(self, b: Builder, source: Pointer, output: Pointer, judge: Judge) -> tuple[Value, Value]:
        """Store the scores that stay. Gives the greatest and its first index."""
        best = b.variable(b.constant(F32.times(self.lanes), -math.inf))
        leader = b.variable(b.constant(I32.times(self.lanes), 0))
        with b.loop(0, self.pitch, self.lanes) as at:
            index = b.constant(I32.times(self.lanes), range(self.lanes)) + at.to(I32)
            score = (source + at).load(self.lanes)
            stays, score = judge(at, index, score)
            score = stays.select(score, -math.inf)
            (output + at).store(score)
            leader.value = (score > best.value).select(index, leader.value)
            best.value = best.value.max(score)
        greatest = best.value.fold(Value.max)
        return greatest, best.value.equals(greatest).select(leader.value, self.count).fold(Value.min)


def first_greatest(b: Builder, values: Pointer, count: int) -> Value:
    found = b.variable(0)
    with b.loop(1, count) as at:
        found.value = ((values + at).load() > (values + found.value).load()).select(at, found.value)
    return found.value


def _overlap(box: list[Value], others: list[Value]) -> Value:
    area, areas = ((corners[2] - corners[0]) * (corners[3] - corners[1]) for corners in (box, others))
    height, width = ((box[axis + 2].min(others[axis + 2]) - box[axis].max(others[axis])).max(0.0) for axis in (0, 1))
    shared = height * width
    return ((area > 0.0) & (areas > 0.0)).select(shared / (area + areas - shared), 0.0)


def _clear(b: Builder, output: Pointer, count: Value, value: int = 0) -> None:
    with b.loop(0, count) as at:
        (output + at).store(value)


@dataclass(frozen=True)
class SuppressBoxes(Kernel):
    """Rows of scores are independent. The arguments are the first and the end row, the rows that share boxes, the
    limit, the contest's four places, and the indices and scores to write."""

    contest: Contest

    def emit(self, b: Builder, target: Target) -> None:
        first, end, classes, limit = (b.integer() for _ in range(4))
        boxes, scores, thresholds, work, indices, kept = map(b.pointer, (F32, F32, F32, F32, I32, F32))
        count = self.contest.count
        with b.loop(first, end) as item:
            indices, kept = indices + item * limit, kept + item * limit
            _clear(b, indices, limit, -1)
            _clear(b, kept, limit)

            def record(rank: Value, _: Value, box: Value, score: Value) -> None:
                (indices + rank).store(box.to(I32))
                (kept + rank).store(score)

            places = boxes + item // classes * (4 * count), scores + item * count, thresholds, work
            self.contest.run(b, places, (limit, limit), record)


@dataclass(frozen=True)
class PickDetections(Kernel):
    """With one row, the class of a pick is looked up in the stored scores, whose last `classes` columns count.

    The arguments are the first and the end picture, the two limits, the places in each output, the contest's four
    places, the stored scores, and the four outputs.
    """

    contest: Contest
    stored: Type
    columns: int
    classes: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, limit, row_limit, size = (b.integer() for _ in range(5))
        boxes, scores, thresholds, work, stored = map(b.pointer, (F32, F32, F32, F32, self.stored))
        corners, kinds, kept, counts = (b.pointer(F32) for _ in range(4))
        count, rows = self.contest.count, self.contest.rows
        with b.loop(first, end) as picture:
            boxes, start = boxes + picture * (4 * count), picture * size
            for output, width in (corners, 4), (kinds, 1), (kept, 1):
                _clear(b, output + start * width, size * width)

            def record(rank: Value, row: Value, box: Value, score: Value) -> None:
                if rows == 1:
                    own = stored + (picture * count + box) * self.columns + (self.columns - self.classes)
                    row = first_greatest(b, own, self.classes)
                for side in range(4):
                    (corners + (start + rank) * 4 + side).store((boxes + side * count + box).load())
                (kinds + start + rank).store(row.to(F32))
                (kept + start + rank).store(score)

            places = boxes, scores + picture * (rows * count), thresholds, work
            (counts + picture).store(self.contest.run(b, places, (limit, row_limit), record).to(F32))
