"""The list of case generators."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from armlite.descriptor import Descriptor
from armlite.testing.draw import Draw

Build = Callable[[Draw], object]


class Generator(NamedTuple):
    build: Build
    """Adds layers to the draw's network. Whatever no layer reads becomes an output."""
    kind: type[Descriptor] | None
    """The layer type under test; `None` for a network of several layers."""
    breadth: int
    """How many times the usual number of cases it needs."""


GENERATORS: dict[str, Generator] = {}


def generates(subject: type[Descriptor] | str, breadth: int = 1) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        name, kind = (subject, None) if isinstance(subject, str) else (subject.__name__, subject)
        GENERATORS[name] = Generator(build, kind, breadth)
        return build

    return register
