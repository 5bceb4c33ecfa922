"""RoiAlign: pooling over boxes that a model has found."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32, F64, I64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.movement.gather_kernels import checked_position
from armlite_cpu.scheduling.operations import Operation, calling
from armlite_cpu.targets.base import Target

Tap = tuple[Value, Value]
"""A pixel along one axis, and its weight."""


@LAYERS.register(layers.RoiAlign, dtypes=["float32"], open_sizes=True, takes_empty=True)
def lower_roi_align(lowering: Lowering, layer: Layer) -> None:
    op, (x, boxes, pictures) = layer.descriptor, layer.inputs
    assert isinstance(op, layers.RoiAlign)
    (batch, height, width, channels), count = x.info.sizes, layer.outputs[0].info.sizes[0]
    source, *others = map(lowering.exact_address, layer.inputs)
    check = calling(CheckFinite(), others[0])
    lowering.add(Operation((layer,), "regions", boxes.info.size, boxes.info.size, check, error="a box is not finite"))
    kernel = PoolRegions(op.op, op.size, op.samples, op.scale, op.half_pixel, Type.of(pictures.dtype), channels)
    emit = calling(kernel, batch, height, width, source, *others, lowering.address(layer.outputs[0]))
    cells = math.prod(op.size)
    samples = cells * op.samples**2 or 4 * cells + height * width // 8
    lowering.add(pooling := Operation((layer,), "regions", count * cells, count * samples * (40 + channels // 2), emit))
    pooling.error, pooling.error_sizes = "an index is out of range for a size of {}; check the input", [batch]


class CheckFinite(Kernel, frozen=True):
    """Gives a status if any float32 in a range is not finite."""

    def emit(self, b: Builder, target: Target) -> None:
        first, end, source = b.integer(), b.integer(), b.pointer(F32)
        with b.loop(first, end) as at, b.when(~((source + at).load().intrinsic("fabs") < math.inf)):
            b.finish(1)


class PoolRegions(Kernel, frozen=True):
    """Its arguments are the first and the end cell, the batch, height and width, the layer's inputs and its output."""

    op: str
    cells: tuple[int, int]
    samples: int
    scale: float
    half_pixel: bool
    index: Type
    channels: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, batch, height, width = (b.integer() for _ in range(5))
        source, boxes, pictures, output = b.pointer(F32), b.pointer(F32), b.pointer(self.index), b.pointer(F32)
        with b.loop(first, end) as cell:
            box, row, column = b.unravel(cell, self.cells)
            picture, pooled = checked_position(b, pictures + box, [batch]), output + cell * self.channels
            corners = (boxes + box * 4).load(4).to(F64) * self.scale - 0.5 * self.half_pixel
            down = _Side(b, self, corners.lane(1), corners.lane(3), row, self.cells[0], height)
            across = _Side(b, self, corners.lane(0), corners.lane(2), column, self.cells[1], width)
            share = 1.0 / (down.samples * across.samples) if self.op == "average" else 1.0
            initial = (down.is_whole & across.is_whole).select(-math.inf if self.op == "max" else 0, b.constant(F32, 0))
            in_pieces(b, self.channels, target.lanes, lambda at, lanes: (pooled + at).store(initial.splat(lanes)))
            for rows in down.taps():
                for columns in across.taps():
                    taps = [
                        (source + ((picture * height + y) * width + x) * self.channels, (u * v * share).to(F32))
                        for y, u in rows
                        for x, v in columns
                    ]
                    self._pool(b, target, taps, pooled)

    def _pool(self, b: Builder, target: Target, taps: Sequence[tuple[Pointer, Value]], pooled: Pointer) -> None:
        def piece(at: Index, lanes: int) -> None:
            total = (pooled + at).load(lanes)
            for pixel, weight in taps:
                part = (pixel + at).load(lanes) * weight
                total = target.maximum(total, part) if self.op == "max" else total + part
            (pooled + at).store(total)

        in_pieces(b, self.channels, target.lanes, piece)


class _Side:
    """The samples of a cell along one axis."""

    def __init__(
        self, b: Builder, kernel: PoolRegions, start: Value, end: Value, cell: Value, cells: int, size: Value
    ) -> None:
        step = (end - start if kernel.half_pixel else (end - start).max(1.0)) / cells
        self._b, self._size, self._start, self._step, self._cell = b, size.to(F64), start, step, cell.to(F64)
        if kernel.samples:
            self.samples = b.constant(F64, kernel.samples)
            self._first, self._end = b.index(0), b.index(kernel.samples)
        else:
            # One for each pixel of a box of any size. Those outside the picture count as 0, and most are passed over.
            self.samples = _within(step, 2.0**60).to(F32).intrinsic("ceil").to(F64)
            self._first = _within(((-2.0 - start) / step - self._cell) * self.samples - 1.0, self.samples).to(I64)
            self._end = self.samples.to(I64).min(self._first + 2 * size + 8)
        self.is_whole = (self._end - self._first).equals(self.samples.to(I64)) & (self.samples > 0.0)

    def taps(self) -> Iterator[tuple[Tap, Tap]]:
        with self._b.loop(self._first, self._end) as sample:
            position = self._start + self._step * (self._cell + (sample.to(F64) + 0.5) / self.samples)
            near = ((position >= -1.0) & (position <= self._size)).to(F64)
            inside = _within(position, self._size - 1.0)
            low = inside.to(I64)
            beyond = inside - low.to(F64)
            yield (low, (1.0 - beyond) * near), (low + (beyond > 0.0).to(I64), beyond * near)


def _within(x: Value, most: Value | float) -> Value:
    """From 0 to `most`, and 0 for NaN."""
    return (x > 0.0).select(x.min(most), 0.0)
