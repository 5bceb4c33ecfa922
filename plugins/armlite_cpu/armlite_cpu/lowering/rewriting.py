"""Lowering a layer as a few simpler ones."""

from __future__ import annotations

from collections.abc import Callable

from armlite import Tensor
from armlite.backends import Graph, Layer
from armlite_cpu.lowering.context import Lowering


def lower_as(lowering: Lowering, layer: Layer, build: Callable[..., Tensor]) -> None:
    """`build(graph, *inputs)` gives a tensor that holds the same bytes as the layer's only output."""
    graph = Graph()
    inputs = [graph.input(str(n), t.info) if t.value is None else t for n, t in enumerate(layer.inputs)]
    graph.output(build(graph, *inputs))
    (address,) = lowering.inline(layer, graph, [lowering.address(t) for t in layer.inputs if t.value is None])
    lowering.alias(layer.outputs[0], address)
