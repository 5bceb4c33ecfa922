"""The one problem behind convolutions, fully connected layers and matrix products.

For each of `batches`, a left matrix of `rows` meets a right matrix of `columns`, over `taps` times `depth` products.
Neither matrix need exist in memory: a problem says how to load four neighbours of each, and how to store results.
The kernel families in `direct` and `tiled` decide who computes what.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from armlite import Tensor
from armlite_cl.kernels.code import Code, ceil_div, pack
from armlite_cl.kernels.weighted import widened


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


class Product(ABC):
    """Every position is the name of an unsigned variable, or an expression in brackets."""

    label: str
    scalar: str
    """The type of the sums: "float" or "int"."""
    extent: Extent

    @abstractmethod
    def left(self, code: Code, batch: str, row: str, tap: str, depth: str) -> str:
        """Four values from `depth` on, which is a multiple of four. Those past the last are zero."""

    @abstractmethod
    def right(self, code: Code, batch: str, tap: str, depth: str, column: str) -> str:
        """Four values from `column` on, which is a multiple of four. `depth` may be past the last by up to three."""

    @abstractmethod
    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        """Finish one sum, or four if the number of columns is a multiple of four."""


def load_four(code: Code, tensor: Tensor, start: str, at: str, size: int, stride: int = 1, valid: str = "1") -> str:
    """Positions `at` to `at + 3` of a line that has `size` values `stride` apart, with zero where there is none.

    If the line is dense and its size a multiple of four, then so must `start` be.
    """
    pointer, zero_point = code.read(tensor), tensor.info.zero_point
    scalar = "float" if tensor.dtype.kind == "f" else "int"
    if stride == 1 and size % 4 == 0:
        return f"({valid} ? {widened(pointer, f'{start} + {at}', 4, zero_point)} : ({scalar}4)(0))"
    lanes = []
    for lane in range(4):
        exists = valid if lane < (size % 4 or 4) else f"{valid} && {at} + {lane} < {size}"
        value = widened(pointer, f"{start} + ({at} + {lane}) * {stride}", 1, zero_point)
        lanes.append(f"({exists} ? {value} : 0)" if lane < size else "0")
    return pack(scalar, lanes)
