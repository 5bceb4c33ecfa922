"""Lowering a layer as a few simpler ones."""

from __future__ import annotations

from collections.abc import Callable

from armlite import Tensor
from armlite.backends import Graph, Layer
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS

Build = Callable[..., Tensor]
"""`build(graph, *inputs)` gives a tensor that holds the same bytes as a layer's only output."""


def rewritten(layer: Layer, build: Build) -> Graph:
    graph = Graph()
    inputs = [graph.input(str(n), t.info) if t.value is None else t for n, t in enumerate(layer.inputs)]
    graph.output(build(graph, *inputs))
    return graph


def graph_refusal(graph: Graph) -> str | None:
    """Why `Lowering.inline` cannot take the graph."""
    return next((f"{layer.name!r}: {reason}" for layer in graph.layers if (reason := LAYERS.refusal(layer))), None)


def lower_as(lowering: Lowering, layer: Layer, build: Build) -> None:
    sources = [lowering.address(tensor) for tensor in layer.inputs if tensor.value is None]
    (address,) = lowering.inline(layer, rewritten(layer, build), sources)
    lowering.alias(layer.outputs[0], address)
