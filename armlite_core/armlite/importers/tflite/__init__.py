"""TFLite and Circle files to networks."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from armlite.errors import ArmliteError, did_you_mean, printable, require
from armlite.importers.tflite.builder import Builder
from armlite.importers.tflite.embedded import read_metadata
from armlite.importers.tflite.file import ModelFile, Signature, Subgraph
from armlite.importers.tflite.flatbuffer import damaged
from armlite.importers.tflite.survey import Survey
from armlite.importers.tflite.variables import Variable, as_tensor
from armlite.network import Network
from armlite.tensor import TensorInfo


def import_tflite(
    data: bytes | memoryview, shapes: Mapping[str, Sequence[int | None]] | None = None, signature: str | None = None
) -> Network:
    return build_network(ModelFile(data), shapes or {}, signature)[0]


def build_network(
    file: ModelFile, shapes: Mapping[str, Sequence[int | None]], signature: str | None
) -> tuple[Network, list[Variable]]:
    """The network, and the variable behind each of its states."""
    chosen = Signature(0, {}, {}) if signature is None else file.signature(signature)
    subgraph = file.subgraph(chosen.subgraph)
    network = Network(folding="import")
    builder = Builder(subgraph, network, Survey(file, chosen.subgraph))
    inputs = _ports(subgraph, subgraph.inputs, chosen.inputs)
    outputs = _ports(subgraph, subgraph.outputs, chosen.outputs)
    require(outputs, "the model has no outputs; export it again")
    for name in shapes.keys() - inputs.keys():
        known = ", ".join(map(repr, inputs)) or "none"
        raise ArmliteError(
            f"shapes= names {name!r}, which is no input{did_you_mean(name, inputs)}; the model has {known}"
        )
    builder.trusts_shapes = not shapes
    for name, index in inputs.items():
        stored = subgraph.tensor(index)
        if index in builder.values:
            raise damaged(f"input {name!r} is listed twice")
        require(not stored.is_blockwise, f"input {name!r} has a scale for each block; export it as a constant")
        info = TensorInfo(shapes[name], stored.info.dtype, stored.info.quantization) if name in shapes else stored.info
        tensor = builder.values[index] = network.input(name, info)
        tensor.name, tensor.index = stored.name, index
        if not info.is_static and info.rank == len(stored.shape):
            pairs = zip(info.shape, stored.shape)
            tensor.stored_shape = tuple(max(saved, 1) if size is None else size for size, saved in pairs)
    builder.build()
    for name, index in outputs.items():
        network.output(as_tensor(builder.value(index)), name)
    builder.variables.close_states()
    network.folding = "none"
    names = list(inputs)[: len(subgraph.inputs)], list(outputs)[: len(subgraph.outputs)]
    network.metadata = read_metadata(file, chosen.subgraph, *names)
    return network, list(builder.variables.on_entry)


def _ports(subgraph: Subgraph, indices: Sequence[int], named: Mapping[str, int]) -> dict[str, int]:
    """The tensor for each input or output name, in the subgraph's order. A signature's names win over the tensors'."""
    aliases: dict[int, list[str]] = {}
    for name, index in named.items():
        aliases.setdefault(index, []).append(printable(name))
    ports: dict[str, int] = {}
    for index in indices:
        name = aliases[index].pop(0) if aliases.get(index) else subgraph.tensor(index).name
        ports[_unused(name, ports)] = index
    for index, names in aliases.items():
        for name in names:
            if index not in indices:
                raise damaged(f"its signature gives the name {name!r} to a tensor that is no input or output")
            ports[_unused(name, ports)] = index
    return ports


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    return name
