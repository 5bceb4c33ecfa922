"""The matrix product that convolutions and fully connected layers come down to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from armlite.sizes import Dim, surely_at_least
from armlite_cpu.fusion.formula import Formula, FormulaCode, Place
from armlite_cpu.ir.builder import Builder, Index, Variable
from armlite_cpu.ir.kernel import Kernel, ceil_div, in_pieces, round_up
from armlite_cpu.ir.types import F16, F32, F64, I32, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot, Tile

LONG_SUM_DEPTH = 256
"""This many products of 16 by 8 bits are sure to fit int32, and this many in half precision lose few digits."""
_AHEAD_BYTES = 4096


class Panels(Struct, frozen=True):
    """The layout of packed weights: panels of `vectors` vectors of columns, of which the last may be narrower.

    A panel is each column's initial sum, and then its weights in the order that the dot wants.
    """

    dot: Dot
    depth: int
    columns: int
    vectors: int
    stretch: int = 0
    """If not 0, sums of at most so many terms are gathered in a wider type: float64 for int32, float32 for half."""
    span: int = 0
    """For an open number of columns, at least this many: how many each panel has. The last steps back."""

    @property
    def width(self) -> int:
        return self.span or self.vectors * self.dot.lanes

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def widest(self) -> int:
        """The vectors in the first panel."""
        return self.vectors if self.span else min(self.vectors, ceil_div(self.columns, self.dot.lanes))

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.dot.group)

    @property
    def initial(self) -> Type:
        return (F32 if self.dot.sums == F16 else F64) if self.stretch else self.dot.sums

    @property
    def result(self) -> Type:
        """Of the finished sums."""
        return F32 if self.stretch else self.dot.sums

    @property
    def column_bytes(self) -> int:
        return self.initial.itemsize + self.steps * self.dot.group * self.dot.weight.itemsize

    @property
    def panel_bytes(self) -> int:
        return self.vectors * self.dot.lanes * self.column_bytes

    @property
    def nbytes(self) -> int:
        if self.span:
            return self.count * self.panel_bytes
        return ceil_div(self.columns, self.dot.lanes) * self.dot.lanes * self.column_bytes

    def first_column(self, b: Builder, panel: Index) -> Index:
        return b.index(panel * self.span).min(self.columns - self.span) if self.span else panel * self.width


def half_stretch(dot: Dot, depth: int, longest: int = 2 * LONG_SUM_DEPTH) -> int:
    """`Panels.stretch` for floats, of which up to `longest` may be summed at once."""
    return min(longest, LONG_SUM_DEPTH) if dot.sums == F16 and not surely_at_least(longest, depth) else 0


class Prefetcher:
    """Spreads requests for the next panel over the work on this one."""

    def __init__(self, b: Builder, start: Pointer, stride: Value) -> None:
        self._stride = stride
        self._address = b.variable(start.address)

    def tick(self) -> None:
        Pointer.at(self._address.value, U8).prefetch()
        self._address.value += self._stride


def multiply_tile(
    b: Builder,
    dot: Dot,
    initial: Tile,
    rows: Sequence[Pointer],
    weights: Pointer,
    steps: Index,
    prefetcher: Prefetcher | None = None,
    widest: int = 0,
    streams: bool = False,
) -> Tile:
    """`initial` plus the products over `steps` groups. The rows must be constant offsets from one pointer.

    A tile adds in the same order as one of `widest` vectors, so that equal columns give equal results in any panel.
    One that `streams` waits on memory alone, so it reads its weights in order and asks for them early.
    """
    vectors = len(initial[0])
    size = len(rows) * max(vectors, widest)
    # A small tile has too few sums to hide the latency of adding, so it keeps several sets of them.
    sets = 1 if streams or size > 4 or (isinstance(steps, int) and steps < 32) else 8 // size
    sets = min(sets, 4)
    zeros = [[value.like(0) for value in row] for row in initial]
    sums = [variables_for(b, dot.start(zeros if index else initial)) for index in range(sets)]

    def advance(first: Index, count: int, tile: list[list[Variable]]) -> None:
        along = first * dot.group
        moved = [row + along for row in rows]
        assign(tile, dot.advance(values_of(tile), moved, weights + along * (vectors * dot.lanes), count))

    turn = dot.unroll * sets
    whole = steps - steps % turn
    if isinstance(whole, Value) or whole:
        # Each set has a stretch of the weights to itself: a core reads several streams faster than it does one.
        stretch = whole // sets if sets > 1 else whole
        with b.loop(0, stretch, dot.unroll) as step:
            for index, tile in enumerate(sums):
                advance(step + stretch * index if index else step, dot.unroll, tile)
            if streams:
                stride = dot.group * vectors * dot.lanes
                for line in range(0, dot.unroll * stride * dot.weight.itemsize, 64):
                    ((weights + step * stride).cast(U8) + (_AHEAD_BYTES + line)).prefetch()
            if prefetcher:
                prefetcher.tick()
    if isinstance(steps, int) and isinstance(whole, int):
        for first in range(whole, steps, dot.unroll):
            advance(first, min(dot.unroll, steps - first), sums[0])
    else:
        with b.loop(whole, steps) as step:
            advance(step, 1, sums[0])
    totals = [dot.finish(values_of(tile), len(rows)) for tile in sums]
    return [[functools.reduce(operator.add, parts) for parts in zip(*row)] for row in zip(*totals)]


def variables_for(b: Builder, tile: Tile) -> list[list[Variable]]:
    return [[b.variable(value) for value in row] for row in tile]


def values_of(tile: list[list[Variable]]) -> Tile:
    return [[variable.value for variable in row] for row in tile]


def _converted(tile: Tile, type: Type) -> Tile:
    return [[value.to(type) for value in row] for row in tile]


def assign(tile: list[list[Variable]], values: Tile) -> None:
    for variables, row in zip(tile, values):
        for variable, value in zip(variables, row):
            variable.value = value


def as_source(values: Value, type: Type) -> Value:
    """Stored values as a dot takes them: converted, or with their sign bit flipped."""
    if values.type.element == type:
        return values
    return values.to(type) if type.bits > 8 else values ^ 0x80


class Lines(NamedTuple):
    """Rows that are the windows of a padded picture. A block is then one line of them."""

    stride: int
    """0 if there is only one line."""
    runs: tuple[tuple[int, int], ...]
    """The count and the stride, along each axis, of the stretches that a row is read from."""


class Gemm(Kernel, frozen=True):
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
    groups: int = 1
    """The columns fall into so many groups of whole panels, each with its own stretch of a row. They are not staged."""
    is_far: bool = False
    """Whether the output, and what is added to it, are too large for the core's own cache."""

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
        code = FormulaCode(b, target, self.formula, panels.dot.lanes)
        for first, height in self._blocks(b, count, block):
            rows = source + (first // block * self.lines.stride if self.lines else first * self.source_stride)
            if self.is_staged:
                rows = self._stage(b, target, rows, height, staging.cast(panels.dot.source))
            corrections = (staging + (height * (self.row_stride * rows.type.itemsize * self.is_staged) + 128)).cast(I32)
            if self.row_sums:
                self._sum_rows(b, rows, height, -zero_point.to(I32), corrections)
            for panel, columns in self._panels(b, first_panel, end_panel):
                packed = weights + panel * panels.panel_bytes
                own = rows + panel // (panels.count // self.groups) * panels.depth if self.groups > 1 else rows
                prefetcher = self._prefetcher(b, packed, height, panels.steps // panels.dot.unroll)
                for row in self._tiles(b, code, first, height, panel, columns):
                    sums = self._tile(b, own + row * self.row_stride, packed, columns, corrections + row, prefetcher)
                    self._store(b, code, first + row, panel, columns, sums)

    def _blocks(self, b: Builder, count: Value, block: Value) -> Iterator[tuple[Value, Value]]:
        """Yields the first row and the height of a block."""
        with b.loop(0, count, block) as block_start:
            # A short last block or tile steps back over the one before it, and so needs no code of its own.
            first = block_start.min(count - self.rows)
            yield first, (count - first).min(block)

    def _panels(self, b: Builder, first: Value, end: Value) -> Iterator[tuple[Index, int]]:
        """Yields a panel and its columns: in a loop over the whole ones, and then for a narrower last one."""
        panels = self.panels
        whole = panels.count if panels.span else panels.columns // panels.width
        if whole:
            with b.loop(first, end.min(whole)) as panel:
                yield panel, panels.width
        if whole != panels.count:
            with b.when(end > whole):
                yield whole, panels.columns % panels.width

    def _tiles(
        self, b: Builder, code: FormulaCode, first: Value, height: Value, panel: Index, columns: int
    ) -> Iterator[Value]:
        """Yields the row of a block at which a tile starts."""
        with b.loop(0, height, self.rows) as tile_start:
            row = tile_start.min(height - self.rows)
            if self.is_far:
                code.prefetch([first + row, self.panels.first_column(b, panel)], self.rows, columns)
            yield row

    def _store(self, b: Builder, code: FormulaCode, row: Value, panel: Index, columns: int, sums: Tile) -> None:
        lanes = self.panels.dot.lanes
        places = [
            Place((y, x * lanes), min(lanes, columns - x * lanes), total)
            for y, totals in enumerate(sums)
            for x, total in enumerate(totals)
        ]
        code.store([row, self.panels.first_column(b, panel)], places)

    def _stage(self, b: Builder, target: Target, rows: Pointer, height: Value, staged: Pointer) -> Pointer:
        depth = self.panels.depth
        width = target.vector_bytes // min(staged.type.itemsize, rows.type.itemsize if rows.type.kind == "f" else 8)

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

    def _prefetcher(self, b: Builder, packed: Pointer, height: Value, tile_turns: int) -> Prefetcher | None:
        if not self.prefetch or self.rows == 1:
            return None
        panels = self.panels
        turns = (height + (self.rows - 1)) // self.rows * max(tile_turns, 1)
        return Prefetcher(b, packed + panels.panel_bytes, (b.index(panels.panel_bytes) // turns + 1).min(64))

    def _tile(
        self, b: Builder, row: Pointer, packed: Pointer, columns: int, corrections: Pointer, ahead: Prefetcher | None
    ) -> Tile:
        panels, dot = self.panels, self.panels.dot
        vectors = ceil_div(columns, dot.lanes)
        initial = packed.cast(panels.initial)
        weights = (initial + vectors * dot.lanes).cast(dot.weight)
        rows = [row + index * self.row_stride for index in range(self.rows)]
        # Sums that are loaded into other registers than their own gain nothing from a dot's way to load them.
        load = Dot.load_initial if panels.stretch or self.row_sums else type(dot).load_initial
        start = load(dot, initial, self.rows, vectors)
        if self.lines:
            return _converted(self._window_tile(b, self.lines, start, rows, weights), panels.result)
        if panels.stretch:
            return _converted(self._long_tile(b, start, rows, weights, panels.steps), panels.result)
        if self.row_sums:
            terms = [(corrections + index).broadcast(dot.lanes) for index in range(self.rows)]
            start = [[bias + term for bias in start[0]] for term in terms]
        streams = self.prefetch and self.rows == 1
        return multiply_tile(b, dot, start, rows, weights, panels.steps, ahead, panels.widest, streams)

    def _window_tile(self, b: Builder, lines: Lines, start: Tile, rows: Sequence[Pointer], weights: Pointer) -> Tile:
        dot, totals = self.panels.dot, variables_for(b, start)
        (down, down_stride), (across, across_stride) = lines.runs
        steps = self.panels.steps // (down * across)
        with b.loop(0, down) as y, b.loop(0, across) as x:
            along = y * down_stride + x * across_stride
            own = weights + (y * across + x) * (steps * dot.group * len(start[0]) * dot.lanes)
            moved = [row + along for row in rows]
            if self.panels.stretch:
                assign(totals, self._long_tile(b, values_of(totals), moved, own, steps))
            else:
                assign(totals, multiply_tile(b, dot, values_of(totals), moved, own, steps, widest=self.panels.widest))
        return values_of(totals)

    def _long_tile(self, b: Builder, start: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
        dot, totals, wide, vectors = self.panels.dot, variables_for(b, start), self.panels.initial, len(start[0])
        zeros = [[b.constant(dot.sums.times(dot.lanes), 0)] * vectors] * self.rows
        longest = self.panels.stretch // dot.group

        def stretch(first: Index, count: Index) -> None:
            along = first * dot.group
            moved, own = [row + along for row in rows], weights + along * vectors * dot.lanes
            sums = multiply_tile(b, dot, zeros, moved, own, count, widest=self.panels.widest)
            assign(totals, [[t + s.to(wide) for t, s in zip(*pair)] for pair in zip(values_of(totals), sums)])

        if isinstance(steps, Dim):
            with b.loop(0, steps, longest) as first:
                stretch(first, (steps - first).min(longest))
        else:
            in_pieces(b, steps, round_up(ceil_div(steps, ceil_div(steps, longest)), dot.unroll), stretch)
        return values_of(totals)
