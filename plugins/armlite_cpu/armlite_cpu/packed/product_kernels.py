"""Products with packed weights: of inputs that were rounded to 8 bits, and of floats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

from armlite_cpu.fusion.formula import Formula, FormulaCode, Place
from armlite_cpu.gemm.product_kernel import multiply_tile
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32, I8, I32, U8
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.packed.layout import Layout
from armlite_cpu.packed.rounding_kernel import Rounded
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.codes import Step
from armlite_cpu.targets.dots import Tile

_LINE_BYTES = 64
_AHEAD_BYTES = 4096
_WIDE_AHEAD_BYTES = 8192
"""For a loop that loads whole cache lines. It only starts the core's own prefetching, as more requests slow it down."""

_Steps = Callable[[Value, Value], Iterable[Step]]
"""Those for the stretch at a block and a place in it."""


class _Sums:
    """A tile that loops can change."""

    def __init__(self, b: Builder, tile: Tile) -> None:
        self._variables = [[b.variable(value) for value in row] for row in tile]

    @property
    def tile(self) -> Tile:
        return [[variable.value for variable in row] for row in self._variables]

    @tile.setter
    def tile(self, tile: Tile) -> None:
        for variables, row in zip(self._variables, tile):
            for variable, value in zip(variables, row):
                variable.value = value


class _StoredSums(_Sums):
    """The same in memory, which costs less than the spills that LLVM would choose."""

    def __init__(self, memory: Pointer, tile: Tile) -> None:
        self._lanes, width = tile[0][0].type.lanes, len(tile[0])
        self._places = [[memory + (y * width + x) * self._lanes for x in range(width)] for y in range(len(tile))]
        self.tile = tile

    @property
    def tile(self) -> Tile:
        return [[place.load(self._lanes) for place in row] for row in self._places]

    @tile.setter
    def tile(self, tile: Tile) -> None:
        for places, row in zip(self._places, tile):
            for place, value in zip(places, row):
                place.store(value)


def _each(function: Callable[..., Value], *tiles: Tile) -> Tile:
    return [list(map(function, *rows)) for rows in zip(*tiles)]


class PackedProduct(Kernel, frozen=True):
    """`formula(source @ weights)`, in tiles of `rows` rows.

    Its arguments are the first and the end row, the first and the end panel, the source, the weights, staging memory,
    and then the formula's.
    """

    layout: Layout
    rows: int
    formula: Formula

    def emit(self, b: Builder, target: Target) -> None:
        layout, lanes = self.layout, target.lanes
        first, end, first_panel, end_panel = (b.integer() for _ in range(4))
        source, weights, staging = b.pointer(U8), b.pointer(U8), b.pointer(F32)
        code = FormulaCode(b, target, self.formula)

        def store(row: Value, panel: Value, sums: Tile, columns: int) -> None:
            starts = range(0, columns, lanes)
            places = [
                Place((y, x), min(lanes, columns - x), s) for y, own in enumerate(sums) for x, s in zip(starts, own)
            ]
            code.store([row, panel * layout.width], places)

        whole, rest = divmod(layout.columns, layout.width)
        with b.loop(first_panel, end_panel) as panel:
            for row, sums in self.tiles(b, target, source, weights + panel * layout.panel_bytes, staging, first, end):
                if rest:
                    for last in b.cases(panel.equals(whole).select(1, 0), (0, 1) if whole else (1,)):
                        store(row, panel, sums, rest if last else layout.width)
                else:
                    store(row, panel, sums, layout.width)

    def tiles(
        self, b: Builder, target: Target, source: Pointer, panel: Pointer, staging: Pointer, first: Value, end: Value
    ) -> Iterator[tuple[Value, Tile]]:
        """Yields, from within its loops, the first row and the sums of each tile of a panel."""
        raise NotImplementedError

    def zeros(self, b: Builder, target: Target, rows: int) -> Tile:
        return [[b.constant(F32.times(target.lanes), 0)] * self.layout.dot.vectors] * rows

    @property
    def staging_bytes(self) -> int:
        raise NotImplementedError


class ByteProduct(PackedProduct, frozen=True):
    """The source is `Rounded`, and the first row is a multiple of `rows`.

    Whole tiles share the work of unpacking each panel. The rows left over unpack it as they go, one by one.
    """

    @property
    def staging_bytes(self) -> int:
        return self._totals_bytes + self.layout.blocks * self.layout.block * self._step_bytes

    @property
    def _totals_bytes(self) -> int:
        return 4 * self.rows * self.layout.width

    @property
    def _step_bytes(self) -> int:
        """What a code of each column takes once it is unpacked."""
        return self.layout.dot.step_count(self.layout.bits, 4) * self.layout.width

    def tiles(
        self, b: Builder, target: Target, source: Pointer, panel: Pointer, staging: Pointer, first: Value, end: Value
    ) -> Iterator[tuple[Value, Tile]]:
        layout, middle, source = self.layout, first, source.cast(I8)
        rounded, unpacked = Rounded.for_weights(layout), staging.cast(U8) + self._totals_bytes
        if self.rows > 1:
            middle = end - (end - first) % self.rows
            with b.when(middle > first):
                self._unpack(b, panel, unpacked)
            with b.loop(first, middle, self.rows) as row:
                zeros, start = self.zeros(b, target, self.rows), source + row * rounded.row_bytes
                totals = _StoredSums(staging, zeros) if target.registers < 32 else _Sums(b, zeros)
                rows = [rounded.row(start, y) for y in range(self.rows)]
                yield (
                    row,
                    self._tile(b, target, totals, rows, panel, functools.partial(self._stored_steps, panel, unpacked)),
                )
        with b.loop(middle, end) as row:
            totals, rows = _Sums(b, self.zeros(b, target, 1)), [rounded.row(source, row)]
            yield row, self._tile(b, target, totals, rows, panel, functools.partial(self._steps, panel, 1))

    def _steps(self, panel: Pointer, rows: int, block: Value, at: Value) -> Iterator[Step]:
        codes, layout = self._codes(panel, block, at), self.layout
        if rows == 1:  # memory is the limit, and the core's own prefetching stops at each page
            if 4 * layout.dot.dot.lanes >= _LINE_BYTES:
                (codes + _WIDE_AHEAD_BYTES).prefetch()
            else:
                self._prefetch(codes + _AHEAD_BYTES, first_level=True)
        return layout.dot.steps(codes, layout.bits, layout.stretch, rows)

    def _stored_steps(self, panel: Pointer, unpacked: Pointer, block: Value, at: Value) -> Iterator[Step]:
        self._prefetch(self._codes(panel + self.layout.panel_bytes, block, at))
        for places in self._places(unpacked, block, at):
            yield [place.load(4 * self.layout.dot.dot.lanes) for place in places]

    def _codes(self, panel: Pointer, block: Value, at: Value) -> Pointer:
        layout = self.layout
        return panel + block * layout.record_bytes + layout.codes_offset + at * (layout.width * layout.bits // 8)

    def _prefetch(self, codes: Pointer, first_level: bool = False) -> None:
        """As much as a stretch takes."""
        for line in range(0, self.layout.record_bytes * self.layout.stretch // self.layout.block, _LINE_BYTES):
            (codes + line).prefetch(first_level)

    def _places(self, unpacked: Pointer, block: Value, at: Value) -> list[list[Pointer]]:
        """Where the vectors of each step of a stretch wait."""
        layout = self.layout
        start, size = unpacked + (block * layout.block + at) * self._step_bytes, 4 * layout.width
        steps = range(0, layout.stretch * self._step_bytes, size)
        return [[start + step + x for x in range(0, size, size // layout.dot.vectors)] for step in steps]

    def _unpack(self, b: Builder, panel: Pointer, unpacked: Pointer) -> None:
        layout = self.layout
        with b.loop(0, layout.blocks) as block, b.loop(0, layout.block, layout.stretch) as at:
            for places, step in zip(self._places(unpacked, block, at), self._steps(panel, self.rows, block, at)):
                for place, vector in zip(places, step):
                    place.store(vector)

    def _tile(
        self, b: Builder, target: Target, totals: _Sums, rows: list[Pointer], panel: Pointer, steps: _Steps
    ) -> Tile:
        layout, dot, rounded, lanes = self.layout, self.layout.dot, Rounded.for_weights(self.layout), target.lanes
        starts = range(0, layout.width, lanes)

        def by_row(values: Iterable[Value]) -> Tile:
            return dot.arranged([[value.splat(lanes)] * dot.vectors for value in values])

        def by_column(values: list[Value]) -> Tile:
            return dot.arranged([values] * len(rows))

        with b.loop(0, layout.blocks) as block:
            record, along = panel + block * layout.record_bytes, block * rounded.block_bytes
            heads = [row + along for row in rows]
            initial = ((head + 4).cast(I32).load() if rounded.starts_sums else b.constant(I32, 0) for head in heads)
            sums = _Sums(b, by_row(initial))
            with b.loop(0, layout.block, layout.stretch) as at:
                inputs = [rounded.values(head, at) for head in heads]
                sums.tile = dot.advance(sums.tile, inputs, steps(block, at), layout.bits, layout.stretch)
            values = _each(lambda each: each.to(F32), sums.tile)
            input_scales = by_row(head.cast(F32).load() for head in heads)
            if rounded.zero_point == 0 or rounded.starts_sums:
                values = _each(Value.__mul__, values, input_scales)
            else:
                terms = by_row((head + 4).cast(F32).load() for head in heads)
                if layout.zero_type:
                    terms = _each(Value.__mul__, terms, by_column([layout.zeros(record, x, lanes) for x in starts]))
                values = _each(Value.mul_add, values, input_scales, terms)
            scales = by_column([layout.scales(target, record, x, lanes) for x in starts])
            totals.tile = _each(Value.mul_add, values, scales, totals.tile)
        return dot.arranged(totals.tile)


class FloatProduct(PackedProduct, frozen=True):
    """One row meets the codes as they are expanded. For at least `rows` rows, each panel is first expanded whole."""

    @property
    def staging_bytes(self) -> int:
        return 4 * self.layout.width * self.layout.depth

    def tiles(
        self, b: Builder, target: Target, source: Pointer, panel: Pointer, staging: Pointer, first: Value, end: Value
    ) -> Iterator[tuple[Value, Tile]]:
        depth, inputs = self.layout.depth, source.cast(F32)
        if self.rows == 1:
            with b.loop(first, end) as row:
                yield row, self._row(b, target, inputs + row * depth, panel)
            return
        self._expand(b, target, panel, staging)
        with b.loop(first, end, self.rows) as start:
            row = start.min(end - self.rows)
            own = inputs + row * depth
            rows = [own + y * depth for y in range(self.rows)]
            yield row, multiply_tile(b, target.float_dot(), self.zeros(b, target, self.rows), rows, staging, depth)

    def _row(self, b: Builder, target: Target, inputs: Pointer, panel: Pointer) -> Tile:
        totals = _Sums(b, self.zeros(b, target, 1))

        def block(first: Index, count: int) -> None:
            # Two sets of sums take turns, to hide the latency of adding.
            sums, record = _Sums(b, self.zeros(b, target, 2)), self._record(panel, first)

            def step(at: Index, index: int, steps: list[Value]) -> None:
                tile, x = sums.tile, (inputs + first + at + index).broadcast(target.lanes)
                sums.tile = [tile[1], [each.mul_add(x, total) for each, total in zip(steps, tile[0])]]

            self._each_step(b, target, record, count, step)
            both = [list(map(Value.__add__, *sums.tile))]
            totals.tile = _each(Value.mul_add, both, [self._scales(target, record)], totals.tile)

        in_pieces(b, self.layout.depth, self.layout.block, block)
        return totals.tile

    def _expand(self, b: Builder, target: Target, panel: Pointer, staging: Pointer) -> None:
        width = self.layout.width

        def block(first: Index, count: int) -> None:
            record = self._record(panel, first)
            scales = self._scales(target, record)

            def step(at: Index, index: int, steps: list[Value]) -> None:
                for vector, (each, scale) in enumerate(zip(steps, scales)):
                    (staging + (first + at) * width + index * width + vector * target.lanes).store(each * scale)

            self._each_step(b, target, record, count, step)

        in_pieces(b, self.layout.depth, self.layout.block, block)

    def _each_step(
        self, b: Builder, target: Target, record: Pointer, count: int, body: Callable[[Index, int, list[Value]], None]
    ) -> None:
        """Calls `body` for `count` codes of a block, with the start of a word, a place in it, and the centred codes."""
        layout, starts = self.layout, range(0, self.layout.width, target.lanes)
        zeros = [layout.zeros(record, x, target.lanes) for x in starts]

        def word(at: Index, length: int) -> None:
            own = layout.words(record) + at // layout.word_codes * layout.width
            (own.cast(U8) + _AHEAD_BYTES).prefetch()
            vectors = [(own + x).load(target.lanes) for x in starts]
            for index in range(length):
                body(at, index, [layout.field(vector, index) - zero for vector, zero in zip(vectors, zeros)])

        in_pieces(b, count, layout.word_codes, word)

    def _record(self, panel: Pointer, first: Index) -> Pointer:
        return panel + first // self.layout.block * self.layout.record_bytes

    def _scales(self, target: Target, record: Pointer) -> list[Value]:
        return [self.layout.scales(target, record, x, target.lanes) for x in range(0, self.layout.width, target.lanes)]
