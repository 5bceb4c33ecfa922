"""Layers that turn indices into values, and values into indices. A bad index is an error."""

from __future__ import annotations

import math

import numpy as np

from armlite._limits import limits
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.frozen.fields import Length
from armlite.layers.checks import axis_index, require_alike, require_indices, require_rank
from armlite.layers.gather import checked_indices
from armlite.sizes import at_least
from armlite.tensor import Array, TensorInfo


def check_element_indices(x: TensorInfo, indices: TensorInfo, axis: int) -> None:
    """Indices for single elements have the data's rank, and are no larger than the data on the other axes."""
    require_indices(indices)
    require_rank(indices, x.rank, "the indices")
    axis = axis_index(axis, x.rank)
    for other, (size, count) in enumerate(zip(x.shape, indices.shape)):
        if other != axis and size is not None and count is not None and not at_least(size, count):
            raise ArmliteError(f"{indices} is larger than {x}")


def element_positions(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """Each index's own position, with the index in place of its coordinate on the axis."""
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = checked_indices(indices, x.shape[axis])
    return tuple(positions)


class GatherElements(Descriptor):
    """One value for each index: along axis 0, `output[i, j] = x[indices[i, j], j]`."""

    arity = (2, 2)

    axis: int = 0

    def infer(self, inputs: Infos) -> Infos:
        x, indices = inputs
        check_element_indices(x, indices, self.axis)
        return [x.with_shape(indices.shape)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0][element_positions(arrays[0], arrays[1], self.axis)]]


class OneHot(Descriptor):
    """Takes indices and two scalars, "on" and "off", and adds an axis of `depth` that is "on" at each index.

    An index that is negative, or not below `depth`, gives "off" throughout.
    """

    arity = (3, 3)

    depth: Length
    axis: int = -1

    def infer(self, inputs: Infos) -> Infos:
        indices, on, off = inputs
        require_indices(indices)
        require_alike(on, off)
        require(on.shape == off.shape == (), "the two values must be scalars")
        axis = axis_index(self.axis, indices.rank + 1)
        return [on.with_shape((*indices.shape[:axis], self.depth, *indices.shape[axis:]))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        indices, on, off = arrays
        hot = indices[..., None] == np.arange(self.depth if indices.size else 0)
        return [np.moveaxis(np.where(hot.reshape(*indices.shape, self.depth), on, off), -1, self.axis)]


class NonZero(Descriptor):
    """The int64 coordinates of the values that are not zero, as `[count, rank]` in row-major order."""

    def infer(self, inputs: Infos) -> Infos:
        return [TensorInfo((None, inputs[0].rank), np.int64)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        found = np.asarray(arrays[0] != inputs[0].zero_point)
        limits.check("tensor_bytes", int(np.count_nonzero(found)) * found.ndim * 8, "the output")
        return [np.argwhere(found).astype(np.int64)]


class Range(Descriptor):
    """Takes the scalars start, limit and step, and counts from the start until just before the limit."""

    arity = (3, 3)

    def infer(self, inputs: Infos) -> Infos:
        require_alike(*inputs)
        first = inputs[0]
        if first.dtype.kind not in "iuf" or first.quantization:
            raise ArmliteError(f"cannot count in {first}")
        require(all(info.admits((1,) * info.rank) for info in inputs), "start, limit and step must be single numbers")
        return [first.with_shape((None,))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        dtype = outputs[0].dtype
        start, limit, step = (array.item() for array in arrays)
        require(step != 0, "the step is zero")
        if dtype.kind == "f":
            # In the tensors' own precision, 0.1 goes into 0.3 three times and no more.
            steps = float(np.divide(limit - start, step, dtype=np.promote_types(dtype, np.float32)))
            require(math.isfinite(steps), f"cannot count from {start} to {limit} in steps of {step}")
            count = max(math.ceil(steps), 0)
        else:
            count = max(-((start - limit) // step), 0)
        limits.check("tensor_bytes", count * 8, "the range")
        wide = np.float64 if dtype.kind == "f" else dtype
        return [(np.arange(count).astype(wide) * step + start).astype(dtype)]
