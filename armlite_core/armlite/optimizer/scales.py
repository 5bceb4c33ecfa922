"""Folding constant scales and offsets, such as batch normalisation, into the float32 layers beside them."""

from __future__ import annotations

import numpy as np

from armlite.constants import derive
from armlite.graph import Layer
from armlite.layers import Conv2d, Elementwise, FullyConnected, Normalize
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import Step, clamped, constant_step, is_float, real_value, scalar_step, scaled
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Array, Tensor

_LARGEST_FACTOR = 1e12
"""Beyond this a constant is a way to make a mask, and folding it could overflow where the model does not."""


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
def fold_into_weights(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """A scale or offset for each channel, after a convolution or a fully connected layer."""
    step = _modest_step(rewriter, layer, op)
    if step is None or not (found := rewriter.source(step.x, Weighted)) or found[1].clamp != NO_CLAMP:
        return None
    (x, weights, *biases), weighted, channels = found[0].inputs, found[1], step.x.shape[-1]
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
    values = list(np.broadcast_arrays(*values))
    if values[0].size != max(values[0].shape, default=1):
        return None
    constants = [rewriter.graph.constant(value.copy()) for value in values]
    return clamped(rewriter, rewriter.apply(found[1], x, *constants), op.clamp)


def _modest_step(rewriter: Rewriter, layer: Layer, op: Elementwise) -> Step | None:
    step = constant_step(rewriter, layer, op)
    return None if step and step.scale is not None and np.abs(step.scale).max() > _LARGEST_FACTOR else step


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
