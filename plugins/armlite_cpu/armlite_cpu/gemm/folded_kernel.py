"""The matrix product on a `FoldedDot`.

That adds inputs to weights, which loses no more digits than a plain sum only if they are of one size. So `folding.py`
brings the weights to about 1, and each row of inputs is brought there as it is staged. All the factors are powers of 2.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

from armlite_cpu.fusion.formula import FormulaCode
from armlite_cpu.gemm.product_kernel import Gemm, Panels, Prefetcher, assign, values_of, variables_for
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import ceil_div, in_pieces, round_up
from armlite_cpu.ir.types import F32, I32, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import FoldedDot, Tile

_REACH = 2.0**80
"""A row is folded if its mean square is within this factor of 1."""
_LONE = 1 - 2.0**-12
"""Nor is it if one lane has this share of the squares: a one-hot row stays exact, and a huge value where it belongs."""
_FAINT = 2.0**-16
"""Nor if most lanes, zeros aside, have under this share: a few huge values would drown them, even at zero weights."""
_PLAIN = -1.0
"""In place of the scale of a row that is not folded."""
_NOTES = 2
"""After each staged row come its scale, and what its sums start from."""


class Tables(NamedTuple):
    """Where each starts, in floats. A true weight is the packed one times its input's and its column's scale."""

    input_scales: int
    column_scales: int
    column_starts: int
    end: int

    @classmethod
    def of(cls, panels: Panels) -> Tables:
        depth, columns = (round_up(size, panels.dot.lanes) for size in (panels.depth, panels.columns))
        return cls(0, depth, depth + columns, depth + 2 * columns)


class FoldedGemm(Gemm, frozen=True):
    """As `Gemm`, with the address of the `Tables` in place of the zero point.

    A row with an infinity, a NaN, a few huge values or a size out of reach is done again by plain products.
    No row sees another.
    """

    requests: int = 1
    """For lines of the next panel, in each step. With few tiles, one would not fetch all of it."""

    @property
    def is_staged(self) -> bool:
        return True

    @property
    def row_stride(self) -> int:
        """An odd number of cache lines, so that a tile's rows fall into different sets."""
        return (ceil_div(self._notes + _NOTES, 16) | 1) * 16

    @property
    def _notes(self) -> int:
        return round_up(self.panels.depth, self.panels.dot.lanes)

    def staging_bytes(self, block: int) -> int:
        return (block + self.rows) * self.row_stride * 4

    def emit(self, b: Builder, target: Target) -> None:
        count, block, first_panel, end_panel = (b.integer() for _ in range(4))
        source, weights, staged, tables = map(b.pointer, (F32, U8, F32, F32))
        code = FormulaCode(b, target, self.formula)
        for first, height in self._blocks(b, count, block):
            given, plain_rows = source + first * self.source_stride, b.variable(0)
            with b.loop(0, height) as row:
                scale = self._stage_row(b, given + row * self.source_stride, tables, staged + row * self.row_stride)
                plain_rows.value += scale.equals(_PLAIN).select(1, 0)
            to_fold = plain_rows.value.equals(height).select(0, height)
            to_redo = plain_rows.value.equals(0).select(0, height)
            for panel, columns in self._panels(b, first_panel, end_panel):
                own = _Panel(self.panels, weights, tables, panel, columns)
                prefetcher = self._prefetcher(b, own.start, height, self.panels.depth // 3 * self.requests)
                for row in self._tiles(b, code, first, to_fold, panel, columns):
                    sums = self._folded_tile(b, staged + row * self.row_stride, own, prefetcher)
                    self._store(b, code, first + row, panel, columns, sums)
                with b.loop(0, to_redo) as row:
                    scale = (staged + row * self.row_stride + self._notes).load()
                    with b.when(scale.equals(_PLAIN)):
                        sums = self._plain_row(b, given + row * self.source_stride, own, tables)
                        self._store(b, code, first + row, panel, columns, sums)

    def _stage_row(self, b: Builder, given: Pointer, input_scales: Pointer, staged: Pointer) -> Value:
        """Gives the row's scale, which is 0 if it is all zeros."""
        depth, lanes, third = self.panels.depth, self.panels.dot.lanes, self.panels.depth // 3
        squares, pairs = (b.variable(b.constant(F32.times(lanes), 0)) for _ in range(2))

        def scaled(at: Index, count: int) -> Value:
            values = (given + at).load(lanes) * (input_scales + at).load(lanes)
            return values if count == lanes else (b.constant(I32.times(lanes), range(lanes)) < count).select(values, 0)

        def measure(at: Index, count: int) -> None:
            parts = [scaled(at + start, min(count - start, lanes)) for start in range(0, count, lanes)]
            for index, part in enumerate(parts):
                (staged + at + index * lanes).store(part)
            total = parts[0] * parts[0]
            for part in parts[1:]:
                total = part.mul_add(part, total)
            squares.value += total

        def pair(at: Index, count: int) -> None:
            pairs.value = scaled(at, count).mul_add(scaled(at + third, count), pairs.value)

        in_pieces(b, depth, 4 * lanes, measure)
        in_pieces(b, third, lanes, pair)
        total = squares.value.fold(operator.add)
        mean_square, is_spread = total * (1 / depth), _is_spread(squares.value, total)
        exponent = ((mean_square.bitcast(I32) >> 24) + 64) << 23  # of the power of 2 that is nearest to the root
        scale, inverse = b.variable(exponent.bitcast(F32)), ((254 << 23) - exponent).bitcast(F32)
        start = b.variable(pairs.value.fold(operator.add) * inverse * -inverse)
        with b.when(~(is_spread & (mean_square > 1 / _REACH) & (mean_square < _REACH))):
            scale.value = self._is_zero(b, given).select(b.constant(F32, 0), _PLAIN)
        with b.loop(0, depth, lanes) as at:
            (staged + at).store((staged + at).load(lanes) * inverse)
        (staged + self._notes).store(scale.value)
        (staged + self._notes + 1).store(start.value)
        return scale.value

    def _is_zero(self, b: Builder, given: Pointer) -> Value:
        bits = b.variable(b.constant(I32, 0))

        def add(at: Index, count: int) -> None:
            values = (given + at).cast(I32).load(count).shuffle(lane % count for lane in range(self.panels.dot.lanes))
            bits.value |= values.fold(operator.or_)

        in_pieces(b, self.panels.depth, self.panels.dot.lanes, add)
        return (bits.value << 1).equals(0)

    def _folded_tile(self, b: Builder, row: Pointer, panel: _Panel, ahead: Prefetcher | None) -> Tile:
        dot, (third, rest) = self.panels.dot, divmod(self.panels.depth, 3)
        assert isinstance(dot, FoldedDot)
        rows, starts = [row + index * self.row_stride for index in range(self.rows)], panel.load(panel.starts)
        sums = variables_for(b, [[own + (each + self._notes + 1).load() for own in starts] for each in rows])
        with b.loop(0, third) as step:
            moved = [each + step for each in rows]
            assign(sums, dot.advance_thirds(values_of(sums), moved, panel.weights + step * panel.width, third))
            if ahead:
                for _ in range(self.requests):
                    ahead.tick()
        moved = [each + 3 * third for each in rows]
        totals = dot.advance(values_of(sums), moved, panel.weights + 3 * third * panel.width, rest)
        finishes = list(zip(panel.load(panel.scales), panel.load(panel.bias)))
        return [
            [
                (total * own).mul_add(dot.load_inputs(each + self._notes), bias)
                for total, (own, bias) in zip(line, finishes)
            ]
            for each, line in zip(rows, totals)
        ]

    def _plain_row(self, b: Builder, given: Pointer, panel: _Panel, input_scales: Pointer) -> Tile:
        (sums,) = variables_for(b, [panel.load(panel.bias)])
        depth, lanes = self.panels.depth, self.panels.dot.lanes
        with (
            b.loop(0, depth, lanes) as at,
            b.when((given + at).load(lanes).differs(0).any()),  # a one-hot row is nearly all zeros
            b.loop(at, (at + lanes).min(depth)) as step,
            b.when((value := (given + step).load()).differs(0)),
        ):
            packed = panel.load(panel.weights + step * panel.width)
            for total, weights, scales in zip(sums, packed, panel.load(panel.scales)):
                true = weights * scales * (input_scales + step).load()
                total.value = true.mul_add(value, total.value)
        return values_of([sums])


def _is_spread(squares: Value, total: Value) -> Value:
    def count(flags: Value) -> Value:
        return flags.bitcast(Type("u", flags.type.lanes)).intrinsic("ctpop").to(I32)

    return ~(squares > total * _LONE).any() & (2 * count(squares > total * _FAINT) > count(squares > 0.0))


class _Panel:
    """The addresses of all that belongs to one panel's columns."""

    def __init__(self, panels: Panels, weights: Pointer, tables: Pointer, index: Index, columns: int) -> None:
        self._lanes, places = panels.dot.lanes, Tables.of(panels)
        self.width = round_up(columns, self._lanes)
        self.start = weights + index * panels.panel_bytes
        self.bias = self.start.cast(F32)
        self.weights = self.bias + self.width
        self.scales = tables + places.column_scales + index * panels.width
        self.starts = tables + places.column_starts + index * panels.width

    def load(self, row: Pointer) -> list[Value]:
        return [(row + at).load(self._lanes) for at in range(0, self.width, self._lanes)]
