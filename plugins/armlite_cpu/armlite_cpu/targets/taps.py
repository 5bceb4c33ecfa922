"""The heart of a depthwise convolution or a pool: how a row of sums takes in a window of its input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from armlite.backends import Array
from armlite_cpu.ir.types import F32, I32, Type
from armlite_cpu.ir.values import Pointer, Value

Pixels = Callable[[int, int], Pointer]
"""The address of the channels at a kernel row and an input column."""


@dataclass(frozen=True)
class Taps:
    """Weighted sums in float32, which is also exact for integers while they stay under 2**24."""

    lanes: int
    """The channels of one output pixel that are computed together."""

    name: ClassVar[str] = "fma"
    weight: ClassVar[Type] = F32
    sums: ClassVar[Type] = F32

    def max_pixels(self, registers: int, kernel_width: int) -> int:
        return max(min(registers - min(kernel_width, 5) - 3, 14), 1)

    def pack(self, weights: Array) -> Array:
        """Order `[blocks, height, width, lanes]` as `advance` reads each block, kernel row by kernel row."""
        return np.asarray(weights, self.weight.dtype)

    def centre(self, source: Type) -> int:
        """What `advance` takes off each stored input before it multiplies."""
        return 0

    def load_initial(self, initial: Pointer, pixels: int) -> list[Value]:
        return self.start(initial.load(self.lanes), pixels)

    def start(self, initial: Value, pixels: int) -> list[Value]:
        """The sums in the arrangement that `advance` works on; `finish` undoes it."""
        return [initial] * pixels

    def finish(self, sums: list[Value]) -> list[Value]:
        return sums

    def advance(
        self, sums: list[Value], pixels: Pixels, weights: Pointer, rows: int, columns: Sequence[Sequence[int]]
    ) -> list[Value]:
        """Take in `rows` kernel rows. Tap `k` of output `p` reads `columns[p][k]`; each column is loaded once."""
        sums, width = list(sums), len(columns[0])
        for row in range(rows):
            factors: dict[int, Value] = {}
            for column in sorted({column for taps in columns for column in taps}):
                inputs = self.load_inputs(pixels(row, column))
                for pixel, taps in enumerate(columns):
                    for tap in (tap for tap in range(width) if taps[tap] == column):
                        if tap not in factors:
                            factors[tap] = self.load_weights(weights + (row * width + tap) * self.lanes)
                        sums[pixel] = self.take(sums[pixel], inputs, factors[tap])
        return sums

    def load_inputs(self, pixel: Pointer) -> Value:
        return pixel.load(self.lanes).to(self.sums)

    def load_weights(self, weights: Pointer) -> Value:
        return weights.load(self.lanes)

    def take(self, total: Value, inputs: Value, weights: Value) -> Value:
        return inputs.mul_add(weights, total)


class IntegerTaps(Taps):
    """Weighted sums in int32, for those that float32 cannot hold."""

    name = "int32"
    weight = I32
    sums = I32


class SumTaps(Taps):
    name = "sum"

    def load_weights(self, weights: Pointer) -> Value:
        return weights.code.constant(self.sums, 1)

    def take(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total + inputs


class IntegerSumTaps(SumTaps):
    sums = I32


class MaxTaps(SumTaps):
    name = "max"

    def take(self, total: Value, inputs: Value, weights: Value) -> Value:
        return maximum(total, inputs)


class IntegerMaxTaps(MaxTaps):
    sums = I32


def maximum(a: Value, b: Value) -> Value:
    """The greater, or NaN if either is, as in NumPy."""
    if a.type.kind != "f":
        return a.max(b)
    return (a.max(b).bitcast(I32) | b.differs(b).select(-1, a.code.constant(I32, 0))).bitcast(F32)


def minimum(a: Value, b: Value) -> Value:
    return b.differs(b).select(b, a.min(b)) if a.type.kind == "f" else a.min(b)
