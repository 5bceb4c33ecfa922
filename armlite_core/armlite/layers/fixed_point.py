"""Fixed-point arithmetic on int64 arrays, with the roundings that TFLite's integer LSTM is specified in.

Recurrence feeds a difference of one step back in until it is many, so these follow TFLite to the bit.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from armlite.layers import numerics
from armlite.tensor import Array, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

ONE = 32767
"""1 with 15 bits of fraction, as near as int16 gets."""


class Multiplier(NamedTuple):
    """A positive ratio, as `mantissa * 2**(left - right - 31)`. Each field is an int64 array."""

    mantissa: Array
    left: Array
    right: Array

    @classmethod
    def of(cls, ratio: ArrayLike) -> Multiplier:
        fraction, exponent = np.frexp(np.clip(np.asarray(ratio, np.float64), 2.0**-32, 2.0**29))
        mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
        carry = mantissa >> 31
        return cls(mantissa >> carry, np.maximum(exponent + carry, 0), np.maximum(-exponent - carry, 0))

    def __call__(self, x: Array) -> Array:
        """`x` times the ratio. The left shift wraps as int32 does, and the result is rounded twice."""
        widened = (x << self.left).astype(np.int32).astype(np.int64)
        return shift_right((widened * self.mantissa + (1 << 30)) >> 31, self.right)


def shift_right(x: Array, bits: Any) -> Array:
    """`x / 2**bits`, with halves rounded away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + ((1 << bits) >> 1)) >> bits))


def saturate(x: Array) -> Array:
    """Clamp to the range of int16."""
    return np.asarray(np.clip(x, -ONE - 1, ONE))


@functools.cache
def logistic_table() -> Array:
    """The logistic function from 12 bits of fraction to 15, indexed by the input's bits read as unsigned."""

    def logistic(x: Array) -> Array:
        positive = saturate(2 * _two_over_one_plus(_exp_of_negative(-np.abs(x), 12)))
        return np.where(x == 0, 1 << 14, np.where(x > 0, positive, ONE - positive))

    return _table(logistic)


@functools.cache
def tanh_table(fraction_bits: int) -> Array:
    """The same for tanh, from any number of bits of fraction from 9 up. TFLite has none past 15, so those are exact."""

    def tanh(x: Array) -> Array:
        if fraction_bits > 15:
            return np.asarray(np.rint(np.tanh(x / 2**fraction_bits) * 2**15))
        quotient = _two_over_one_plus(_exp_of_negative(-np.abs(x), fraction_bits - 1))
        return np.asarray(np.sign(x) * saturate(4 * (quotient - (1 << 13))))

    return _table(tanh)


def _table(function: Any) -> Array:
    table = numerics.table(lambda x: function(x.astype(np.int64)), TensorInfo((), np.int16)).astype(np.int16)
    table.flags.writeable = False
    return table


def _times(a: Any, b: Any) -> Array:
    return np.asarray((a * b + (1 << 14)) >> 15)


def _exp_of_negative(x: Array, fraction_bits: int) -> Array:
    """A Taylor series around -1/8 covers the last quarter, and each higher bit of `-x` is one more factor."""
    quarter = 1 << (fraction_bits - 2)
    last = (x & (quarter - 1)) - quarter
    offset = (last << (15 - fraction_bits)) + (1 << 12)
    square = _times(offset, offset)
    higher = shift_right(_times(square, square), 2) + _times(square, offset)
    series = offset + shift_right(_times(higher, round(2**15 / 3)) + square, 1)
    centre = round(math.exp(-1 / 8) * 2**15)
    result = saturate(centre + _times(centre, series))
    for power in range(-2, min(15 - fraction_bits, 5)):
        is_set = (last - x) >> (fraction_bits + power) & 1
        result = np.where(is_set, _times(result, round(math.exp(-(2.0**power)) * 2**15)), result)
    return np.where(x == 0, ONE, np.where(x < -(32 << fraction_bits), 0, result))


def _two_over_one_plus(x: Array) -> Array:
    """Newton's division, giving 13 bits of fraction."""
    half_sum = (x + ONE + 1) >> 1
    estimate = round(48 / 17 * 2**13) + _times(half_sum, round(-32 / 17 * 2**13))
    for _ in range(3):
        estimate = estimate + saturate(4 * _times(estimate, (1 << 13) - _times(half_sum, estimate)))
    return estimate
