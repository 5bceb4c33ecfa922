"""Kernels that go through a tensor element by element."""

from __future__ import annotations

from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.ir.values import Value, vector
from armlite_cpu.kernels.base import Kernel, in_pieces
from armlite_cpu.kernels.formula import Formula, FormulaCode, Place
from armlite_cpu.targets.base import Target


def vector_places(leading: int, length: int, lanes: int) -> list[Place]:
    """The places that cover `length` elements of the last axis."""
    return [Place((*[0] * leading, start), min(lanes, length - start)) for start in range(0, length, lanes)]


@dataclass(frozen=True)
class FlatMap(Kernel):
    """A formula over one axis, from a start to a stop that are at least `width` apart."""

    formula: Formula
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        start, stop = b.integer(), b.integer()
        # Several vectors as one wide one have their steps interleaved, which hides the latency of a long formula.
        wide = self.formula.zero_point is None and self.width == 4 * target.lanes
        lanes = self.width if wide else target.lanes
        code = FormulaCode(b, target, self.formula, lanes)
        with b.loop(start, stop, self.width) as index:
            # The last piece steps back over the one before it, and so needs no code of its own.
            code.store([index.min(stop - self.width)], vector_places(0, self.width, lanes))


@dataclass(frozen=True)
class RowMap(Kernel):
    """A formula over several axes, for a range of the rows that all but the last axis make."""

    formula: Formula
    sizes: tuple[int, ...]
    """Of every axis but the first."""
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        start, stop = b.integer(), b.integer()
        code = FormulaCode(b, target, self.formula)
        with b.loop(start, stop) as row:
            outer = b.unravel(row, self.sizes[:-1])

            def piece(column: Index, length: int) -> None:
                code.store([*outer, column], vector_places(len(outer), length, target.lanes))

            in_pieces(b, self.sizes[-1], self.width, piece)


@dataclass(frozen=True)
class Lookup(Kernel):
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
