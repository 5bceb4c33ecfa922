"""What a network is made of, before any backend sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from armlite import _text
from armlite.errors import NotYetKnown
from armlite.graph import Graph, Layer
from armlite.importers.metadata import LABELS
from armlite.planning.pins import all_layers
from armlite.planning.samples import likely_graph
from armlite.tensor import Shape, Tensor, TensorInfo


@dataclass(frozen=True)
class LayerFacts:
    name: str
    type: str
    outputs: dict[str, str]
    parameters: int
    macs: int


@dataclass(frozen=True, repr=False)
class Inspection:
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    states: dict[str, TensorInfo]
    assumed_shapes: dict[str, Shape]
    """The sizes that the layers are counted for, where the inputs leave them open."""
    layers: tuple[LayerFacts, ...]
    parameters: int
    parameter_bytes: dict[str, int]
    """By number type."""
    metadata: dict[str, str]
    axis_names: dict[str, tuple[str | None, ...]]
    """What the file calls the sizes of those inputs and outputs for which it names any."""

    @property
    def macs(self) -> int:
        """The multiply-accumulates of one run; those in the body of a loop count once."""
        return sum(layer.macs for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        ports = {kind: [describe(*port) for port in getattr(self, kind).items()] for kind in _PORTS}
        return {**vars(self), **ports, "layers": list(map(asdict, self.layers)), "macs": self.macs}

    def table(self, each_layer: bool = False) -> str:
        stored = ", ".join(f"{_text.size(nbytes)} of {dtype}" for dtype, nbytes in self.parameter_bytes.items())
        totals = f"{_text.plural(len(self.layers), 'layer')}, {_text.plural(self.parameters, 'parameter')}"
        totals += f" ({stored})" * bool(stored) + f", {self.macs:,} multiply-accumulates a run"
        if self.assumed_shapes:
            shapes = ", ".join(f"{name!r} {_text.dimensions(shape)}" for name, shape in self.assumed_shapes.items())
            totals += f"\nCounted for {shapes}."
        listing = self._each_layer() if each_layer else self._each_type()
        edges = ports_table({kind[:-1]: getattr(self, kind) for kind in _PORTS}, self.axis_names)
        return "\n\n".join(filter(None, [edges, metadata_table(self.metadata), listing, totals]))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Inspection of {len(self.layers)} layers, {self.parameters:,} parameters, {self.macs:,} MACs>"

    def _each_layer(self) -> str:
        rows = [
            ("", "", name, info, "", "")
            if index
            else (_text.short(layer.name, 32), layer.type, name, info, *_counts([layer]))
            for layer in self.layers
            for index, (name, info) in enumerate(layer.outputs.items())
        ]
        return _text.table(("layer", "type", "tensor", "holds", ">parameters", ">MACs"), rows)

    def _each_type(self) -> str:
        by_type: dict[str, list[LayerFacts]] = {}
        for layer in self.layers:
            by_type.setdefault(layer.type, []).append(layer)
        ordered = sorted(by_type.items(), key=lambda item: (-sum(layer.macs for layer in item[1]), -len(item[1])))
        rows = [(kind, len(layers), *_counts(layers)) for kind, layers in ordered]
        return _text.table(("layer type", ">count", ">parameters", ">MACs"), rows)


_PORTS = ("inputs", "outputs", "states")
_LONGEST_TEXT = 90


def inspect(network: Graph) -> Inspection:
    """Inputs, outputs, quantisation, metadata, layers, parameters and arithmetic."""
    try:
        graph = likely_graph(network)
    except NotYetKnown:
        graph = network
    layers = list(all_layers(graph))
    constants = _constants(layers)
    stored: Counter[str] = Counter()
    for tensor in constants:
        stored[tensor.dtype.name] += tensor.info.nbytes
    return Inspection(
        _infos(network.inputs),
        _infos(network.outputs),
        {state.tensor.name: state.tensor.info for state in network.states},
        {name: t.shape for name, t in graph.inputs.items() if t.shape != network.inputs[name].shape},
        tuple(map(_facts, layers)),
        sum(tensor.info.size for tensor in constants),
        dict(stored.most_common()),
        dict(network.metadata),
        {name: t.axis_names for name, t in (network.outputs | network.inputs).items() if any(t.axis_names)},
    )


def describe(name: str, info: TensorInfo) -> dict[str, Any]:
    """An input or an output, as JSON can hold it."""
    quantization = dict(vars(info.quantization)) if info.quantization else None
    return {"name": name, "shape": info.shape, "dtype": info.dtype.name, "quantization": quantization}


def ports_table(kinds: Mapping[str, Mapping[str, TensorInfo]], axis_names: Mapping[str, Sequence[str | None]]) -> str:
    rows = [
        (kind, name, info.dtype, _text.dimensions(named_sizes(info, axis_names.get(name, ()))), info.quantization or "")
        for kind, ports in kinds.items()
        for name, info in ports.items()
    ]
    return _text.table(("", "name", "type", "shape", "quantisation"), rows)


def named_sizes(info: TensorInfo, axis_names: Sequence[str | None]) -> list[int | str | None]:
    names = dict(enumerate(axis_names))
    return [names.get(axis) if size is None else size for axis, size in enumerate(info.shape)]


def metadata_table(metadata: Mapping[str, str]) -> str:
    return _text.table(("metadata", ""), [_in_brief(*entry) for entry in metadata.items()])


def _in_brief(key: str, text: str) -> tuple[str, str]:
    """An entry of the metadata on one line."""
    if key.startswith(LABELS) and not text.lstrip().startswith("{"):
        names = text.strip().splitlines()
        text = f"{_text.plural(len(names), 'name')}: {'; '.join(names)}"
    text = " ".join(text.split())
    return _text.short(key, _LONGEST_TEXT), text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."


def _infos(tensors: Mapping[str, Tensor]) -> dict[str, TensorInfo]:
    return {name: tensor.info for name, tensor in tensors.items()}


def _constants(layers: Iterable[Layer]) -> set[Tensor]:
    return {tensor for layer in layers for tensor in layer.inputs if tensor.value is not None}


def _facts(layer: Layer) -> LayerFacts:
    outputs = {tensor.name: str(tensor.info) for tensor in layer.outputs}
    parameters = sum(tensor.info.size for tensor in _constants([layer]))
    return LayerFacts(layer.name, layer.descriptor.label, outputs, parameters, layer.macs)


def _counts(layers: list[LayerFacts]) -> list[str]:
    totals = sum(layer.parameters for layer in layers), sum(layer.macs for layer in layers)
    return [f"{total:,}" if total else "" for total in totals]
