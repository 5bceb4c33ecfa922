"""Making the bodies of control flow. What a body captures from outside becomes further inputs of its layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.graph import Graph
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.control.sequences import Items, Packed, Value, as_tensor
from armlite.importers.onnx.node import add_node
from armlite.importers.onnx.operators.packed import SHAPES
from armlite.importers.onnx.records import Body
from armlite.importers.onnx.registry import NEWEST_OPSET
from armlite.tensor import Tensor, TensorInfo

Values = Mapping[str, Value | None]
Fill = Callable[[Builder, Sequence[Value], Values], Sequence[Value]]


@dataclass
class Flow:
    """Where a control-flow operator stands. A sequence enters and leaves a body as the two tensors of `Packed`."""

    graph: Graph
    opset: int
    captured: Values
    lower_body: Callable[[Graph, Body, Values], list[Value]]

    @property
    def passed(self) -> list[Tensor]:
        """The captured tensors that are not constants."""
        return _varying(self.captured.values())

    def call(self, b: Builder, body: Body, inputs: Sequence[Value], captured: Values) -> list[Value]:
        require(len(body.inputs) == len(inputs), f"a body takes {len(body.inputs)} inputs, not {len(inputs)}")
        return self.lower_body(b.graph, body, {**captured, **dict(zip(body.inputs, inputs))})

    def subgraph(
        self, carried: Sequence[Value], fixed: Sequence[Value], fill: Fill, gave: list[Sequence[Value]]
    ) -> Graph:
        """A graph that takes what is `carried`, then what is `fixed`, then `passed`. Its values are added to `gave`."""
        graph = Graph(self.graph.folding)
        graph.scope = self.graph.scope
        b = builder_for(graph)

        def entering(info: TensorInfo) -> Tensor:
            return graph.input(f"input {len(graph.inputs)}", info)

        inputs = _like(carried, map(entering, _loosened(carried)))
        inputs += [_changed(value, lambda tensor: entering(tensor.info)) for value in fixed]
        inner = {tensor: entering(tensor.info) for tensor in self.passed}
        captured = {name: v and _changed(v, lambda t: inner.get(t, t)) for name, v in self.captured.items()}
        results = fill(b, inputs, captured)
        for index, tensor in enumerate(_flattened(b, results)):
            graph.output(tensor, f"output {index}")
        gave.append(results)
        graph.folding, graph.scope = "none", None
        return graph

    def choose(self, condition: Tensor, *bodies: Body) -> Sequence[Value]:
        """The values of the first body if the condition holds, and otherwise those of the second."""
        gave: list[Sequence[Value]] = []

        def side(body: Body) -> Graph:
            return self.subgraph([], [], lambda b, _, captured: self.call(b, body, [], captured), gave)

        layer = layers.If.from_branches(*(partial(side, body) for body in bodies))
        results = self.graph.apply_all(layer, condition, *self.passed)
        _require_same_kinds(gave[0], gave[-1])
        return _like(gave[0], results)

    def repeat(self, carried: Sequence[Value], fixed: Sequence[Value], test: Fill, turn: Fill) -> Sequence[Value]:
        """A loop whose first carried value counts the turns. What `turn` gives after the carried values is stacked."""
        gave: list[Sequence[Value]] = []
        body, condition = (self.subgraph(carried, fixed, fill, gave) for fill in (turn, test))
        require(len(gave[0]) >= len(carried), "the body gives fewer values than the loop carries")
        stacked = list(map(as_tensor, gave[0][len(carried) :]))
        _require_same_kinds(carried, gave[0][: len(carried)])
        inputs = [
            *_flattened(builder_for(self.graph), carried),
            *(tensor for value in fixed for tensor in _parts(value)),
        ]
        loop = layers.While(condition=condition, body=body, stacked=len(stacked))
        return _like(gave[0], self.graph.apply_all(loop, *inputs, *self.passed))


def _parts(value: Value) -> Sequence[Tensor]:
    return value.parts if isinstance(value, Items) else [value]


def _varying(values: Iterable[Value | None]) -> list[Tensor]:
    return list(dict.fromkeys(part for value in values if value for part in _parts(value) if part.value is None))


def _changed(value: Value, change: Callable[[Tensor], Tensor]) -> Value:
    return value.with_parts(change) if isinstance(value, Items) else change(value)


def _flattened(b: Builder, values: Sequence[Value]) -> list[Tensor]:
    return [part for value in values for part in (value.packed(b).parts if isinstance(value, Items) else [value])]


def _like(values: Sequence[Value], tensors: Iterable[Tensor]) -> list[Value]:
    """The reverse of `_flattened`: values of the same kinds, made of other tensors."""
    rest = iter(tensors)
    return [
        Packed(value.dtype, (next(rest), next(rest)), value.item_rank()) if isinstance(value, Items) else next(rest)
        for value in values
    ]


def _loosened(carried: Sequence[Value]) -> list[TensorInfo]:
    """All but the count may change shape from turn to turn. While finds out which of them do not."""
    infos = [as_tensor(count).info for count in carried[:1]]
    for value in carried[1:]:
        if isinstance(value, Items):
            infos += TensorInfo(SHAPES[0], value.dtype), TensorInfo(SHAPES[1], np.int64)
        else:
            infos.append(value.info.replace(ranked=False))
    return infos


def _require_same_kinds(one: Sequence[Value], other: Sequence[Value]) -> None:
    kinds = [[isinstance(value, Items) for value in values] for values in (one, other)]
    require(kinds[0] == kinds[1], "a value is a tensor in one place and a sequence in another")


def builder_for(graph: Graph) -> Builder:
    return Builder(graph, "", NEWEST_OPSET, 1, add_node)
