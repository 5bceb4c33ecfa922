"""Working out a resize's taps in a run, for an axis whose sizes are open."""

from __future__ import annotations

from armlite.layers import WEIGHT_BITS
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import F32, F64, I32, I64
from armlite_cpu.ir.values import Pointer, Value, vector
from armlite_cpu.targets.base import Target


class FindTaps(Kernel, frozen=True):
    """`Resize.taps`, or `integer_taps`, with the same float64 operations in the same order, and so the same ties.

    Its arguments are the first and the end output, the sizes of the source and of the output, the int64 indices and
    the weights. The fields that have no note are the layer's.
    """

    op: str
    coordinates: str
    rounding: str
    cubic_a: float
    exclude_outside: bool
    antialias: bool
    scale: float | None
    taps: int
    """Any that lie beyond the filter's reach get the weight 0."""
    is_fixed_point: bool

    def emit(self, b: Builder, target: Target) -> None:
        first, end, size, count = b.integer(), b.integer(), b.integer().to(F64), b.integer().to(F64)
        indices, weights = b.pointer(I64), b.pointer(I32 if self.is_fixed_point else F32)
        scale = count / size if self.scale is None else b.constant(F64, self.scale)
        is_kept = count.equals(size) & scale.equals(1.0)

        def store_index(output: Value, tap: Index, index: Value) -> None:
            clipped = (index > 0.0).select(index.min(size - 1.0), 0.0).to(I64)
            (indices + output * self.taps + tap).store(is_kept.select(output, clipped))

        def store_filter(output: Value, position: Value, weights: Pointer) -> None:
            lowest = position.intrinsic("floor") + (1 - b.index(self.taps) // 2).to(F64)

            def weight(tap: Value) -> Value:
                # On an axis that keeps its size, these add up exactly, and no infinity meets a weight of 0.
                doubling = (b.index(1) << (tap - 1).max(0).min(2)).to(F64)
                return is_kept.select(doubling, self._weight(lowest + tap.to(F64), position, size, scale))

            total = b.variable(b.constant(F64, 0))
            with b.loop(0, self.taps) as tap:
                store_index(output, tap, lowest + tap.to(F64))
                total.value += weight(tap)
            divisor = total.value.equals(0.0).select(1.0, total.value)
            if self.is_fixed_point:
                second = (weight(b.index(1)) / divisor * 2.0**WEIGHT_BITS).intrinsic("rint").to(I32)
                weights.store(vector([2**WEIGHT_BITS - second, second]))
                return
            with b.loop(0, self.taps) as tap:
                (weights + tap).store((weight(tap) / divisor).to(F32))

        with b.loop(first, end) as output:
            position = self._position(output.to(F64), count, size, scale)
            if self.op == "nearest":
                store_index(output, 0, self._nearest(position))
            else:
                store_filter(output, position, weights + output * self.taps)

    def _position(self, output: Value, count: Value, size: Value, scale: Value) -> Value:
        if self.coordinates == "asymmetric":
            return output / scale
        if self.coordinates == "align_corners":
            return output * (size - 1.0) / (count - 1.0).max(1.0)
        centre = (output + 0.5) / scale
        if self.coordinates == "asymmetric_centres":
            return centre
        if self.coordinates == "half_pixel_symmetric":
            return size / 2.0 * (1.0 - count / (size * scale)) + centre - 0.5
        if self.coordinates == "pytorch_half_pixel":
            return count.equals(1.0).select(output, centre - 0.5)
        return centre - 0.5

    def _nearest(self, position: Value) -> Value:
        rounded = (position * 1e9).intrinsic("rint") / 1e9
        shift = {"half_up": 0.5, "half_down": -0.5}.get(self.rounding, 0.0)
        return (rounded + shift).intrinsic("floor" if self.rounding in ("floor", "half_up") else "ceil")

    def _weight(self, index: Value, position: Value, size: Value, scale: Value) -> Value:
        """Before the weights are made to add up to 1."""
        distance, a = (index - position).intrinsic("fabs"), self.cubic_a
        if self.antialias:
            distance *= scale.min(1.0)
        if self.op == "linear":
            weight = (1.0 - distance).max(0.0)
        else:
            near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1.0
            far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a
            weight = (distance <= 1.0).select(near, (distance < 2.0).select(far, 0.0))
        return ((index >= 0.0) & (index < size)).select(weight, 0.0) if self.exclude_outside else weight
