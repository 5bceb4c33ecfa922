"""Resize, and its forerunner Upsample."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.importers.onnx.builder import Builder, counted, known, unknown
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.registry import Flag, Ints, operator
from armlite.layers.checks import axis_index
from armlite.layers.resize import nearest
from armlite.sizes import Dim, agree
from armlite.tensor import Tensor

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
_COORDINATES: dict[str, Any] = {name: name for name in get_args(Coordinates)}
_COORDINATES["tf_half_pixel_for_nn"] = "asymmetric_centres"
_ROUNDING: dict[str, Any] = {
    "round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"
}  # fmt: skip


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
    coordinates = _COORDINATES[coordinate_transformation_mode]
    rounding = _ROUNDING[nearest_mode]
    if coordinate_transformation_mode == "tf_crop_and_resize":
        if mode == "cubic" or antialias or not roi:
            raise Unsupported("tf_crop_and_resize that is cubic, antialiased or without a region")
        require(
            roi.dtype.kind == "f" and roi.info.size == 2 * len(chosen), f"the region needs {2 * len(chosen)} floats"
        )
        for axis, start, end in zip(chosen, *roi.contents.reshape(2, -1).tolist(), strict=True):
            if (start, end) != (0, 1) or axis in targets:
                count = targets[axis][0] if axis in targets else known(x.shape[axis])
                x = _crop(b, x, axis, (start, end, count), rounding if mode == "nearest" else None, extrapolation_value)
        return x
    layer = layers.Resize(
        op=mode,
        sizes=tuple(targets.get(axis, (None, None))[0] for axis in range(x.info.rank)),
        scales=tuple(targets.get(axis, (None, None))[1] for axis in range(x.info.rank)),
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias) and mode != "nearest",
        coordinates=coordinates,
        rounding=rounding,
    )
    return b.apply(layer, x)


def _crop(b: Builder, x: Tensor, axis: int, region: tuple[float, float, int], rounding: Any, outside: float) -> Tensor:
    """Evenly spaced samples between two fractions of an axis: the nearest values or, without `rounding`, linear."""
    (start, end, count), last = region, known(x.shape[axis]) - 1
    require(count >= 0, f"cannot resize to {count}")
    limits.check("tensor_bytes", count * 8, "the output")
    require(math.isfinite(start + end) and (rounding or x.dtype.kind == "f"), f"cannot crop {x.dtype} to {start}:{end}")
    positions = (np.linspace(start, end, count) if count != 1 else np.array([(start + end) / 2])) * last
    inside = np.clip(positions, 0, last)
    shape = (-1, *[1] * (x.info.rank - axis - 1))
    if rounding:
        y = b.gather(x, nearest(inside, rounding), axis)
    else:
        below, above = (b.gather(x, side(inside), axis) for side in (np.floor, np.ceil))
        y = b.add(below, b.mul(b.sub(above, below), (inside % 1).reshape(shape)))
    return b.select(b.constant((positions == inside).reshape(shape), bool), y, outside)


def _resize_10(b: Builder, x: Tensor, scales: Tensor | None, mode: str) -> Tensor:
    """Opset 10 has no choice of coordinates. "nearest" rounds down where it enlarges and up where it shrinks."""
    if scales is None:
        raise ArmliteError("the scales are missing")
    for rounding, limit in (("ceil", np.minimum), ("floor", np.maximum)):
        factors = limit(scales.contents, 1) if mode == "nearest" else scales.contents if rounding == "floor" else 1
        if np.any(factors != 1):
            settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            x = b.onnx("Resize", x, None, b.constant(factors, np.float32), **settings)
    return x


Targets = dict[int, tuple[int, float | None]]
"""For each axis that changes: its new size, and the scale of its coordinates unless that is the ratio of the sizes."""


def _by_sizes(x: Tensor, axes: list[int], sizes: Tensor, policy: str) -> Targets:
    wanted = dict(zip(axes, counted(sizes, len(axes), "sizes")))
    if policy == "stretch":
        # Exporters write down the batch size of their trial run, and mean no resampling by it.
        if x.info.rank > 2 and wanted.get(0) == 1 and isinstance(batch := x.shape[0], Dim) and agree(batch, 1):
            del wanted[0]
        return {axis: (size, None) for axis, size in wanted.items() if size != x.shape[axis]}
    require(all(known(x.shape[axis]) > 0 for axis in axes), f"{x.info} has no aspect ratio to keep")
    scale = (min if policy == "not_larger" else max)(size / known(x.shape[axis]) for axis, size in wanted.items())
    return {axis: (math.floor(scale * known(x.shape[axis]) + 0.5), scale) for axis in axes}


def _by_scales(b: Builder, x: Tensor, axes: list[int], scales: Tensor | None) -> Targets:
    if scales is None or tuple(map(int, scales.info.sizes)) != (len(axes),) or scales.dtype.kind != "f":
        raise ArmliteError(f"needs {len(axes)} scales or sizes")
    factors = {axis: scale for axis, scale in zip(axes, scales.contents.astype(np.float32)) if scale != 1}
    require(all(0 < scale < 2**31 for scale in factors.values()), f"the scales {scales.contents} must be positive")
    b.expect([None if axis in factors else size for axis, size in enumerate(x.shape)])
    targets: Targets = {}
    for axis, scale in factors.items():
        old = known(x.shape[axis])
        new, meant = _scaled(b, old, scale), _as_meant(scale)
        top, bottom = meant.as_integer_ratio()
        is_ratio = new * bottom == old * top if isinstance(old, Dim) else old and meant == new / old
        targets[axis] = (new, None if is_ratio else meant)
    return targets


def _scaled(b: Builder, size: int, scale: np.float32) -> int:
    """The whole part of their float32 product, which is exact for a scale of few bits and a size that is not vast."""
    if not isinstance(size, Dim):
        return int(np.float32(size) * scale)
    top, bottom = float(scale).as_integer_ratio()
    if max(top, bottom) <= 256 and size * top <= 1 << 24:
        exact: int = size * top // bottom
        return exact
    return b.size_in(b.cast(b.mul(b.constant(size, np.float32), b.constant(scale, np.float32)), np.int64))


def _as_meant(scale: np.float32) -> float:
    """The simple fraction that a float32 stands for, so that a third of 3 is 1 and not a little more."""
    fraction = float(Fraction(float(scale)).limit_denominator(4096))
    return fraction if np.float32(fraction) == scale else float(scale)
