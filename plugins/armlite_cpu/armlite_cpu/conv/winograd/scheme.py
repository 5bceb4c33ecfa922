"""Winograd's transforms, which turn a convolution into a few small matrix products with far fewer multiplies.

Along an axis, `span` inputs become as many values, each of which meets its own matrix of transformed weights; the
products go back to `size` outputs. In integers every step is exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from armlite.backends import Array
from armlite.layers import Window
from armlite.sizes import least
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.ir.values import Value


class Scheme(Struct, frozen=True):
    """Interpolation at 0, at each of `points` with both signs, and at infinity."""

    points: tuple[float, ...]
    integer: bool = False
    taps: int = 3
    axes: int = 2
    """1 for a signal."""
    pieces: int = 1
    """A longer kernel is cut into this many of `taps` each, whose inputs count as further channels."""
    lone: float = 0
    """A further point, with one sign only, which makes a tile one larger."""
    stride: int = 1
    """With 2, the outer taps meet every other input through the transforms, and the middle tap the rest as they are."""

    @property
    def order(self) -> int:
        """How many values the interpolation takes along an axis."""
        return 2 * len(self.points) + 2 + bool(self.lone)

    @property
    def size(self) -> int:
        return self.order - ceil_div(self.taps, self.stride) + 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + self.taps

    @property
    def positions(self) -> int:
        return self.span if self.axes == 1 else self.span * self.span

    @property
    def matrices(self) -> list[int]:
        """Which matrix of transformed weights each position meets. Those of a middle tap share one."""
        along = [min(index, self.order) for index in range(self.span)]
        return along if self.axes == 1 else [y * (along[-1] + 1) + x for y in along for x in along]

    @property
    def scale(self) -> int:
        """What the weights are multiplied by along each axis, to make them whole."""
        return {2: 2, 4: 24}[self.size] if self.integer else 1

    @property
    def last_scale(self) -> int:
        """The part of that which the point at infinity leaves to the outputs, so that weights fit 16 bits."""
        return 4 if self.scale == 24 else 1

    def weight_matrix(self) -> Array:
        roots = [0.0, *(sign * point for point in self.points for sign in (1, -1)), *[self.lone] * bool(self.lone)]
        powers = np.arange(ceil_div(self.taps, self.stride))
        rows = [r**powers / np.prod([r - other for other in roots if other != r]) for r in roots]
        matrix = np.array([*rows, (powers == powers[-1]) / self.last_scale]) * self.scale
        if self.stride == 2:
            matrix = np.vstack([np.insert(matrix, 1, 0, axis=1), [0, 1, 0]])
        return np.asarray(np.rint(matrix) if self.integer else matrix)

    def spread(self, inputs: Sequence[Value]) -> list[Value]:
        """The input transform along one axis. The two signs of a point share their even and odd halves."""
        d, between = inputs[:: self.stride], inputs[1::2] if self.stride == 2 else []
        squares, lone = [point * point for point in self.points], []
        if self.lone:
            lone.append(_with_roots(squares, d[1:-1:2]))
            d = [_scaled(own, -self.lone, following) for own, following in itertools.pairwise(d)]
        first, last = (_with_roots(squares, d[i::2]) for i in (0, 1))
        middle: list[Value] = []
        for point in self.points:
            others = [square for square in squares if square != point * point]
            middle += _both(_with_roots(others, d[2::2]), _with_roots(others, d[1:-1:2]), point)
        return [first, *middle, *lone, last, *between]

    def collect(self, products: Sequence[Value]) -> list[Value]:
        """The output transform along one axis."""
        m, between = products[: self.order], products[self.order :]
        halves = [(m[i] + m[i + 1], m[i] - m[i + 1]) for i in range(1, 2 * len(self.points), 2)]
        outputs = []
        for power in range(self.size):
            total = m[0] if power == 0 else _scaled(m[-1], self.last_scale) if power == self.size - 1 else None
            if between:
                total = _scaled(between[power], 1, total)
            for point, pair in zip(self.points, halves):
                total = _scaled(pair[power % 2], point**power, total)
            if self.lone:
                total = _scaled(m[-2], self.lone**power, total)
            assert total is not None
            outputs.append(total)
        return outputs

    def unscale(self, total: Value) -> Value:
        """Divide out the weights' scale. The sums have wrapped, so its odd factor goes by a modular inverse."""
        whole = self.scale**2
        shift = (whole & -whole).bit_length() - 1
        return _scaled(total, pow(whole >> shift, -1, 1 << 32)) >> shift if self.integer else total

    def tiles(self, window: Window) -> tuple[int, int]:
        """How many there are down and across. Those of a dilated signal interleave."""
        if self.axes == 1:
            whole, rest = divmod(window.output[1], self.size * window.dilations[1])
            return 1, whole * window.dilations[1] + least(rest, window.dilations[1])
        return ceil_div(window.output[0], self.size), ceil_div(window.output[1], self.size)


def _scaled(x: Value, factor: float, addend: Value | None = None) -> Value:
    if addend is None:
        return x if factor == 1 else x * x.code.factor(x.type, factor)
    return addend + x if factor == 1 else addend - x if factor == -1 else x.mul_add(factor, addend)


def _with_roots(roots: Sequence[float], values: Sequence[Value]) -> Value:
    """The values, weighted by the coefficients of the polynomial that has these roots. The constant comes first."""
    coefficients: list[float] = [1]
    for root in roots:
        coefficients = [lower - root * own for lower, own in zip([0, *coefficients], [*coefficients, 0])]
    total = values[-1]
    for value, coefficient in reversed(list(zip(values[:-1], coefficients))):
        total = _scaled(value, coefficient, total)
    return total


def _both(even: Value, odd: Value, point: float) -> tuple[Value, Value]:
    return _scaled(odd, point, even), _scaled(odd, -point, even)
