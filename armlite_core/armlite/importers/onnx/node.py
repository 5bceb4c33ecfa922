"""One ONNX operator, which becomes layers as soon as enough is known about its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, NotYetKnown, require
from armlite.graph import Graph
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.half import in_float32, is_widened
from armlite.importers.onnx.operators import OPERATORS
from armlite.layers.deferred import Operator, defer
from armlite.tensor import Tensor


@dataclass(eq=False)
class Node(Operator):
    kind: str
    opset: int
    attributes: Mapping[str, Any]
    given: tuple[bool, ...]
    """Which of its inputs are present. Optional ones may be left out, even from the middle."""
    outputs: int

    def lower(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        present = iter(inputs)
        return self.run(self.builder(graph), [next(present) if given else None for given in self.given])

    def builder(self, graph: Graph) -> Builder:
        return Builder(graph, self.kind, self.opset, self.outputs, add_node)

    def run(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        lowering = OPERATORS[self.kind]
        try:
            results = lowering.function(builder, *inputs, **lowering.keywords(self.attributes))
        except Unsupported as error:
            raise ArmliteError(f"armlite does not support {self.kind} with {error}") from None
        results = [results] if isinstance(results, Tensor) else results
        require(len(results) >= self.outputs, f"gives {len(results)} outputs, not {self.outputs}")
        return results[: self.outputs]


def add_node(
    graph: Graph, kind: str, opset: int, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], outputs: int
) -> Sequence[Tensor]:
    """Add the layers of an operator, or a `Deferred` layer if they depend on something that is not known yet."""
    inputs, attributes = _bind(graph, kind, inputs, attributes)
    if is_widened(kind, inputs):
        return in_float32(Builder(graph, kind, opset, outputs, add_node), inputs, attributes)
    node = Node(kind, opset, attributes, tuple(tensor is not None for tensor in inputs), outputs)
    builder, count = node.builder(graph), len(graph.layers)
    present = [tensor for tensor in inputs if tensor is not None]
    if OPERATORS[kind].as_given or all(tensor.info.ranked for tensor in present):
        try:
            return node.run(builder, inputs)
        except NotYetKnown:
            graph.truncate(count)
    shapes = [*builder.expected, *[None] * outputs][:outputs]
    results = tuple(OPERATORS[kind].output_info(index, shape, inputs, attributes) for index, shape in enumerate(shapes))
    return defer(graph, node, present, results)


def _bind(
    graph: Graph, kind: str, given: Sequence[Tensor | None], attributes: Mapping[str, Any]
) -> tuple[list[Tensor | None], dict[str, Any]]:
    """An entry for each of the lowering's inputs, which older opsets may give as attributes, and the rest of those."""
    lowering = OPERATORS[kind]
    inputs = list(given)
    rest = dict(attributes)
    while inputs and inputs[-1] is None:
        inputs.pop()
    for index, parameter in enumerate(lowering.inputs):
        if parameter.kind == parameter.VAR_POSITIONAL:
            require(len(inputs) > index and all(inputs[index:]), "an input is missing")
            return inputs, rest
        if index == len(inputs):
            inputs.append(None)
        if parameter.name in lowering.moved and parameter.name in rest:
            require(inputs[index] is None, f"{parameter.name} is given both as an input and as an attribute")
            value = np.array(rest.pop(parameter.name))
            inputs[index] = graph.constant(value if value.size else value.astype(np.int64))
        if inputs[index] is None and parameter.default is parameter.empty:
            raise ArmliteError(f"the input {parameter.name!r} is missing")
    require(len(inputs) == len(lowering.inputs), f"takes at most {len(lowering.inputs)} inputs, not {len(inputs)}")
    return inputs, rest
