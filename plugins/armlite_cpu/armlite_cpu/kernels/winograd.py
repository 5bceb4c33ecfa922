"""Winograd's transforms, which turn a 3x3 convolution into a few small matrix products with far fewer multiplies.

Each square of `size + 2` inputs becomes as many values, each of which meets its own matrix of transformed weights;
the products go back to `size` by `size` outputs. In integers every step is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armlite.backends import Array
from armlite.layers import Window
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, I16, I32, Type
from armlite_cpu.ir.values import Value
from armlite_cpu.kernels.base import Kernel, ceil_div
from armlite_cpu.kernels.formula import Formula, FormulaCode, Place
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class Scheme:
    """Interpolation at 0, at each of `points` with both signs, and at infinity."""

    points: tuple[float, ...]
    integer: bool = False

    @property
    def size(self) -> int:
        return 2 * len(self.points)

    @property
    def span(self) -> int:
        return self.size + 2

    @property
    def scale(self) -> int:
        """What the weights are multiplied by along each axis, to make them whole."""
        return {2: 2, 4: 24}[self.size] if self.integer else 1

    @property
    def last_scale(self) -> int:
        """The part of that which the point at infinity leaves to the outputs, so that weights fit 16 bits."""
        return 4 if self.scale == 24 else 1

    def weight_matrix(self) -> Array:
        roots = [0.0, *(sign * point for point in self.points for sign in (1, -1))]
        rows = [np.array([1, r, r * r]) / np.prod([r - other for other in roots if other != r]) for r in roots]
        matrix = np.array([*rows, [0, 0, 1 / self.last_scale]]) * self.scale
        return np.asarray(np.rint(matrix) if self.integer else matrix)

    def spread(self, d: Sequence[Value]) -> list[Value]:
        """The input transform along one axis. The two signs of a point share their even and odd halves."""
        squares = [point * point for point in self.points]
        if self.size == 2:
            return [
                _scaled(d[0], -squares[0], d[2]),
                *_both(d[2], d[1], self.points[0]),
                _scaled(d[1], -squares[0], d[3]),
            ]
        first, last = (
            _scaled(d[i], squares[0] * squares[1], _scaled(d[i + 2], -sum(squares), d[i + 4])) for i in (0, 1)
        )
        middle = [
            value
            for point, other in zip(self.points, reversed(squares))
            for value in _both(_scaled(d[2], -other, d[4]), _scaled(d[1], -other, d[3]), point)
        ]
        return [first, *middle, last]

    def collect(self, m: Sequence[Value]) -> list[Value]:
        """The output transform along one axis."""
        halves = [(m[i] + m[i + 1], m[i] - m[i + 1]) for i in range(1, self.span - 1, 2)]
        outputs = []
        for power in range(self.size):
            total = m[0] if power == 0 else _scaled(m[-1], self.last_scale) if power == self.size - 1 else None
            for point, pair in zip(self.points, halves):
                total = _scaled(pair[power % 2], point**power, total)
            assert total is not None
            outputs.append(total)
        return outputs

    def unscale(self, total: Value) -> Value:
        """Divide out the weights' scale. The sums have wrapped, so its odd factor goes by a modular inverse."""
        whole = self.scale**2
        shift = (whole & -whole).bit_length() - 1
        return _scaled(total, pow(whole >> shift, -1, 1 << 32)) >> shift if self.integer else total

    def tiles(self, window: Window) -> tuple[int, int]:
        return ceil_div(window.output[0], self.size), ceil_div(window.output[1], self.size)


def _scaled(x: Value, factor: float, addend: Value | None = None) -> Value:
    if addend is None:
        return x if factor == 1 else x * factor
    return addend + x if factor == 1 else addend - x if factor == -1 else x.mul_add(factor, addend)


def _both(even: Value, odd: Value, point: float) -> tuple[Value, Value]:
    return _scaled(odd, point, even), _scaled(odd, -point, even)


@dataclass(frozen=True)
class WinogradInput(Kernel):
    """Its arguments are the first and the end tile, the source, a pixel of padding, and the output.

    The output is by tile, then position, then `pitch` channels.
    """

    scheme: Scheme
    window: Window
    channels: int
    source: Type
    pitch: int

    def emit(self, b: Builder, target: Target) -> None:
        scheme = self.scheme
        height, width = self.window.input
        type = I16 if self.scheme.integer else F32
        first = b.integer()
        end = b.integer()
        source = b.pointer(self.source)
        padding = b.pointer(self.source)
        output = b.pointer(type)
        lanes = target.vector_bytes // type.itemsize
        span = range(scheme.span)
        with b.loop(first, end) as tile:
            picture, *position = b.unravel(tile, scheme.tiles(self.window))
            top, left = (at * scheme.size - before for at, (before, _) in zip(position, self.window.pads))
            corner = source + ((picture * height + top) * width + left) * self.channels
            rows = [(top + y).within(height) for y in span]
            columns = [(left + x).within(width) for x in span]
            pixels = [
                [(corner + (y * width + x) * self.channels).where(rows[y] & columns[x], padding) for y in span]
                for x in span
            ]
            results = output + (tile - first) * (scheme.span**2 * self.pitch)
            with b.loop(0, self.channels, lanes) as channel:
                by_column = [scheme.spread([(p + channel).load(lanes).to(type) for p in column]) for column in pixels]
                own = results + channel
                for y, row in enumerate(zip(*by_column)):
                    for x, value in enumerate(scheme.spread(row)):
                        (own + (y * scheme.span + x) * self.pitch).store(value)


@dataclass(frozen=True)
class WinogradOutput(Kernel):
    """Its arguments are the first and the end tile, the first and the end channel, the products, and the formula's.

    The status is 1 if a float sum is not finite. The transforms spread such a value over its whole tile.
    """

    scheme: Scheme
    window: Window
    channels: int
    pitch: int
    formula: Formula

    def emit(self, b: Builder, target: Target) -> None:
        scheme = self.scheme
        lanes = target.lanes
        type = I32 if self.scheme.integer else F32
        first, end, first_channel, end_channel = (b.integer() for _ in range(4))
        products = b.pointer(type)
        code = FormulaCode(b, target, self.formula)
        spoilt = b.variable(b.constant(F32.times(lanes), 0))
        span = range(scheme.span)
        whole = self.channels // lanes * lanes
        with b.loop(first, end) as tile:
            position = b.unravel(tile, scheme.tiles(self.window))

            def block(channel: Value, count: int) -> None:
                own = products + (tile - first) * (scheme.span**2 * self.pitch) + channel
                by_column = [
                    scheme.collect([(own + (y * scheme.span + x) * self.pitch).load(lanes) for y in span]) for x in span
                ]
                sums = [[scheme.unscale(total) for total in scheme.collect(row)] for row in zip(*by_column)]
                if not scheme.integer:  # every input reaches at least one of the corners
                    spoilt.value = ((sums[0][0] + sums[0][-1]) + (sums[-1][0] + sums[-1][-1])).mul_add(
                        0.0, spoilt.value
                    )
                self._store(b, code, position, channel, count, sums)

            if whole:
                with b.loop(first_channel, end_channel.min(whole), lanes) as channel:
                    block(channel, lanes)
            if whole < self.channels:
                with b.when(end_channel > whole):
                    block(b.index(whole), self.channels - whole)
        b.finish(spoilt.value.fold(Value.__add__).differs(0.0).select(1, 0))

    def _store(
        self, b: Builder, code: FormulaCode, tile: Sequence[Value], channel: Value, count: int, sums: list[list[Value]]
    ) -> None:
        """The last tiles may hang over the edges, so the rows and columns that they lack are stored on a condition."""
        (height, width), size = self.window.output, self.scheme.size
        top, left = tile[1] * size, tile[2] * size
        origin = [(tile[0] * height + top) * width + left, channel]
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
