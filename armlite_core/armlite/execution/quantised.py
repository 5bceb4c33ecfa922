"""Between stored values and the real ones that they mean. `layers.numerics` builds on this."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from armlite.tensor import Array, TensorInfo

Clamp = tuple[float, float]
"""The least and the greatest real value of a result."""
NO_CLAMP: Clamp = (-math.inf, math.inf)
"""The clamp that changes nothing."""


def output_bounds(output: TensorInfo, clamp: Clamp = NO_CLAMP) -> tuple[int, int]:
    """The least and the greatest stored value that an output with this clamp can have."""
    bounds = np.iinfo(output.dtype)
    least, most, scale, zero_point = bounds.min, bounds.max, output.scale, output.zero_point
    low, high = (int(min(max(round(float(end) / scale, 0) + zero_point, least), most)) for end in clamp)
    return low, high


def round_to(steps: Array, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """`clamp(round_half_even(steps) + zero_point)`. NaN becomes the lower bound."""
    low, high = output_bounds(output, clamp)
    rounded = np.rint(steps).astype(np.float64) + output.zero_point
    return np.asarray(np.fmin(np.fmax(rounded, low), high)).astype(output.dtype)


def parameters(info: TensorInfo) -> tuple[Array, Array]:
    """The float32 scales and the zero points, shaped to broadcast against the tensor."""
    if (quantization := info.quantization) is None:
        return np.array(1, np.float32), np.array(0, np.int64)
    shape = () if quantization.axis is None else (-1,) + (1,) * (info.rank - quantization.axis - 1)
    scales, points = np.fromiter(quantization.scale, np.float32), quantization.zero_point
    return scales.reshape(shape), (np.array(points) if any(points) else np.zeros(len(points), np.int64)).reshape(shape)


def centred(array: Array, info: TensorInfo) -> Array:
    """Stored values less their zero point."""
    return np.asarray(array.astype(np.int64) - parameters(info)[1])


@np.errstate(over="ignore")  # a scale may be large enough for that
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
