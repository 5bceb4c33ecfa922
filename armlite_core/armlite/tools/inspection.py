"""What a network is made of, before any backend sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from armlite import _text
from armlite.errors import NotYetKnown
from armlite.graph import Graph, Layer
from armlite.runtime.pins import all_layers
from armlite.runtime.samples import likely_graph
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

    @property
    def macs(self) -> int:
        """The multiply-accumulates of one run; those in the body of a loop count once."""
        return sum(layer.macs for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        ports = {kind: [describe(*port) for port in getattr(self, kind).items()] for kind in _PORTS}
        return {**vars(self), **ports, "layers": list(map(asdict, self.layers)), "macs": self.macs}

    def table(self, each_layer: bool = False) -> str:
        ports = [
            (kind[:-1], name, info.dtype, _text.dimensions(info.shape), info.quantization or "")
            for kind in _PORTS
            for name, info in getattr(self, kind).items()
        ]
        stored = ", ".join(f"{_text.size(nbytes)} of {dtype}" for dtype, nbytes in self.parameter_bytes.items())
        totals = f"{_text.plural(len(self.layers), 'layer')}, {_text.plural(self.parameters, 'parameter')}"
        totals += f" ({stored})" * bool(stored) + f", {self.macs:,} multiply-accumulates a run"
        if self.assumed_shapes:
            shapes = ", ".join(f"{name!r} {_text.dimensions(shape)}" for name, shape in self.assumed_shapes.items())
            totals += f"\nCounted for {shapes}."
        listing = self._each_layer() if each_layer else self._each_type()
        return "\n\n".join(
            filter(None, [_text.table(("", "name", "type", "shape", "quantisation"), ports), listing, totals])
        )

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


def inspect(network: Graph) -> Inspection:
    """Inputs, outputs, quantisation, layers, parameters and arithmetic."""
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
    )


def describe(name: str, info: TensorInfo) -> dict[str, Any]:
    """An input or an output, as JSON can hold it."""
    quantization = info.quantization.model_dump() if info.quantization else None
    return {"name": name, "shape": info.shape, "dtype": info.dtype.name, "quantization": quantization}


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
