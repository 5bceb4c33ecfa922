"""What `armlite.save` adds to a standard file so that the network loads as it was. Other runtimes ignore it.

- Notes on the graph say which inputs and outputs are state, and hold what ONNX has no field for.
- A layer that takes many nodes is a function, whose call describes the layer.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import ArmliteError
from armlite.frozen import Frozen
from armlite.graph import Graph, Layer
from armlite.layers.deferred import Operator, lower_or_defer
from armlite.tensor import Array, Quantization, Tensor, TensorInfo

DOMAIN = "armlite.layers"
"""Of the functions."""
KEY = "armlite"
"""Of the notes, in the graph's `metadata_props`."""

_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError, ArmliteError)

Port = tuple[str, Quantization | None]
"""A network's own name for an input or output, and its quantisation."""


@dataclass
class Notes:
    """Each table goes by the names in the file."""

    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)
    """The output that each of these inputs gets in the next run."""
    metadata: dict[str, str] = field(default_factory=dict)

    def as_text(self) -> str:
        tables = {name: table for name, table in vars(self).items() if table}
        return json.dumps(tables, default=_encoded) if tables else ""

    @classmethod
    def from_text(cls, text: str) -> Notes:
        try:
            tables = _decoded(text or "{}")
            notes = cls(**{name: dict(tables.get(name, {})) for name in vars(cls())})
            _require_all(str, [*notes.states.values(), *notes.metadata.values()])
            for name, quantization in (*notes.inputs.values(), *notes.outputs.values()):
                _require_all(str, [name])
                _require_all(Quantization | None, [quantization])
        except _DAMAGE:
            raise ArmliteError("the file was saved by armlite, but its notes cannot be read; save it again") from None
        return notes

    def enter(self, graph: Graph, name: str, info: TensorInfo, default: Array | None) -> Tensor:
        """Add an input or a state, and give the plain tensor that the nodes read."""
        if name in self.states:
            limits.check("tensor_bytes", info.extent, f"the state {name!r}")
            zeros = np.broadcast_to(np.zeros((), info.dtype), info.sizes)
            return graph.state(name, zeros if default is None else default)
        own, quantization = self.inputs.get(name, (name, None))
        return _labelled(graph, graph.input(own, info.replace(quantization=_fitting(quantization, info))), None)

    def leave(self, graph: Graph, name: str, tensor: Tensor) -> Tensor:
        """Make a result of the nodes an output, or the next value of a state."""
        if states := [state for state in graph.states if self.states.get(state.tensor.name) == name]:
            graph.update(states[0].tensor, tensor)
            return tensor
        own, quantization = self.outputs.get(name, (name, None))
        if own not in graph.outputs:
            graph.output(_labelled(graph, tensor, _fitting(quantization, tensor.info)), own)
        return graph.outputs[own]


def _require_all(kind: Any, values: Iterable[object]) -> None:
    if not all(isinstance(value, kind) for value in values):
        raise TypeError


def _fitting(quantization: Quantization | None, info: TensorInfo) -> Quantization | None:
    return quantization if info.dtype.kind in "iu" and info.ranked else None


def _labelled(graph: Graph, x: Tensor, quantization: Quantization | None) -> Tensor:
    if x.info.quantization == quantization:
        return x
    if x.value is not None:
        return graph.constant(x.value, quantization, x.name)
    return graph.apply(layers.Bitcast(dtype=x.dtype, quantization=quantization), x, name=x.name)


def describe_layer(layer: Layer) -> str:
    record = {
        "type": layer.type,
        "fields": layer.descriptor,
        "inputs": [tensor.info.quantization for tensor in layer.inputs],
        "outputs": [tensor.info.replace(ranked=False) for tensor in layer.outputs],
    }
    return json.dumps(record, default=_encoded)


@dataclass(eq=False)
class SavedLayer(Operator):
    kind: str
    descriptor: layers.Descriptor
    inputs: Sequence[Quantization | None]
    outputs: Sequence[TensorInfo]

    @classmethod
    def described(cls, text: object) -> SavedLayer | None:
        """`None` for what this release cannot read. The function's own nodes then serve."""
        try:
            record = _decoded(text)
            inputs, outputs = list(record["inputs"]), [info.replace(ranked=False) for info in record["outputs"]]
            _require_all(Quantization | None, inputs)
            return cls(record["type"], layers.TYPES[record["type"]](**record["fields"]), inputs, outputs)
        except _DAMAGE:
            return None

    def __call__(self, graph: Graph, inputs: Sequence[Tensor | None], *_: object) -> Sequence[Tensor]:
        plain = [info.replace(quantization=None) for info in self.outputs]
        return lower_or_defer(graph, self, list(filter(None, inputs)), lambda: plain)

    def lower(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        labelled = [_labelled(graph, *pair) for pair in zip(inputs, self.inputs)]
        return [_labelled(graph, y, None) for y in graph.apply_all(self.descriptor, *labelled, outputs=self.outputs)]


def _encoded(value: object) -> object:
    if isinstance(value, Quantization):
        return {"scale": value.scale, "zero_point": value.zero_point, "axis": value.axis}
    if isinstance(value, TensorInfo):
        return {"shape": value.shape, "dtype": value.dtype.name, "quantization": value.quantization}
    assert isinstance(value, Frozen)
    return vars(value)


def _decoded(text: Any) -> Any:
    def record(table: dict[str, Any]) -> object:
        if table.keys() == {"scale", "zero_point", "axis"}:
            return Quantization(**table)
        return TensorInfo(**table) if table.keys() == {"shape", "dtype", "quantization"} else table

    return json.loads(text, object_hook=record)
