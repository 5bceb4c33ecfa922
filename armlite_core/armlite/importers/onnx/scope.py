"""Walks the nodes of a graph, and keeps the tensor that each name stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from armlite.errors import ArmliteError, LimitError, did_you_mean, printable, require
from armlite.graph import Graph
from armlite.importers.onnx.control import CONTROL_FLOW, Flow
from armlite.importers.onnx.node import add_node
from armlite.importers.onnx.reader import Reader
from armlite.importers.onnx.records import Body, Step
from armlite.network import Network
from armlite.tensor import Tensor, TensorInfo

Values = Mapping[str, Tensor | None]


class NodeError(ArmliteError):
    """An error that already names its node."""


def build_network(reader: Reader, shapes: Mapping[str, Sequence[int | None]]) -> Network:
    body = reader.read()
    for name in shapes:
        names = ", ".join(map(repr, body.inputs))
        require(name in body.inputs, f"there is no input {name!r}{did_you_mean(name, body.inputs)}; there are {names}")
    network = Network(folding="import")
    inputs = {name: network.input(name, _input_info(body, name, shapes.get(name))) for name in body.inputs}
    for name, tensor in zip(body.outputs, lower_body(network, body, inputs)):
        if (declared := body.declared.get(name)) and declared.dtype != tensor.dtype:
            raise ArmliteError(f"output {name!r} is declared as {declared.dtype}, but the model gives {tensor.dtype}")
        if name not in network.outputs:
            network.output(tensor, name)
    network.folding, network.scope = "none", None
    return network


def lower_body(graph: Graph, body: Body, given: Values) -> list[Tensor]:
    """Add the layers of a graph or function. `given` has its inputs, and the values that it captures."""
    values = {**given, **{name: graph.constant(array, name=name) for name, array in body.constants.items()}}
    named, outer = set(values.values()), graph.scope
    for step in body.steps:
        graph.scope = step.name
        try:
            results = _lower_step(graph, step, values, body.declared)
        except (NodeError, LimitError):
            raise
        except ArmliteError as error:
            problem = str(error).removeprefix(f"layer {step.name!r} ")
            raise NodeError(f"node {step.name!r} ({printable(step.kind)}): {problem}") from error.__cause__
        names = list(filter(None, step.outputs)) if step.function else step.outputs
        require(len(results) >= len(names), f"node {step.name!r} has more outputs than its operator gives")
        for name, tensor in zip(names, results):
            values[name] = tensor
            if name and tensor not in named:
                tensor.name = name
                named.add(tensor)
    graph.scope = outer
    outputs = _look_up(values, body.outputs)
    require(all(outputs), "a graph has an output without a value; the file is damaged")
    return list(filter(None, outputs))


def _lower_step(graph: Graph, step: Step, values: Values, declared: Mapping[str, TensorInfo]) -> Sequence[Tensor]:
    inputs = _look_up(values, step.inputs)
    if step.function:
        body = step.function(inputs)
        require(len(inputs) <= len(body.inputs), f"takes at most {len(body.inputs)} inputs, not {len(inputs)}")
        return lower_body(graph, body, {**dict.fromkeys(body.inputs), **dict(zip(body.inputs, inputs))})
    if step.custom:
        return list(step.custom(graph, inputs, step.attributes, [declared.get(name) for name in step.outputs]))
    if step.kind in CONTROL_FLOW:
        captured = dict(zip(step.captured, _look_up(values, step.captured)))
        flow = Flow(graph, step.opset, captured, lower_body)
        results = CONTROL_FLOW[step.kind].function(flow, *inputs, **step.attributes)
        return [results] if isinstance(results, Tensor) else results
    return add_node(graph, step.kind, step.opset, inputs, step.attributes, len(step.outputs))


def _look_up(values: Values, names: Sequence[str]) -> list[Tensor | None]:
    for name in names:
        if name and name not in values:
            raise ArmliteError(f"nothing gives the tensor {name!r}; the file is damaged")
    return [values[name] if name else None for name in names]


def _input_info(body: Body, name: str, shape: Sequence[int | None] | None) -> TensorInfo:
    if (declared := body.declared.get(name)) is None:
        raise ArmliteError(f"input {name!r} has no type; the file is damaged")
    if shape is None:
        return declared
    wanted = TensorInfo(shape, declared.dtype)
    if not declared.admits(wanted.shape):
        raise ArmliteError(f"input {name!r} is {declared}, which cannot be {wanted.shape}; export it with dynamic axes")
    fixed = declared.shape if declared.ranked else wanted.shape
    return wanted.with_shape([size if own is None else own for size, own in zip(wanted.shape, fixed)])
