"""Kernels that go through a tensor element by element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from armlite_cpu.fusion.formula import Formula, FormulaCode, Place
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.ir.values import Value, vector
from armlite_cpu.targets.base import Target


def vector_places(leading: int, length: int, lanes: int) -> list[Place]:
    """The places that cover `length` elements of the last axis."""
    return [Place((*[0] * leading, start), min(lanes, length - start)) for start in range(0, length, lanes)]


def _lanes(target: Target, formula: Formula, width: int) -> int:
    """Several vectors as one wide one have their steps interleaved, which hides the latency of a long formula."""
    is_wide = formula.zero_point is None and width in (4 * target.lanes, 8 * target.lanes)
    return width if is_wide else formula.lanes(target)


class FlatMap(Kernel, frozen=True):
    """A formula over one axis, from a start to a stop that are at least `width` apart."""

    formula: Formula
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        start, stop = b.integer(), b.integer()
        lanes = _lanes(target, self.formula, self.width)
        code = FormulaCode(b, target, self.formula, lanes)
        with b.loop(start, stop, self.width) as index:
            # The last piece steps back over the one before it, and so needs no code of its own.
            code.store([index.min(stop - self.width)], vector_places(0, self.width, lanes))


class RowMap(Kernel, frozen=True):
    """A formula over several axes, for a range of the rows that all but the last axis make."""

    formula: Formula
    sizes: tuple[int, ...]
    """Of every axis but the first."""
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        start, stop = b.integer(), b.integer()
        lanes = _lanes(target, self.formula, math.gcd(self.sizes[-1], self.width))
        code = FormulaCode(b, target, self.formula, lanes)

        def piece(outer: Sequence[Value], column: Index, length: int) -> None:
            code.store([*outer, column], vector_places(len(outer), length, lanes))

        for _, outer in _rows(b, start, stop, self.sizes[:-1]):
            in_pieces(b, self.sizes[-1], self.width, partial(piece, outer))


class LongRowMap(RowMap, frozen=True):
    """For rows that are long, or of open length, and so may be too few to share. Its range counts elements."""

    def emit(self, b: Builder, target: Target) -> None:
        start, stop, length, lanes = b.integer(), b.integer(), b.index(self.sizes[-1]), self.formula.lanes(target)
        code = FormulaCode(b, target, self.formula, lanes)
        for row, outer in _rows(b, start // length, (stop + length - 1) // length, self.sizes[:-1]):
            first, end = (start - row * length).max(0), (stop - row * length).min(length)
            middle = end - (end - first) % self.width
            with b.loop(first, middle, self.width) as column:
                code.store([*outer, column], vector_places(len(outer), self.width, lanes))
            is_short = end - first < lanes
            with b.loop(middle, is_short.select(middle, end), lanes) as column:
                code.store([*outer, column.min(end - lanes)], vector_places(len(outer), lanes, lanes))
            with b.loop(first, is_short.select(end, first)) as column:
                code.store([*outer, column], vector_places(len(outer), 1, lanes))


def _rows(b: Builder, start: Value, stop: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, list[Value]]]:
    """Yields the number and the coordinates of a row, within loops over a range of rows that seldom divide."""
    if not sizes:
        with b.loop(start, stop) as row:
            yield row, [row]
        return
    count = b.index(sizes[-1])
    with b.loop(start // count, (stop + count - 1) // count) as group:
        outer, top = b.unravel(group, sizes[:-1]), group * count
        with b.loop((start - top).max(0), (stop - top).min(count)) as row:
            yield top + row, [*outer, row]


class Lookup(Kernel, frozen=True):
    """`output[i] = table[source[i]]`, from a start to a stop that are at least `width` apart."""

    index: Type
    entry: Type
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        start, stop = b.integer(), b.integer()
        source, table, output = b.pointer(self.index), b.pointer(self.entry), b.pointer(self.entry)
        with b.loop(start, stop, self.width) as index:
            at = index.min(stop - self.width)
            found: Value
            if self.index == self.entry == U8 and self.width == target.lookup_lanes:
                found = target.lookup((source + at).load(self.width), table)
            else:
                found = vector([(table + (source + at + lane).load()).load() for lane in range(self.width)])
            (output + at).store(found)
