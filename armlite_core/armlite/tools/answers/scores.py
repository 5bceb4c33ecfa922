"""What any output holds, in brief."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armlite.layers import numerics
from armlite.tensor import Array, TensorInfo


@dataclass(frozen=True)
class Score:
    index: int
    score: float
    label: str | None


def real_values(array: Array, info: TensorInfo) -> Array:
    """Quantised values as the numbers that they stand for. Others are left as they are."""
    return numerics.to_real(array, info) if array.dtype.kind in "iu" else array


def class_count(values: Array) -> int | None:
    """How many classes the values score, if they are one row of real numbers."""
    is_row = values.size > 1 and values.size == max(values.shape) and values.dtype.kind in "fiu"
    return values.size if is_row else None


def top_scores(values: Array, count: int = 5, labels: Sequence[str] | None = None) -> list[Score]:
    """The highest values, best first; of equals, the earliest."""
    flat = values.ravel().astype(np.float64)
    best = np.argsort(-flat, kind="stable")[:count].tolist()
    return [Score(index, float(flat[index]), (labels[index] or None) if labels else None) for index in best]


def statistics(values: Array) -> dict[str, float]:
    if not values.size or values.dtype.kind == "c":
        return {}
    with np.errstate(all="ignore"):
        return {"min": float(values.min()), "mean": float(values.mean(dtype=np.float64)), "max": float(values.max())}
