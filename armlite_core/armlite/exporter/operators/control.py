"""Branches and loops. What a layer passes to its bodies, ONNX's subgraphs read from outside."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, write_graph, writes
from armlite.exporter.values import Body, Value, cast, node, nodes, reshaped, shape_of
from armlite.graph import Graph


@writes(layers.If)
def branch(call: Call, op: layers.If, flag: Value, *inputs: Value) -> Results:
    def side(graph: Graph) -> Body:
        body = Body()
        for value, tensor in zip(write_graph(graph, inputs, call.problems), graph.results):
            body.output(value, shape_of(tensor.info))
        return body

    types = [tensor.dtype for tensor in call.layer.outputs]
    return nodes("If", [flag], types, then_branch=side(op.then_body), else_branch=side(op.else_body))


@writes(layers.While)
def loop(call: Call, op: layers.While, *inputs: Value) -> Results:
    starts, fixed = inputs[: op.carried], inputs[op.carried :]

    def goes_on(carried: Sequence[Value]) -> Value:
        (flag,) = write_graph(op.condition, [*carried, *fixed], call.problems)
        return flag if shape_of(op.condition.results[0].info) == () else reshaped(flag, ())

    first, body = goes_on(starts), Body()
    body.input(np.int64, ())
    body.input(bool, ())
    carried = [body.input(x.dtype, shape_of(tensor.info)) for x, tensor in zip(starts, call.layer.outputs)]
    results = write_graph(op.body, [*carried, *fixed], call.problems)
    body.output(goes_on(results[: op.carried]), ())
    for value, tensor in zip(results, op.body.results):
        body.output(value, shape_of(tensor.info))
    return nodes("Loop", [None, first, *starts], [tensor.dtype for tensor in call.layer.outputs], body=body)


@writes(layers.Unsuited)
def unsuited(call: Call, op: layers.Unsuited) -> Results:
    """A lookup that fails. Its index is noise, so that a runtime does not try it before the branch is taken."""
    index = cast(node("RandomUniform", shape=[1], low=2.0, high=3.0), np.int64)
    nothing = reshaped(node("Gather", np.zeros(1, np.float32), index), ())
    return [node("Expand", cast(nothing, info.dtype), [size or 0 for size in info.shape]) for info in op.results]
