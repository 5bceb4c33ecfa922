"""The heart of a matrix product: how a tile of sums is advanced along the shared axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from armlite.backends import Array
from armlite_cpu.ir.types import F32, I16, I32, Type
from armlite_cpu.ir.values import Pointer, Value

Tile = list[list[Value]]
"""Vectors by row, then by column."""


@dataclass(frozen=True)
class Dot:
    """Float32 products: each step broadcasts one input from every row against a few vectors of weights.

    A subclass changes the types and `multiply`, or `pack` and `advance` for another arrangement altogether.
    """

    lanes: int
    registers: int

    name: ClassVar[str] = "fma"
    source: ClassVar[Type] = F32
    weight: ClassVar[Type] = F32
    sums: ClassVar[Type] = F32
    group: ClassVar[int] = 1
    """How many consecutive inputs each lane takes in one step."""
    unroll: ClassVar[int] = 4
    """The steps in one turn of the inner loop."""
    temporaries: ClassVar[int] = 1
    least_weight: ClassVar[int] = -32768
    """Integer weights with a lower one go to the target's `wide_dot` instead."""

    def max_rows(self, vectors: int) -> int:
        """The tallest tile of this width that needs no spill; 0 if there is none."""
        return min((self.registers - vectors - self.temporaries) // vectors, self.registers - 4, 14)

    def cycles(self, rows: int, vectors: int) -> float:
        """The time of one step, on a core with two multipliers and two loads a cycle, and a latency of four."""
        products, loads = rows * vectors, rows + vectors
        return max(products / 2, loads / 2, 4.5) + loads / 16

    def pack(self, weights: Array) -> Array:
        """Order `[panels, columns, depth]`, padded to whole vectors and groups, as `advance` reads each panel."""
        panels, columns, depth = weights.shape
        if self.group == 1:
            return weights.swapaxes(1, 2)
        whole = np.dtype((np.void, self.group * weights.itemsize))  # NumPy moves a group faster as one item
        return np.ascontiguousarray(weights).view(whole).reshape(panels, columns, depth // self.group).swapaxes(1, 2)

    def load_initial(self, initial: Pointer, rows: int, vectors: int) -> Tile:
        """A tile in which every row has the sums at this address."""
        return [[(initial + index * self.lanes).load(self.lanes) for index in range(vectors)]] * rows

    def start(self, initial: Tile) -> Tile:
        """The sums in the arrangement that `advance` works on; `finish` undoes it."""
        return initial

    def finish(self, sums: Tile, rows: int) -> Tile:
        return sums

    def advance(self, sums: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
        """Add `steps` groups of products. It may read, but not use, up to 16 bytes beyond them in each row."""
        width, stride = len(sums[0]), self.lanes * self.group
        for step in range(steps):
            columns = [self.load_weights(weights + (step * width + column) * stride) for column in range(width)]
            advanced = []
            for row, totals in zip(rows, sums):
                inputs = self.load_inputs(row + step * self.group)
                advanced.append([self.multiply(total, inputs, column) for total, column in zip(totals, columns)])
            sums = advanced
        return sums

    def sum_inputs(self, row: Pointer, count: int) -> Value:
        """The int32 sum of up to 256 inputs, for a dot of bytes."""
        width = min(self.lanes * self.group, max(1 << (count - 1).bit_length(), 16))
        narrow = replace(self, lanes=width // self.group)
        total = row.code.constant(I32.times(narrow.lanes), 0)
        for start in range(0, count, width):
            ones = row.code.constant(self.weight.times(width), [int(start + lane < count) for lane in range(width)])
            total = narrow.multiply(total, (row + start).load(width), ones)
        return total.fold(operator.add)

    def load_weights(self, weights: Pointer) -> Value:
        return weights.load(self.lanes * self.group)

    def load_inputs(self, row: Pointer) -> Value:
        """One group of inputs in every lane."""
        word = self.source if self.group == 1 else Type("i", self.source.bits * self.group)
        return row.cast(word).broadcast(self.lanes).bitcast(self.source)

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return inputs.mul_add(weights, total)


class FoldedDot(Dot):
    """Three float32 products by two multiplications and two additions, for a core with adders beside its multipliers.

    `(x0 + w1) * (x1 + w0)` is `x0 * w0 + x1 * w1`, plus `x0 * x1` and `w0 * w1`, whose sums are known for a whole row
    and a whole column. That is Winograd's inner product. Only `gemm/folded_kernel.py` can use it.
    """

    name = "fma, folded"

    def max_rows(self, vectors: int) -> int:
        return min((self.registers - 2 * vectors - 4) // vectors, 14)

    def cycles(self, rows: int, vectors: int) -> float:
        products, loads = rows * vectors, rows + vectors
        return max(products / 3, loads / 2, 3) + loads / 16

    def advance_thirds(self, sums: Tile, rows: Sequence[Pointer], weights: Pointer, third: int) -> Tile:
        """Add the products of three inputs that lie `third` apart."""
        width = len(sums[0]) * self.lanes
        starts = range(0, width, self.lanes)
        pairs = [[self.load_weights(weights + part * third * width + at) for part in (0, 1)] for at in starts]
        folded = []
        for row, totals in zip(rows, sums):
            x0, x1 = self.load_inputs(row), self.load_inputs(row + third)
            folded.append([self.multiply(total, x0 + w1, x1 + w0) for total, (w0, w1) in zip(totals, pairs)])
        return self.advance(folded, [row + 2 * third for row in rows], weights + 2 * third * width, 1)


class WideDot(Dot):
    """Pairs of 16-bit integers in plain IR. 16 bits hold any 8-bit value less its zero point."""

    name = "int16 pairs"
    source = I16
    weight = I16
    sums = I32
    group = 2
    temporaries = 2

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        products = inputs.to(I32) * weights.to(I32)
        first, *others = (products.shuffle(range(k, products.type.lanes, self.group)) for k in range(self.group))
        return total + sum(others, first)
