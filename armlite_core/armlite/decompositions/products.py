"""Convolutions and matrix products, as one another."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import as_output, clamped, described, rearranged, reshaped, sliced
from armlite.graph import Graph, Layer
from armlite.layers.convolution import Convolution
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.layers.weighted import is_dynamic_range
from armlite.sizes import Dim, hint, mapped
from armlite.tensor import Quantization, Tensor, TensorInfo

_MOST_GATHERED = 1 << 24
_MOST_GROUPS = 64


@decomposes(layers.FullyConnected, open_sizes=True)
def dense_as_matmul(layer: Layer, graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor | None:
    """This one serves for weights that are not constant."""
    clamp = described(layer, layers.FullyConnected).clamp
    if x.dtype != weights.dtype or (x.dtype.kind != "f" and (bias or clamp != NO_CLAMP)):
        return None
    *leading, depth = x.info.sizes
    rows = reshaped(graph, x, (math.prod(leading), depth))
    return _finished(graph, as_output(layer, graph, layers.MatMul(transpose_b=True), rows, weights), bias, clamp)


@decomposes(layers.FullyConnected, open_sizes=True)
def dense_as_convolution(layer: Layer, graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
    dense, (*leading, depth) = described(layer, layers.FullyConnected), x.info.sizes
    # A convolution finds one range for each picture, and can take an empty batch but no empty picture.
    if is_dynamic_range(layer.input_infos) or any(isinstance(size, Dim) for size in leading):
        x = reshaped(graph, x, (math.prod(leading), 1, 1, depth))
    elif x.info.rank != 4:
        x = reshaped(graph, x, (1, 1, math.prod(leading), depth))
    filters = rearranged(weights, weights.contents[:, None, None], 0)
    return as_output(layer, graph, layers.Conv2d(clamp=dense.clamp, dynamic=dense.dynamic), x, filters, *bias)


@decomposes(layers.Conv2d, open_sizes=True)
def pointwise_as_dense(layer: Layer, graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor | None:
    convolution = described(layer, layers.Conv2d)
    window = convolution.window(layer.input_infos)
    is_pointwise = window.kernel == window.strides == (1, 1) and window.output == window.input
    if not is_pointwise or convolution.groups > 1 or is_dynamic_range(layer.input_infos):
        return None
    matrix = rearranged(weights, weights.contents[:, 0, 0], 0)
    return as_output(layer, graph, layers.FullyConnected(clamp=convolution.clamp), x, matrix, *bias)


@decomposes(layers.DepthwiseConv2d, open_sizes=True)
def depthwise_as_groups(layer: Layer, graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
    grouped = layers.Conv2d(**vars(layer.descriptor), groups=x.info.sizes[3])
    return as_output(layer, graph, grouped, x, rearranged(weights, weights.contents.swapaxes(0, 3), 0), *bias)


@decomposes(layers.Conv2d, layers.Conv3d, open_sizes=True)
def groups_apart(layer: Layer, graph: Graph, x: Tensor, *constants: Tensor) -> Tensor | None:
    """Not for groups of one channel: the next backend does those better than a layer for each would."""
    groups, last = described(layer, Convolution).groups, x.info.rank - 1
    made, *_, given = constants[0].info.sizes
    if not 1 < groups <= _MOST_GROUPS or given == 1 or is_dynamic_range(layer.input_infos):
        return None
    plain, output, count = (
        layer.descriptor.replace(groups=1),
        layer.outputs[0].info.replace(ranked=False),
        made // groups,
    )
    results = []
    for group in range(groups):
        seen = sliced(graph, x, last, (group * given, (group + 1) * given, 1))
        own = (_rows(constant, slice(group * count, (group + 1) * count)) for constant in constants)
        results.append(graph.apply(plain, seen, *own, output=output))
    return graph.apply(layers.Concat(axis=last), *results)


def _rows(constant: Tensor, rows: slice) -> Tensor:
    """Some output channels of weights or of a bias, with their scales."""
    values, quantization = constant.contents[rows], constant.info.quantization
    if quantization and quantization.axis is not None:
        quantization = Quantization(quantization.scale[rows], quantization.zero_point[rows], 0)
    return Tensor(constant.name, TensorInfo(values.shape, values.dtype, quantization), values)


@decomposes(layers.Conv2d, open_sizes=True)
def convolution_as_matmul(layer: Layer, graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor | None:
    """The windows are gathered and multiplied. This serves for weights that are not constant, as in a tracker."""
    convolution = described(layer, layers.Conv2d)
    if convolution.groups > 1 or any(tensor.dtype != np.float32 for tensor in (x, weights)):
        return None
    window, (batch, *_, channels) = convolution.window(layer.input_infos), x.info.sizes
    count, depth = batch * math.prod(window.output), math.prod(window.kernel) * channels
    if hint(count * depth) > _MOST_GATHERED:
        return None
    window = mapped(window, int)  # the indices are constants, so each size of picture needs its own
    windows = reshaped(graph, _windows(graph, x, window), (count, depth))
    filters = reshaped(graph, weights, (weights.info.sizes[0], depth))
    sums = as_output(layer, graph, layers.MatMul(transpose_b=True), windows, filters)
    return _finished(graph, sums, bias, convolution.clamp)


def _windows(graph: Graph, x: Tensor, window: layers.Window) -> Tensor:
    """`[batch, *output, taps, channels]`. Padding reads a pixel of zeros that follows each picture."""
    (batch, *_, channels), count = x.info.sizes, math.prod(window.input)
    numbers = np.arange(count, dtype=np.int32).reshape(1, *window.input, 1)
    indices = np.concatenate([seen[0] for _, seen in window.taps(numbers, count)], axis=-1)
    pixels = reshaped(graph, x, (batch, count, channels))
    if indices.max() == count:
        pixels = graph.apply(layers.Pad(pads=((0, 0), (0, 1), (0, 0))), pixels)
    return graph.apply(layers.Gather(axis=1), pixels, graph.constant(indices))


def _finished(graph: Graph, sums: Tensor, bias: Sequence[Tensor], clamp: Clamp) -> Tensor:
    return clamped(graph, graph.apply(layers.Elementwise(op="add"), sums, *bias) if bias else sums, clamp)
