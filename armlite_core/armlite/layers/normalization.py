"""Layers that scale values by a statistic of their neighbours."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar, Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import Size, Within
from armlite.layers import numerics
from armlite.layers.checks import axis_index, axis_indices, broadcast, require_real
from armlite.tensor import Array, TensorInfo


class Softmax(Descriptor):
    """`softmax(beta * x)` along an axis, or its logarithm.

    From 8 bits, without `log`: `e = table[max - x]`, `share = float32(2**62 // sum(e))`, and `e` is requantised by
    `share * multiplier`. With `log` and an 8-bit output too, it is `(x - max) * slope - log(sum(e) / 2**23)` in
    float32, where the logarithm is its power of two and `LOG_SERIES` for the rest.
    """

    rescales = True
    LOG_SERIES: ClassVar[tuple[float, ...]] = (2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
    """`log(m) / z` as a polynomial in `z * z`, where `z` is `(m - 1) / (m + 1)`."""

    axis: int = -1
    beta: Annotated[float, Within(ge=0, allow_inf_nan=False)] = 1.0
    log: bool = False

    def infer(self, inputs: Infos) -> Infos:
        require_real(inputs[0])
        axis_index(self.axis, inputs[0].rank)
        return inputs

    def table(self, source: TensorInfo) -> Array:
        """The int32 weight of a value that is 0 to 255 steps below the greatest."""
        return np.asarray(np.rint(np.exp(-np.arange(256) * source.scale * self.beta) * 2**23), np.int32)

    def slope(self, source: TensorInfo) -> Array:
        """What one step of the input adds to the logarithm, in float32."""
        return numerics.multiplier(source.scale * self.beta)

    @staticmethod
    def multiplier(output: TensorInfo) -> Array:
        """The float32 factor from a share of `2**62` to steps of the output."""
        return numerics.multiplier(2.0**-62 / output.scale)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,), (source,), (output,) = arrays, inputs, outputs
        if not x.size:
            return [x.astype(output.dtype)]
        if self.uses_table(source, output):
            return [self._by_table(x, source, output)]
        real = numerics.to_real(x, source)
        shifted = (real - real.max(self.axis, keepdims=True)) * self.beta
        weights = np.exp(shifted)
        if self.log:
            # The greatest value's weight of 1 stays out of the sum, where it would swamp the small ones.
            peaks = shifted == 0
            rest = np.where(peaks, 0, weights).sum(self.axis, np.float64, keepdims=True)
            rest += peaks.sum(self.axis, keepdims=True) - 1
            return [numerics.from_real(shifted - np.log1p(rest).astype(weights.dtype), output)]
        total = weights.sum(self.axis, np.float64, keepdims=True).astype(weights.dtype)
        return [numerics.from_real(weights / total, output)]

    def uses_table(self, source: TensorInfo, output: TensorInfo) -> bool:
        """Whether the answer is defined by `table`, and not by float arithmetic."""
        return numerics.is_8bit(source) and (not self.log or numerics.is_8bit(output))

    def _by_table(self, x: Array, source: TensorInfo, output: TensorInfo) -> Array:
        below = x.max(self.axis, keepdims=True).astype(np.int32) - x
        weights = self.table(source)[below]
        total = weights.sum(self.axis, np.int64, keepdims=True)
        if not self.log:
            return numerics.requantize(weights, (2**62 // total).astype(np.float32) * self.multiplier(output), output)
        half, exponent = np.frexp(total.astype(np.float32))
        z = (2 * half - 1) / (2 * half + 1)
        series = np.polyval(np.array(self.LOG_SERIES, np.float32), z * z)
        log = (exponent - 24).astype(np.float32) * math.log(2) + series * z
        return numerics.from_real(-(below.astype(np.float32) * self.slope(source) + log), output)


class Normalize(Descriptor):
    """Normalises over the axes, then applies an optional scale and an optional offset, which broadcast.

    "layer" is `(x - mean) / sqrt(variance + epsilon)`, "rms" is `x / sqrt(mean(x * x) + epsilon)`, and "l2" is
    `x / max(sqrt(sum(x * x)), epsilon)`.
    """

    arity = (1, 3)
    rescales = True

    op: Literal["layer", "rms", "l2"]
    axes: tuple[int, ...] = (-1,)
    epsilon: float = 1e-5

    def infer(self, inputs: Infos) -> Infos:
        x = inputs[0]
        axis_indices(self.axes, x.rank)
        for info in inputs:
            require_real(info, "each input")
            require(x.admits(broadcast(x.shape, info.shape)), "the scale and offset must broadcast to the input")
        return [x]

    def rounder(self, source: TensorInfo, output: TensorInfo) -> float:
        """Between 8-bit tensors, a number that is added to each square and taken off again.

        That rounds the squares to a grid on which their float64 sum is exact, and so the same in any order. The sum
        of up to 2**21 of the values themselves is exact already.
        """
        if not (square := self.greatest_square(source, output)):
            return 0.0
        count = math.prod(source.sizes[axis] for axis in set(axis_indices(self.axes, source.rank)))
        return 2.0 ** math.frexp(count * square)[1]

    @staticmethod
    def greatest_square(source: TensorInfo, output: TensorInfo) -> float:
        """The bound on one square from which `rounder` is made, or 0 if there is no such rounding."""
        return (256 * source.scale) ** 2 if numerics.is_8bit(source) and numerics.is_8bit(output) else 0.0

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, *affine = (numerics.to_real(array, info).astype(np.float64) for array, info in zip(arrays, inputs))
        axes = axis_indices(self.axes, x.ndim)
        if not x.size:
            return [x.astype(outputs[0].dtype)]
        if self.op == "layer":
            x = x - x.mean(axes, keepdims=True)
        rounder = self.rounder(inputs[0], outputs[0])
        squares = x * x + rounder - rounder
        if self.op == "l2":
            x = x / np.maximum(np.sqrt(squares.sum(axes, keepdims=True)), self.epsilon)
        else:
            x = x / np.sqrt(squares.mean(axes, keepdims=True) + self.epsilon)
        for function, operand in zip((np.multiply, np.add), affine):
            x = function(x, operand)
        return [numerics.from_real(np.asarray(x), outputs[0])]


class LocalResponseNorm(Descriptor):
    """`x / (bias + alpha * sum(x * x)) ** beta`, summed over nearby channels on the last axis."""

    before: Size
    after: Size
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5

    def infer(self, inputs: Infos) -> Infos:
        require(inputs[0].dtype.kind == "f" and inputs[0].rank, f"the input must be a float tensor, not {inputs[0]}")
        return inputs

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x = numerics.to_real(arrays[0], inputs[0])
        squares, total, channels = x * x, np.zeros_like(x), x.shape[-1]
        for shift in range(-min(self.before, channels - 1), min(self.after, channels - 1) + 1):
            low, high = max(-shift, 0), channels - max(shift, 0)
            total[..., low:high] += squares[..., low + shift : high + shift]
        return [(x / (self.bias + self.alpha * total) ** self.beta).astype(outputs[0].dtype)]
