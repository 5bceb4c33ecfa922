"""Operators that read or change shapes, and constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.graph import Graph
from armlite.importers.onnx.builder import Builder, integers, known, one_size, sizes_in, unknown
from armlite.importers.onnx.dtypes import Type
from armlite.importers.onnx.registry import Flag, Floats, Ints, operator
from armlite.layers.checks import axis_index, axis_indices, broadcast, product, require_indices, require_rank
from armlite.sizes import Dim, agree
from armlite.tensor import Array, Shape, Tensor


def entries(graph: Graph, tensor: Tensor, depth: int = 8) -> list[int | None]:
    """What is known of the values in a short integer tensor that is computed from shapes and constants."""
    require_indices(tensor.info, "a shape")
    if tensor.value is not None or graph.tracer:
        return list(sizes_in(tensor))
    count = len(unknown(product(tensor.shape)))
    layer = graph.producer(tensor)
    if layer and isinstance(layer.descriptor, layers.ShapeOf):
        return list(layer.inputs[0].shape)
    if not (layer and depth and all(_is_short(source) for source in layer.inputs)):
        return [None] * count
    descriptor = layer.descriptor
    if isinstance(descriptor, layers.Concat | layers.Reshape):
        return [entry for source in layer.inputs for entry in entries(graph, source, depth - 1)]
    if isinstance(descriptor, layers.Slice) and descriptor.slices:
        return entries(graph, layer.inputs[0], depth - 1)[slice(*descriptor.slices[0])]
    return [None] * count


def _is_short(tensor: Tensor) -> bool:
    return tensor.info.rank <= 1 and tensor.info.is_static and tensor.info.size <= 8 and tensor.dtype.kind == "i"


def _sizes(b: Builder, shape: Tensor) -> list[int | None]:
    require_rank(shape.info, 1, "the shape")
    return entries(b.graph, shape)


@operator("Constant")
def constant(
    b: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    given = [
        *(b.graph.constant(array) for array in (value, sparse_value) if array is not None),
        *(b.constant(reals, np.float32) for reals in (value_float, value_floats) if reals is not None),
        *(b.constant(whole) for whole in (value_int, value_ints) if whole is not None),
    ]
    require(len(given) == 1, f"needs one value, not {len(given)}")
    return given[0]


def _fill_type(_: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    return np.dtype(attributes["value"].dtype if "value" in attributes else np.float32)


@operator("ConstantOfShape", gives=(_fill_type,))
def constant_of_shape(b: Builder, shape: Tensor, *, value: Array | None = None) -> Tensor:
    b.expect(sizes := _sizes(b, shape))
    fill = b.constant(0, np.float32) if value is None else b.reshape(b.graph.constant(value), ())
    return b.broadcast(fill, list(map(known, sizes)))


@operator("Shape", gives=("int64",))
def shape_of(b: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    if None not in (sizes := x.shape[start:end]):
        return b.from_sizes(list(map(known, sizes)))
    whole = b.apply(layers.ShapeOf(), x)
    return whole if len(sizes) == x.info.rank else b.slice(whole, 0, start, end)


@operator("Size", gives=("int64",))
def size_of(b: Builder, x: Tensor) -> Tensor:
    b.expect(())
    return b.constant(x.info.size)


def _meant(size: int | None, own: Shape, allowzero: int) -> int | None:
    """An open size that is -1 or 0 at hand means what that number does, which for 0 is the input's `own` size."""
    if not isinstance(size, Dim):
        return size
    if size < 0:
        return -1 if size > -2 else -2
    is_empty_too = own and own[0] is not None and own[0] % size == 0
    return size if allowzero or is_empty_too or size > 0 else 0


@operator("Reshape")
def reshape(b: Builder, x: Tensor, shape: Tensor, *, allowzero: Flag = 0) -> Tensor:
    sizes = [_meant(size, x.shape[axis : axis + 1], allowzero) for axis, size in enumerate(_sizes(b, shape))]
    if not allowzero:
        require(0 not in sizes[x.info.rank :], f"the shape {sizes} copies a size that {x.info} does not have")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    b.expect([None if size == -1 else size for size in sizes])
    return b.reshape(x, list(map(known, sizes)))


@operator("Flatten")
def flatten(b: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.info.rank, f"axis {axis} does not exist in a tensor of rank {x.info.rank}")
    b.expect(shape := [product(x.shape[:axis]), product(x.shape[axis:])])
    return b.reshape(x, shape)


@operator("Squeeze", moved=("axes",))
def squeeze(b: Builder, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes and axes.shape != (0,):
        b.expect(unknown(x.info.rank - axes.info.size))
        dropped = axis_indices(integers(axes), x.info.rank)
    else:
        dropped = tuple(axis for axis, size in enumerate(x.info.sizes) if 0 < size < 2)
    b.expect(shape := [size for axis, size in enumerate(x.shape) if axis not in dropped])
    if not all(agree(known(x.shape[axis]), 1) for axis in dropped):
        raise ArmliteError(f"cannot squeeze the axes {dropped} from {x.info}")
    return b.reshape(x, shape)


@operator("Unsqueeze", moved=("axes",))
def unsqueeze(b: Builder, x: Tensor, axes: Tensor) -> Tensor:
    b.expect(unknown(rank := x.info.rank + axes.info.size))
    added, sizes = axis_indices(integers(axes), rank), iter(x.shape)
    require(len(added) == axes.info.size, "an axis is named twice")
    b.expect(shape := [1 if axis in added else next(sizes) for axis in range(rank)])
    return b.reshape(x, shape)


@operator("Expand")
def expand(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    sizes = _sizes(b, shape)
    b.expect(broadcast(x.shape, tuple(sizes)))
    return b.broadcast(x, list(map(known, sizes)))


@operator("Transpose")
def transpose(b: Builder, x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return b.transpose(x, reversed(range(x.info.rank)) if perm is None else (axis_index(a, x.info.rank) for a in perm))


# The steps below are parts of Loop and Scan. They are operators so that each can wait for its input's rank.


@operator("armlite.Scalar")
def scalar(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(x, ())


@operator("armlite.Orient")
def orient(b: Builder, x: Tensor, *, source: int, target: int, reverse: Flag) -> Tensor:
    return b.move_axis(b.slice(x, source, None, None, -1) if reverse else x, source, target)


@operator("armlite.WithLength")
def with_length(b: Builder, x: Tensor, length: Tensor) -> Tensor:
    b.expect(x.shape)
    limits.check("loop_iterations", one_size(length), "the loop")
    return b.reshape(x, [one_size(length), *map(known, x.shape[1:])])
