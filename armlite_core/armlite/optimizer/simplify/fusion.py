"""Folding padding into the layer after it, and clamps into the layer before. Quantised bytes do not change."""

from __future__ import annotations

import math

import numpy as np

from armlite.graph import Layer
from armlite.layers import DepthwiseConv2d, Elementwise, Pad, Unary
from armlite.layers.convolution import Convolution
from armlite.layers.numerics import Clamp
from armlite.layers.pooling import Pooling
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import clamped, either_way, scalar
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import TensorInfo


@rule(Convolution, DepthwiseConv2d, Pooling)
def fold_padding(rewriter: Rewriter, layer: Layer, op: Convolution | DepthwiseConv2d | Pooling) -> StandIns:
    if not (found := rewriter.source(layer.inputs[0], Pad, sole=False)):
        return None
    (x,), pad = found[0].inputs, found[1]
    if pad.mode != "constant" or any(pad.pads[0] + pad.pads[-1]) or 0 in x.shape or not (own := _padding(layer, op)):
        return None
    if pad.fill(x.info) != _implied_fill(op, x.info):
        return None
    folded = op.replace(padding=[(a + c, b + d) for (a, b), (c, d) in zip(own, pad.pads[1:-1])])
    if isinstance(op, Pooling):
        if op.ceil_mode or (op.op != "max" and not op.count_padding and any(map(any, own))):
            return None
        folded = folded.replace(count_padding=op.op != "max")
    return rewriter.apply(folded, x, *layer.inputs[1:], like=layer.outputs[0])


def _padding(layer: Layer, op: Convolution | DepthwiseConv2d | Pooling) -> tuple[tuple[int, int], ...] | None:
    if not isinstance(op.padding, str):
        return op.padding
    if op.padding == "valid":
        return ((0, 0),) * op.dimensions
    return op.window(layer.input_infos).pads if layer.is_static else None


def _implied_fill(op: Convolution | DepthwiseConv2d | Pooling, x: TensorInfo) -> float:
    """The value that the layer's own padding acts as."""
    if isinstance(op, Pooling) and op.op == "max":
        return -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return x.zero_point


@rule(Elementwise)
def bound_to_clamp(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """The maximum or minimum of a tensor and one number."""
    for x, other in either_way(layer.inputs) if op.op in ("maximum", "minimum") else ():
        if (bound := scalar(other, x)) is not None and math.isfinite(bound):
            limited = clamped(rewriter, x, (bound, math.inf) if op.op == "maximum" else (-math.inf, bound))
            return clamped(rewriter, limited, op.clamp)
    return None


@rule(Unary)
def fold_clamp(rewriter: Rewriter, layer: Layer, op: Unary) -> StandIns:
    (x,), (y,) = layer.inputs, layer.outputs
    before = rewriter.graph.producer(x)
    if op.op != "clamp" or before is None or rewriter.uses(x) != 1 or x.info != y.info:
        return None
    match source := before.descriptor:
        case Weighted() | Pooling() | Elementwise():
            return rewriter.apply(source.replace(clamp=_after(source.clamp, op)), *before.inputs, like=y)
        case Unary(op="clamp"):
            low, high = _after((source.alpha, source.beta), op)
            return rewriter.apply(source.replace(alpha=low, beta=high), *before.inputs, like=y)
    return None


def _after(first: Clamp, second: Unary) -> Clamp:
    """The one clamp that does the work of two."""
    low, high = (min(max(bound, second.alpha), second.beta) for bound in first)
    return low, high
