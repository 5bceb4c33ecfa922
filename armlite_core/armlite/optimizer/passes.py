"""The passes that tidy a graph before any backend sees it, in their order."""

from __future__ import annotations

from armlite.graph import Graph, Layer
from armlite.layers.control import ControlFlow
from armlite.optimizer.rewriter import Rewriter, rewrite
from armlite.tensor import Tensor


def remove_dead_layers(graph: Graph) -> Graph:
    needed, kept = set(graph.results), []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.outputs):
            needed.update(layer.inputs)
            kept.append(layer)
    return graph if len(kept) == len(graph.layers) else graph.with_layers(reversed(kept))


def tidy_bodies(rewriter: Rewriter, layer: Layer) -> tuple[Tensor, ...] | None:
    if not isinstance(layer.descriptor, ControlFlow):
        return None
    return rewriter.graph.apply_all(layer.descriptor.with_bodies(tidy), *layer.inputs)


def tidy(graph: Graph) -> Graph:
    """An equivalent graph that is cheaper to run. The one given is left as it is."""
    graph = remove_dead_layers(remove_dead_layers(graph).specialise({}, folding="all"))
    return rewrite(graph, tidy_bodies)
