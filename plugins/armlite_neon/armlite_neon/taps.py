"""The inner loops of depthwise convolutions and max pools, on eight or sixteen channels at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armlite.backends import Array
from armlite_cpu.generator import F16, I8, I16, I32, U8, MaxTaps, Pixels, Pointer, Taps, Type, Value, join
from armlite_neon.instructions import hidden, interleave, pin, sdot, smull, split


class LoadingTaps(Taps):
    def load_initial(self, initial: Pointer, pixels: int) -> list[Value]:
        """Each pixel loads its own, in pairs. That is fewer instructions than copying them."""
        return [(initial := hidden(initial)).load(self.lanes) for _ in range(pixels)]


@dataclass(frozen=True)
class PairedTaps(LoadingTaps):
    """Float32, eight channels at a time."""

    lanes: int = 8

    name = "fmla"

    def max_pixels(self, registers: int, kernel_width: int) -> int:
        return max(min((registers - 2 * min(kernel_width, 5) - 8) // 2, 7), 1)

    def finish(self, sums: list[Value]) -> list[Value]:
        return [self._pinned(total) for total in sums]

    def _pinned(self, pair: Value) -> Value:
        return join([pin(part) for part in split(pair, self.lanes // 2)])


@dataclass(frozen=True)
class HalfTaps(PairedTaps):
    """Half-precision products and sums, sixteen channels at a time."""

    lanes: int = 16

    name = "fmla fp16"
    weight = F16
    sums = F16

    def advance(
        self, sums: list[Value], pixels: Pixels, weights: Pointer, rows: int, columns: Sequence[Sequence[int]]
    ) -> list[Value]:
        """Each column is loaded while the one before is multiplied, or a core that runs in order would wait."""
        sums, width, used = list(sums), len(columns[0]), sorted({column for taps in columns for column in taps})
        places = [(row, column) for row in range(rows) for column in used]
        factors: dict[tuple[int, int], Value] = {}

        def load(row: int, column: int) -> Value:
            for tap in sorted({taps.index(column) for taps in columns if column in taps}):
                if (row, tap) not in factors:
                    factors[row, tap] = self.load_weights(weights + (row * width + tap) * self.lanes)
            return self.load_inputs(pixels(row, column))

        coming = load(*places[0])
        for (row, column), following in zip(places, [*places[1:], None]):
            inputs, coming = coming, load(*following) if following else coming
            inputs = self._pinned(inputs)
            for pixel, taps in enumerate(columns):
                if column in taps:
                    sums[pixel] = self._pinned(self.take(sums[pixel], inputs, factors[row, taps.index(column)]))
        return sums


class WideningTaps(PairedTaps):
    """Bytes, widened to 16 bits for SMLAL. It takes any weights and any window."""

    name = "smlal"
    weight = I16
    sums = I32

    def load_inputs(self, pixel: Pointer) -> Value:
        return pixel.load(self.lanes).to(I16)

    def take(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total + join([smull(*halves) for halves in zip(split(inputs, 4), split(weights, 4))])


@dataclass(frozen=True)
class ColumnTaps(LoadingTaps):
    """SDOT down the columns of a window that is three rows high, for weights that fit a byte.

    Each input column is transposed once, so that a channel's three rows lie together, and serves every output that
    it belongs to. The fourth byte meets a weight of zero.
    """

    lanes: int = 16

    name = "sdot"
    weight = I8
    sums = I32

    def max_pixels(self, registers: int, kernel_width: int) -> int:
        return 3

    def pack(self, weights: Array) -> Array:
        return np.pad(weights.astype(np.int8), ((0, 0), (0, 1), (0, 0), (0, 0))).transpose(0, 2, 3, 1)

    def centre(self, source: Type) -> int:
        return 128 if source == U8 else 0

    def advance(
        self, sums: list[Value], pixels: Pixels, weights: Pointer, rows: int, columns: Sequence[Sequence[int]]
    ) -> list[Value]:
        totals = [split(total, 4) for total in sums]
        factors = [split((weights + tap * 4 * self.lanes).load(4 * self.lanes), 16) for tap in range(len(columns[0]))]
        for column in sorted({column for taps in columns for column in taps}):
            quads = self._transpose([pixels(row, column).load(self.lanes) for row in range(rows)])
            for pixel, taps in enumerate(columns):
                if column in taps:
                    totals[pixel] = [*map(pin, map(sdot, totals[pixel], quads, factors[taps.index(column)]))]
        return [join(vectors) for vectors in totals]

    def _transpose(self, rows: Sequence[Value]) -> list[Value]:
        top, middle, bottom = (row ^ 0x80 if row.type.kind == "u" else row for row in rows)
        halves = zip(interleave(top, middle, 8), interleave(bottom, bottom, 8))
        return [quad for upper, lower in halves for quad in interleave(upper, lower, 16)]


@dataclass(frozen=True)
class FloatMaxTaps(PairedTaps, MaxTaps):
    name = "fmax"

    def take(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total.intrinsic("maximum", inputs)


@dataclass(frozen=True)
class HalfMaxTaps(FloatMaxTaps):
    lanes: int = 16

    sums = F16


@dataclass(frozen=True)
class ByteMaxTaps(MaxTaps):
    """Compares bytes as they are, and widens only the greatest."""

    source: Type

    sums = I32

    def max_pixels(self, registers: int, kernel_width: int) -> int:
        return 6

    def start(self, initial: Value, pixels: int) -> list[Value]:
        return [initial.like(np.iinfo(self.source.dtype).min).to(self.source)] * pixels

    def finish(self, sums: list[Value]) -> list[Value]:
        return [pin(total).to(I32) for total in sums]

    def load_inputs(self, pixel: Pointer) -> Value:
        return pixel.load(self.lanes)
