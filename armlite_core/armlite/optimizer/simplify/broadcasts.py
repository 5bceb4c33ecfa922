"""Spreading values out as late as may be, or never. With open sizes, masks and grids are made in every run."""

from __future__ import annotations

from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Attention, Broadcast, Cast, Elementwise, MatMul, Reshape, Select, Tile, Unary
from armlite.layers.checks import broadcast
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.optimizer.simplify.unit_axes import differ_in_unit_axes, refitted
from armlite.tensor import Tensor


@rule(Elementwise, Select)
def drop_implied_broadcast(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    """These layers broadcast by themselves, so an operand need not be spread out first."""
    y = layer.outputs[0]
    for index, tensor in enumerate(layer.inputs if y.info.is_static else ()):
        inputs = [*layer.inputs[:index], _before_broadcast(rewriter, tensor), *layer.inputs[index + 1 :]]
        if inputs[index] is not tensor and broadcast(*(each.shape for each in inputs)) == y.shape:
            return rewriter.apply(op, *inputs, like=y)
    return None


@rule(Elementwise, Select, Unary, Cast)
def compute_before_broadcast(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    y = layer.outputs[0]
    inputs = tuple(found[0].inputs[0] if (found := _spread(rewriter, x)) else x for x in layer.inputs)
    if inputs == layer.inputs or not y.info.is_static or broadcast(*(x.shape for x in inputs)) == y.shape:
        return None
    return rewriter.apply(Broadcast(shape=y.info.sizes), rewriter.apply(op, *inputs, like=y))


@rule(Reshape)
def reshape_before_broadcast(rewriter: Rewriter, layer: Layer, op: Reshape) -> StandIns:
    (x,), (y,) = layer.inputs, layer.outputs
    found = rewriter.source(x, Broadcast)
    if found is None or not layer.is_static or not found[0].is_static:
        return None
    if found[0].inputs[0].info.size == 1:
        small = rewriter.reshape(found[0].inputs[0], ())
    elif differ_in_unit_axes(x.shape, y.shape):
        small = refitted(rewriter, found[0].inputs[0], x.shape, y.shape)
    else:
        return None
    return rewriter.apply(Broadcast(shape=y.info.sizes), small)


@rule(Tile)
def tile_to_broadcast(rewriter: Rewriter, layer: Layer, op: Tile) -> StandIns:
    (x,) = layer.inputs
    only_spreads = all(1 in pair for pair in zip(x.shape, op.repeats))
    return rewriter.apply(Broadcast(shape=op.repeats), x) if only_spreads else None


@rule(MatMul)
def drop_broadcast_of_factor(rewriter: Rewriter, layer: Layer, op: MatMul) -> StandIns:
    y = layer.outputs[0]
    for index, tensor in enumerate(layer.inputs if layer.is_static else ()):
        if (found := _spread(rewriter, tensor)) and found[0].inputs[0].shape[-2:] == tensor.shape[-2:]:
            a, b = (*layer.inputs[:index], *found[0].inputs, *layer.inputs[index + 1 :])
            if broadcast(a.shape[:-2], b.shape[:-2]) == y.shape[:-2]:
                return rewriter.apply(op, a, b, like=y)
    return None


@rule(Attention)
def drop_broadcast_of_mask(rewriter: Rewriter, layer: Layer, op: Attention) -> StandIns:
    inputs = list(layer.inputs)
    for index, mask in enumerate(op.masks(layer.inputs) if layer.is_static else (), 3):
        if found := _spread(rewriter, mask):
            (small,) = found[0].inputs
            inputs[index] = rewriter.reshape(small, (1,) * (4 - small.info.rank) + small.shape)
            return rewriter.apply(op, *inputs)
    return None


def _spread(rewriter: Rewriter, tensor: Tensor) -> tuple[Layer, Broadcast] | None:
    found = rewriter.source(tensor, Broadcast, sole=False)
    return found if found and found[0].is_static else None


def _before_broadcast(rewriter: Rewriter, tensor: Tensor) -> Tensor:
    if (value := tensor.value) is None:
        found = _spread(rewriter, tensor)
        return found[0].inputs[0] if found else tensor
    if all(stride or size < 2 for stride, size in zip(value.strides, value.shape)):
        return tensor
    distinct = value[tuple(slice(None if stride else 1) for stride in value.strides)]
    return rewriter.graph.constant(distinct, tensor.info.quantization, tensor.name)
