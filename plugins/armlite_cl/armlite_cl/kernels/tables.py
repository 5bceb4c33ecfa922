"""The arrays that the host works out from a run's sizes. Files hold these names, so each keeps its meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from armlite import layers
from armlite.backends import Array


def _numbers(dtype: str, *values: int) -> Array:
    return np.array(values, np.int64).astype(dtype)


def _mean_factor(ratio: float, count: int) -> Array:
    return layers.numerics.multiplier([ratio / (count or 1)])


def _resize_taps(dtype: str, size: int, count: int, scale: float | None, *fields: Any) -> Array:
    """Along one axis: the source positions as uint32, or the weights as int32 or float32."""
    named = dict(zip(RESIZE_FIELDS, fields))
    resize = layers.Resize(sizes=(count,), scales=(scale,), **named)
    places, weights = (resize.integer_taps if dtype == "int32" else resize.taps)(0, size)
    return (places if dtype == "uint32" else weights).astype(dtype)


RESIZE_FIELDS = ("op", "coordinates", "rounding", "cubic_a", "exclude_outside", "antialias")
RECIPES: dict[str, Callable[..., Array]] = {"numbers": _numbers, "mean factor": _mean_factor, "resize": _resize_taps}
