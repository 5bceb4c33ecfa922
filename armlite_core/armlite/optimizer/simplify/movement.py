"""Merging the layers that only move data, and trading them for cheaper ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Elementwise, Gather, Pad, Reduce, Reshape, Slice, Transpose, Unary
from armlite.layers.checks import axis_index, axis_indices
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import is_constant
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.sizes import Dim
from armlite.tensor import Shape, Tensor

WHOLE = (None, None, 1)


def wide_axes(shape: Shape, order: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in order if shape[axis] != 1)


def moves_data(shape: Shape, permutation: Sequence[int]) -> bool:
    """Whether a transpose changes the order of the values in memory."""
    wide = wide_axes(shape, permutation)
    return list(wide) != sorted(wide)


def can_be_reshaped(tensor: Tensor) -> bool:
    """Whether a `Reshape` can state the tensor's shape and quantisation."""
    return tensor.shape.count(None) <= 1 and 0 not in tensor.shape and not is_per_channel(tensor)


def is_per_channel(tensor: Tensor) -> bool:
    return tensor.info.quantization is not None and tensor.info.quantization.axis is not None


@rule(Transpose)
def merge_transposes(rewriter: Rewriter, layer: Layer, op: Transpose) -> StandIns:
    (x,) = layer.inputs
    if list(op.permutation) == sorted(op.permutation):
        return x
    if not (found := rewriter.source(x, Transpose, sole=False)):
        return None
    copies = moves_data(found[0].inputs[0].shape, found[1].permutation) and not moves_data(x.shape, op.permutation)
    if copies and rewriter.uses(x) > 1:
        return None  # this one is free, and merged it would repeat the other's work
    return rewriter.transpose(x, op.permutation)


@rule(Transpose)
def transpose_to_reshape(rewriter: Rewriter, layer: Layer, op: Transpose) -> StandIns:
    (x,), (y,) = layer.inputs, layer.outputs
    return rewriter.reshape(x, y.shape) if can_be_reshaped(y) and not moves_data(x.shape, op.permutation) else None


@rule(Transpose)
def transpose_before_padding(rewriter: Rewriter, layer: Layer, op: Transpose) -> StandIns:
    """There is less to move before the padding, which may then fold into a convolution."""
    if not (found := rewriter.source(layer.inputs[0], Pad)):
        return None
    pad = found[1].replace(pads=[found[1].pads[axis] for axis in op.permutation])
    return rewriter.apply(pad, rewriter.apply(op, found[0].inputs[0]))


@rule(Reshape)
def merge_reshapes(rewriter: Rewriter, layer: Layer, op: Reshape) -> StandIns:
    found = rewriter.source(layer.inputs[0], Reshape, sole=False)
    if found is None or not (-1 in found[1].shape or found[0].is_static):
        return None  # a fixed shape after an unknown one is a check on the input
    return rewriter.apply(op, found[0].inputs[0])


@rule(Reshape)
def keep_reduced_axes(rewriter: Rewriter, layer: Layer, op: Reshape) -> StandIns:
    """A reshape that only puts back, or takes away, the axes of a reduction."""
    if not (found := rewriter.source(layer.inputs[0], Reduce)):
        return None
    (x,), (y,), reduce = found[0].inputs, layer.outputs, found[1]
    axes = axis_indices(reduce.axes, x.info.rank)
    other = [
        1 if axis in axes else size for axis, size in enumerate(x.shape) if axis not in axes or not reduce.keep_dims
    ]
    if tuple(other) != y.shape or y.shape.count(None) > 1:
        return None
    return rewriter.apply(reduce.replace(keep_dims=not reduce.keep_dims), x, like=y)


@rule(Unary, Elementwise)
def delay_reshape(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    """Bring an activation, bias or scale next to the layer that it can fuse with, as after a 1-D convolution."""
    varying = [tensor for tensor in layer.inputs if not is_constant(rewriter, tensor)]
    if len(varying) != 1 or not (found := rewriter.source(varying[0], Reshape)):
        return None
    (x,), (y,) = found[0].inputs, layer.outputs
    if not any(rewriter.source(x, kind) for kind in (Weighted, Elementwise, Unary)) or y.shape != varying[0].shape:
        return None
    inputs = []
    for tensor in layer.inputs:
        if tensor is varying[0]:
            inputs.append(x)
        elif tensor.info.size == 1:
            inputs.append(rewriter.reshape(tensor, ()))
        elif x.shape[-1:] == tensor.shape[-1:] == (tensor.info.size,):
            inputs.append(rewriter.reshape(tensor, x.shape[-1:]))
        else:
            return None
    return rewriter.apply(found[1], rewriter.apply(op, *inputs, like=y))


@rule(Gather)
def gather_to_slice(rewriter: Rewriter, layer: Layer, op: Gather) -> StandIns:
    """Constant indices that are evenly spaced."""
    (x, indices), (y,) = layer.inputs, layer.outputs
    axis = axis_index(op.axis, x.info.rank)
    size = x.shape[axis]
    if indices.value is None or not indices.value.size or op.batch_dims or 0 in y.shape:
        return None
    if size is None or isinstance(size, Dim):
        return None  # only a run can tell whether the indices are in range
    if (
        indices.value.min() < -size
        or indices.value.max() >= size
        or (indices.info.rank != 1 and y.shape.count(None) > 1)
    ):
        return None
    taken = indices.value.astype(np.int64).ravel() % size
    step = int(taken[1] - taken[0]) if len(taken) > 1 else 1
    if not step or (np.diff(taken) != step).any():
        return None
    stop = int(taken[-1]) + (1 if step > 0 else -1)
    return rewriter.reshape(_cut(rewriter, x, axis, (int(taken[0]), None if stop < 0 else stop, step)), y.shape)


@rule(Slice)
def slice_before_reshape(rewriter: Rewriter, layer: Layer, op: Slice) -> StandIns:
    """One index of an axis that a reshape split off the channels is a slice of those channels."""
    found = rewriter.source(layer.inputs[0], Reshape, sole=False)
    if found is None or not found[0].is_static or not found[0].inputs[0].info.rank or 0 in layer.outputs[0].shape:
        return None
    x, sizes = found[0].inputs[0], layer.inputs[0].info.sizes
    cuts = [(axis, cut) for axis, cut in enumerate(op.cuts(sizes)) if sizes[axis] != 1 and cut != (0, sizes[axis], 1)]
    if len(cuts) != 1 or cuts[0][1].length != 1:
        return None
    axis, (index, _, _) = cuts[0]
    channels = x.info.sizes[-1]
    count = sizes[axis]
    inner = math.prod(sizes[axis + 1 :])
    if channels == count * inner:
        cut = (index * inner, (index + 1) * inner, 1)
    elif inner == 1 and channels % count == 0:
        cut = (index, channels, count)
    else:
        return None
    return rewriter.reshape(_cut(rewriter, x, x.info.rank - 1, cut), layer.outputs[0].shape)


def _cut(rewriter: Rewriter, x: Tensor, axis: int, cut: tuple[int, int | None, int]) -> Tensor:
    return rewriter.apply(Slice(slices=tuple(cut if each == axis else WHOLE for each in range(x.info.rank))), x)
