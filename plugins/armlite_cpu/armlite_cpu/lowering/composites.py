"""Layers that need no kernel of their own."""

from __future__ import annotations

from functools import partial

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import graph_refusal, lower_as, rewritten


def _one_hot(layer: Layer, graph: Graph, indices: Tensor, on: Tensor, off: Tensor) -> Tensor:
    descriptor, sizes = layer.descriptor, indices.info.sizes
    assert isinstance(descriptor, layers.OneHot)
    axis = descriptor.axis % (len(sizes) + 1)
    wide = graph.apply(layers.Cast(dtype=np.dtype(np.int64)), indices)
    spread = graph.apply(layers.Reshape(shape=(*sizes[:axis], 1, *sizes[axis:])), wide)
    classes = graph.constant(np.arange(descriptor.depth, dtype=np.int64).reshape(-1, *[1] * (len(sizes) - axis)))
    return graph.apply(layers.Select(), graph.apply(layers.Elementwise(op="equal"), spread, classes), on, off)


def _pool_3d(layer: Layer, graph: Graph, x: Tensor) -> Tensor:
    """Each picture is pooled, and then the depth."""
    descriptor, output = layer.descriptor, layer.outputs[0].info
    assert isinstance(descriptor, layers.Pool3d)
    batch, depth, *picture = x.info.sizes
    strides, dilations = descriptor.steps()
    padding = descriptor.padding
    flat = partial(
        layers.Pool2d, op=descriptor.op, count_padding=descriptor.count_padding, ceil_mode=descriptor.ceil_mode
    )
    within = flat(
        kernel=descriptor.kernel[1:],
        strides=strides[1:],
        dilations=dilations[1:],
        padding=padding if isinstance(padding, str) else padding[1:],
    )
    across = flat(
        kernel=(descriptor.kernel[0], 1),
        strides=(strides[0], 1),
        dilations=(dilations[0], 1),
        padding=padding if isinstance(padding, str) else (padding[0], (0, 0)),
        clamp=descriptor.clamp,
    )
    x = graph.apply(within, graph.apply(layers.Reshape(shape=(batch * depth, *picture)), x))
    x = graph.apply(layers.Reshape(shape=(batch, depth, -1, picture[-1])), x)
    return graph.apply(across, x, output=output.replace(ranked=False))


def _steps(layer: Layer) -> partial[Tensor]:
    return partial(_one_hot if isinstance(layer.descriptor, layers.OneHot) else _pool_3d, layer)


def _check(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    if isinstance(descriptor, layers.Pool3d) and descriptor.op != "max" and source.quantization:
        return "a quantised average cannot be taken in two steps"
    if not source.size or not layer.outputs[0].info.size:
        return "it is empty"
    return graph_refusal(rewritten(layer, _steps(layer)))


@LAYERS.register(layers.OneHot, layers.Pool3d, check=_check)
def lower_composite(lowering: Lowering, layer: Layer) -> None:
    lower_as(lowering, layer, _steps(layer))
