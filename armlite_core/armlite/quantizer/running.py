"""Compiling and running the networks that the quantiser tries."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from armlite.errors import ArmliteError, LimitError
from armlite.graph import Graph
from armlite.quantizer.samples import Feed, Progress
from armlite.runtime.model import Model, optimize
from armlite.tensor import Array, Tensor


@dataclass(frozen=True)
class Runner:
    threads: int | None
    progress: Progress

    def optimize(self, graph: Graph) -> Model:
        return optimize(graph, threads=self.threads)

    def run(self, model: Model, feed: Feed) -> list[Array]:
        """The outputs, as real numbers."""
        try:
            return list(model.run(feed, floats=True).values())
        except LimitError:
            raise
        except ArmliteError as error:
            raise ArmliteError(f"a sample does not suit the model: {error}") from None


def giving(graph: Graph, tensors: Iterable[Tensor]) -> Graph:
    """The graph with these tensors for its outputs."""
    copy = graph.with_layers(graph.layers)
    copy.outputs = {str(index): tensor for index, tensor in enumerate(tensors)}
    return copy
