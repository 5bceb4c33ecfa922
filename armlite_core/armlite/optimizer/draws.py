"""Numbering the draws of seeded `Random` layers, so that a seed starts a sequence.

The number is one state that counts the runs. A loop carries a number of its own, which starts from the one outside.
"""

from __future__ import annotations

import dataclasses
from functools import partial

import numpy as np

from armlite.graph import Graph, Layer
from armlite.layers import Elementwise, Random, While
from armlite.layers.control import ControlFlow
from armlite.tensor import Tensor, TensorInfo

_NAME = "number of the draw"
_NUMBER = TensorInfo((), np.int64)
_SPREAD = 0x61C8864680B583EB
"""2**64 over the golden ratio, negated. Its multiples, which wrap, lie far enough apart for the turns of any loop."""


def number_draws(graph: Graph) -> Graph:
    """The graph with a state that numbers its seeded draws. The same object if none lacks a number."""
    if not any(map(_needs_number, graph.layers)):
        return graph
    result = graph.with_layers(())
    number = result.state(_NAME, np.int64(0))
    _add_layers(result, graph, number)
    result.update(number, _following(result, number))
    return result


def _needs_number(layer: Layer) -> bool:
    op = layer.descriptor
    if type(op) is Random:
        return op.seed is not None and len(layer.inputs) == 1
    return isinstance(op, ControlFlow) and any(_needs_number(inner) for body in op.bodies for inner in body.layers)


def _add_layers(graph: Graph, old: Graph, number: Tensor) -> None:
    for layer in old.layers:
        graph.append(_numbered(graph, layer, number) if _needs_number(layer) else layer)


def _numbered(graph: Graph, layer: Layer, number: Tensor) -> Layer:
    op = layer.descriptor
    if isinstance(op, While):
        first = graph.apply(Elementwise(op="mul"), number, graph.constant(np.int64(_SPREAD)), name=_NAME)
        op = op.replace(condition=_taking_number(op.condition, first=True), body=_counting(op.body))
        return Layer(layer.name, op, (first, *layer.inputs), (Tensor(_NAME, _NUMBER), *layer.outputs), layer.origins)
    if isinstance(op, ControlFlow):
        op = op.with_bodies(partial(_taking_number, first=False))
    return dataclasses.replace(layer, descriptor=op, inputs=(*layer.inputs, number))


def _taking_number(body: Graph, first: bool) -> Graph:
    """The body with the number as its first input, or as its last."""
    result = body.with_layers(())
    number = result.input(_NAME, _NUMBER)
    if first:
        result.inputs = {_NAME: number, **body.inputs}
    _add_layers(result, body, number)
    return result


def _counting(body: Graph) -> Graph:
    """The body of a loop whose first carried value is the number."""
    result = _taking_number(body, first=True)
    result.outputs = {_NAME: _following(result, result.inputs[_NAME]), **body.outputs}
    return result


def _following(graph: Graph, number: Tensor) -> Tensor:
    return graph.apply(Elementwise(op="add"), number, graph.constant(np.int64(1)), name=_NAME)
