"""Copying rows of a picture into a padded one, which a convolution can then read with no test at all."""

from __future__ import annotations

from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.kernels.gemm import as_source
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class Border(Kernel):
    """Its arguments are the first and the end row, which may lie outside the picture; the picture's height; the
    picture; one element of padding; and the output, which needs a vector of room after it.

    Lengths are in elements. Values are converted as a dot of the output's type takes them.
    """

    source: Type
    output: Type
    length: int
    before: int
    pitch: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, height = b.integer(), b.integer(), b.integer()
        source = b.pointer(self.source)
        padding = b.pointer(self.source)
        output = b.pointer(self.output)
        lanes = target.vector_bytes // self.output.itemsize
        stop = min(self.before + self.length, self.pitch)
        fill = as_source(padding.broadcast(lanes), self.output)
        with b.loop(first, end) as y:
            row, inside = output + (y - first) * self.pitch, y.within(height)
            # Each part spills into the next, which is written after it.
            _fill(b, row, fill, 0, inside.select(self.before, self.pitch))
            with b.when(inside):
                with b.loop(0, stop - self.before, lanes) as at:
                    (row + self.before + at).store(as_source((source + y * self.length + at).load(lanes), self.output))
                _fill(b, row, fill, stop, b.index(self.pitch))


def _fill(b: Builder, row: Pointer, fill: Value, start: int, stop: Value) -> None:
    with b.loop(start, stop, fill.type.lanes) as at:
        (row + at).store(fill)
