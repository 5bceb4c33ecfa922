"""Making tensors from inside a network into outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from armlite.errors import ArmliteError, did_you_mean
from armlite.graph import Graph
from armlite.tensor import Tensor


def tensors_by_name(graph: Graph) -> dict[str, Tensor]:
    """Where an operator became several layers that share its name, the name means the tensor that the file has."""
    constants = [tensor for layer in graph.layers for tensor in layer.inputs if tensor.value is not None]
    tensors = [*constants, *graph.sources, *(tensor for layer in graph.layers for tensor in layer.outputs)]
    in_file_last = sorted(tensors, key=lambda tensor: tensor.index is not None)
    return {tensor.name: tensor for tensor in in_file_last} | graph.inputs | graph.outputs


def with_outputs(graph: Graph, names: Sequence[str], known: Mapping[str, Tensor]) -> Graph:
    """A copy that also gives these of the known tensors. Being outputs, they survive every fusion."""
    copy = graph.with_layers(graph.layers)
    for name in names:
        if name not in known:
            raise ArmliteError(
                f"the model has no tensor {name!r}{did_you_mean(name, known)}; `armlite inspect --layers` lists them"
            )
        copy.outputs.setdefault(name, known[name])
    return copy
