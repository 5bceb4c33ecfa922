"""Pins: layers, by name or by type, that must run on one particular backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.errors import ArmliteError, did_you_mean, require
from armlite.graph import Graph, Layer
from armlite.layers.control import ControlFlow


def checked_pins(pins: Any) -> dict[str, str]:
    """The backend for each layer name or type name."""
    pins = {} if pins is None else pins
    wanted = "pins map a layer's name or type to a backend's name, as in {'Softmax': 'ref'}"
    require(isinstance(pins, Mapping), f"{wanted}, not {pins!r:.80}")
    checked = {}
    for key, backend in pins.items():
        name = key.__name__ if isinstance(key, type) and issubclass(key, Descriptor) else key
        require(isinstance(name, str) and isinstance(backend, str), f"{wanted}, not {key!r:.60} to {backend!r:.60}")
        checked[name] = backend
    return checked


def require_known(pins: Mapping[str, str], *graphs: Graph) -> None:
    """A misspelt pin would otherwise do nothing, and say nothing."""
    if not pins:
        return
    known = {key for graph in graphs for layer in all_layers(graph) for key in (layer.name, *_type_keys(layer))}
    known.update(layers.TYPES)
    for key in pins.keys() - known:
        raise ArmliteError(f"the pin {key!r} is neither a layer of this model nor a type{did_you_mean(key, known)}")


def pinned_backend(pins: Mapping[str, str], layer: Layer) -> str | None:
    """A pin by name outranks one by type, and follows its layer into any that it was folded into."""
    named = {pins[name]: name for name in (*layer.origins, layer.name) if name in pins}
    if len(named) > 1:
        sides = " and ".join(f"{name!r} to {backend}" for backend, name in named.items())
        raise ArmliteError(f"layers that are folded into one are pinned apart: {sides}; pin them to the same backend")
    return next(iter(named), None) or next((pins[key] for key in _type_keys(layer) if key in pins), None)


def all_layers(graph: Graph) -> Iterator[Layer]:
    """The graph's layers, and those inside its branches and loops."""
    for layer in graph.layers:
        yield layer
        if isinstance(layer.descriptor, ControlFlow):
            for body in layer.descriptor.bodies:
                yield from all_layers(body)


def _type_keys(layer: Layer) -> tuple[str, str]:
    return layer.descriptor.label, layer.type
