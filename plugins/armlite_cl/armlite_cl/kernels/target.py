"""What the generators know of a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from armlite_cl.kernels.code import power_of_two

MAX_GROUP_SIZE = 256
"""Larger work groups gain nothing here, and some drivers refuse them for any kernel."""


@dataclass(frozen=True)
class Target:
    compute_units: int
    group_size: int
    """The most work items in a group."""
    local_bytes: int
    allocation_bytes: int
    large: bool
    """A discrete GPU, whose local memory is faster than its caches."""
    exact_division: bool
    """Whether it can round float32 division correctly."""
    doubles: bool
    family: Literal["auto", "direct", "tiled"] = "auto"
    half_storage: bool = False

    @property
    def largest_group(self) -> int:
        """The greatest power of two that is worth using as the size of a work group."""
        return power_of_two(min(self.group_size, MAX_GROUP_SIZE))
