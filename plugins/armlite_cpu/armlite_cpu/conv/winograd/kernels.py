"""The kernels that take square tiles of a picture to Winograd's products, and back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from armlite.layers import Window
from armlite.sizes import Dim
from armlite_cpu.conv.winograd.scheme import Scheme
from armlite_cpu.fusion.formula import Formula, FormulaCode, Place
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target


class WinogradInput(Kernel, frozen=True):
    """Its arguments are the first, the end and the last tile, the source, a pixel of padding, and the output.

    Tiles past the last repeat it. The output is by tile, then position, then `pitch` channels.
    """

    scheme: Scheme
    window: Window
    channels: int
    source: Type
    source_pitch: int
    type: Type
    pitch: int

    def emit(self, b: Builder, target: Target) -> None:
        scheme = self.scheme
        height, width = self.window.input
        type, b.factor_register = self.type, target.lane_register
        first, end, last = b.integer(), b.integer(), b.integer()
        source = b.pointer(self.source)
        padding = b.pointer(self.source)
        output = b.pointer(type)
        lanes = target.vector_bytes // type.itemsize
        span = range(scheme.span)
        with b.loop(first, end) as tile:
            picture, *position = b.unravel(tile.min(last), scheme.tiles(self.window))
            top, left = (
                at * (scheme.size * scheme.stride) - before for at, (before, _) in zip(position, self.window.pads)
            )
            corner = source + ((picture * height + top) * width + left) * self.source_pitch
            rows = [(top + y).within(height) for y in span]
            columns = [(left + x).within(width) for x in span]
            pixels = [
                [(corner + (y * width + x) * self.source_pitch).where(rows[y] & columns[x], padding) for y in span]
                for x in span
            ]
            results = output + (tile - first) * (scheme.positions * self.pitch)
            with b.loop(0, self.channels, lanes) as channel:
                by_column = [scheme.spread([(p + channel).load(lanes).to(type) for p in column]) for column in pixels]
                own = results + channel
                for y, row in enumerate(zip(*by_column)):
                    for x, value in enumerate(scheme.spread(row)):
                        (own + (y * scheme.span + x) * self.pitch).store(value)


class WinogradOutput(Kernel, frozen=True):
    """Its arguments are the first and the end tile, the first and the end channel, the products, and the formula's.

    The status is 1 if a float sum is not finite. The transforms spread such a value over its whole tile.
    """

    scheme: Scheme
    window: Window
    channels: int
    type: Type
    pitch: int
    formula: Formula

    def emit(self, b: Builder, target: Target) -> None:
        scheme = self.scheme
        lanes = target.vector_bytes // self.type.itemsize
        first, end, first_channel, end_channel = (b.integer() for _ in range(4))
        products = b.pointer(self.type)
        code = FormulaCode(b, target, self.formula, lanes)
        spoilt = b.variable(b.constant(self.type.times(lanes), 0))
        whole = self.channels // lanes * lanes
        with b.loop(first, end) as tile:
            position = self._position(b, tile)

            def block(channel: Value, count: int) -> None:
                sums = self._sums(products + (tile - first) * (scheme.positions * self.pitch) + channel, lanes)
                if not scheme.integer:
                    spoilt.value = functools.reduce(operator.add, self._telltales(sums)).mul_add(0.0, spoilt.value)
                self._store(b, code, position, channel, count, sums)

            if whole:
                with b.loop(first_channel, end_channel.min(whole), lanes) as channel:
                    block(channel, lanes)
            if whole < self.channels:
                with b.when(end_channel > whole):
                    block(b.index(whole), self.channels - whole)
        b.finish(spoilt.value.fold(Value.__add__).differs(0).select(1, 0))

    def _telltales(self, sums: list[list[Value]]) -> list[Value]:
        """An input that the transforms spread reaches a corner, or with a stride at least an edge."""
        rows, columns = len(sums), len(sums[0])
        reaches = any if self.scheme.stride > 1 else all
        return [
            sums[y][x] for y, x in np.ndindex(rows, columns) if reaches((y in (0, rows - 1), x in (0, columns - 1)))
        ]

    def _position(self, b: Builder, tile: Value) -> list[Value]:
        return b.unravel(tile, self.scheme.tiles(self.window))

    def _sums(self, products: Pointer, lanes: int) -> list[list[Value]]:
        """A vector of channels for each row and column of a tile."""
        scheme, span = self.scheme, range(self.scheme.span)
        by_column = [
            scheme.collect([(products + (y * scheme.span + x) * self.pitch).load(lanes) for y in span]) for x in span
        ]
        return [[scheme.unscale(total) for total in scheme.collect(row)] for row in zip(*by_column)]

    def _store(
        self, b: Builder, code: FormulaCode, tile: Sequence[Value], channel: Value, count: int, sums: list[list[Value]]
    ) -> None:
        """The last tiles may hang over the edges, so the rows and columns that they lack are stored on a condition."""
        (height, width), size = self.window.output, self.scheme.size
        top, left = tile[1] * size, tile[2] * size
        origin = [(tile[0] * height + top) * width + left, channel]
        if isinstance(height, Dim) or isinstance(width, Dim):
            rows_left, columns_left = (height - top).min(size), (width - left).min(size)
            is_whole = (rows_left + columns_left).equals(2 * size)
            with b.when(is_whole):
                code.store(origin, [Place((y * width + x, 0), count, sums[y][x]) for y, x in np.ndindex(size, size)])
            with b.when(~is_whole):
                self._store_part(b, code, origin, count, sums, rows_left, columns_left)
            return
        sure_rows, sure_columns = height % size or size, width % size or size
        for rows, has_rows in ((range(sure_rows), None), (range(sure_rows, size), top + size <= height)):
            for columns, has_columns in (
                (range(sure_columns), None),
                (range(sure_columns, size), left + size <= width),
            ):
                places = [Place((y * width + x, 0), count, sums[y][x]) for y in rows for x in columns]
                flags = [flag for flag in (has_rows, has_columns) if flag is not None]
                if places and flags:
                    with b.when(flags[0] & flags[-1]):
                        code.store(origin, places)
                elif places:
                    code.store(origin, places)

    def _store_part(
        self, b: Builder, code: FormulaCode, origin: list[Value], count: int, sums: list[list[Value]], *sizes: Value
    ) -> None:
        """Only these rows and columns of a tile. They go through the stack, so that one loop serves any number."""
        type, size, width = sums[0][0].type, self.scheme.size, self.window.output[1]
        held = b.array(type.element, size * size * type.lanes)
        for y, x in np.ndindex(size, size):
            (held + (y * size + x) * type.lanes).store(sums[y][x])
        with b.loop(0, sizes[0]) as row, b.loop(0, sizes[1]) as column:
            total = (held + (row * size + column) * type.lanes).load(type.lanes)
            code.store([origin[0] + row * width + column, origin[1]], [Place((0, 0), count, total)])
