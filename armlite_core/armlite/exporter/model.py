"""A whole network as an ONNX model: the graph that is written, and its inputs, outputs and state."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from armlite.backends.workload import Subgraph
from armlite.errors import ArmliteError, printable, require
from armlite.exporter import operators  # noqa: F401 (it fills the table of writers)
from armlite.exporter.layout import channels_first
from armlite.exporter.protos import Names, Port, Sizes, Weights, model_proto, needed_inputs, storable
from armlite.exporter.scope import write_graph
from armlite.exporter.sizes import for_all_sizes, without_symbols
from armlite.exporter.values import Value, dequantized, quantized
from armlite.graph import Graph, State
from armlite.importers import metadata
from armlite.importers.onnx import saved
from armlite.layers import Deferred, numerics
from armlite.layers.control import inner_graphs
from armlite.optimizer.passes import tidy
from armlite.planning.samples import likely_graph
from armlite.tensor import Tensor, TensorInfo

_FOR_RUNNING = ("fold_remaining_constants", "pack_channel_weights", "convolve_before_upsampling")
"""Passes that suit armlite's kernels, and would make a file larger or less plain."""


class _Refused(ArmliteError):
    """Some layers have no ONNX form."""


def to_onnx(network: Graph | Subgraph) -> tuple[onnx.ModelProto, Weights]:
    if isinstance(network, Subgraph):
        graph = without_symbols(_as_graph(network))
        return _model(graph, graph)
    require(network.outputs, "the network has no outputs; add one with output()")
    graph = tidy(network, _FOR_RUNNING)
    try:
        return _model(graph, network)
    except _Refused as refusal:
        if not any(
            type(layer.descriptor) is Deferred for each in (graph, *inner_graphs(graph)) for layer in each.layers
        ):
            raise
        try:
            lowered = for_all_sizes(graph, _FOR_RUNNING)
        except ArmliteError:
            raise refusal from None
    return _model(lowered, network)


def _model(graph: Graph, given: Graph) -> tuple[onnx.ModelProto, Weights]:
    """`given` is the graph as it came, which still has the metadata and the names of the axes."""
    names = Names()
    inputs = [_input(names.take(name), x.info, given.inputs[name].axis_names) for name, x in graph.inputs.items()]
    starts = [_start(state) for state in graph.states]
    held = [_held(start, state.tensor.info) for start, state in zip(starts, graph.states)]
    results = _write(channels_first(graph), [*(port.value for port in inputs), *held])

    outputs = []
    for name, value in zip(graph.outputs, results):
        is_input = any((port.name, port.value) == (name, value) for port in inputs)
        sizes = _output_sizes(graph, name, given.outputs[name].axis_names)
        outputs.append(Port(name if is_input else names.take(name), value, sizes))
    notes = saved.Notes(_unsaid(inputs, graph.inputs), _unsaid(outputs, graph.outputs))

    updates = dict(zip(starts, results[len(outputs) :]))
    used = needed_inputs([port.value for port in outputs], updates)
    for state, start in zip(graph.states, starts):
        if start in used:
            name, info = names.take(state.tensor.name or "state"), state.tensor.info
            update = updates[start] if start.dtype == info.dtype else dequantized(updates[start], info)
            inputs.append(Port(name, start, info.shape))
            outputs.append(Port(names.take(f"{name}.next"), update, info.shape))
            notes.states[name] = outputs[-1].name
    model, weights = model_proto(inputs, outputs)
    notes.metadata = _describe(model, given.metadata)
    if text := notes.as_text():
        model.graph.metadata_props.add(key=saved.KEY, value=text)
    return model, weights


def _write(graph: Graph, sources: Sequence[Value]) -> list[Value]:
    problems: list[str] = []
    results = write_graph(graph, sources, problems)
    for tensor in graph.results:
        if tensor.dtype.kind == "c":
            problems.append(f"{tensor.name!r}: ONNX has no operator that puts a complex output together")
    if problems:
        listed = "".join(f"\n  {printable(problem)}" for problem in dict.fromkeys(problems))
        remedy = "Replace these layers; where sizes are open, fixing them with shapes= (--shape) may do."
        raise _Refused(f"nothing was saved, as these layers have no ONNX form:{listed}\n{remedy}")
    return results


def _as_graph(subgraph: Subgraph) -> Graph:
    """Its ports are named after their tensors, and keep their order."""
    graph, names = Graph(), Names()
    graph.inputs = {names.take(tensor.name): tensor for tensor in subgraph.inputs}
    graph.outputs = {names.take(tensor.name): tensor for tensor in subgraph.outputs}
    return graph.with_layers(subgraph.layers)


def _unsaid(ports: Sequence[Port], tensors: Mapping[str, Tensor]) -> dict[str, saved.Port]:
    """What the ports cannot say: a quantisation, or a name that ONNX would not allow there."""
    own = {port.name: (name, tensor.info.quantization) for port, (name, tensor) in zip(ports, tensors.items())}
    return {name: port for name, port in own.items() if port != (name, None)}


def _describe(model: onnx.ModelProto, facts: Mapping[str, str]) -> dict[str, str]:
    """Put the metadata where ONNX has a place for it, and give the rest."""
    is_text = all(isinstance(text, str) for pair in facts.items() for text in pair)
    require(is_text, "the network's metadata must have text for its keys and values; convert them with str()")
    rest = {storable(key): storable(text) for key, text in facts.items()}
    for key, text in metadata.properties(rest).items():
        model.metadata_props.add(key=key, value=text)
        del rest[metadata.key_for(key)]
    model.producer_version = rest.pop(metadata.PRODUCER_VERSION, "")
    model.producer_name = rest.pop(metadata.PRODUCER, "armlite")
    model.domain, model.doc_string = rest.pop(metadata.DOMAIN, ""), rest.pop(metadata.DESCRIPTION, "")
    model.graph.name = rest.pop(metadata.GRAPH_NAME, "") or "main"
    model.graph.doc_string = rest.pop(metadata.GRAPH_DESCRIPTION, "")
    if re.fullmatch("0|[1-9][0-9]{0,17}", rest.get(metadata.VERSION, "")):
        model.model_version = int(rest.pop(metadata.VERSION))
    return rest


def _start(state: State) -> Value:
    """A quantised state crosses the file's edge as floats, so that a run starts from zeros whatever its zero point."""
    info = state.tensor.info
    is_real = info.quantization and info.dtype.itemsize <= 2
    initial = numerics.to_real(state.initial, info) if is_real else state.initial
    return Value(initial.dtype, default=initial if np.any(initial) else None)


def _held(start: Value, info: TensorInfo) -> Value:
    return start if start.dtype == info.dtype else quantized(start, info)


def _input(name: str, info: TensorInfo, axis_names: Sequence[str | None]) -> Port:
    require(info.ranked, f"ONNX needs the rank of input {name!r}; give it with shapes= (--shape)")
    return Port(name, Value(info.dtype), _named(info.shape, axis_names))


def _named(shape: Sequence[int | None], names: Sequence[str | None]) -> Sizes:
    labels = names if len(names) == len(shape) else [None] * len(shape)
    return [label if size is None else size for size, label in zip(shape, labels)]


def _output_sizes(graph: Graph, name: str, names: Sequence[str | None]) -> Sizes | None:
    """ONNX wants the rank of every output, which a graph may know only once it has the shapes of its inputs."""
    info = graph.outputs[name].info
    if info.ranked or names:
        return _named(info.shape if info.ranked else [None] * len(names), names)
    with contextlib.suppress(ArmliteError):
        if (likely := likely_graph(graph).outputs[name].info).ranked:
            return [None] * likely.rank
    return None
