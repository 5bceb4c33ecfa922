"""Attention for one query token and the heads that share its keys, as in decoding.

Keys and values stream from memory once, for all those heads. A head's scores are a row, with keys along the lanes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import chain

from armlite_cpu.attention.problem import Layout, Problem
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import floor_power, in_pieces, round_up
from armlite_cpu.ir.shuffles import sum_each
from armlite_cpu.ir.types import F32, I32, U64
from armlite_cpu.ir.values import Pointer, Value, vector

_VALUES_AT_ONCE = 16  # they stay in the first cache while each head goes over them
_TOKENS_AHEAD = 8
_STREAMS = 4
_LINE = 16  # floats in a cache line


class OneQuery:
    """`heads` heads from `first_head` on, which are no more than the form's width. `next_head` has its turn next."""

    def __init__(self, problem: Problem, first_head: Value, heads: Value, query: Value, next_head: Value) -> None:
        self.problem, self.b, self.form, self.lanes = problem, problem.b, problem.form, problem.form.dot.lanes
        self.first_head, self.heads, self.query, self.next_head = first_head, heads, query, next_head
        self.low, high = problem.seen(query, query)
        self.count = high - self.low
        self.padded_count = (self.count + (self.lanes - 1)) & -self.lanes
        together = self.form.heads_at_once
        self._sums_for_each_head = (self.form.dot.registers - together - 1) // together

    def emit(self) -> None:
        shares = self.b.array(F32, self.form.width)
        with self.b.loop(0, self.heads) as head:
            self._scale_query(head)
        self._score()
        with self.b.loop(0, self.heads) as head:
            (shares + head).store(self._exponentiate(self._scores(head)))
            with self.b.loop(0, self.form.value.size, self.lanes) as column:
                (self._row(head) + column).store(self._filled(0))
        self._mix()
        with self.b.loop(0, self.heads) as head:
            self._store(head, (shares + head).load())

    def _row(self, head: Value) -> Pointer:
        """Where a head's query is, and later its result."""
        return self.problem.rows + head * self.form.padded_size

    def _scores(self, head: Value) -> Pointer:
        return self.problem.scores + head * self.padded_count

    def _scale_query(self, head: Value) -> None:
        query = self.problem.query(self.first_head + head) + self.query * self.form.query.pitch

        def piece(column: Index, count: int) -> None:
            (self._row(head) + column).store(self._load(query + column, count) * self.problem.scale())

        in_pieces(self.b, self.form.query.size, self.lanes, piece)

    def _together(self, first: Value) -> list[Value]:
        """The heads of a tile. The last stands in for any that are lacking, and so gets the same result again."""
        return [(first + offset).min(self.heads - 1) for offset in range(self.form.heads_at_once)]

    def _score(self) -> None:
        b, problem, lanes, layout = self.b, self.problem, self.lanes, self.form.key
        key = problem.key(self.first_head) + self.low * layout.pitch
        height = min(floor_power(self._sums_for_each_head), lanes)
        with b.loop(0, self.count, lanes) as top, b.loop(0, self.heads, self.form.heads_at_once) as first:
            heads, tokens = self._together(first), [(top + lane).min(self.count - 1) for lane in range(lanes)]
            rows = [key + token * layout.pitch for token in tokens]
            present = b.constant(I32.times(lanes), range(lanes)) < (self.count - top).min(lanes).to(I32)
            ahead = self._prefetcher(top, rows[0], layout, problem.value(self.first_head), self.form.value)
            tiles = [self._products(heads, rows[at : at + height], ahead) for at in range(0, lanes, height)]
            for head, parts in zip(heads, zip(*tiles)):
                scores = problem.masked(sum_each(parts, height), partial(self._entries, head, tokens))
                (self._scores(head) + top).store(present.select(scores, -math.inf))

    def _products(self, heads: Sequence[Value], keys: Sequence[Pointer], ahead: _Prefetcher) -> list[Value]:
        """For each head, its products with the keys, summed as far as `sum_each` takes so few."""
        sums = [[self.b.variable(self._filled(0)) for _ in keys] for _ in heads]

        def line(column: Index, count: int) -> None:
            for offset in range(0, count, self.lanes):
                factors = [(self._row(head) + column + offset).load(self.lanes) for head in heads]
                for key, totals in zip(keys, zip(*sums)):
                    ahead.at(offset)
                    values = self._load(key + column + offset, min(count - offset, self.lanes))
                    for total, factor in zip(totals, factors):
                        total.value = values.mul_add(factor, total.value)

        in_pieces(self.b, self.form.key.size, _LINE, line)
        return [sum_each([total.value for total in totals]) for totals in sums]

    def _entries(self, head: Value, tokens: Sequence[Value], number: int) -> Value:
        mask = self.problem.masks[number]
        own = mask.at(self.problem.item, self.first_head + head, self.query) + self.low * mask.key_stride
        entries = self.b.variable((own + tokens[0] * mask.key_stride).load(self.lanes))
        with self.b.when(mask.key_stride.differs(1)):
            entries.value = vector([(own + token * mask.key_stride).load() for token in tokens])
        return entries.value

    def _exponentiate(self, scores: Pointer) -> Value:
        """Turn a row of scores into weights, and give what they must be multiplied by to sum to 1."""
        b, lanes = self.b, self.lanes
        greatest, total = b.variable(self._filled(-math.inf)), b.variable(self._filled(0))
        with b.loop(0, self.count, lanes) as at:
            greatest.value = greatest.value.max((scores + at).load(lanes))
        peak = self.problem.peak(greatest.value.fold(Value.max))
        with b.loop(0, self.count, lanes) as at:
            weights = self.problem.weights((scores + at).load(lanes) - peak)
            (scores + at).store(weights)
            total.value += weights
        share = self.problem.share(total.value.fold(operator.add), scores, self.count)
        return self.problem.keys.equals(0).select(0.0, share)  # a sum of nothing, and not 0 / 0

    def _mix(self) -> None:
        b, lanes, layout = self.b, self.lanes, self.form.value
        value = self.problem.value(self.first_head) + self.low * layout.pitch
        with b.loop(0, self.count, _VALUES_AT_ONCE) as top, b.loop(0, self.heads, self.form.heads_at_once) as first:
            heads, next_keys = self._together(first), self.problem.key(self.next_head)
            ahead = self._prefetcher(top, value + top * layout.pitch, layout, next_keys, self.form.key)

            def piece(column: Index, count: int) -> None:
                offsets = range(0, count, lanes)
                places = [[self._row(head) + column + offset for head in heads] for offset in offsets]
                sums = [[b.variable(place.load(lanes)) for place in each] for each in places]
                with b.loop(top, (top + _VALUES_AT_ONCE).min(self.count)) as token:
                    row = value + token * layout.pitch + column
                    weights = [(self._scores(head) + token).broadcast(lanes) for head in heads]
                    for offset, totals in zip(offsets, sums):
                        ahead.at(offset)
                        values = self.problem.wide((row + offset).load(lanes))
                        for total, weight in zip(totals, weights):
                            total.value = values.mul_add(weight, total.value)
                for place, total in zip(chain(*places), chain(*sums)):
                    place.store(total.value)

            in_pieces(b, round_up(layout.size, lanes), floor_power(self._sums_for_each_head) * lanes, piece)

    def _store(self, head: Value, share: Value) -> None:
        output = self.problem.output(self.first_head + head) + self.query * self.form.output.pitch

        def piece(column: Index, count: int) -> None:
            (output + column).store(((self._row(head) + column).load(self.lanes) * share).to(output.type), count)

        in_pieces(self.b, self.form.value.size, self.lanes, piece)

    def _prefetcher(self, top: Value, row: Pointer, layout: Layout, later: Pointer, its: Layout) -> _Prefetcher:
        """For a block of tokens from `top` on, whose first is at `row`. `later` is what the next stage reads."""
        part = (self.count + (_STREAMS - 1)) // _STREAMS * its.pitch
        return _Prefetcher(self.b, row, layout, later + (self.low + top // _STREAMS) * its.pitch, its, part)

    def _load(self, source: Pointer, count: int) -> Value:
        """A vector with zeros after `count` lanes, as what follows in memory may be NaN."""
        values = self.problem.wide(source.load(self.lanes))
        if count == self.lanes:
            return values
        return values.shuffle([lane if lane < count else self.lanes for lane in range(self.lanes)], self._filled(0))

    def _filled(self, number: float) -> Value:
        return self.b.constant(F32.times(self.lanes), number)


class _Prefetcher:
    """Asks for lines whenever one is read. In a burst, the core would wait for them with nothing to do.

    One is a few tokens on. The other is of the next stage: the values while keys are read, and then the next keys.
    Those come in parts that take turns, as a core reads several streams faster than it does one.
    """

    def __init__(self, b: Builder, row: Pointer, layout: Layout, later: Pointer, its: Layout, part: Value) -> None:
        self._row, self._layout, self._later, self._its, self._part = row, layout, later, its, part
        self._done = b.variable(b.constant(U64, 0))

    def at(self, offset: int) -> None:
        """Call this for each vector that is read, with its offset in a piece of a row."""
        if offset % _LINE:
            return
        size, done = round_up(self._layout.size, _LINE), self._done.value
        token, column = done // size, done % size
        (self._row + (token + _TOKENS_AHEAD) * self._layout.pitch + column).prefetch(first_level=True)
        (self._later + token % _STREAMS * self._part + token // _STREAMS * self._its.pitch + column).prefetch()
        self._done.value = done + _LINE
