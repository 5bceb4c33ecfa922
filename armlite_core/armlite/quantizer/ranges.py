"""Choosing the range that 8 bits should cover, from how a tensor's values were spread in each sample."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from armlite.layers import Unary
from armlite.layers.numerics import Clamp
from armlite.tensor import Array, Quantization, TensorInfo

STEPS = 255

_EDGES = np.concatenate([[0], np.geomspace(1e-7, 0.5, 40)])
_PLACES = np.concatenate([[0], np.sqrt(_EDGES[1:-1] * _EDGES[2:])])
SHARES = np.concatenate([np.diff(_EDGES), np.diff(_EDGES)[::-1]])
"""The share of a tensor's values that each of its `quantiles` stands for."""
_CANDIDATES = 2.0 ** (-np.arange(0, 128) / 8)
_CLIPPING_WEIGHT = 2
"""Large values carry more of a network's answer than their squares say."""
_NEAR_THE_END = int(np.searchsorted(_PLACES, 1e-4))
_USUAL_VARIATION = 0.15
"""Of a tensor's large values from one sample to the next, until the samples show their own."""
_UNSEEN = 2
_SMALLEST_SCALE = 1e-12


class Range(NamedTuple):
    """It always holds zero, which padding and ReLU need to be exact."""

    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    def hull(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))

    def within(self, clamp: Clamp) -> Range:
        return Range(min(max(self.low, clamp[0]), 0), max(min(self.high, clamp[1]), 0))

    def quantization(self, dtype: np.dtype[np.integer]) -> Quantization:
        scale = max(self.span / STEPS, _SMALLEST_SCALE) if self.span else 1 / STEPS
        return Quantization(scale, round(-self.low / scale) + np.iinfo(dtype).min)


def quantiles(values: Array) -> Array:
    """Values at fixed places in the sorted order, closest together at both ends."""
    ordered = np.sort(values, axis=None)
    ranks = (_PLACES * ordered.size).astype(np.intp)
    return np.concatenate([ordered[ranks], ordered[-1 - ranks[::-1]]])


def best_range(spreads: Array, activation: Unary | None = None) -> Range:
    """The range with the least relative error in the average sample, from a row of `quantiles` for each.

    Each sample's error is relative to its own size, so that one of wild values counts no more than any other. Where
    only an `activation` reads the tensor, it is the error of that which counts.
    """
    values = spreads.astype(np.float64)
    function = _function(activation, values)
    results = function(values)
    energies = np.maximum(results**2 @ SHARES, np.finfo(np.float64).tiny)

    def loss(low: float, high: float) -> float:
        inside = values.clip(low, high)
        clipped, noise = function(inside), np.minimum(np.abs(inside), (high - low) / STEPS / math.sqrt(12))
        rounding = (function(inside - np.sign(inside) * noise) - clipped) ** 2
        squares = _CLIPPING_WEIGHT * (results - clipped) ** 2 + rounding
        return float(np.sqrt(np.minimum(squares @ SHARES, energies) / energies).mean())

    lowest, highest = min(values.min(), 0), max(values.max(), 0)
    # Both ends start from a typical sample: moving one alone gains nothing while an outlier holds the other.
    low, high = min(np.median(values[:, 0]), 0), max(np.median(values[:, -1]), 0)
    for _ in range(2):
        high = min(_candidates(highest, high), key=lambda end: loss(low, end))
        low = min(_candidates(lowest, low), key=lambda end: loss(end, high))
    return Range(float(low), float(high))


def _candidates(extreme: float, typical: float) -> list[float]:
    return [end for end in extreme * _CANDIDATES if abs(end) > abs(typical) / 16] + [typical]


def input_range(spreads: Array, usual: Range) -> Range:
    """Inputs are often pixels, which lie on a grid. Bytes can then hold them exactly, or else miss each by half."""
    values = np.unique(spreads[(spreads >= 2 * usual.low) & (spreads <= 2 * usual.high)]).astype(np.float64)
    if len(values) < 2:
        return usual
    span = max(values[-1], 0) - min(values[0], 0)
    count = round(span / np.diff(values).min())
    if not STEPS // 2 < count <= STEPS:
        return usual
    step = np.ptp(values) / round(np.ptp(values) / np.diff(values).min())
    if np.abs(values / step - np.rint(values / step)).max() > 0.01:  # zero is not on the grid
        return Range(*(float(end) * (1 + 2 / STEPS) for end in (min(values[0], 0), max(values[-1], 0))))
    below = round(-values[0] / step) + (STEPS - count) // 2 if values[0] < 0 else 0
    return Range(-below * step, (STEPS - below) * step)


def headroom(spreads: Array) -> float:
    """How far other inputs may reach beyond the samples: the further, the fewer those are and the more they differ."""
    ends = np.abs(spreads[:, [_NEAR_THE_END, -1 - _NEAR_THE_END]]).max(axis=1)
    logs = np.log(ends[ends > 0])
    squares = np.minimum((logs - np.median(logs)) ** 2, 1).sum() if logs.size else 0
    variation = math.sqrt((squares + _USUAL_VARIATION**2) / max(len(logs), 1))
    return 1 + _UNSEEN * variation / math.sqrt(len(spreads))


def _function(activation: Unary | None, values: Array) -> Callable[[Array], Array]:
    """The activation over the span of these values, from a table that is finest near zero."""
    if activation is None:
        return lambda x: x
    x = np.sinh(np.linspace(-1, 1, 2001) * np.arcsinh(np.abs(values).max()))
    info = TensorInfo(x.shape, x.dtype)
    with np.errstate(all="ignore"):
        (y,) = activation.evaluate([x], [info], [info])
    return lambda points: np.asarray(np.interp(points, x, y))
