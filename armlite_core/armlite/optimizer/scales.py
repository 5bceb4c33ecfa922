"""Folding constant scales and offsets, such as batch normalisation, into the float32 layers beside them."""

from __future__ import annotations

import numpy as np

from armlite.constants import derive
from armlite.graph import Layer
from armlite.layers import Conv2d, Elementwise, FullyConnected, Normalize
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import (
    Step,
    clamped,
    constant_step,
    is_float,
    is_vector,
    real_value,
    scalar_step,
    scaled,
)
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Array, Tensor

_LARGEST_FACTOR = 1e12
"""Beyond this a constant is a way to make a mask, and folding it could overflow where the model does not."""
_LARGEST_OFFSET = 2.0**21
"""Adding more than this and taking it away again is a way to round."""


@rule(Elementwise)
def merge_scalar_factors(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    outer = scalar_step(rewriter, layer, op) if op.op in ("mul", "div") else None
    if outer is None or not (found := rewriter.source(outer.base, Elementwise)) or found[1].clamp != NO_CLAMP:
        return None
    inner = scalar_step(rewriter, *found)
    if inner is None or inner.offset:
        return None
    if not all(1 / _LARGEST_FACTOR < abs(step.scale) < _LARGEST_FACTOR for step in (inner, outer)):
        return None
    return clamped(rewriter, scaled(rewriter, inner.base, inner.scale * outer.scale), op.clamp)


@rule(Elementwise)
def merge_constant_steps(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """Three or more scales and offsets in a row, with no layer to fold into, become one of each."""
    steps: list[Step] = []
    found: tuple[Layer, Elementwise] | None = (layer, op)
    while len(steps) < 3 and found and (step := _modest_step(rewriter, *found)):
        steps.append(step)
        found = rewriter.source(step.x, Elementwise)
        found = found if found and found[1].clamp == NO_CLAMP else None
    values = [value for step in steps for value in (step.scale, step.offset) if value is not None]
    if len(steps) < 3 or not is_vector(np.broadcast_shapes(*(value.shape for value in values))):
        return None
    scale, offset = np.ones((), np.float32), np.zeros((), np.float32)
    for step in reversed(steps):
        scale, offset = _stepped(scale, step._replace(offset=None)), _stepped(offset, step)
    y = rewriter.apply(Elementwise(op="mul"), steps[-1].x, rewriter.graph.constant(scale))
    return rewriter.apply(Elementwise(op="add", clamp=op.clamp), y, rewriter.graph.constant(offset))


@rule(Elementwise)
def fold_into_weights(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """A scale or offset for each channel, after a convolution or a fully connected layer."""
    step = _modest_step(rewriter, layer, op)
    if step is None or not (found := rewriter.source(step.x, Weighted)) or found[1].clamp != NO_CLAMP:
        return None
    x, weights, *biases = found[0].inputs
    weighted = found[1]
    channels = step.x.shape[-1]
    bias = real_value(rewriter, biases[0]) if biases else np.zeros((), np.float32)
    if bias is None or channels is None or not all(map(_is_along_channels, (step.scale, step.offset))):
        return None
    if step.scale is not None:
        if weights.value is None or not is_float(weights):
            return None
        weights = _scaled_weights(rewriter, weights, step.scale, weighted.channel_axis)
    if biases or step.offset is not None:
        biases = [rewriter.graph.constant(np.broadcast_to(_stepped(bias, step).ravel(), (channels,)).copy())]
    return rewriter.apply(weighted.replace(clamp=op.clamp), x, weights, *biases)


@rule(Conv2d, FullyConnected)
def fold_input_scale(rewriter: Rewriter, layer: Layer, op: Conv2d | FullyConnected) -> StandIns:
    """A scale for each channel before the layer. An offset would also reach the padding, so it stays."""
    x, weights, *bias = layer.inputs
    found = rewriter.source(x, Elementwise)
    if found is None or found[1].clamp != NO_CLAMP or weights.value is None or not is_float(weights):
        return None
    step = _modest_step(rewriter, *found)
    if step is None or step.scale is None or step.offset is not None or not _is_along_channels(step.scale):
        return None
    if step.scale.size not in (1, weights.shape[-1]):
        return None  # groups
    return rewriter.apply(op, step.x, _scaled_weights(rewriter, weights, step.scale, weights.info.rank - 1), *bias)


@rule(Elementwise)
def fold_into_normalization(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    step = _modest_step(rewriter, layer, op)
    if step is None or not (found := rewriter.source(step.x, Normalize)):
        return None
    x, *affine = found[0].inputs
    if any(tensor.value is None or not is_float(tensor) for tensor in affine):
        return None
    scale = _stepped(affine[0].contents if affine else np.ones((), np.float32), step._replace(offset=None))
    values = [scale]
    if len(affine) == 2 or step.offset is not None:
        values.append(_stepped(affine[1].contents if len(affine) == 2 else np.zeros((), np.float32), step))
    shape = np.broadcast_shapes(*(value.shape for value in values))
    if not is_vector(shape):
        return None
    constants = [rewriter.graph.constant(np.broadcast_to(value, shape).copy()) for value in values]
    return clamped(rewriter, rewriter.apply(found[1], x, *constants), op.clamp)


def _modest_step(rewriter: Rewriter, layer: Layer, op: Elementwise) -> Step | None:
    step = constant_step(rewriter, layer, op)
    if step is None:
        return None
    bounds = ((step.scale, _LARGEST_FACTOR), (step.offset, _LARGEST_OFFSET))
    return step if all(value is None or np.abs(value).max() <= bound for value, bound in bounds) else None


def _is_along_channels(value: Array | None) -> bool:
    return value is None or value.size == 1 or value.size == value.shape[-1]


def _stepped(value: Array, step: Step) -> Array:
    result = value if step.scale is None else value * step.scale
    return np.asarray(result if step.offset is None else result + step.offset, np.float32)


def _scaled_weights(rewriter: Rewriter, weights: Tensor, scale: Array, axis: int) -> Tensor:
    factors = scale.astype(np.float32).reshape((-1,) + (1,) * (weights.info.rank - axis - 1))
    recipe = ("scaled weights", factors.shape, factors.tobytes())
    values = derive(recipe, [weights.contents], lambda: weights.contents * factors)
    return rewriter.graph.constant(values, name=weights.name)
