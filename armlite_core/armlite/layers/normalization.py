"""Layers that scale values by a statistic of their neighbours."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.layers import numerics
from armlite.layers.checks import axis_index, axis_indices, broadcast, require_real
from armlite.tensor import Array, Size, TensorInfo


class Softmax(Descriptor):
    """`softmax(beta * x)` along an axis, or its logarithm.

    From 8 bits, without `log`: `e = table[max - x]`, `share = float32(2**62 // sum(e))`, and `e` is requantised by
    `share * multiplier`.
    """

    rescales = True

    axis: int = -1
    beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    log: bool = False

    def infer(self, inputs: Infos) -> Infos:
        require_real(inputs[0])
        axis_index(self.axis, inputs[0].rank)
        return inputs

    def table(self, source: TensorInfo) -> Array:
        """The int32 weight of a value that is 0 to 255 steps below the greatest."""
        return np.asarray(np.rint(np.exp(-np.arange(256) * source.scale * self.beta) * 2**23), np.int32)

    @staticmethod
    def multiplier(output: TensorInfo) -> Array:
        return numerics.multiplier(2.0**-62 / output.scale)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,), (source,), (output,) = arrays, inputs, outputs
        if not x.size:
            return [x.astype(output.dtype)]
        if numerics.is_8bit(source) and not self.log:
            weights = self.table(source)[x.max(self.axis, keepdims=True).astype(np.int32) - x]
            share = (2**62 // weights.sum(self.axis, np.int64, keepdims=True)).astype(np.float32)
            return [numerics.requantize(weights, share * self.multiplier(output), output)]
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

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, *affine = (numerics.to_real(array, info).astype(np.float64) for array, info in zip(arrays, inputs))
        axes = axis_indices(self.axes, x.ndim)
        if not x.size:
            return [x.astype(outputs[0].dtype)]
        if self.op == "layer":
            x = x - x.mean(axes, keepdims=True)
        if self.op == "l2":
            x = x / np.maximum(np.sqrt((x * x).sum(axes, keepdims=True)), self.epsilon)
        else:
            x = x / np.sqrt((x * x).mean(axes, keepdims=True) + self.epsilon)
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
