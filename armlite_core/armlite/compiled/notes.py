"""What only a network can tell of its inputs and outputs, as notes in its compiled file.

Those who read pictures and answers need it. Each key is followed by the name of an input or an output.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from armlite.errors import ArmliteError

if TYPE_CHECKING:
    from armlite.graph import Graph

CLASSES = "@classes:"
"""How many classes there are behind an output of class numbers."""
CHOSEN = "@shape:"
"""The sizes that were named first for an open input."""
LIKELY = "@likely:"
"""The sizes of a sole output, for the file's sample of its sole input."""


def notes(network: Graph, first: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """`first` is the first set of sizes that gets code of its own. It may be empty."""
    from armlite.planning.samples import likely_graph, shaped

    found = {CLASSES + name: str(count) for name in network.outputs if (count := class_count(network, name))}
    opened = [name for name, tensor in network.inputs.items() if not tensor.info.is_static]
    found |= {CHOSEN + name: _spelt(first[name]) for name in opened if name in first}
    if opened and len(network.inputs) == len(network.outputs) == 1:
        with contextlib.suppress(ArmliteError):
            graph = shaped(network, (tuple(first[opened[0]]),)) if opened[0] in first else likely_graph(network)
            ((name, output),) = graph.outputs.items()
            if output.info.ranked and output.shape != network.outputs[name].shape:
                found[LIKELY + name] = _spelt(output.shape)
    return found


def class_count(network: Graph, output: str) -> int | None:
    layer: Any = network.producer(network.outputs[output])
    while layer and layer.type in ("Cast", "Reshape", "Quantize", "Dequantize"):
        layer = network.producer(layer.inputs[0])
    if layer and layer.type == "DetectionPostProcess":
        return int(layer.descriptor.classes)
    is_choice = layer and layer.type == "ArgReduce" and layer.inputs[0].info.ranked
    return layer.inputs[0].shape[layer.descriptor.axis] if is_choice else None


def noted_shapes(metadata: Mapping[str, str], key: str) -> dict[str, tuple[int | None, ...]]:
    return {
        name.removeprefix(key): tuple(int(size) if size.isdecimal() else None for size in text.split("x"))
        for name, text in metadata.items()
        if name.startswith(key)
    }


def _spelt(shape: Sequence[int | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape)
