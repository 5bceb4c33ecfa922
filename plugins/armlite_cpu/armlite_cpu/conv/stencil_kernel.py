"""The window that depthwise convolutions and pools slide over each channel."""

from __future__ import annotations

import functools
from collections.abc import Callable

from armlite.layers import Window
from armlite_cpu.fusion.formula import Formula, FormulaCode, Place
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, ceil_div, in_pieces
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.taps import Taps

UNROLLED_TAPS = 9
UNROLLED_WIDTH = 11
_SHARED_COLUMNS = 64  # later ones are addressed one by one, so that a huge stride needs no huge row of padding


class Stencil(Kernel, frozen=True):
    """`formula` of each window, for a block of outputs, in tiles of `pixels` neighbours by a block of channels.

    Its arguments are the first and the end row, the first and the end column, the source, `padding_size` elements of
    padding, the weights, and then the formula's, whose axes are pixel and channel. The weights are, for each block,
    its initial sums and its taps. The blocks of a pool share theirs.
    """

    taps: Taps
    window: Window
    channels: int
    pitch: int
    """The elements from one pixel of the source to the next."""
    source: Type
    pixels: int
    row_bytes: int
    """Of the weights of one block in one kernel row; 0 for a pool."""
    formula: Formula
    overhang: tuple[int, int]
    """The most columns of padding that a window reads before a row, and after it."""

    @property
    def columns(self) -> list[list[int]]:
        """The input column that each tap of each pixel in a tile reads."""
        window, width = self.window, self.window.kernel[1]
        taps = range(width if width <= UNROLLED_WIDTH else 1)
        return [[p * window.strides[1] + k * window.dilations[1] for k in taps] for p in range(self.pixels)]

    @property
    def padding_size(self) -> int:
        """Enough for a row of a tile to be read from, where all of it is padding."""
        return min(self.columns[-1][-1] + 1, _SHARED_COLUMNS) * self.pitch

    def emit(self, b: Builder, target: Target) -> None:
        window, (first, end, first_x, end_x) = self.window, (b.integer() for _ in range(4))
        source, padding, weights = b.pointer(self.source), b.pointer(self.source), b.pointer(U8)
        part = min(target.vector_bytes // self.taps.sums.itemsize, self.taps.lanes)
        code = FormulaCode(b, target, self.formula, part)
        height, width = window.output
        lanes = self.taps.lanes
        block_bytes = lanes * self.taps.sums.itemsize + window.kernel[0] * self.row_bytes if self.row_bytes else 0
        with b.loop(first, end) as row, b.loop(first_x, end_x, self.pixels) as tile_start:
            picture, y = b.unravel(row, [height])
            x = tile_start.min(end_x - self.pixels)  # the last tile steps back over the one before it
            top, left = (at * s - before for at, s, (before, _) in zip((y, x), window.strides, window.pads))
            image = source + picture * (window.input[0] * window.input[1] * self.pitch)

            def locate(kernel_row: Index, shift: Index = 0) -> Callable[[int], Pointer]:
                return self._locator(image, padding, top + kernel_row * window.dilations[0], left + shift)

            unrolled = window.kernel[0] * window.kernel[1] <= UNROLLED_TAPS
            located = [locate(kernel_row) for kernel_row in range(window.kernel[0])] if unrolled else []

            def block(channel: Index, count: int) -> None:
                packed = (weights + channel * (block_bytes // lanes)).cast(self.taps.sums)
                sums = self.taps.load_initial(packed, self.pixels)
                factors = (packed + lanes).cast(U8)
                if unrolled:
                    pixels = functools.cache(lambda kernel_row, column: located[kernel_row](column) + channel)
                    sums = self.taps.advance(sums, pixels, factors.cast(self.taps.weight), len(located), self.columns)
                else:
                    sums = self._loop_over_taps(b, sums, locate, channel, factors)
                places = [
                    Place((pixel, start), min(part, count - start), total.part(start, part))
                    for pixel, total in enumerate(self.taps.finish(sums))
                    for start in range(0, count, part)
                ]
                code.store([row * width + x, channel], places)

            in_pieces(b, self.channels, lanes, block)

    def _locator(self, image: Pointer, padding: Pointer, y: Value, left: Value) -> Callable[[int], Pointer]:
        """Where each column of a tile is on one input row. Only those that can fall outside are tested."""
        window, (height, width) = self.window, self.window.input
        exists = y.within(height)
        start = image + (y * width + left) * self.pitch
        line = start.where(exists, padding)
        inside = range(self.overhang[0], min(window.reach(1, self.pixels) - self.overhang[1], _SHARED_COLUMNS))
        tested = {
            column: (start + column * self.pitch).where(exists & (left + column).within(width), padding)
            for column in sorted({column for taps in self.columns for column in taps})
            if window.kernel[1] > UNROLLED_WIDTH or column not in inside
        }
        return lambda column: tested.get(column) or line + column * self.pitch

    def _loop_over_taps(
        self,
        b: Builder,
        initial: list[Value],
        locate: Callable[[Index, Index], Callable[[int], Pointer]],
        channel: Index,
        factors: Pointer,
    ) -> list[Value]:
        height, width = self.window.kernel
        sums = [b.variable(value) for value in initial]
        turns = 1 if width <= UNROLLED_WIDTH else width
        with b.loop(0, height) as kernel_row, b.loop(0, turns) as tap:
            line = locate(kernel_row, tap * self.window.dilations[1])
            weights = (factors + (kernel_row * self.row_bytes + tap * ceil_div(self.row_bytes, turns))).cast(
                self.taps.weight
            )
            values = [total.value for total in sums]
            for total, value in zip(
                sums, self.taps.advance(values, lambda _, x: line(x) + channel, weights, 1, self.columns)
            ):
                total.value = value
        return [total.value for total in sums]
