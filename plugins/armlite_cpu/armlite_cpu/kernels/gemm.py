"""The matrix product that convolutions and fully connected layers come down to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from armlite_cpu.ir.builder import Builder, Index, Variable
from armlite_cpu.ir.types import F32, F64, I32, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel, ceil_div, in_pieces
from armlite_cpu.kernels.formula import Formula, FormulaCode, Place
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot, Tile

LONG_SUM_DEPTH = 256
"""This many products of 16 by 8 bits are sure to fit int32."""


@dataclass(frozen=True)
class Panels:
    """The layout of packed weights: panels of `vectors` vectors of columns, of which the last may be narrower.

    A panel is each column's initial sum, and then its weights in the order that the dot wants.
    """

    dot: Dot
    depth: int
    columns: int
    vectors: int
    long_sums: bool = False
    """Whether sums may overflow int32. They are then gathered in float64, which holds them exactly."""

    @property
    def width(self) -> int:
        return self.vectors * self.dot.lanes

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def widest(self) -> int:
        """The vectors in the first panel."""
        return min(self.vectors, ceil_div(self.columns, self.dot.lanes))

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.dot.group)

    @property
    def initial(self) -> Type:
        return F64 if self.long_sums else self.dot.sums

    @property
    def column_bytes(self) -> int:
        return self.initial.itemsize + self.steps * self.dot.group * self.dot.weight.itemsize

    @property
    def panel_bytes(self) -> int:
        return self.width * self.column_bytes

    @property
    def nbytes(self) -> int:
        return ceil_div(self.columns, self.dot.lanes) * self.dot.lanes * self.column_bytes


class Prefetcher:
    """Spreads requests for the next panel over the work on this one."""

    def __init__(self, b: Builder, start: Pointer, stride: Value) -> None:
        self._start = start
        self._stride = stride
        self._offset = b.variable(0)

    def tick(self) -> None:
        (self._start + self._offset.value).prefetch()
        self._offset.value += self._stride


def multiply_tile(
    b: Builder,
    dot: Dot,
    initial: Tile,
    rows: Sequence[Pointer],
    weights: Pointer,
    steps: Index,
    prefetcher: Prefetcher | None = None,
    widest: int = 0,
) -> Tile:
    """`initial` plus the products over `steps` groups. The rows must be constant offsets from one pointer.

    A tile adds in the same order as one of `widest` vectors, so that equal columns give equal results in any panel.
    """
    vectors = len(initial[0])
    size = len(rows) * max(vectors, widest)
    # A small tile has too few sums to hide the latency of adding, so it keeps several sets of them.
    sets = 1 if size > 4 or (isinstance(steps, int) and steps < 32) else 8 // size
    sets = min(sets, 4)
    zeros = [[value.like(0) for value in row] for row in initial]
    sums = [_variables(b, dot.start(zeros if index else initial)) for index in range(sets)]

    def advance(first: Index, count: int, tile: list[list[Variable]]) -> None:
        along = first * dot.group
        moved = [row + along for row in rows]
        _assign(tile, dot.advance(_values(tile), moved, weights + along * (vectors * dot.lanes), count))

    turn = dot.unroll * sets
    whole = steps - steps % turn
    if isinstance(whole, Value) or whole:
        with b.loop(0, whole, turn) as step:
            for index, tile in enumerate(sums):
                advance(step + index * dot.unroll if index else step, dot.unroll, tile)
            if prefetcher:
                prefetcher.tick()
    if isinstance(steps, int) and isinstance(whole, int):
        for first in range(whole, steps, dot.unroll):
            advance(first, min(dot.unroll, steps - first), sums[0])
    else:
        with b.loop(whole, steps) as step:
            advance(step, 1, sums[0])
    totals = [dot.finish(_values(tile), len(rows)) for tile in sums]
    return [[functools.reduce(operator.add, parts) for parts in zip(*row)] for row in zip(*totals)]


def _variables(b: Builder, tile: Tile) -> list[list[Variable]]:
    return [[b.variable(value) for value in row] for row in tile]


def _values(tile: list[list[Variable]]) -> Tile:
    return [[variable.value for variable in row] for row in tile]


def _assign(tile: list[list[Variable]], values: Tile) -> None:
    for variables, row in zip(tile, values):
        for variable, value in zip(variables, row):
            variable.value = value


def as_source(values: Value, type: Type) -> Value:
    """Stored values as a dot takes them: widened, or with their sign bit flipped."""
    if values.type.element == type:
        return values
    return values.to(type) if type.bits > 8 else values ^ 0x80


class Lines(NamedTuple):
    """Rows that are the windows of a padded picture. A block is then one line of them."""

    stride: int
    runs: tuple[tuple[int, int], ...]
    """The count and the stride, along each axis, of the stretches that a row is read from."""


@dataclass(frozen=True)
class Gemm(Kernel):
    """`formula(source @ weights)` for at least `rows` rows, and a range of panels.

    Its arguments are the number of rows, the rows in a block, the first and the end panel, the source, the packed
    weights, staging memory, the weights' zero point, and then the formula's. A block of rows stays in cache while each
    panel passes over it.
    """

    panels: Panels
    rows: int
    source: Type
    source_stride: int
    formula: Formula
    row_sums: bool = False
    """Whether the packed weights have a zero point, whose product with each row's sum must come off."""
    prefetch: bool = False
    lines: Lines | None = None

    @property
    def is_staged(self) -> bool:
        """Whether each block is first converted to the type that the dot takes."""
        return self.source != self.panels.dot.source

    @property
    def row_stride(self) -> int:
        return self.panels.depth if self.is_staged else self.source_stride

    def staging_bytes(self, block: int) -> int:
        return (block + self.rows) * (4 + self.is_staged * self.panels.depth * self.panels.dot.source.itemsize) + 256

    def emit(self, b: Builder, target: Target) -> None:
        panels, count, block = self.panels, b.integer(), b.integer()
        first_panel, end_panel = b.integer(), b.integer()
        source = b.pointer(self.source)
        weights = b.pointer(U8)
        staging = b.pointer(U8)
        zero_point = b.integer()
        code = FormulaCode(b, target, self.formula)
        whole_panels = panels.columns // panels.width
        with b.loop(0, count, block) as block_start:
            # A short last block or tile steps back over the one before it, and so needs no code of its own.
            first = block_start.min(count - self.rows)
            height = (count - first).min(block)
            rows = source + (first // block * self.lines.stride if self.lines else first * self.source_stride)
            if self.is_staged:
                rows = self._stage(b, target, rows, height, staging.cast(panels.dot.source))
            corrections = (staging + (height * (self.row_stride * rows.type.itemsize * self.is_staged) + 128)).cast(I32)
            if self.row_sums:
                self._sum_rows(b, rows, height, -zero_point.to(I32), corrections)

            def sweep(panel: Index, columns: int) -> None:
                packed = weights + panel * panels.panel_bytes
                prefetcher = self._prefetcher(b, packed, height)
                with b.loop(0, height, self.rows) as tile_start:
                    row = tile_start.min(height - self.rows)
                    sums = self._tile(b, rows + row * self.row_stride, packed, columns, corrections + row, prefetcher)
                    lanes = panels.dot.lanes
                    places = [
                        Place((y, x * lanes), min(lanes, columns - x * lanes), total)
                        for y, totals in enumerate(sums)
                        for x, total in enumerate(totals)
                    ]
                    code.store([first + row, panel * panels.width], places)

            if whole_panels:
                with b.loop(first_panel, end_panel.min(whole_panels)) as panel:
                    sweep(panel, panels.width)
            if whole_panels < panels.count:
                with b.when(end_panel > whole_panels):
                    sweep(whole_panels, panels.columns % panels.width)

    def _stage(self, b: Builder, target: Target, rows: Pointer, height: Value, staged: Pointer) -> Pointer:
        depth = self.panels.depth
        width = target.vector_bytes // staged.type.itemsize

        def convert(source: Pointer, output: Pointer, count: Index) -> None:
            with b.loop(0, count, width) as at:
                (output + at).store(as_source((source + at).load(width), staged.type))

        if self.source_stride == depth:
            convert(rows, staged, height * depth)
        else:
            with b.loop(0, height) as row:
                convert(rows + row * self.source_stride, staged + row * depth, depth)
        return staged

    def _sum_rows(self, b: Builder, rows: Pointer, height: Value, factor: Value, corrections: Pointer) -> None:
        dot = self.panels.dot
        with b.loop(0, height) as row:
            total = b.variable(b.constant(I32, 0))

            def add(at: Index, count: int) -> None:
                total.value += dot.sum_inputs(rows + row * self.row_stride + at, count)

            in_pieces(b, self.panels.depth, 256, add)
            (corrections + row).store(total.value * factor)

    def _prefetcher(self, b: Builder, packed: Pointer, height: Value) -> Prefetcher | None:
        if not self.prefetch:
            return None
        panels = self.panels
        turns = (height + (self.rows - 1)) // self.rows * max(panels.steps // panels.dot.unroll, 1)
        return Prefetcher(b, packed + panels.panel_bytes, (b.index(panels.panel_bytes) // turns + 1).min(64))

    def _tile(
        self, b: Builder, row: Pointer, packed: Pointer, columns: int, corrections: Pointer, ahead: Prefetcher | None
    ) -> Tile:
        panels, dot = self.panels, self.panels.dot
        vectors = ceil_div(columns, dot.lanes)
        initial = packed.cast(panels.initial)
        biases = [(initial + index * dot.lanes).load(dot.lanes) for index in range(vectors)]
        weights = (initial + vectors * dot.lanes).cast(dot.weight)
        rows = [row + index * self.row_stride for index in range(self.rows)]
        if panels.long_sums:
            return self._long_tile(b, rows, weights, biases)
        start = [biases] * self.rows
        if self.lines:
            return self._window_tile(b, self.lines, start, rows, weights)
        if self.row_sums:
            terms = [(corrections + index).broadcast(dot.lanes) for index in range(self.rows)]
            start = [[bias + term for bias in biases] for term in terms]
        return multiply_tile(b, dot, start, rows, weights, panels.steps, ahead, panels.widest)

    def _window_tile(self, b: Builder, lines: Lines, start: Tile, rows: Sequence[Pointer], weights: Pointer) -> Tile:
        dot, totals = self.panels.dot, _variables(b, start)
        (down, down_stride), (across, across_stride) = lines.runs
        steps = self.panels.steps // (down * across)
        with b.loop(0, down) as y, b.loop(0, across) as x:
            along = y * down_stride + x * across_stride
            own = weights + (y * across + x) * (steps * dot.group * len(start[0]) * dot.lanes)
            moved = [row + along for row in rows]
            _assign(totals, multiply_tile(b, dot, _values(totals), moved, own, steps, widest=self.panels.widest))
        return _values(totals)

    def _long_tile(self, b: Builder, rows: Sequence[Pointer], weights: Pointer, biases: list[Value]) -> Tile:
        dot, totals = self.panels.dot, _variables(b, [biases] * self.rows)
        zeros = [[b.constant(dot.sums.times(dot.lanes), 0)] * len(biases)] * self.rows

        def stretch(first: Index, steps: int) -> None:
            along = first * dot.group
            sums = multiply_tile(
                b, dot, zeros, [r + along for r in rows], weights + along * len(biases) * dot.lanes, steps
            )
            _assign(totals, [[t + s.to(F64) for t, s in zip(*pair)] for pair in zip(_values(totals), sums)])

        in_pieces(b, self.panels.steps, LONG_SUM_DEPTH // dot.group, stretch)
        return [[total.to(F32) for total in row] for row in _values(totals)]
