"""Resampling."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, moves
from armlite.exporter.values import NoForm, Value, cast, clamped, node

_ROUNDING = {"floor": "floor", "ceil": "ceil", "half_up": "round_prefer_ceil", "half_down": "round_prefer_floor"}


def resize_attributes(op: layers.Resize) -> dict[str, Any] | None:
    if op.coordinates == "asymmetric_centres":  # half a pixel further on than "half_pixel"
        rounding = {"floor": "half_up"}.get(op.rounding) if op.op == "nearest" else None
        return resize_attributes(op.replace(coordinates="half_pixel", rounding=rounding)) if rounding else None
    attributes: dict[str, Any] = {"mode": op.op, "coordinate_transformation_mode": op.coordinates}
    if op.op == "nearest":
        return attributes | {"nearest_mode": _ROUNDING[op.rounding]}
    if op.op == "cubic":
        attributes["cubic_coeff_a"] = op.cubic_a
    flags = {"antialias": op.antialias, "exclude_outside": op.exclude_outside and (op.op == "cubic" or op.antialias)}
    return attributes | {name: 1 for name, is_set in flags.items() if is_set}


@moves(layers.Resize)
def resize(call: Call, op: layers.Resize, x: Value) -> Results:
    scales = dict(enumerate(op.scales))
    axes = [
        axis
        for axis, (old, new) in enumerate(zip(call.x.shape, op.sizes))
        if new is not None and (new != old or scales.get(axis) not in (None, 1))
    ]
    if not axes:
        return x
    real = x if x.dtype.kind == "f" else cast(x, np.promote_types(x.dtype, np.float32))
    y = _in_one_node(call, op, real, axes) or _by_taps(call, op, x if op.op == "nearest" else real, axes)
    if y.dtype != x.dtype and op.op != "nearest":
        y = clamped(node("Round", y), (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))
    return cast(y, x.dtype)


def _in_one_node(call: Call, op: layers.Resize, x: Value, axes: list[int]) -> Value | None:
    attributes, old, new = resize_attributes(op), call.x.shape, call.y.shape
    if attributes is None or not (_is_usual(op, x, axes, len(old)) or any(old[axis] is None for axis in axes)):
        return None
    if not any(op.scales[axis] for axis in axes if op.scales):
        if None in new:
            return node("Resize", x, None, None, [new[axis] or 0 for axis in axes], axes=axes, **attributes)
        return node("Resize", x, None, None, call.y.sizes, **attributes)
    factors = np.ones(len(old), np.float32)
    for axis in axes:
        if not (size := old[axis]):
            return None
        factors[axis] = op.scales[axis] or (new[axis] or 0) / size
        if not int(size * factors[axis]) == int(size * float(factors[axis])) == new[axis]:
            return None
    return node("Resize", x, None, factors, **attributes)


def _is_usual(op: layers.Resize, x: Value, axes: list[int], rank: int) -> bool:
    """Runtimes interpolate float32 pictures and volumes, and little else."""
    if x.dtype == np.float64:
        return False
    if op.op == "nearest" or rank == 2:
        return True
    if op.op == "linear" and (rank == 3 or (rank == 4 and set(axes) <= {1, 2} and not op.antialias)):
        return True
    return min(axes) >= 2 and (rank == 4 or (rank == 5 and op.op == "linear"))


def _by_taps(call: Call, op: layers.Resize, x: Value, axes: list[int]) -> Value:
    for axis in axes:
        if (size := call.x.shape[axis]) is None:
            raise NoForm("ONNX has no such coordinates for an axis of open size")
        indices, weights = op.taps(axis, size)
        taps = [node("Gather", x, column, axis=axis) for column in indices.T]
        if op.op != "nearest":
            shape = (-1, *[1] * (call.x.rank - 1 - axis))
            taps = [tap * weight.reshape(shape).astype(x.dtype) for tap, weight in zip(taps, weights.T)]
        x = functools.reduce(operator.add, taps)
    return x
