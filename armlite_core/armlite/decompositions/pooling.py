"""Pools and reductions, as one another."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from armlite import layers
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import (
    Floats,
    as_output,
    as_picture,
    described,
    is_wide_float,
    reshaped,
    with_axes_last,
)
from armlite.graph import Graph, Layer
from armlite.layers import numerics
from armlite.layers.checks import axis_indices
from armlite.tensor import Quantization, Tensor


@decomposes(layers.Pool3d, open_sizes=True)
def pool_pictures_then_depth(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    pool = described(layer, layers.Pool3d)
    if pool.op != "max" and x.info.quantization:
        return None  # it would be rounded twice
    batch, depth, *picture = x.info.sizes
    (strides, dilations), padding = pool.steps(), pool.padding
    flat = partial(layers.Pool2d, op=pool.op, count_padding=pool.count_padding, ceil_mode=pool.ceil_mode)
    within = flat(
        kernel=pool.kernel[1:],
        strides=strides[1:],
        dilations=dilations[1:],
        padding=padding if isinstance(padding, str) else padding[1:],
    )
    across = flat(
        kernel=(pool.kernel[0], 1),
        strides=(strides[0], 1),
        dilations=(dilations[0], 1),
        padding=padding if isinstance(padding, str) else (padding[0], (0, 0)),
        clamp=pool.clamp,
    )
    x = graph.apply(within, reshaped(graph, x, (batch * depth, *picture)))
    _, height, width, channels = x.info.sizes
    return as_output(layer, graph, across, reshaped(graph, x, (batch, depth, height * width, channels)))


@decomposes(layers.Reduce, open_sizes=True)
def reduce_as_pool(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    """A quantised mean and average are requantised by the same multiplier."""
    reduce, sizes = described(layer, layers.Reduce), x.info.sizes
    axes = axis_indices(reduce.axes, len(sizes))
    if reduce.op not in ("mean", "max") or not axes or not _are_neighbours(axes):
        return None
    if len(sizes) == 4 and set(axes) <= {1, 2}:
        kernel = tuple(sizes[axis] if axis in axes else 1 for axis in (1, 2))
    else:
        kernel = (1, reduce.count(x.info))
        x = as_picture(graph, x, math.prod(sizes[: axes[0]]), kernel[1], math.prod(sizes[axes[-1] + 1 :]))
    return as_output(layer, graph, layers.Pool2d(op="max" if reduce.op == "max" else "average", kernel=kernel), x)


@decomposes(layers.Reduce, open_sizes=True)
def reduce_last_axes(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    reduce, rank = described(layer, layers.Reduce), x.info.rank
    axes = axis_indices(reduce.axes, rank)
    if axes == (last := tuple(range(rank - len(axes), rank))):
        return None
    return as_output(layer, graph, reduce.replace(axes=last), with_axes_last(graph, x, axes)[0])


@decomposes(layers.Reduce, open_sizes=True)
def reduce_as_another(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    reduce, f = described(layer, layers.Reduce), Floats(graph)
    if not is_wide_float(x):
        return None
    if reduce.op == "sum":
        return f.binary("mul", graph.apply(reduce.replace(op="mean"), x), reduce.count(x.info))
    if reduce.op == "mean":  # divided first, as the sum could overflow
        return graph.apply(reduce.replace(op="sum"), f.binary("mul", x, 1 / reduce.count(x.info)))
    if reduce.op == "min":
        return f.unary("neg", graph.apply(reduce.replace(op="max"), f.unary("neg", x)))
    return None


@decomposes(layers.Pool2d, open_sizes=True)
def average_as_depthwise(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    """Only where every window divides by the same count and, in integers, the multipliers come out the same."""
    pool, source, output = described(layer, layers.Pool2d), x.info, layer.outputs[0].info
    is_padded = any(map(any, pool.window([source]).pads))
    if pool.op != "average" or pool.ceil_mode or (is_padded and not pool.count_padding):
        return None
    shape, share = (1, *pool.kernel, source.sizes[3]), 1 / math.prod(pool.kernel)
    depthwise = layers.DepthwiseConv2d(
        strides=pool.strides, dilations=pool.dilations, padding=pool.padding, clamp=pool.clamp
    )
    if is_wide_float(x):
        shares = graph.apply(layers.Broadcast(shape=shape), graph.constant(np.array(share, x.dtype)))
        return graph.apply(depthwise, x, shares)
    if not numerics.is_8bit(source) or math.prod(pool.kernel) >= 1 << 23:  # its sums are int32
        return None
    wanted, nearest = numerics.multiplier(source.scale / output.scale / math.prod(pool.kernel)), np.float32(share)
    for scale in (nearest, *np.nextafter(nearest, np.array([0, 2], np.float32))):
        one = graph.constant(np.ones((), x.dtype), Quantization(scale))
        if depthwise.multipliers([source, one.info], output) == wanted:
            return as_output(layer, graph, depthwise, x, graph.apply(layers.Broadcast(shape=shape), one))
    return None


def _are_neighbours(axes: tuple[int, ...]) -> bool:
    return axes[-1] - axes[0] + 1 == len(axes)
