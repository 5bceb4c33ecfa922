"""The heart of a product of 8-bit inputs and packed weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from armlite_cpu.ir.types import I8, I16, I32, U8, U16, U32
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.dots import Dot, Tile, WideDot

CELL = 8
"""The bytes of input that meet the same field of every byte in two words of codes."""

Step = list[Value]
"""Four weights for each column of a tile, a byte each."""


class QuadDot(WideDot):
    """Four products of bytes to a lane, in plain IR."""

    name = "bytes"
    source = U8
    weight = I8
    group = 4

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        """Even and odd bytes are parted by shifts, which every CPU does better than shuffles."""
        a, b, pairs = inputs.bitcast(U16), weights.bitcast(I16), WideDot(self.lanes, self.registers)
        total = pairs.multiply(total, (a & 0xFF).to(I16), b << 8 >> 8)
        return pairs.multiply(total, (a >> 8).to(I16), b >> 8)


@dataclass(frozen=True)
class CodeDot:
    """Advances a tile of int32 sums. Each lane of a vector of codes holds one 32-bit word of one column.

    A shift and a mask then give four weights of each column, which are not neighbours unless they have 8 bits.
    So the inputs come in cells, ordered to match: two steps use one up.
    """

    dot: Dot
    """The target's dot for bytes. Unless `advance` is replaced, it must take unsigned ones and then signed ones."""
    rows: int = 4
    """The height of a tile, where there are that many."""

    vectors: ClassVar[int] = 2
    signed: ClassVar[bool] = False
    """Whether it takes codes in two's complement."""
    interleaved: ClassVar[int] = 1
    """How many rows of input take turns, cell by cell."""

    @property
    def name(self) -> str:
        return self.dot.name

    def gain(self, bits: int) -> int:
        """The power of two by which `field` gives codes too large."""
        return 1

    def field(self, codes: Value, shift: int, bits: int) -> Value:
        """One code of each byte."""
        moved = (codes.bitcast(U32) >> shift).bitcast(U8) if shift else codes
        return moved & (1 << bits) - 1 if bits < 8 else moved

    def steps(self, codes: Pointer, bits: int, count: int, rows: int) -> Iterator[Step]:
        """Unpack `count` codes of each column, for a tile of this height. They are whole cells, and 32 at most."""
        size = 4 * self.dot.lanes
        for first in range(0, count * bits // 32, 2):
            places = ([(word * self.vectors + x) * size for x in range(self.vectors)] for word in (first, first + 1))
            words = [[(codes + place).load(size) for place in word] for word in places]
            for shift in range(0, 8, bits):
                yield from ([self.field(vector, shift, bits) for vector in word] for word in words)

    def step_count(self, bits: int, count: int) -> int:
        """How many that gives."""
        return count // 4

    def advance(self, sums: Tile, rows: Sequence[Pointer], steps: Iterable[Step], bits: int, count: int) -> Tile:
        """Add the products for the steps of `count` codes."""
        for index, columns in enumerate(steps):
            inputs = (self.quad(row, index) for row in rows)
            sums = [[self.dot.multiply(*pair, x) for pair in zip(totals, columns)] for totals, x in zip(sums, inputs)]
        return sums

    def quad(self, row: Pointer, step: int) -> Value:
        """A step's four inputs, in every lane."""
        return (row.cast(I32) + step).broadcast(self.dot.lanes).bitcast(I8)

    def arranged(self, tile: Tile) -> Tile:
        """A tile in the arrangement that `advance` works on, or back from it."""
        return tile
