"""Resampling, one axis at a time."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np

from armlite._limits import limits
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import Length, Within
from armlite.layers import numerics
from armlite.layers.checks import require_rank
from armlite.sizes import Dim, agree
from armlite.tensor import Array, TensorInfo

WEIGHT_BITS = 11
"""The bits of fraction in the weights of a fixed-point `Resize`."""
Coordinates = Literal[
    "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric", "asymmetric_centres"
]  # fmt: skip
Rounding = Literal["floor", "ceil", "half_up", "half_down"]


def nearest(positions: Array, rounding: Rounding) -> Array:
    positions = np.round(positions, 9)  # a tie must not depend on how the division rounded
    shift = {"floor": 0, "ceil": 0, "half_up": 0.5, "half_down": -0.5}[rounding]
    return np.asarray((np.floor if rounding in ("floor", "half_up") else np.ceil)(positions + shift))


class Resize(Descriptor):
    """Resizes the axes that have an entry in `sizes`. Each output along an axis is a weighted sum: see `taps`.

    A linear resize of 8-bit values on at most two axes is exact integer arithmetic: the sum of the stored values
    times both `integer_taps` weights, plus half, shifted right by `2 * WEIGHT_BITS`.
    """

    op: Literal["nearest", "linear", "cubic"]
    sizes: tuple[Length | None, ...]
    scales: tuple[Annotated[float, Within(gt=0, allow_inf_nan=False)] | None, ...] = ()
    """Output size over input size for the coordinates, where that is not simply the ratio of the sizes."""
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "floor"
    """How "nearest" picks a source."""
    cubic_a: Annotated[float, Within(ge=-100, le=100)] = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.sizes))
        require(len(self.scales) in (0, x.rank), f"scales needs {x.rank} entries")
        require(self.op == "nearest" or x.dtype.kind in "iuf", f"cannot interpolate {x.dtype}")
        for old, new in zip(x.shape, self.sizes):
            if old is not None and new and not (isinstance(old, Dim) and new % old == 0):
                require(old > 0 or new < 1, "cannot enlarge an empty axis")
        return [x.with_shape([old if new is None else new for old, new in zip(x.shape, self.sizes)])]

    def moved_axes(self, source: TensorInfo) -> list[int]:
        """The axes on which the output is not simply the input."""
        scaled = [axis for axis, scale in enumerate(self.scales) if scale not in (None, 1.0)]
        pairs = {axis: (old, new) for axis, (old, new) in enumerate(zip(source.sizes, self.sizes)) if new is not None}
        moved = [axis for axis, (old, new) in pairs.items() if new != old or axis in scaled]
        # As a rule, an open axis that turns out to keep its size may as well be resampled.
        if self.coordinates == "asymmetric_centres" or (self.op == "linear" and len(moved) > 2):
            return [axis for axis in moved if axis in scaled or not agree(*pairs[axis])]
        return moved

    def is_fixed_point(self, source: TensorInfo) -> bool:
        """Whether the answer is defined by `integer_taps`."""
        eight_bit = source.dtype.kind in "iu" and source.dtype.itemsize == 1
        return eight_bit and self.op == "linear" and not self.antialias and len(self.moved_axes(source)) <= 2

    def taps(self, axis: int, size: int) -> tuple[Array, Array]:
        """Source indices and float64 weights, each `[outputs, taps]`, along an axis of the given input size."""
        count = size if self.sizes[axis] is None else self.sizes[axis] or 0
        scale = (self.scales[axis] if self.scales else None) or (count / size if count else 1.0)
        positions = self._positions(count, size, scale)
        if self.op == "nearest":
            return np.clip(nearest(positions, self.rounding), 0, size - 1).astype(np.int64)[:, None], np.ones(
                (count, 1)
            )
        squeeze = min(scale, 1.0) if self.antialias else 1.0
        reach = int(np.ceil(min((1 if self.op == "linear" else 2) / squeeze, 2.0**62)))
        limits.check("tensor_bytes", (count or 1) * reach * 16, "the table of resize weights")
        indices = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
        weights = self._filter(np.abs(indices - positions[:, None]) * squeeze)
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < size))
        totals = weights.sum(axis=1, keepdims=True)  # zero where every tap is excluded
        return np.clip(indices, 0, size - 1), weights / np.where(totals == 0, 1, totals)

    def integer_taps(self, axis: int, size: int) -> tuple[Array, Array]:
        """The two taps of a linear resize, with int32 weights that add up to `2**WEIGHT_BITS`."""
        indices, weights = self.taps(axis, size)
        second = np.rint(weights[:, 1] * 2**WEIGHT_BITS).astype(np.int32)
        return indices, np.stack([2**WEIGHT_BITS - second, second], axis=1)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        if not outputs[0].size:
            return [np.empty(outputs[0].sizes, outputs[0].dtype)]
        x = arrays[0]
        axes = self.moved_axes(inputs[0])
        fixed = self.is_fixed_point(inputs[0])
        for axis in sorted(axes, key=lambda axis: outputs[0].sizes[axis] - arrays[0].shape[axis]):
            indices, weights = (self.integer_taps if fixed else self.taps)(axis, x.shape[axis])
            if self.op == "nearest":
                x = np.take(x, indices[:, 0], axis)
            else:
                shaped = weights.T.reshape(weights.shape[::-1] + (1,) * (x.ndim - axis - 1))
                x = np.asarray(sum(np.take(x, column, axis) * weight for column, weight in zip(indices.T, shaped)))
        if fixed and axes:
            x = (x + (1 << (WEIGHT_BITS * len(axes) - 1))) >> (WEIGHT_BITS * len(axes))
        elif x.dtype != outputs[0].dtype and outputs[0].dtype.kind in "iu":
            x = numerics.round_to(x, TensorInfo(x.shape, outputs[0].dtype))
        return [x.astype(outputs[0].dtype, copy=False)]

    def _positions(self, count: int, size: int, scale: float) -> Array:
        """Where each output lies, in input coordinates."""
        outputs, length = np.arange(count, dtype=np.float64), size * scale
        if self.coordinates == "asymmetric":
            return outputs / scale
        if self.coordinates == "asymmetric_centres":
            return (outputs + 0.5) / scale
        if self.coordinates == "align_corners":
            return outputs * (size - 1) / max(count - 1, 1)
        if self.coordinates == "pytorch_half_pixel" and count == 1:
            return outputs
        offset = size / 2 * (1 - count / length) if self.coordinates == "half_pixel_symmetric" and count else 0
        return offset + (outputs + 0.5) / scale - 0.5

    def _filter(self, distance: Array) -> Array:
        if self.op == "linear":
            return np.asarray(np.maximum(1 - distance, 0))
        near = ((self.cubic_a + 2) * distance - (self.cubic_a + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * self.cubic_a
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
