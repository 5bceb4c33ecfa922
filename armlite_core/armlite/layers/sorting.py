"""Layers that depend on the order of values along an axis."""

from __future__ import annotations

from typing import Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import DType, Length
from armlite.layers.checks import axis_index, require_rankable
from armlite.sizes import at_least
from armlite.tensor import TensorInfo


class TopK(Descriptor):
    """The `k` largest or smallest values along an axis, the most extreme first, and their indices.

    Of equal values the earlier comes first. NaN is larger than any number.
    """

    k: Length
    axis: int = -1
    largest: bool = True
    dtype: DType = np.dtype(np.int64)

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        axis = axis_index(self.axis, x.rank)
        require_rankable(x, self.dtype)
        require((size := x.shape[axis]) is None or at_least(size, self.k), f"cannot take {self.k} of {size} values")
        shape = (*x.shape[:axis], self.k, *x.shape[axis + 1 :])
        return [x.with_shape(shape), TensorInfo(shape, self.dtype)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x = np.moveaxis(arrays[0], self.axis, -1)
        if self.largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : self.k]
        else:
            order = np.argsort(x, kind="stable")[..., : self.k]
        results = np.take_along_axis(x, order, -1), order.astype(self.dtype)
        return [np.moveaxis(result, -1, self.axis) for result in results]


class Unique(Descriptor):
    """The distinct slices along an axis, ascending or else in the order in which they first appear.

    Three more outputs give where each first appears, which of them each input slice is, and how often each appears.
    """

    axis: int = 0
    sort: bool = False
    dtype: DType = np.dtype(np.int64)

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        axis = axis_index(self.axis, x.rank)
        require(self.dtype in (np.int32, np.int64), f"indices are int32 or int64, not {self.dtype}")
        distinct = TensorInfo((None,), self.dtype)
        values = x.with_shape((*x.shape[:axis], None, *x.shape[axis + 1 :]))
        return [values, distinct, TensorInfo((x.shape[axis],), self.dtype), distinct]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,) = arrays
        keys, axis = (x, self.axis) if x.size and x.ndim > 1 else (x if x.size else np.zeros(x.shape[self.axis]), None)
        if keys.dtype == np.float16:
            keys = keys.astype(np.float32)  # NumPy would put slices with a NaN first
        _, first, which, counts = np.unique(keys, True, True, True, axis)
        order = np.arange(len(first)) if self.sort else np.argsort(first)
        indices = first[order], np.argsort(order)[which.ravel()], counts[order]
        return [np.take(x, first[order], self.axis), *(array.astype(self.dtype) for array in indices)]


class Cumulative(Descriptor):
    """Running sums or products along an axis. With `exclusive`, each leaves out its own value."""

    op: Literal["sum", "prod"] = "sum"
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        axis_index(self.axis, x.rank)
        require(x.dtype.kind != "b" and not x.quantization, f"is not defined for {x}")
        return inputs

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        step, function = -1 if self.reverse else 1, np.add if self.op == "sum" else np.multiply
        x = np.moveaxis(arrays[0], self.axis, 0)[::step]
        totals = function.accumulate(x, dtype=np.float32 if x.dtype == np.float16 else x.dtype).astype(x.dtype)
        if self.exclusive:
            totals = np.concatenate([np.full_like(totals[:1], function.identity), totals[:-1]])
        return [np.moveaxis(totals[::step], 0, self.axis)]
