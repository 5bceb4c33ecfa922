"""Padding that repeats what it surrounds, however many times."""

from __future__ import annotations

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import U8
from armlite_cpu.ir.values import Value
from armlite_cpu.movement.byte_kernel import copy_bytes
from armlite_cpu.targets.base import Target


class FillMargins(Kernel, frozen=True):
    """Fills the margins of lines from their middles, in place. Each place in a line is a run of `run` bytes.

    Its arguments are the first and the end run, counting only those of margins, the lengths of the first margin, the
    middle and the second margin, and the address of the lines.
    """

    mode: str
    run: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, before, size, after = (b.integer() for _ in range(5))
        lines, count = b.pointer(U8), before + after
        with b.loop(first // count, (end + count - 1) // count) as line:
            middle, start = lines + (line * (count + size) + before) * self.run, line * count
            with b.loop((first - start).max(0), (end - start).min(count)) as item:
                place = (item < before).select(item - before, item - before + size)
                source = self._source(b, place, size)
                copy_bytes(b, target, middle + source * self.run, middle + place * self.run, self.run)

    def _source(self, b: Builder, place: Value, size: Value) -> Value:
        """The place in the middle that has the same value."""
        period = {"wrap": size, "symmetric": 2 * size, "reflect": (2 * size - 2).max(1)}[self.mode]
        phase = place - b.floor_divide(place, period) * period
        return (phase < size).select(phase, period - phase - int(self.mode == "symmetric"))
