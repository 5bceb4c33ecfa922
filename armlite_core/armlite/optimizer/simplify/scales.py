"""Folding constant scales and offsets, such as batch normalisation, into the float32 layers beside them.

An offset goes only into a layer that has already rounded values of its size. Between elementwise steps it never moves:
`(x - 1) * 1e9` is exact near 1, and `x * 1e9 - 1e9` is not.
"""

from __future__ import annotations

import math

import numpy as np

from armlite.constants import derive
from armlite.graph import Layer
from armlite.layers import Conv2d, Elementwise, FullyConnected, Normalize
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import (
    ConstantStep,
    clamped,
    constant_step,
    is_float,
    is_modest,
    is_vector,
    real_value,
    scalar_step,
)
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.optimizer.rounding import is_trained
from armlite.storage import release
from armlite.tensor import Array, Tensor

_LARGEST_CONSTANT = 2.0**10
"""A sum that starts from a larger bias would round each term to the size of that, where the model rounds once."""
_MOST_CANCELLED = 64
"""How many times smaller than it was an offset may come out of a merge. The model loses that many last bits."""


@rule(Elementwise, regroups=True)
def merge_scalar_factors(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """Only where that changes no bit, as a difference or a sine further on could leave nothing else."""
    outer = scalar_step(rewriter, layer, op) if op.op in ("mul", "div") else None
    if outer is None or not (found := rewriter.source(outer.base, Elementwise)) or found[1].clamp != NO_CLAMP:
        return None
    inner = scalar_step(rewriter, *found)
    if inner is None or inner.offset or not is_modest(inner.scale * outer.scale):
        return None
    rounding = [step for step, each in ((found[1], inner), (op, outer)) if abs(math.frexp(each.scale)[0]) != 0.5]
    if [step.op for step in rounding] not in ([], ["mul"]):
        return None
    if inner.scale * outer.scale == 1:
        return clamped(rewriter, inner.base, op.clamp)
    factor = rewriter.graph.constant(np.float32(inner.scale * outer.scale))
    return rewriter.apply(op.replace(op="mul"), inner.base, factor)


@rule(Elementwise, regroups=True)
def fold_into_weights(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """A scale or offset for each channel, after a convolution or a fully connected layer."""
    step = constant_step(rewriter, layer, op)
    if step is None or not (found := rewriter.source(step.x, Weighted)) or found[1].clamp != NO_CLAMP:
        return None
    x, weights, *biases = found[0].inputs
    weighted = found[1]
    channels = step.x.shape[-1]
    bias = real_value(rewriter, biases[0]) if biases else np.zeros((), np.float32)
    if bias is None or type(channels) is not int or not all(map(_is_along_channels, (step.scale, step.offset))):
        return None
    if (step.scale is not None or bias.any()) and not is_trained(rewriter.graph, found[0]):
        return None  # its sums may be exact, however much cancels in them
    if (bias := _stepped(bias, step)) is None:
        return None
    if step.scale is not None:
        if not (scaled_weights := _scaled_weights(rewriter, weights, step.scale, weighted.channel_axis)):
            return None
        weights = scaled_weights
    if biases or step.offset is not None:
        biases = [rewriter.graph.constant(np.broadcast_to(bias.ravel(), (channels,)).copy())]
    return rewriter.apply(weighted.replace(clamp=op.clamp), x, weights, *biases)


@rule(Conv2d, FullyConnected, regroups=True)
def fold_input_scale(rewriter: Rewriter, layer: Layer, op: Conv2d | FullyConnected) -> StandIns:
    """A scale for each channel before the layer. An offset would also reach the padding, so it stays."""
    x, weights, *bias = layer.inputs
    found = rewriter.source(x, Elementwise)
    step = constant_step(rewriter, *found) if found and found[1].clamp == NO_CLAMP else None
    if step is None or step.scale is None or step.offset is not None or not _is_along_channels(step.scale):
        return None
    if step.scale.size not in (1, weights.shape[-1]):
        return None  # groups
    if not is_modest(np.abs(step.scale[step.scale != 0]).min()) or not is_trained(rewriter.graph, layer):
        return None
    scaled_weights = _scaled_weights(rewriter, weights, step.scale, weights.info.rank - 1)
    return rewriter.apply(op, step.x, scaled_weights, *bias) if scaled_weights else None


@rule(Elementwise, regroups=True)
def fold_into_normalization(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    step = constant_step(rewriter, layer, op)
    if step is None or not (found := rewriter.source(step.x, Normalize)):
        return None
    x, *affine = found[0].inputs
    if any(tensor.value is None or not is_float(tensor) for tensor in affine):
        return None
    scale = _stepped(affine[0].contents if affine else np.ones((), np.float32), step._replace(offset=None))
    offset = _stepped(affine[1].contents if len(affine) == 2 else np.zeros((), np.float32), step)
    if scale is None or offset is None or not is_modest(np.abs(scale).max(initial=0)):
        return None
    values = [scale, offset] if len(affine) == 2 or step.offset is not None else [scale]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    if not is_vector(shape):
        return None
    constants = [rewriter.graph.constant(np.broadcast_to(value, shape).copy()) for value in values]
    return clamped(rewriter, rewriter.apply(found[1], x, *constants), op.clamp)


def _is_along_channels(value: Array | None) -> bool:
    return value is None or value.size == 1 or value.size == value.shape[-1]


def _stepped(value: Array, step: ConstantStep) -> Array | None:
    """The constant after the step, unless it is too large or mostly cancels."""
    before = value if step.scale is None else value * step.scale
    after = np.asarray(before if step.offset is None else before + step.offset, np.float32)
    survives = np.abs(before) <= _MOST_CANCELLED * np.maximum(np.abs(after), 1)
    return after if (np.abs(after) <= _LARGEST_CONSTANT).all() and survives.all() else None


def _scaled_weights(rewriter: Rewriter, weights: Tensor, scale: Array, axis: int) -> Tensor | None:
    """Constant float weights times the scale, if the largest of them is then modest."""
    if (values := weights.value) is None or not is_float(weights) or not values.size:
        return None
    factors = scale.astype(np.float32).reshape((-1,) + (1,) * (weights.info.rank - axis - 1))
    product = derive(
        ("scaled weights", factors.shape, factors.tobytes()), [values], lambda: values * factors, interim=True
    )
    is_in_range = is_modest(max(product.max(), -product.min()))
    release(product)
    return rewriter.graph.constant(product, name=weights.name) if is_in_range else None
