"""What saved kernels need of a device. Files hold these names, so each keeps its meaning."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from armlite.backends import Array, Layer
from armlite_cl.device import Device
from armlite_cl.kernels.products.units import DOT_EXTENSIONS
from armlite_cl.kernels.support import device_refusal
from armlite_cl.kernels.target import Target

KHRONOS_DOT = "cl_khr_integer_dot_product"

_FEATURES = {
    "longs": "64-bit integers",
    "doubles": "float64",
    "exact_division": "correctly rounded division",
    "rounds_to_nearest": "rounding to the nearest float",
    "infinities": "infinity and NaN",
    "half_arithmetic": "IEEE arithmetic in half precision",
    "ptx": "NVIDIA's tensor cores",
}
_FOR_LAYERS = ("exact_division", "rounds_to_nearest", "infinities")
"""A kernel would build without these, and give other answers."""
_IN_SOURCE = {
    "longs": r"\bu?long\d*\b",
    "doubles": r"\bdouble\d*\b",
    "half_arithmetic": "cl_khr_fp16",
    "ptx": r"\basm\b",
}


def portable(own: Target) -> Target:
    """For another machine's GPU: what the least Mali or Adreno has, and this device can build too."""
    return Target(
        compute_units=4,
        group_size=min(own.group_size, 64),
        local_bytes=min(own.local_bytes, 16 << 10),
        allocation_bytes=own.allocation_bytes,
        large=False,
        exact_division=False,
        doubles=False,
        longs=own.longs,
        rounds_to_nearest=own.rounds_to_nearest,
        infinities=own.infinities,
        family=own.family,
        half_storage=own.half_storage,
    )


def needs_of(source: str, layers: Sequence[Layer], images: Sequence[Array], target: Target) -> dict[str, Any]:
    """Only what is used, which is often less than the `target` has."""
    features = [name for name, pattern in _IN_SOURCE.items() if re.search(pattern, source)]
    for name in _FOR_LAYERS:
        without: dict[str, Any] = {name: False}
        if any(device_refusal(layer, replace(target, **without)) for layer in layers):
            features.append(name)
    extensions = re.findall(r"#pragma OPENCL EXTENSION (\w+)", source) + [KHRONOS_DOT] * ("dot_4x8packed" in source)
    return {
        "features": features,
        "extensions": sorted(set(extensions)),
        "image_size": [max((image.shape[axis] for image in images), default=0) for axis in (1, 0)],
        "local_bytes": target.local_bytes,  # enough for certain; the driver's compiler knows whether less will do
    }


def lacking(needs: Mapping[str, Any], group_size: int, device: Device, target: Target) -> list[str]:
    """Those of the needs that a device does not meet, in words."""
    has = vars(target) | {"ptx": target.matrix_unit == "ptx"}
    found = [_FEATURES.get(name, name) for name in needs["features"] if not has.get(name)]
    offered = [*device.handle.extensions.split(), DOT_EXTENSIONS.get(target.dot_product or "")]
    found += [name for name in needs["extensions"] if name not in offered]
    if group_size > target.group_size:
        found.append(f"work groups of {group_size} (it allows {target.group_size})")
    width, height = needs["image_size"]
    if width > target.image_size[0] or height > target.image_size[1]:
        found.append(f"images of {width} by {height}")
    return found
