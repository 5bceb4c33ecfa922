"""Attention for one head and two vectors of queries.

Queries lie along the lanes. The softmax then runs down columns, and keys and values are read where they are.
Both products may be in half precision. Scores, the softmax and sums over many keys are always float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, cycle

from armlite_cpu.attention.problem import HALVINGS, Form, Problem
from armlite_cpu.gemm.product_kernel import multiply_tile
from armlite_cpu.ir.builder import Index, Variable
from armlite_cpu.ir.kernel import ceil_div, in_pieces
from armlite_cpu.ir.shuffles import load_columns
from armlite_cpu.ir.types import F16, F32, I32, Type
from armlite_cpu.ir.values import Pointer, Value, join

_TURN = 4  # columns that are turned into rows at a time
_KEYS_AT_ONCE = 48
_HALF_KEYS = 64  # a sum in half precision has no more terms, and its weights are smaller by as much
_FEW_KEYS = 256  # these stay in cache without any help
_COLUMNS_BY_LANE = 8
_LINE_BYTES = 64


def least_keys(form: Form) -> int:
    """The height of a tile of scores."""
    return min(form.block_dot.max_rows(2), 8)


class ManyQueries:
    """The queries from `start` to `end`, on the keys from `low` to `high`, which are `least_keys` or more."""

    def __init__(self, problem: Problem, head: Value, start: Value, end: Value, low: Value, high: Value) -> None:
        self.problem, self.b, self.form = problem, problem.b, problem.form
        self.head, self.start, self.end, self.low, self.count = head, start, end, low, high - low
        self.dot, self.width = self.form.block_dot, self.form.width
        self.lanes, self.is_half = self.dot.lanes, self.dot.sums == F16
        self.queries, self.weights = problem.rows.cast(self.dot.weight), problem.scores.cast(self.dot.weight)

    def emit(self) -> None:
        self._turn_queries()
        self._mix(self._exponentiate(self._score()))
        self._store()

    def _turn_queries(self) -> None:
        b, lanes, layout = self.b, self.lanes, self.form.query
        query, scale = self.problem.query(self.head), self.problem.scale()
        with b.loop(0, self.width, lanes) as lane:
            rows = [query + (self.start + lane + row).min(self.end - 1) * layout.pitch for row in range(lanes)]
            with b.loop(0, layout.size, _TURN) as column:
                own = self.queries + column * self.width + lane
                for index, values in enumerate(load_columns([row + column for row in rows], _TURN)):
                    (own + index * self.width).store((values.to(F32) * scale).to(own.type))

    def _score(self) -> Value:
        """Fill in the scores, and give each query's greatest."""
        b, problem, layout, height = self.b, self.problem, self.form.key, least_keys(self.form)
        key, pitch = problem.as_factors(problem.key(self.head) + self.low * layout.pitch, layout, self.count)
        peaks = self._variables(F32, -math.inf)
        zeros = [b.constant(self.dot.sums.times(self.lanes), 0)] * len(peaks)
        with b.loop(0, self.count, height) as tile_start:
            top = tile_start.min(self.count - height)
            corner, own = key + top * pitch, problem.scores + top * self.width
            rows = [corner + row * pitch for row in range(height)]
            with b.when(self.count > _FEW_KEYS):
                for later in (row + 2 * height * pitch for row in rows):
                    for line in range(0, layout.size, _LINE_BYTES // key.type.itemsize):
                        (later + line).prefetch()
            tile = multiply_tile(b, self.dot, [zeros] * height, rows, self.queries, layout.size)
            for row, products in enumerate(tile):
                for index, (product, peak) in enumerate(zip(products, peaks)):
                    score = self._masked(product.to(F32), self.low + top + row, index * self.lanes)
                    (own + (row * self.width + index * self.lanes)).store(score)
                    peak.value = peak.value.max(score)
        return join([peak.value for peak in peaks])

    def _masked(self, products: Value, key: Value, first_lane: int) -> Value:
        problem = self.problem

        def entries(number: int) -> Value:
            mask = problem.masks[number]
            own = mask.at(problem.item, self.head, self.start) + key * mask.key_stride
            return (own + first_lane).load(self.lanes) if mask.form.by_query else own.broadcast(self.lanes)

        scores = problem.masked(products, entries)
        if not self.form.has_reach:
            return scores
        steps = self.b.constant(I32.times(self.lanes), range(first_lane, first_lane + self.lanes))
        into_reach = (key - problem.position(self.start) + problem.before).to(I32) - steps
        return into_reach.within((problem.before + problem.after + 1).to(I32)).select(scores, -math.inf)

    def _exponentiate(self, greatest: Value) -> list[Value]:
        """Turn scores into weights, and give what each query's must be multiplied by to sum to 1."""
        b, scores, peak = self.b, self.problem.scores, self.problem.peak(greatest)
        total = b.variable(peak.like(0.0))
        # Four vectors at once hide the latency.
        together, halvings = (1, int(math.log2(_HALF_KEYS))) if self.is_half else (2, HALVINGS)
        whole = self.count & -together
        for start, stop, rows in ((0, whole, together), (whole, self.count, 1))[:together]:
            with b.loop(start, stop, rows) as row:
                below = (scores + row * self.width).load(rows * self.width) - join([peak] * rows)
                weights = self.problem.weights(below, halvings)
                (self.weights + row * self.width).store(weights.to(self.weights.type))
                total.value = sum((weights.part(at * self.width, self.width) for at in range(rows)), total.value)
        shares = self.problem.share(total.value, self.weights, self.count * self.width)
        return [shares.part(at, self.lanes) for at in range(0, self.width, self.lanes)]

    def _mix(self, shares: list[Value]) -> None:
        """In blocks of keys, whose weights and values stay in the first cache while each tile of columns is summed."""
        b, problem, layout, size = self.b, self.problem, self.form.value, self.form.value.size
        values = problem.as_factors(problem.value(self.head) + self.low * layout.pitch, layout, self.count)
        height = _COLUMNS_BY_LANE if self.form.by_lane else ceil_div(size, ceil_div(size, self.dot.max_rows(2)))
        block = _HALF_KEYS if self.is_half else (self.count > _FEW_KEYS).select(_KEYS_AT_ONCE, self.count)
        with b.loop(0, self.count, block) as top:
            end = (top + block).min(self.count)
            factors = [end.equals(self.count).select(share, 1.0) for share in shares]
            in_pieces(b, size, height, partial(self._mix_tile, *values, top, end, factors))

    def _mix_tile(
        self, values: Pointer, pitch: int, top: Value, end: Value, factors: list[Value], column: Index, height: int
    ) -> None:
        b, lanes, value, starts = self.b, self.lanes, values + column, range(0, self.width, self.lanes)
        sums = [self._variables(self.dot.sums, 0) for _ in range(height)]
        with b.loop(top, end) as row:
            own = value + row * pitch
            (own + (_KEYS_AT_ONCE * pitch + height - 1)).prefetch()
            weights = [(self.weights + row * self.width + at).load(lanes) for at in starts]
            for spread, totals in zip(self._spread(own, height), sums):
                for total, weight in zip(totals, weights):
                    total.value = spread.mul_add(weight, total.value)
        mixed = self.problem.rows + column * self.width
        places = [mixed + (offset * self.width + at) for offset in range(height) for at in starts]
        for is_later in b.cases(top.min(1), (0, 1)):
            for place, total, factor in zip(places, chain(*sums), cycle(factors)):
                wide = total.value.to(F32)
                place.store((wide + place.load(lanes) if is_later else wide) * factor)

    def _spread(self, values: Pointer, count: int) -> Iterator[Value]:
        """Each of them in every lane."""
        step = self.lanes if self.form.by_lane else 1
        for first in range(0, count, step):
            loaded = (values + first).load(min(step, count - first))
            yield from (loaded.lane(lane).splat(self.lanes) for lane in range(loaded.type.lanes))

    def _store(self) -> None:
        b, lanes, layout, output = self.b, self.form.dot.lanes, self.form.output, self.problem.output(self.head)
        with b.loop(0, self.end - self.start, _TURN) as lane:

            def block(column: Index, count: int) -> None:
                own = self.problem.rows + column * self.width + lane
                rows = load_columns([own + index * self.width for index in range(lanes)], _TURN)
                # Queries past the end land on the last one, before its own result does.
                for row in reversed(range(_TURN)):
                    at = (self.start + lane + row).min(self.end - 1) * layout.pitch
                    (output + at + column).store(rows[row].to(output.type), count)

            in_pieces(b, layout.size, lanes, block)

    def _variables(self, type: Type, initial: float) -> list[Variable]:
        return [self.b.variable(self.b.constant(type.times(self.lanes), initial)) for _ in range(2)]
