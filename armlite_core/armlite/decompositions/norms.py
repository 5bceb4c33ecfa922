"""Softmax and the norms: over the last axes, or as reductions and arithmetic."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import Floats, described, is_wide_float, with_axes_last
from armlite.graph import Graph, Layer
from armlite.layers.checks import axis_index, axis_indices
from armlite.tensor import Tensor


@decomposes(layers.Softmax, open_sizes=True)
def softmax_on_last_axis(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    softmax = described(layer, layers.Softmax)
    if (axis := axis_index(softmax.axis, x.info.rank)) == x.info.rank - 1:
        return None
    moved, back = with_axes_last(graph, x, [axis])
    shares = graph.apply(softmax.replace(axis=-1), moved, output=layer.outputs[0].info.replace(ranked=False))
    return graph.apply(back, shares)


@decomposes(layers.Softmax, open_sizes=True)
def softmax_in_steps(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    softmax, f = described(layer, layers.Softmax), Floats(graph)
    if not is_wide_float(x):
        return None
    shifted = f.binary("sub", x, f.reduce("max", x, (softmax.axis,)))
    if softmax.beta != 1:
        shifted = f.binary("mul", shifted, softmax.beta)
    weights = f.unary("exp", shifted)
    total = f.reduce("sum", weights, (softmax.axis,))
    return f.binary("sub", shifted, f.unary("log", total)) if softmax.log else f.binary("div", weights, total)


@decomposes(layers.Normalize, open_sizes=True)
def scale_and_offset_apart(layer: Layer, graph: Graph, x: Tensor, *affine: Tensor) -> Tensor | None:
    if not affine or not is_wide_float(x):
        return None
    f = Floats(graph)
    scaled = f.binary("mul", graph.apply(layer.descriptor, x), affine[0])
    return f.binary("add", scaled, affine[1]) if affine[1:] else scaled


@decomposes(layers.Normalize, open_sizes=True)
def normalize_on_last_axes(layer: Layer, graph: Graph, x: Tensor, *affine: Tensor) -> Tensor | None:
    norm, rank = described(layer, layers.Normalize), x.info.rank
    axes = axis_indices(norm.axes, rank)
    if affine or axes == (last := tuple(range(rank - len(axes), rank))):
        return None
    moved, back = with_axes_last(graph, x, axes)
    output = layer.outputs[0].info.replace(ranked=False)
    return graph.apply(back, graph.apply(norm.replace(axes=last), moved, output=output))


@decomposes(layers.Normalize, open_sizes=True)
def normalize_in_steps(layer: Layer, graph: Graph, x: Tensor, *affine: Tensor) -> Tensor | None:
    norm, f = described(layer, layers.Normalize), Floats(graph)
    if affine or not is_wide_float(x):
        return None
    if norm.op == "layer":
        for _ in range(2):  # the second takes out the rounding of the first, which a small variance would magnify
            x = f.binary("sub", x, f.reduce("mean", x, norm.axes))
    # In units of the greatest value, no square leaves the range of its type.
    limits, least = np.finfo(x.dtype), norm.epsilon if norm.op == "l2" else math.sqrt(max(norm.epsilon, 0))
    peak = f.reduce("max", f.unary("abs", x), norm.axes)
    unit = f.unary("clamp", peak, max(least, float(limits.tiny)), max(least, float(limits.max) ** 0.75))
    x, epsilon = f.binary("div", x, unit), f.binary("div", norm.epsilon, unit)
    squares = f.binary("mul", x, x)
    if norm.op == "l2":
        length = f.unary("sqrt", f.reduce("sum", squares, norm.axes))
        return f.binary("div", x, f.binary("maximum", length, epsilon))
    variance = f.binary("add", f.reduce("mean", squares, norm.axes), f.binary("div", epsilon, unit))
    return f.binary("div", x, f.unary("sqrt", variance))
