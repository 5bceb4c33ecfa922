"""The arithmetic of quantised layers, defined once in steps that every device computes exactly.

A backend that takes its multipliers, bounds and tables from here, and follows `requantize` without fusing a
multiply into an add, gives the same bytes as the reference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from armlite.execution.quantised import (
    NO_CLAMP,
    Clamp,
    centred,
    clamped,
    from_real,
    output_bounds,
    parameters,
    round_to,
    to_real,
)
from armlite.tensor import Array, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "NO_CLAMP",
    "Clamp",
    "centred",
    "clamped",
    "from_real",
    "is_8bit",
    "multiplier",
    "output_bounds",
    "parameters",
    "requantize",
    "rescale",
    "round_to",
    "table",
    "to_real",
]


def is_8bit(info: TensorInfo) -> bool:
    """Whether the tensor is quantised, in 8 bits."""
    return info.quantization is not None and info.dtype.itemsize == 1


def multiplier(ratio: ArrayLike) -> Array:
    """A ratio of scales as float32, capped so that its product with any accumulator stays finite."""
    return np.asarray(np.minimum(np.asarray(ratio, np.float64), 2.0**60), np.float32)


def requantize(accumulator: Array, factor: ArrayLike, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """`clamp(round_half_even(float32(accumulator) * factor) + zero_point)`, with `factor` from `multiplier`."""
    return round_to(accumulator.astype(np.float32) * np.asarray(factor, np.float32), output, clamp)


def rescale(array: Array, source: TensorInfo, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> Array:
    """Move stored values from one per-tensor quantisation to another."""
    return requantize(centred(array, source), multiplier(source.scale / output.scale), output, clamp)


def table(function: Callable[[Array], Array], source: TensorInfo) -> Array:
    """`function` of every value of an 8- or 16-bit type, indexed by the value's bits read as unsigned."""
    with np.errstate(all="ignore"):
        return function(np.arange(256**source.dtype.itemsize, dtype=f"u{source.dtype.itemsize}").view(source.dtype))
