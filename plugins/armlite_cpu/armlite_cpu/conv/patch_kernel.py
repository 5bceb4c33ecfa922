"""Gathering each output pixel's window into a row, which turns a convolution into a matrix product."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from armlite.layers import Window
from armlite.sizes import greatest
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import U8
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.movement.byte_kernel import copy_bytes
from armlite_cpu.targets.base import Target


class Patches(Kernel, frozen=True):
    """Its arguments are the first and the end pixel, the source, one tap of padding, and the output.

    The output needs a vector of room after it.
    """

    window: Window
    pixel_bytes: int
    tap_bytes: int
    """Less than a pixel when the channels are in groups."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.window.kernel) * self.tap_bytes

    def emit(self, b: Builder, target: Target) -> None:
        window, first, end = self.window, b.integer(), b.integer()
        source, padding, output = b.pointer(U8), b.pointer(U8), b.pointer(U8)
        width = window.output[-1]
        # Pixels go a line at a time, so that few need their coordinates worked out.
        with b.loop(first // width, (end + (width - 1)) // width) as line:
            picture, *outer = b.unravel(line, window.output[:-1])
            image = source + picture * (math.prod(window.input) * self.pixel_bytes)
            base = line * width
            with b.loop((first - base).max(0), (end - base).min(width)) as x:
                corner = [at * s - before for at, s, (before, _) in zip([*outer, x], window.strides, window.pads)]
                origin, row = image + self._offset(corner), output + (base + x - first) * self.row_bytes
                reaches = zip(corner, window.input, window.kernel, window.dilations)
                inside = _all([at.within(greatest(size - (k - 1) * d, 0)) for at, size, k, d in reaches])
                with b.when(inside):
                    self._copy_whole(b, target, origin, row)
                with b.when(~inside):
                    self._copy_clipped(b, target, corner, origin, padding, row)

    def _copy_whole(self, b: Builder, target: Target, origin: Pointer, row: Pointer) -> None:
        window = self.window
        merged = window.dilations[-1] == 1 and self.tap_bytes == self.pixel_bytes  # a kernel row is then one run
        runs = (*window.kernel[:-1], 1 if merged else window.kernel[-1])
        run_bytes = self.row_bytes // math.prod(runs)

        def copy(index: Index, tap: Sequence[Index]) -> None:
            start = origin + self._offset([at * d for at, d in zip(tap, window.dilations)])
            copy_bytes(b, target, start, row + index * run_bytes, run_bytes, spill=True)

        if self.row_bytes <= 32 * target.vector_bytes and math.prod(runs) <= 16:
            for number, fixed in enumerate(itertools.product(*map(range, runs))):
                copy(number, fixed)
        else:
            with b.loop(0, math.prod(runs)) as index:
                copy(index, b.unravel(index, runs[1:]))

    def _copy_clipped(
        self, b: Builder, target: Target, corner: Sequence[Value], origin: Pointer, padding: Pointer, row: Pointer
    ) -> None:
        window, width = self.window, self.window.kernel[-1]
        with b.loop(0, math.prod(window.kernel[:-1])) as line:
            outer = b.unravel(line, window.kernel[1:-1])
            with b.loop(0, width) as x:
                moves = [at * d for at, d in zip([*outer, x], window.dilations)]
                exists = _all([(at + move).within(size) for at, move, size in zip(corner, moves, window.input)])
                start = (origin + self._offset(moves)).where(exists, padding)
                copy_bytes(b, target, start, row + (line * width + x) * self.tap_bytes, self.tap_bytes, spill=True)

    def _offset(self, position: Sequence[Index]) -> Index:
        offset = position[0]
        for at, size in zip(position[1:], self.window.input[1:]):
            offset = offset * size + at
        return offset * self.pixel_bytes


def _all(flags: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, flags)
