"""The one problem behind convolutions, fully connected layers and matrix products.

For each of `batches`, a left matrix of `rows` meets a right matrix of `columns`, over `taps` times `depth` products.
Neither matrix need exist in memory: a problem says where the lines of each lie, and how to store results.
The kernel families in `direct`, `tiled` and `packed` decide who computes what.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from armlite import Tensor
from armlite.sizes import hint
from armlite_cl.kernels.blocks import BlockMatrix
from armlite_cl.kernels.code import Code, ceil_div
from armlite_cl.kernels.products.lines import Line
from armlite_cl.kernels.products.weighted import Weights
from armlite_cl.kernels.sizes import usual


@dataclass(frozen=True)
class Extent:
    batches: int
    rows: int
    columns: int
    taps: int
    depth: int

    @property
    def vectors(self) -> int:
        """The columns, in fours."""
        return ceil_div(self.columns, 4)

    @property
    def quads_per_tap(self) -> int:
        """The depth, in fours."""
        return ceil_div(self.depth, 4)

    @property
    def quads(self) -> int:
        return self.taps * self.quads_per_tap

    @property
    def terms(self) -> int:
        """The products in each sum."""
        return self.taps * self.depth

    @property
    def usual(self) -> Extent:
        """The numbers to fit a tiling to."""
        return Extent(max(hint(self.batches), 1), *map(usual, (self.rows, self.columns, self.taps, self.depth)))


class Product(ABC):
    """Every position is the name of an unsigned variable, or an expression in brackets."""

    label: str
    extent: Extent
    operands: tuple[Tensor, Tensor]
    weights: Weights | None = None
    """The right matrices as `[batch, column, tap, depth]`, if they are constant."""
    blocks: BlockMatrix | None = None
    """Or the one right matrix as codes of a few bits, `[column, depth]`."""

    @property
    def scalar(self) -> str:
        """The type of the sums."""
        return "float" if self.operands[0].dtype.kind == "f" else "int"

    @abstractmethod
    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
        """A line along the depth."""

    @abstractmethod
    def right(self, batch: str, tap: str) -> tuple[str, int, int]:
        """Where a right matrix that is not constant starts in its tensor, and its strides by depth and by column."""

    @abstractmethod
    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        """Finish one sum, or four if the number of columns is a multiple of four."""
