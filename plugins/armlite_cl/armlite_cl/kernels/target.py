"""What the generators know of a device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

MAX_GROUP_SIZE = 256
"""Larger work groups gain nothing here, and some drivers refuse them for any kernel."""

DotProduct = Literal["khronos", "arm", "arm accumulating", "qualcomm"]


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
    longs: bool = True
    """Whether it has 64-bit integers. An embedded profile need have none of these three."""
    rounds_to_nearest: bool = True
    infinities: bool = True
    half_arithmetic: bool = False
    dot_product: DotProduct | None = None
    """Whose instruction it has for the sum of four 8-bit products."""
    matrix_unit: Literal["ptx", "plain"] | None = None
    """How NVIDIA's tensor cores are spelled. "plain" acts them out in OpenCL C, so that any device can test them."""
    relay: Literal["ptx", "plain"] | None = None
    """How one work group waits for another, where it can. "plain" lets a CPU test that."""
    image_size: tuple[int, int] = (0, 0)
    """The greatest width and height of an image."""
    prefers_images: bool = False
    """Whether only images pass through its nearest cache."""
    family: Literal["auto", "direct", "tiled"] = "auto"
    half_storage: bool = False

    @property
    def largest_group(self) -> int:
        """The greatest power of two that is worth using as the size of a work group."""
        return 1 << min(self.group_size, MAX_GROUP_SIZE).bit_length() - 1

    @property
    def plain(self) -> Target:
        """The same device, without the features that a kernel can do without."""
        return replace(self, half_arithmetic=False, dot_product=None, matrix_unit=None, image_size=(0, 0))

    @property
    def computes_in_half(self) -> bool:
        return self.half_storage and self.half_arithmetic
