"""Layers that collapse axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import DType
from armlite.layers import numerics
from armlite.layers.checks import axis_index, axis_indices, is_empty, require_rankable
from armlite.tensor import Array, Shape, TensorInfo

_KINDS = {"any": "b", "all": "b", "max": "biuf", "min": "biuf"}


def _without(shape: Shape, axes: tuple[int, ...], keep: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes)


class Reduce(Descriptor):
    """`op` over the axes. The mean of plain integers is truncated.

    A quantised sum or mean requantises the integer sum of `stored - zero_point` by `multiplier`.
    """

    rescales = True

    op: Literal["sum", "mean", "max", "min", "prod", "any", "all"]
    axes: tuple[int, ...]
    keep_dims: bool = False

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require(x.dtype.kind in _KINDS.get(self.op, "iuf"), f"is not defined for {x.dtype}")
        return [x.with_shape(_without(x.shape, axis_indices(self.axes, x.rank), self.keep_dims))]

    def count(self, source: TensorInfo) -> int:
        """How many values make up each result."""
        return math.prod(source.sizes[axis] for axis in axis_indices(self.axes, source.rank))

    def multiplier(self, source: TensorInfo, output: TensorInfo) -> Array:
        """The float32 factor that requantises the integer sum, with the division of a mean in it."""
        return numerics.multiplier(source.scale / output.scale / ((self.op == "mean" and self.count(source)) or 1))

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,), (source,), (output,) = arrays, inputs, outputs
        if self.op in ("max", "min", "any", "all"):
            extreme = self._extreme(x)
            return [numerics.rescale(extreme, source, output) if source.quantization else extreme]
        if source.quantization and self.op != "prod":
            total = self._over_axes(np.add, numerics.centred(x, source))
            return [numerics.requantize(total, self.multiplier(source, output), output)]
        real = numerics.to_real(x, source)
        wide = real.astype(np.float64) if real.dtype.kind == "f" else real
        result = self._over_axes(np.multiply if self.op == "prod" else np.add, wide)
        if self.op == "mean":
            count = self.count(source)
            result = result / count if wide.dtype.kind == "f" else (result - np.fmod(result, count)) // count
        return [numerics.from_real(np.asarray(result), output)]

    def _extreme(self, x: Array) -> Array:
        low: float
        high: float
        if x.dtype.kind in "iu":
            low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        else:
            low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)
        greatest = self.op in ("max", "any")
        function: Callable[..., Any] = np.max if greatest else np.min
        initial = low if greatest else high
        return np.asarray(function(x, axis_indices(self.axes, x.ndim), keepdims=self.keep_dims, initial=initial))

    def _over_axes(self, function: np.ufunc, x: Array) -> Array:
        return np.asarray(function.reduce(x, axis_indices(self.axes, x.ndim), keepdims=self.keep_dims))


class ArgReduce(Descriptor):
    """The index of the greatest or least value along an axis: the first such, or the `last`. NaN beats any number."""

    op: Literal["max", "min"]
    axis: int
    keep_dims: bool = False
    last: bool = False
    dtype: DType = np.dtype(np.int64)

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        axis = axis_index(self.axis, x.rank)
        require_rankable(x, self.dtype)
        require(not is_empty(x.shape[axis]), "the axis is empty")
        return [TensorInfo(_without(x.shape, (axis,), self.keep_dims), self.dtype)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x = np.flip(arrays[0], self.axis) if self.last else arrays[0]
        search: Callable[..., Any] = np.argmax if self.op == "max" else np.argmin
        found = search(x, self.axis, keepdims=self.keep_dims)
        return [np.asarray(x.shape[self.axis] - 1 - found if self.last else found, self.dtype)]
