"""Operators of a model file that can become layers only once more is known.

An importer lowers each operator as if its shapes and parameters were at hand, through `Tensor.contents` and
`TensorInfo.sizes`. Where one is not, the operator waits in the graph as a `Deferred` layer. Specialising for actual
input shapes lowers most of those; one that depends on data is lowered in every run, on `ref`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import NotYetKnown
from armlite.graph import Graph, Provisional
from armlite.tensor import Tensor, TensorInfo


class Operator(ABC):
    """An operator as its file gives it. It must pickle, and hash by identity."""

    kind: str

    @abstractmethod
    def lower(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Add the layers that compute it. May raise `NotYetKnown` at any point."""


class Deferred(Provisional):
    """An operator that waits for its inputs' shapes or values."""

    arity = (0, None)
    per_channel_inputs = tuple(range(64))
    takes_unranked = True
    folds_on_import = False

    operator: Operator
    results: tuple[TensorInfo, ...]

    def infer(self, inputs: Infos) -> Infos:
        return self.results

    def simplify(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor] | Descriptor:
        outputs = _try_lowering(graph, self.operator, inputs)
        return self if outputs is None else outputs

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        graph = Graph(folding="all")
        constants = [graph.constant(array, info.quantization) for array, info in zip(arrays, inputs)]
        return [tensor.contents for tensor in self.operator.lower(graph, constants)]

    @property
    def label(self) -> str:
        return self.operator.kind


def lower_or_defer(
    graph: Graph, operator: Operator, inputs: Sequence[Tensor], results: Callable[[], Infos]
) -> Sequence[Tensor]:
    """The operator's outputs. `results` says what is certain of them, and is asked only if it has to wait."""
    outputs = _try_lowering(graph, operator, inputs)
    return defer(graph, operator, inputs, results()) if outputs is None else outputs


def defer(graph: Graph, operator: Operator, inputs: Sequence[Tensor], results: Infos) -> Sequence[Tensor]:
    """Add an operator that has just been found to have to wait."""
    folding = graph.folding
    if not graph.tracer:  # only a tracer could make more of a second try
        graph.folding = "none"
    try:
        return graph.apply_all(Deferred(operator=operator, results=tuple(results)), *inputs)
    finally:
        graph.folding = folding


def _try_lowering(graph: Graph, operator: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
    if not all(tensor.info.ranked for tensor in inputs):
        return None
    start = len(graph.layers)
    while True:
        count = len(graph.layers)
        try:
            return operator.lower(graph, inputs)
        except NotYetKnown as lack:
            graph.truncate(count)
            if not (better := graph.tracer and graph.tracer.revealed(graph, inputs, lack)):
                graph.truncate(start)
                return None
            inputs = better
