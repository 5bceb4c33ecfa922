"""The arithmetic of quantised layers, defined once in steps that every device computes exactly.

A backend that takes its multipliers, bounds and tables from here, and follows `requantize` without fusing a
multiply into an add, gives the same bytes as the reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from armlite.tensor import Array, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Clamp = tuple[float, float]
NO_CLAMP: Clamp = (-math.inf, math.inf)


def is_8bit(info: TensorInfo) -> bool:
    return info.quantization is not None and info.dtype.itemsize == 1


def multiplier(ratio: ArrayLike) -> Array:
    """A ratio of scales as float32, capped so that its product with any accumulator stays finite."""
    return np.asarray(np.minimum(np.asarray(ratio, np.float64), 2.0**60), np.float32)


def output_bounds(output: TensorInfo, clamp: Clamp = NO_CLAMP) -> tuple[int, int]:
    """The least and the greatest stored value that an output with this clamp can have."""
    bounds = np.iinfo(output.dtype)
    low, high = np.clip(np.rint(np.array(clamp) / output.scale) + output.zero_point, bounds.min, bounds.max)
    return int(low), int(high)


def round_to(steps: Array, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """`clamp(round_half_even(steps) + zero_point)`. NaN becomes the lower bound."""
    low, high = output_bounds(output, clamp)
    rounded = np.rint(steps).astype(np.float64) + output.zero_point
    return np.asarray(np.fmin(np.fmax(rounded, low), high)).astype(output.dtype)


def requantize(accumulator: Array, factor: ArrayLike, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """`clamp(round_half_even(float32(accumulator) * factor) + zero_point)`, with `factor` from `multiplier`."""
    return round_to(accumulator.astype(np.float32) * np.asarray(factor, np.float32), output, clamp)


def parameters(info: TensorInfo) -> tuple[Array, Array]:
    """The float32 scales and the zero points, shaped to broadcast against the tensor."""
    if (quantization := info.quantization) is None:
        return np.array(1, np.float32), np.array(0, np.int64)
    shape = () if quantization.axis is None else (-1,) + (1,) * (info.rank - quantization.axis - 1)
    return np.array(quantization.scale, np.float32).reshape(shape), np.array(quantization.zero_point).reshape(shape)


def centred(array: Array, info: TensorInfo) -> Array:
    """Stored values less their zero point."""
    return np.asarray(array.astype(np.int64) - parameters(info)[1])


def to_real(array: Array, info: TensorInfo) -> Array:
    """What the stored values mean, in float32 if they are quantised or half floats."""
    if info.quantization:
        return np.asarray(centred(array, info).astype(np.float32) * parameters(info)[0])
    return array.astype(np.float32) if array.dtype == np.float16 else array


def from_real(values: Array, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """Real values as `output` stores them. Quantising divides by the scale, in the type of `values`."""
    if output.quantization is None:
        return np.asarray(clamped(values, clamp)).astype(output.dtype, copy=False)
    scale, zero_point = parameters(output)
    if output.quantization.axis is None:
        return round_to(values / scale, output, clamp)
    bounds = np.iinfo(output.dtype)
    return np.asarray(np.fmin(np.fmax(np.rint(values / scale) + zero_point, bounds.min), bounds.max), output.dtype)


def clamped(values: Array, clamp: Clamp) -> Array:
    """Clamp values that are not quantised. NaN stays NaN."""
    if clamp == NO_CLAMP:
        return values
    low: Any
    high: Any
    low, high = clamp
    if values.dtype.kind in "iu":
        bounds = np.iinfo(values.dtype)
        low, high = (int(min(max(limit, bounds.min), bounds.max)) for limit in clamp)
    return np.asarray(np.minimum(np.maximum(values, low), high))


def rescale(array: Array, source: TensorInfo, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """Move stored values from one per-tensor quantisation to another."""
    return requantize(centred(array, source), multiplier(source.scale / output.scale), output, clamp)


def table(function: Callable[[Array], Array], source: TensorInfo) -> Array:
    """`function` of every value of an 8- or 16-bit type, indexed by the value's bits read as unsigned."""
    with np.errstate(all="ignore"):
        return function(np.arange(256**source.dtype.itemsize, dtype=f"u{source.dtype.itemsize}").view(source.dtype))
