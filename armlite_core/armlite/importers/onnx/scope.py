"""Walks the nodes of a graph, and keeps the tensor that each name stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from armlite.errors import ArmliteError, LimitError, did_you_mean, printable, require
from armlite.graph import Graph, OptionalInputs
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.control.flow import Flow, Values
from armlite.importers.onnx.control.operators import CONTROL_FLOW
from armlite.importers.onnx.control.sequences import SEQUENCES, Items, Value, as_tensor, lower_on_sequences
from armlite.importers.onnx.node import add_node
from armlite.importers.onnx.reader import Reader
from armlite.importers.onnx.records import Body, Record
from armlite.network import Network
from armlite.tensor import Tensor, TensorInfo


class NodeError(ArmliteError):
    """An error that already names its node."""


def build_network(reader: Reader, shapes: Mapping[str, Sequence[int | None]]) -> Network:
    body = reader.read()
    for name in shapes:
        names = ", ".join(map(repr, body.inputs))
        require(name in body.inputs, f"there is no input {name!r}{did_you_mean(name, body.inputs)}; there are {names}")
    network = _network(body, shapes, ())
    if body.optional:
        network.optional_inputs = OptionalInputs(tuple(body.optional), partial(_network, body, dict(shapes)))
    return network


def _network(body: Body, shapes: Mapping[str, Sequence[int | None]], overridden: Sequence[str]) -> Network:
    notes, defaults = body.notes, body.constants
    names = dict.fromkeys([*body.inputs, *overridden, *notes.states])
    body = replace(body, inputs=list(names), constants={k: array for k, array in defaults.items() if k not in names})
    network = Network(folding="import")
    infos = {name: _input_info(body, name, shapes.get(name)) for name in body.inputs}
    inputs = {name: notes.enter(network, name, info, defaults.get(name)) for name, info in infos.items()}
    for name, port in network.inputs.items():
        port.axis_names = body.axis_names.get(name, ())
    for name, tensor in zip(body.outputs, lower_body(network, body, inputs)):
        if isinstance(tensor, Items):
            raise ArmliteError(
                f"output {name!r} is a sequence, and a model gives only arrays; end it with ConcatFromSequence"
            )
        if (declared := body.declared.get(name)) and declared.dtype != tensor.dtype:
            raise ArmliteError(f"output {name!r} is declared as {declared.dtype}, but the model gives {tensor.dtype}")
        port, axes = notes.leave(network, name, tensor), body.axis_names.get(name, ())
        if port not in inputs.values() and not any(port.axis_names) and _fit(axes, port.info):
            port.axis_names = axes
    network.metadata = dict(body.metadata)
    network.folding, network.scope = "none", None
    return network


def _fit(names: Sequence[str | None], info: TensorInfo) -> bool:
    """What a file declares of an output is often stale."""
    return not info.ranked or len(names) == info.rank


def lower_body(graph: Graph, body: Body, given: Values) -> list[Value]:
    """Add the layers of a graph or function. `given` has its inputs, and the values that it captures."""
    values: dict[str, Value | None] = {
        **given,
        **{name: graph.constant(array, name=name) for name, array in body.constants.items()},
    }
    named, outer = {value for value in values.values() if isinstance(value, Tensor)}, graph.scope
    for record in body.records:
        graph.scope = record.name
        try:
            results = _lower_record(graph, record, values, body.declared)
        except (NodeError, LimitError):
            raise
        except ArmliteError as error:
            problem = str(error).removeprefix(f"layer {record.name!r} ")
            raise NodeError(f"node {record.name!r} ({printable(record.kind)}): {problem}") from error.__cause__
        names = list(filter(None, record.outputs)) if record.function else record.outputs
        require(len(results) >= len(names), f"node {record.name!r} has more outputs than its operator gives")
        for name, tensor in zip(names, results):
            values[name] = tensor
            if name and isinstance(tensor, Tensor) and tensor not in named:
                tensor.name = name
                named.add(tensor)
    graph.scope = outer
    outputs = _look_up(values, body.outputs)
    require(all(outputs), "a graph has an output without a value; the file is damaged")
    return list(filter(None, outputs))


def _lower_record(graph: Graph, record: Record, values: Values, declared: Mapping[str, TensorInfo]) -> Sequence[Value]:
    inputs = _look_up(values, record.inputs)
    if record.function:
        body = record.function([value if isinstance(value, Tensor) else None for value in inputs])
        require(len(inputs) <= len(body.inputs), f"takes at most {len(body.inputs)} inputs, not {len(inputs)}")
        return lower_body(graph, body, {**dict.fromkeys(body.inputs), **dict(zip(body.inputs, inputs))})
    if record.kind in CONTROL_FLOW:
        captured = dict(zip(record.captured, _look_up(values, record.captured)))
        flow = Flow(graph, record.opset, captured, lower_body)
        return list(CONTROL_FLOW[record.kind].function(flow, *inputs, **record.attributes))
    if record.kind in SEQUENCES:
        return [lower_on_sequences(Builder(graph, record.kind, record.opset, 1, add_node), inputs, record.attributes)]
    match record.kind, inputs:
        case "Identity" | "OptionalGetElement", [Items() as items]:
            return [items]
        case "OptionalHasElement", [Items()]:
            return [graph.constant(True)]
    tensors = [as_tensor(value) if value else None for value in inputs]
    if record.custom:
        return list(record.custom(graph, tensors, record.attributes, [declared.get(name) for name in record.outputs]))
    return add_node(graph, record.kind, record.opset, tensors, record.attributes, len(record.outputs))


def _look_up(values: Values, names: Sequence[str]) -> list[Value | None]:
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
