"""Seeded test networks: one layer of each type, and groups of layers that invite fusion."""

from __future__ import annotations

from dataclasses import dataclass

from armlite.errors import ArmliteError, did_you_mean
from armlite.network import Network
from armlite.tensor import Array
from armlite.testing.cases import (  # noqa: F401
    arithmetic,
    attention,
    control,
    indexing,
    movement,
    networks,
    packed,
    sequences,
    weighted,
)
from armlite.testing.cases.catalogue import GENERATORS, Generator
from armlite.testing.draw import Draw

CASE_TYPES: tuple[str, ...] = tuple(sorted(GENERATORS))
"""The name of every layer type, then in lower case those of the networks of several layers."""

_ATTEMPTS = 20


@dataclass(frozen=True)
class Case:
    network: Network
    inputs: dict[str, Array]
    edge_inputs: dict[str, Array]
    """The ends of each integer range, zeros, NaN, infinity, and sometimes an index that is out of range."""
    kept_axes: tuple[tuple[int, int], ...] = ()
    """Axes, each with the place of its input, along which larger sizes would magnify rounding errors."""


def generator(name: str) -> Generator:
    if name not in GENERATORS:
        known = ", ".join(CASE_TYPES)
        raise ArmliteError(f"there are no cases of type {name!r}{did_you_mean(name, CASE_TYPES)}; there are: {known}")
    return GENERATORS[name]


def make_case(type: str, index: int = 0, seed: int = 0) -> Case:
    """Case `index` of one of `CASE_TYPES`. The same arguments give the same network and inputs.

    Those from -1 downwards are large: they have many channels, rows or columns, or some other long axis.
    """
    build = generator(type).build
    for attempt in range(_ATTEMPTS):
        draw = Draw(f"{seed}/{type}", index, attempt)
        try:
            build(draw)
        except ArmliteError as error:  # the choices do not go together, such as an empty axis and an arg-max
            problem = error
        else:
            return _finish(draw)
    raise problem


def _finish(draw: Draw) -> Case:
    network = draw.network
    used = {*network.results, *(tensor for layer in network.layers for tensor in layer.inputs)}
    for tensor in (tensor for layer in network.layers for tensor in layer.outputs if tensor not in used):
        network.output(tensor)
    ordinary, edges = ({name: of[t] for name, t in network.inputs.items()} for of in (draw.values, draw.edges))
    return Case(network, ordinary, edges, tuple(draw.kept_axes))
