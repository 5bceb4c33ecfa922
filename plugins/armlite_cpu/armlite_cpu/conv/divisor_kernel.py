"""What an average pool divides by, which varies at the border of a picture."""

from __future__ import annotations

from armlite.layers import Window
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import F32
from armlite_cpu.ir.values import Value
from armlite_cpu.targets.base import Target


class Divisors(Kernel, frozen=True):
    """Its arguments are the first and the end pixel, a float for each number of taps, and the output."""

    window: Window
    padding_counts: bool

    def emit(self, b: Builder, target: Target) -> None:
        first, end, by_count, output = b.integer(), b.integer(), b.pointer(F32), b.pointer(F32)
        with b.loop(first, end) as pixel:
            _, y, x = b.unravel(pixel, self.window.output)
            (output + pixel).store((by_count + self._taps(0, y) * self._taps(1, x)).load())

    def _taps(self, axis: int, position: Value) -> Value:
        """How many count along an axis."""
        window, (before, after) = self.window, self.window.pads[axis]
        start, dilation = position * window.strides[axis] - before, window.dilations[axis]
        edges = (-before, window.input[axis] + after) if self.padding_counts else (0, window.input[axis])
        first, end = (((edge - start + (dilation - 1)) // dilation).max(0).min(window.kernel[axis]) for edge in edges)
        return end - first
