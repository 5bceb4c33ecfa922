"""Operators that make values from positions or by chance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.dtypes import Type, numpy_type, type_code
from armlite.importers.onnx.registry import Flag, Ints, operator
from armlite.layers.checks import require_alike, require_rank
from armlite.tensor import Tensor


def _stated_type(inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    assert inputs[0]
    return numpy_type(attributes["dtype"]) if attributes.get("dtype") else inputs[0].dtype


# Range counts in float64, which satisfies any `stash_type`.
@operator("Range")
def range_(b: Builder, start: Tensor, limit: Tensor, step: Tensor, *, stash_type: int = 1) -> Tensor:
    require_alike(start.info, limit.info, step.info)
    # The length is found in float64, in which the float32 0.3 is a little more than three times the float32 0.1.
    wide = np.float64 if start.dtype.kind == "f" else start.dtype
    return b.cast(b.apply(layers.Range(), *(b.cast(each, wide) for each in (start, limit, step))), start.dtype)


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


def _noise(
    b: Builder, op: Any, like: Tensor, dtype: Type, seed: float | None, scale: float = 1, shift: float = 0
) -> Tensor:
    """A seeded layer must not wait as a `Deferred` one, in which its draws could not be numbered."""
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    noise = b.apply(layers.Random(op=op, dtype=dtype, seed=bits), like)
    scaled = noise if scale == 1 else b.onnx("Mul", noise, b.constant(scale, dtype))
    return b.onnx("Add", scaled, b.constant(shift, dtype)) if shift else scaled


@operator("RandomNormalLike", gives=(_stated_type,), as_given=True)
def normal_like(
    b: Builder, x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _noise(b, "normal", x, _stated_type([x], {"dtype": dtype}), seed, scale, mean)


@operator("RandomUniformLike", gives=(_stated_type,), as_given=True)
def uniform_like(
    b: Builder, x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return _noise(b, "uniform", x, _stated_type([x], {"dtype": dtype}), seed, high - low, low)


@operator("Bernoulli", gives=(_stated_type,), as_given=True)
def bernoulli(b: Builder, chance: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    hits = b.onnx("Less", _noise(b, "uniform", chance, chance.dtype, seed), chance)
    return b.onnx("Cast", hits, to=dtype or type_code(chance.dtype))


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
