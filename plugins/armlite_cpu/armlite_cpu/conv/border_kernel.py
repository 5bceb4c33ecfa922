"""Copying rows of a picture into a padded one, which a convolution can then read with no test at all."""

from __future__ import annotations

from armlite_cpu.gemm.product_kernel import as_source
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target

ROOM_BYTES = 64
"""It copies this much at a time."""


class Border(Kernel, frozen=True):
    """Its arguments are the first and the end row, and the first and the end element within a row, all of which may lie
    outside the picture; the picture's height and the elements in its rows; the picture; one element of padding; and
    the output, which needs `ROOM_BYTES` of room after it.

    Values are converted as a dot of the output's type takes them.
    """

    source: Type
    output: Type
    spacing: tuple[int, int] | None = None
    """The channels and the pitch of a picture that is not dense. The arguments count as if it were."""

    def emit(self, b: Builder, target: Target) -> None:
        first, end, left, right, height, length = (b.integer() for _ in range(6))
        source = b.pointer(self.source)
        padding = b.pointer(self.source)
        output = b.pointer(self.output)
        lanes, pitch = ROOM_BYTES // self.output.itemsize, right - left
        start, stop = ((edge - left).max(0).min(pitch) for edge in (0, length))
        fill = as_source(padding.broadcast(lanes), self.output)
        with b.loop(first, end) as y:
            row, inside = output + (y - first) * pitch, y.within(height)
            # Each part spills into the next, which is written after it.
            _fill(b, row, fill, 0, inside.select(start, pitch))
            with b.when(inside):
                self._copy(b, source, y * length + left, row, start, stop, lanes)
                _fill(b, row, fill, stop, pitch)

    def _copy(
        self, b: Builder, source: Pointer, origin: Value, row: Pointer, start: Value, stop: Value, lanes: int
    ) -> None:
        if self.spacing is None:
            line = source + origin
            with b.loop(start, stop, lanes) as at:
                (row + at).store(as_source((line + at).load(lanes), self.output))
            return
        channels, pitch = self.spacing
        width, line = min(lanes, 1 << (channels - 1).bit_length()), source + (origin + start) // channels * pitch
        with b.loop(0, (stop - start) // channels) as pixel, b.loop(0, channels, width) as at:
            values = (line + pixel * pitch + at).load(width)
            (row + start + pixel * channels + at).store(as_source(values, self.output))


def _fill(b: Builder, row: Pointer, fill: Value, start: Index, stop: Value) -> None:
    with b.loop(start, stop, fill.type.lanes) as at:
        (row + at).store(fill)
