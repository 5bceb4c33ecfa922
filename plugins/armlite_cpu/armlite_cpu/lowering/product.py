"""Calling the matrix product kernel on stretches of rows, in blocks that suit the cache."""

from __future__ import annotations

from dataclasses import dataclass

from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.base import ceil_div, round_up
from armlite_cpu.kernels.gemm import Gemm, Lines
from armlite_cpu.lowering.expression import BoundFormula
from armlite_cpu.lowering.packing import Packed, choose_rows, tile_cycles
from armlite_cpu.program import Address, Chunk, constant
from armlite_cpu.targets.base import Target

_FIRST_LEVEL_BYTES = 16 << 10


@dataclass(eq=False)
class Product:
    """`formula(rows @ weights)`, for `count` rows in all."""

    target: Target
    packed: Packed
    source: Type
    source_stride: int
    bound: BoundFormula
    count: int
    is_heavy: bool = False
    """Whether the weights come from further away than the core's own cache."""
    group_pitch: int = 0
    """The columns from one group's output to the next's, if that is more than it has."""
    lines: Lines | None = None
    """With these, `count` is the rows in one line, and calls are for whole lines."""

    def __post_init__(self) -> None:
        panels = self.packed.panels
        self.weights = constant(self.packed.data, copy=False)
        self.rows = choose_rows(panels, self.count)
        self.is_heavy |= panels.nbytes > self.target.cache_bytes // 4
        row_bytes = panels.depth * panels.dot.source.itemsize
        if self.is_heavy or panels.panel_bytes > _FIRST_LEVEL_BYTES:
            room = self.target.cache_bytes // 2
        else:
            room = _FIRST_LEVEL_BYTES
            row_bytes = row_bytes + panels.columns * self.bound.formula.output.type.itemsize
        self.block = max(room // (row_bytes * self.rows), 8 if self.is_heavy else 2) * self.rows
        self._kernels: dict[int, Gemm] = {}

    def kernel(self, rows: int) -> Gemm:
        if rows not in self._kernels:
            row_sums = self.packed.zero_point != 0
            prefetch = self.is_heavy and rows > 1 and not self.lines
            panels, formula = self.packed.panels, self.bound.formula
            self._kernels[rows] = Gemm(
                panels, rows, self.source, self.source_stride, formula, row_sums, prefetch, self.lines
            )
        return self._kernels[rows]

    @property
    def name(self) -> str:
        panels = self.packed.panels
        return f"gemm {self.rows}x{panels.width} {panels.dot.name}"

    @property
    def cycles(self) -> float:
        panels = self.packed.panels
        step = tile_cycles(panels.dot, self.rows, panels.vectors, panels.columns)
        return ceil_div(self.count, self.rows) * step * (panels.steps + 6) * len(self.packed.data)

    def even_block(self, count: int, gathered: bool = False) -> int:
        """A block size that cuts `count` rows into blocks of about one size. Rows that are `gathered` by a call of
        their own come in larger blocks, to keep the calls few."""
        row_bytes = self.packed.panels.depth * self.source.itemsize
        block = max(self.block, self.target.cache_bytes // 8 // row_bytes) if gathered else self.block
        return round_up(ceil_div(count, ceil_div(count, block)), self.rows)

    def staging_bytes(self) -> int:
        kernel = self.kernel(self.rows)
        return kernel.staging_bytes(min(self.block, self.count)) if kernel.is_staged or kernel.row_sums else 0

    def call(
        self,
        chunk: Chunk,
        source: Address,
        staging: Address,
        first: int,
        count: int,
        panels: range | None = None,
        group: int = 0,
    ) -> None:
        """Compute the `count` output rows from `first` on, whose inputs start at `source`."""
        layout = self.packed.panels
        panels = panels or range(layout.count)
        chunk.call(
            self.kernel(min(self.rows, count)),
            *(count, self.count if self.lines else self.even_block(count), panels.start, panels.stop),
            *(source, self.weights + group * layout.nbytes, staging, self.packed.zero_point),
            *self.bound.arguments(first, group * (self.group_pitch or layout.columns)),
        )
