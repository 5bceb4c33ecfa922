"""Layers that have no kernel as they stand, but are a few steps from layers that do."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite import ArmliteError, Tensor, layers
from armlite.backends import Graph, Layer, derive
from armlite.layers import Window
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite_cpu.lowering.registry import Factory
from armlite_cpu.lowering.rewriting import Build, graph_refusal, lower_as, rewritten

_MOST_GATHERED = 1 << 24


def _half_in_single(layer: Layer) -> Build | None:
    """float16 is computed in float32 and rounded once, as the reference does."""
    descriptor, tensors = layer.descriptor, layer.inputs + layer.outputs
    if isinstance(descriptor, layers.Cast | layers.If | layers.While) or all(t.dtype != np.float16 for t in tensors):
        return None

    def widened(graph: Graph, tensor: Tensor) -> Tensor:
        if tensor.dtype != np.float16:
            return tensor
        if (value := tensor.value) is None:
            return graph.apply(layers.Cast(dtype=np.dtype(np.float32)), tensor)
        return Tensor("", tensor.info.replace(dtype=np.float32), derive("single", [value], lambda: value.astype("f4")))

    def build(graph: Graph, *inputs: Tensor) -> Tensor:
        result, dtype = graph.apply(descriptor, *(widened(graph, tensor) for tensor in inputs)), layer.outputs[0].dtype
        return result if result.dtype == dtype else graph.apply(layers.Cast(dtype=dtype), result)

    return build


def _weights_from_data(layer: Layer) -> Build | None:
    """A fully connected layer whose weights are not constant is a matrix product."""
    descriptor, (x, *_), output = layer.descriptor, layer.inputs, layer.outputs[0].info
    if not isinstance(descriptor, layers.FullyConnected) or not x.info.size:
        return None
    if x.dtype != layer.inputs[1].dtype or (
        x.dtype.kind != "f" and (len(layer.inputs) > 2 or descriptor.clamp != NO_CLAMP)
    ):
        return None

    def build(graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
        rows = graph.apply(layers.Reshape(shape=(-1, x.info.sizes[-1])), x)
        result = graph.apply(layers.MatMul(transpose_b=True), rows, weights, output=output.replace(ranked=False))
        return _finished(graph, result, bias, descriptor.clamp)

    return build


def _filters_from_data(layer: Layer) -> Build | None:
    """A float convolution whose weights are not constant, as in a tracker, gathers its windows and multiplies."""
    descriptor, inputs = layer.descriptor, layer.inputs
    if not isinstance(descriptor, layers.Conv2d) or descriptor.groups > 1:
        return None
    if any(tensor.dtype != np.float32 or not tensor.info.size for tensor in inputs + layer.outputs):
        return None
    window, (batch, *_, channels) = descriptor.window(layer.input_infos), inputs[0].info.sizes
    taps = math.prod(window.kernel)
    if batch * math.prod(window.output) * taps * channels > _MOST_GATHERED:
        return None

    def build(graph: Graph, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
        rows = layers.Reshape(shape=(-1, taps * channels))
        windows, filters = graph.apply(rows, _windows(graph, x, window)), graph.apply(rows, weights)
        sums = graph.apply(layers.MatMul(transpose_b=True), windows, filters)
        sums = graph.apply(layers.Reshape(shape=layer.outputs[0].info.sizes), sums)
        return _finished(graph, sums, bias, descriptor.clamp)

    return build


def _windows(graph: Graph, x: Tensor, window: Window) -> Tensor:
    """`[batch, *output, taps, channels]`. Padding reads a pixel of zeros that follows each picture."""
    (batch, *_, channels), count = x.info.sizes, math.prod(window.input)
    numbers = np.arange(count, dtype=np.int32).reshape(1, *window.input, 1)
    indices = np.concatenate([seen[0] for _, seen in window.taps(numbers, count)], axis=-1)
    pixels = graph.apply(layers.Reshape(shape=(batch, count, channels)), x)
    if indices.max() == count:
        pixels = graph.apply(layers.Pad(pads=((0, 0), (0, 1), (0, 0))), pixels)
    return graph.apply(layers.Gather(axis=1), pixels, graph.constant(indices))


def _finished(graph: Graph, sums: Tensor, bias: Sequence[Tensor], clamp: Clamp) -> Tensor:
    result = graph.apply(layers.Elementwise(op="add"), sums, *bias) if bias else sums
    return result if clamp == NO_CLAMP else graph.apply(layers.Unary(op="clamp", alpha=clamp[0], beta=clamp[1]), result)


def substitute(layer: Layer) -> Factory | None:
    if len(layer.outputs) != 1 or not layer.inputs or not layer.is_static:
        return None
    build = _half_in_single(layer) or _weights_from_data(layer) or _filters_from_data(layer)
    try:
        if build is None or graph_refusal(rewritten(layer, build)):
            return None
    except ArmliteError:  # the simpler layers are stricter in places, as with a scale for each channel
        return None
    return lambda lowering, _: lower_as(lowering, layer, build)
