"""Lowering a layer as a few simpler ones, where that suits this backend's kernels alone."""

from __future__ import annotations

from collections.abc import Callable

from armlite import Tensor
from armlite.backends import Graph, Layer, decompose
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.views import View

Build = Callable[..., Tensor]
"""`build(graph, *inputs)` gives a tensor that holds the same bytes as a layer's only output."""


def _rewritten(layer: Layer, build: Build) -> Graph:
    graph = Graph()
    inputs = [graph.input(str(n), t.info) if t.value is None else t for n, t in enumerate(layer.inputs)]
    graph.output(build(graph, *inputs))
    return graph


def graph_refusal(graph: Graph) -> str | None:
    """Why `Lowering.inline` cannot take the graph."""
    refused = (layer for layer in graph.layers if not decompose(layer, LAYERS.refusal))
    with graph.guarding():
        return next((f"{layer.name!r}: {LAYERS.refusal(layer)}" for layer in refused), None)


def lower_as(lowering: Lowering, layer: Layer, build: Build) -> None:
    sources, (result,) = [lowering.view(tensor) for tensor in layer.inputs if tensor.value is None], layer.outputs
    is_half = result in lowering.precision.tensors
    (view,) = lowering.inline_views(layer, _rewritten(layer, build), sources, is_half)
    lowering.alias(result, View.dense(result, view.address, view.type if is_half else None))
