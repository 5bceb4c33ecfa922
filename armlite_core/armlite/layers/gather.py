"""Layers that read at indices which come from data. A negative index counts from the end; a bad one is an error."""

from __future__ import annotations

import math

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, NotYetKnown, require
from armlite.frozen.fields import Size
from armlite.layers.checks import axis_index, common_size, require_indices
from armlite.tensor import Array


def checked_indices(indices: Array, size: int) -> Array:
    """The indices counted from the front."""
    bad = (indices < -size) | (indices >= size)
    if bad.any():
        raise ArmliteError(f"index {indices[bad].flat[0]} is out of range for a size of {size}; check the input")
    wide = indices.astype(np.int64)
    return np.where(wide < 0, wide + size, wide)


class Gather(Descriptor):
    """Takes slices along an axis. The first `batch_dims` axes pair the data with its own indices."""

    arity = (2, 2)

    axis: int = 0
    batch_dims: Size = 0

    def infer(self, inputs: Infos) -> Infos:
        x, indices = inputs
        require_indices(indices)
        axis = axis_index(self.axis, x.rank)
        require(self.batch_dims <= min(axis, indices.rank), f"there is no room for {self.batch_dims} batch axes")
        for a, b in zip(x.shape[: self.batch_dims], indices.shape):
            common_size(a, b, "the batch sizes")
        return [x.with_shape((*x.shape[:axis], *indices.shape[self.batch_dims :], *x.shape[axis + 1 :]))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, axis = arrays[0], self.axis % arrays[0].ndim
        indices = checked_indices(arrays[1], x.shape[axis])
        result = np.empty(outputs[0].sizes, x.dtype)
        for batch in np.ndindex(x.shape[: self.batch_dims]):
            result[batch] = x[batch][(slice(None),) * (axis - self.batch_dims) + (indices[batch],)]
        return [result]


class GatherNd(Descriptor):
    """The last axis of the indices holds coordinates into the data's leading axes, after `batch_dims` shared ones."""

    arity = (2, 2)

    batch_dims: Size = 0

    def infer(self, inputs: Infos) -> Infos:
        x, indices = inputs
        require_indices(indices)
        require(self.batch_dims < indices.rank, f"there is no room for {self.batch_dims} batch axes")
        if (depth := indices.shape[-1]) is None:
            raise NotYetKnown("the length of a coordinate is not known")
        require(self.batch_dims + depth <= x.rank, f"coordinates of length {depth} do not fit {x}")
        for a, b in zip(x.shape[: self.batch_dims], indices.shape):
            common_size(a, b, "the batch sizes")
        return [x.with_shape((*indices.shape[:-1], *x.shape[self.batch_dims + depth :]))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, indices = arrays
        batch, depth = x.shape[: self.batch_dims], indices.shape[-1]
        rows = np.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - 1 - len(batch)))
        for position in range(depth):
            size = x.shape[len(batch) + position]
            rows = rows * size + checked_indices(indices[..., position], size)
        flat = x.reshape(math.prod(x.shape[: len(batch) + depth]), *x.shape[len(batch) + depth :])
        return [flat[np.broadcast_to(rows, indices.shape[:-1])]]
