"""Calling the matrix product kernel on stretches of rows, in blocks that suit the cache."""

from __future__ import annotations

from msgspec import Struct

from armlite.sizes import Dim, mapped
from armlite_cpu.fusion.expression import BoundFormula
from armlite_cpu.gemm.folded_kernel import FoldedGemm
from armlite_cpu.gemm.packing import Packed, choose_rows, tile_cycles
from armlite_cpu.gemm.product_kernel import Gemm, Lines
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.ir.types import Type
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import scaled, typical
from armlite_cpu.targets.base import Target

_FIRST_LEVEL_BYTES = 16 << 10
_LONG_TILE_STEPS = 16
_FEW_ROWS, _MANY_ROWS = 64, 1 << 12


class Product(Struct, eq=False, dict=True):
    """`formula(rows @ weights)`, for `count` rows in all."""

    target: Target
    packed: Packed
    source: Type
    source_stride: int
    bound: BoundFormula
    count: int
    group_pitch: int = 0
    """The columns from one group's output to the next's, if that is more than it has."""
    lines: Lines | None = None
    """With these, `count` is the rows in one line, and calls are for whole lines, or any part of a lone one."""
    groups: int = 1
    """See `Gemm.groups`."""

    def __post_init__(self) -> None:
        self._usual = panels = mapped(self.packed.panels, typical)
        self.weights = constant(self.packed.data, copy=False)
        tables = self.packed.tables
        self._adjustment = self.packed.zero_point if tables is None else constant(tables, copy=False)
        self.rows = choose_rows(panels, _MANY_ROWS if isinstance(self.count, Dim) else self.count)
        self.is_heavy = max(4 * panels.nbytes, 2 * self.packed.data.nbytes) > self.target.cache_bytes
        """Whether the weights come from further away than the core's own cache."""
        row_bytes = max(panels.depth, 1) * panels.dot.source.itemsize
        # Folded rows are copies, and a large block of those would push a band's rows out of the cache.
        if self.is_heavy or (panels.panel_bytes > _FIRST_LEVEL_BYTES and tables is None):
            room = self.target.cache_bytes // 2
        else:
            room = _FIRST_LEVEL_BYTES
            row_bytes = row_bytes + panels.columns * self.bound.formula.output.type.itemsize
        self.block = max(room // (row_bytes * self.rows), 8 if self.is_heavy else 2) * self.rows
        output_bytes = typical(self.count) * panels.columns * self.bound.formula.output.type.itemsize
        is_long = panels.dot.sums.kind == "f" and panels.steps >= _LONG_TILE_STEPS
        self._is_far = self.target.prefetches_tiles and is_long and output_bytes > self.target.cache_bytes // 4

    def kernel(self, rows: int, is_far: bool = False) -> Gemm:
        panels, formula = self.packed.panels, self.bound.formula
        prefetch = self.is_heavy and not self.lines and self._usual is panels
        prefetch &= rows > 1 or panels.dot.weight.bits == 8
        common = panels, rows, self.source, self.source_stride, formula, self.packed.zero_point != 0, prefetch
        if self.packed.tables is None:
            return Gemm(*common, self.lines, self.groups, is_far)
        return FoldedGemm(*common, is_far=is_far, requests=2 if prefetch and typical(self.count) < _FEW_ROWS else 1)

    @property
    def name(self) -> str:
        panels = self.packed.panels
        return f"gemm {self.rows}x{panels.width} {panels.dot.name}"

    @property
    def cycles(self) -> int:
        panels, tiles = self.packed.panels, ceil_div(self.count, self.rows) * len(self.packed.data)
        if panels.span:
            return scaled(tiles * (panels.steps + 6) * panels.count, panels.dot.cycles(self.rows, panels.vectors))
        return scaled(tiles * (panels.steps + 6), tile_cycles(panels.dot, self.rows, panels.vectors, panels.columns))

    @property
    def tile_cycles(self) -> float:
        return typical(self.cycles) / max(typical(ceil_div(self.count, self.rows)), 1)

    def largest_block(self, gathered: bool = False) -> int:
        """Rows that are `gathered` by a call of their own come in larger blocks, to keep the calls few."""
        row_bytes = max(self._usual.depth, 1) * self.source.itemsize
        block = max(self.block, self.target.cache_bytes // 8 // row_bytes) if gathered else self.block
        return round_up(block if isinstance(self.count, Dim) else min(block, self.count), self.rows)

    def even_block(self, chunk: Chunk, count: int, gathered: bool = False) -> int:
        """A block size that cuts `count` rows into blocks of about one size."""
        blocks = ceil_div(count, self.largest_block(gathered))
        return chunk.let(round_up(ceil_div(count, blocks), self.rows), self.rows)

    def staging_bytes(self) -> int:
        kernel = self.kernel(self.rows)
        return kernel.staging_bytes(self.largest_block()) if kernel.is_staged or kernel.row_sums else 0

    def call(
        self,
        chunk: Chunk,
        source: Address,
        staging: Address,
        first: int,
        count: int,
        panels: tuple[int, int] | None = None,
        group: int = 0,
        matrix: int | None = None,
    ) -> None:
        """Compute the `count` output rows from `first` on, whose inputs start at `source`.

        A `matrix` of the packed weights stands in for the group's own.
        """
        matrix = group if matrix is None else matrix
        layout = self.packed.panels
        line = self.count if self.lines and self.lines.stride else count
        block = line if self.lines else self.even_block(chunk, count)
        is_banded = self.bound.output.buffer in chunk.moved
        for rows in chunk.fitting(line, self.rows, 1):
            chunk.call(
                self.kernel(rows, self._is_far and rows > 1 and not is_banded),
                *(count, block, *(panels or (0, layout.count))),
                *(source, self.weights + matrix * layout.nbytes, staging, self._adjustment),
                *self.bound.arguments(first, group * (self.group_pitch or layout.columns)),
            )
