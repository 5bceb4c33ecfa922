"""Resize, and its forerunner Upsample."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, integers, known, unknown
from armlite.importers.onnx.registry import Flag, Ints, operator
from armlite.layers.checks import axis_index
from armlite.tensor import Tensor

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
_ROUNDING = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}


@operator("Upsample", moved=("scales",))
def upsample(
    b: Builder, x: Tensor, scales: Tensor, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Tensor:
    op = "nearest" if mode == "nearest" else "linear"
    return b.onnx("Resize", x, None, scales, mode=op, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@operator("Resize")
def resize(
    b: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    b.expect(unknown(x.info.rank))
    chosen = [axis_index(axis, x.info.rank) for axis in (range(x.info.rank) if axes is None else axes)]
    if b.opset < 11:
        return _resize_10(b, x, roi, mode)
    if sizes and sizes.info.size:
        targets = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    else:
        targets = _by_scales(b, x, chosen, scales)
    fields: dict[str, Any] = {"coordinates": coordinate_transformation_mode, "rounding": _ROUNDING[nearest_mode]}
    if coordinate_transformation_mode == "tf_half_pixel_for_nn":
        fields["coordinates"] = "shifted"
    if coordinate_transformation_mode == "tf_crop_and_resize":
        return _crop(b, x, roi, chosen, targets, fields, mode, extrapolation_value)
    layer = layers.Resize(
        op=mode,
        sizes=tuple(targets.get(axis, (None, None))[0] for axis in range(x.info.rank)),
        scales=tuple(targets.get(axis, (None, None))[1] for axis in range(x.info.rank)),
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias) and mode != "nearest",
        **fields,
    )
    return b.apply(layer, x)


def _crop(*_: Any) -> Tensor:
    raise ValueError("tf_crop_and_resize")


def _resize_10(b: Builder, x: Tensor, scales: Tensor | None, mode: str) -> Tensor:
    """Opset 10 has no choice of coordinates. "nearest" rounds down where it enlarges and up where it shrinks."""
    if scales is None:
        raise ValueError("the scales are missing")
    for rounding, limit in (("ceil", np.minimum), ("floor", np.maximum)):
        factors = limit(scales.contents, 1) if mode == "nearest" else scales.contents if rounding == "floor" else 1
        if np.any(factors != 1):
            settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            x = b.onnx("Resize", x, None, b.constant(factors, np.float32), **settings)
    return x


Targets = dict[int, tuple[int, float | None]]
"""For each axis that changes: its new size, and the scale of its coordinates unless that is the ratio of the sizes."""


def _by_sizes(x: Tensor, axes: list[int], sizes: Tensor, policy: str) -> Targets:
    wanted = dict(zip(axes, integers(sizes), strict=True))
    if policy == "stretch":
        return {axis: (size, None) for axis, size in wanted.items() if size != x.shape[axis]}
    scale = (min if policy == "not_larger" else max)(size / known(x.shape[axis]) for axis, size in wanted.items())
    return {axis: (math.floor(scale * known(x.shape[axis]) + 0.5), scale) for axis in axes}


def _by_scales(b: Builder, x: Tensor, axes: list[int], scales: Tensor | None) -> Targets:
    if scales is None or scales.info.sizes != (len(axes),) or scales.dtype.kind != "f":
        raise ValueError(f"it needs {len(axes)} scales or sizes")
    factors = {axis: scale for axis, scale in zip(axes, scales.contents.astype(np.float32)) if scale != 1}
    require(all(0 < scale < 2**31 for scale in factors.values()), f"the scales {scales.contents} must be positive")
    b.expect([None if axis in factors else size for axis, size in enumerate(x.shape)])
    targets: Targets = {}
    for axis, scale in factors.items():
        old = known(x.shape[axis])
        new, meant = int(np.float32(old) * scale), _as_meant(scale)
        targets[axis] = (new, None if old and meant == new / old else meant)
    return targets


def _as_meant(scale: np.float32) -> float:
    """The simple fraction that a float32 stands for, so that a third of 3 is 1 and not a little more."""
    fraction = float(Fraction(float(scale)).limit_denominator(4096))
    return fraction if np.float32(fraction) == scale else float(scale)
