"""Layers that have no kernel as they stand, but are a few steps from layers that do."""

from __future__ import annotations

import numpy as np

from armlite import ArmliteError, Tensor, layers
from armlite.backends import Graph, Layer, derive
from armlite.layers.numerics import NO_CLAMP
from armlite_cpu.lowering.registry import Factory
from armlite_cpu.lowering.rewriting import Build, graph_refusal, lower_as, rewritten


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
        if bias:
            result = graph.apply(layers.Elementwise(op="add"), result, *bias)
        if descriptor.clamp != NO_CLAMP:
            result = graph.apply(layers.Unary(op="clamp", alpha=descriptor.clamp[0], beta=descriptor.clamp[1]), result)
        return result

    return build


def substitute(layer: Layer) -> Factory | None:
    if len(layer.outputs) != 1 or not layer.inputs or not layer.is_static:
        return None
    build = _half_in_single(layer) or _weights_from_data(layer)
    try:
        if build is None or graph_refusal(rewritten(layer, build)):
            return None
    except ArmliteError:  # the simpler layers are stricter in places, as with a scale for each channel
        return None
    return lambda lowering, _: lower_as(lowering, layer, build)
