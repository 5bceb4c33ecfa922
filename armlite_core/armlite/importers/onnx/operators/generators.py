"""Operators that make values from positions or by chance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.dtypes import Type, numpy_type
from armlite.importers.onnx.registry import Flag, Ints, operator
from armlite.layers.checks import require_rank
from armlite.tensor import Tensor


def _stated_type(inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    assert inputs[0]
    return numpy_type(attributes["dtype"]) if attributes.get("dtype") else inputs[0].dtype


# Range counts in float64, which satisfies any `stash_type`.
@operator("Range")
def range_(b: Builder, start: Tensor, limit: Tensor, step: Tensor, *, stash_type: int = 1) -> Tensor:
    return b.apply(layers.Range(), start, limit, step)


def _diagonals(b: Builder, x: Tensor) -> Tensor:
    """For each element of the last two axes, how far above the main diagonal it lies."""
    return b.sub(b.positions(x, -1), b.positions(x, -2))


@operator("EyeLike", gives=(_stated_type,))
def eye_like(b: Builder, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    require_rank(x.info, 2)
    return b.cast(b.binary("equal", _diagonals(b, x), k), _stated_type([x], {"dtype": dtype}))


@operator("Trilu", "com.microsoft.Trilu")
def triangle(b: Builder, x: Tensor, k: Tensor | None = None, *, upper: Flag = 1) -> Tensor:
    kept = b.binary("greater_equal" if upper else "less_equal", _diagonals(b, x), b.reshape(k, ()) if k else 0)
    return b.select(kept, x, 0)


def _noise(b: Builder, op: Any, like: Tensor, dtype: int, seed: float | None) -> Tensor:
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    return b.apply(layers.Random(op=op, dtype=_stated_type([like], {"dtype": dtype}), seed=bits), like)


@operator("RandomNormalLike", gives=(_stated_type,))
def normal_like(
    b: Builder, x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return b.add(b.mul(_noise(b, "normal", x, dtype, seed), scale), mean or None)


@operator("RandomUniformLike", gives=(_stated_type,))
def uniform_like(
    b: Builder, x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return b.add(b.mul(_noise(b, "uniform", x, dtype, seed), high - low), low or None)


@operator("RandomNormal")
def normal(
    b: Builder, *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return normal_like(b, b.broadcast(b.constant(0, np.float32), shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("RandomUniform")
def uniform(
    b: Builder, *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return uniform_like(b, b.broadcast(b.constant(0, np.float32), shape), dtype=dtype, low=low, high=high, seed=seed)
