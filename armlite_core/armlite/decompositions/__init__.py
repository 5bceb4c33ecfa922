"""Layers that come down to simpler ones. A backend that refuses such a layer is offered its parts.

Each module holds a family. Of the decompositions that a backend takes, it gets the one with the fewest parts.
"""

from armlite.decompositions import activations, attention, movement, norms, packed, padding, pooling, products, rotary  # noqa: F401
from armlite.decompositions.search import decompose, decomposes, ways

__all__ = ["decompose", "decomposes", "ways"]
