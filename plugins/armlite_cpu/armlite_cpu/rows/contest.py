"""The contest of boxes that non-maximum suppression comes down to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from armlite.sizes import least
from armlite_cpu.ir import functions
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import in_pieces, round_up
from armlite_cpu.ir.types import F32, FLAG, I32, I64, U32, U64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.rounds import Round
from armlite_cpu.rows.tournament import Tournament

_PICK_PLANES = 5
"""Four sides and the row."""
_TURN_CYCLES = 70
_OVERLAP_CYCLES = 10
_DECAY_CYCLES = 40

Box = list[Value]
"""Top, left, bottom and right, of one box or of a box in each lane."""


class Contest(Struct, frozen=True):
    """`count` boxes compete within each of `rows` of scores, for `limit` places in all and `row_limit` in each row.

    The scores above the threshold enter. Each turn takes out the best that is left, and picks its box unless that
    overlaps an earlier pick from its row. If it is `soft`, there is one row, and a pick changes all the other scores.
    """

    count: int
    rows: int
    limit: int
    row_limit: int
    lanes: int
    soft: bool = False

    @property
    def pitch(self) -> int:
        return round_up(self.rows * self.count, self.lanes)

    @property
    def most_picks(self) -> int:
        return least(self.limit, self.rows * self.count)

    @property
    def pick_pitch(self) -> int:
        """A soft contest needs no picks, and keeps the sides of all the boxes in their place."""
        return self.pitch if self.soft else round_up(self.most_picks, self.lanes)

    @property
    def parts(self) -> tuple[int, ...]:
        """The four-byte words in each part of the state: totals, tallies, picks, scores, positions and the tree."""
        picks, tree = _PICK_PLANES * self.pick_pitch, 4 * self.pitch + 2 * self.lanes
        return 16, round_up(self.rows, self.lanes), picks, self.pitch, self.pitch, tree

    @property
    def state_bytes(self) -> int:
        return 4 * sum(self.parts)

    @property
    def turns(self) -> int:
        return self.most_picks + 1 if self.soft else self.rows * self.count + 1

    def turn_cycles(self, picks: int) -> int:
        return _TURN_CYCLES + (_DECAY_CYCLES * self.pitch if self.soft else _OVERLAP_CYCLES * picks) // self.lanes


class Entrants(NamedTuple):
    """Nothing is read past their ends."""

    box: Callable[[Value], Box]
    scores: Pointer
    thresholds: Pointer
    """The score to exceed, the overlap not to exceed, and what a soft pick's `exp(number * overlap**2)` takes."""


class ContestCode:
    """One contest within a kernel that is being built."""

    def __init__(self, b: Builder, contest: Contest, entrants: Entrants, state: Pointer) -> None:
        self._b, self._contest, self._entrants, self._lanes = b, contest, entrants, contest.lanes
        places = [state + sum(contest.parts[:part]) for part in range(len(contest.parts))]
        counts, self._tallies, self._picks, self._scores, self._positions, self._tree = (
            place.cast(type) for place, type in zip(places, (I64, I32, F32, F32, U32, I64))
        )
        self._entered, self._picked, self._winner = counts, counts + 1, counts + 2
        self._least_score, self._most_overlap, self._decay = ((entrants.thresholds + at).load() for at in range(3))
        self._numbers = b.constant(I32.times(self._lanes), range(self._lanes))

    def run(self, round: Round, record: Callable[[Value, Value, Value, Value], None]) -> Value:
        """Call `record(rank, row, box, score)` for this round's picks, best first. Gives the number so far."""
        b, contest = self._b, self._contest
        with b.when(round.is_first):
            self._enter()
        tournament = Tournament(b, self._tree, self._entered.load(), self._lanes)
        picked, winner, spent = b.variable(self._picked.load()), b.variable(self._winner.load()), b.variable(0)
        with b.forever() as done:
            b.leave(done, (picked.value >= contest.limit) | tournament.is_out(winner.value))
            round.repeat_if(is_late := spent.value >= round.budget)
            b.leave(done, is_late)
            spent.value += picked.value * _OVERLAP_CYCLES // self._lanes + contest.turn_cycles(0)
            place = tournament.place(winner.value)
            score, position = (self._scores + place).load(), (self._positions + place).load().to(I64)
            row, position = b.unravel(position, [contest.count]) if contest.rows != 1 else (b.index(0), position)
            box = self._entrants.box(position)
            winner.value = self._soften(tournament, place, box) if contest.soft else tournament.take_out(winner.value)
            with b.when(b.constant(FLAG, 1) if contest.soft else self._is_clear(box, row, picked.value)):
                record(picked.value, row, position, score)
                if not contest.soft:
                    self._pick(box, row, picked.value)
                picked.value += 1
        self._picked.store(picked.value)
        self._winner.store(winner.value)
        return picked.value

    def _enter(self) -> None:
        b, contest, count = self._b, self._contest, self._gather()
        with b.loop(0, contest.rows) as row:
            (self._tallies + row).store(0)
        if contest.soft:
            with b.loop(0, count) as at:
                for plane, side in zip(self._planes(at), self._entrants.box((self._positions + at).load().to(I64))):
                    plane.store(side)
        tournament = Tournament(b, self._tree, count, self._lanes)
        with b.loop(0, count, self._lanes) as at:
            tournament.enter(at, (self._scores + at).load(self._lanes))
        self._entered.store(count)
        self._picked.store(0)
        self._winner.store(tournament.play())

    def _gather(self) -> Value:
        """List the scores above the threshold, with their positions. Gives how many they are."""
        b, given, count = self._b, self._entrants.scores, self._b.variable(0)

        def gather(start: Index, length: int) -> None:
            are_above = (given + start).load(length) > self._least_score
            with b.when(are_above.any()):
                left = b.variable(are_above.bitcast(Type("u", length)).to(U64))
                with b.forever() as done:
                    position = b.call("llvm.cttz.i64", I64, left.value, b.constant(FLAG, 1)) + start
                    (self._scores + count.value).store((given + position).load())
                    (self._positions + count.value).store(position.to(U32))
                    count.value += 1
                    left.value &= left.value - 1
                    b.leave(done, left.value.equals(0))

        in_pieces(b, self._contest.rows * self._contest.count, min(8 * self._lanes, 64), gather)
        return count.value

    def _soften(self, tournament: Tournament, place: Value, box: Box) -> Value:
        """Lower each score by its overlap with a pick, and give the next winner. One that is out is NaN."""
        (self._scores + place).store(math.nan)
        with self._b.loop(0, self._entered.load(), self._lanes) as at:
            overlap = _overlap(box, [side.load(self._lanes) for side in self._planes(at)[:4]])
            scores = (self._scores + at).load(self._lanes) * functions.exp_of_negative(overlap * self._decay * overlap)
            stays = (scores > self._least_score) & ~(overlap > self._most_overlap)
            (self._scores + at).store(stays.select(scores, math.nan))
            tournament.enter(at, scores, stays)
        return tournament.play()

    def _is_clear(self, box: Box, row: Value, picked: Value) -> Value:
        """Whether its row has room for it, and no pick so far rules the box out."""
        b, contest, lanes = self._b, self._contest, self._lanes
        at, has_room = b.variable(0), (self._tallies + row).load().to(I64) < contest.row_limit
        with b.forever() as known:
            b.leave(known, (at.value >= picked) | ~has_room)
            *sides, rows = self._planes(at.value)
            overlaps = _overlap(box, [side.load(lanes) for side in sides]) > self._most_overlap
            if contest.rows != 1:
                overlaps &= rows.cast(I32).load(lanes).equals(row.to(I32))
            b.leave(known, (overlaps & (self._numbers < (picked - at.value).to(I32))).any())
            at.value += lanes
        return (at.value >= picked) & has_room

    def _pick(self, box: Box, row: Value, rank: Value) -> None:
        for plane, value in zip(self._planes(rank), (*box, row.to(I32).bitcast(F32))):
            plane.store(value)
        (self._tallies + row).store((self._tallies + row).load() + 1)

    def _planes(self, at: Value) -> list[Pointer]:
        return [self._picks + plane * self._contest.pick_pitch + at for plane in range(_PICK_PLANES)]


def _overlap(box: Box, others: Box) -> Value:
    area, areas = ((sides[2] - sides[0]) * (sides[3] - sides[1]) for sides in (box, others))
    height, width = ((box[axis + 2].min(others[axis + 2]) - box[axis].max(others[axis])).max(0.0) for axis in (0, 1))
    shared = height * width
    return ((area > 0.0) & (areas > 0.0)).select(shared / (area + areas - shared), 0.0)
