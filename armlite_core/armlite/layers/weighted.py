"""The number formats of layers that sum inputs times weights and add a bias."""

from __future__ import annotations

from typing import ClassVar, Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.layers import numerics
from armlite.layers.checks import common_size, require_rank
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.tensor import Array, Shape, TensorInfo

Dynamic = Literal["symmetric", "asymmetric", "tensor"]


class Weighted(Descriptor):
    """Takes an input, weights and perhaps a bias, in one of three formats.

    - Float: all of one float type.
    - Integer: the bias is in units of input scale times weight scale. The output is requantised if it is declared
      as quantised, and is the plain int32 sum otherwise.
    - Dynamic range: a float32 input is quantised to 8 bits as it arrives, as `dynamic` says, and meets integer
      weights. The output is `float32(sum) * (input_scale * weight_scale) + bias`.
    """

    arity = (2, 3)
    per_channel_inputs = (1, 2)
    channel_axis: ClassVar[int] = 0
    """The axis of the weights that runs along the output channels."""

    clamp: Clamp = NO_CLAMP
    """The least and the greatest real value of the result: a fused ReLU is `(0, inf)`."""
    dynamic: Dynamic = "asymmetric"
    """A range for each row or picture of the batch, around zero or not; or one "tensor" range for them all."""

    def output_shape(self, x: TensorInfo, weights: TensorInfo) -> Shape:
        raise NotImplementedError

    def accumulate(self, x: Array, weights: Array, inputs: Infos) -> Array:
        """The sums of products of float arrays, with channels last."""
        raise NotImplementedError

    def range_axes(self, rank: int) -> tuple[int, ...]:
        """The axes of the input that share one dynamic range."""
        return tuple(range(1, rank))

    def can_be_exact(self, weights: Array) -> bool:
        """Whether float weights may give exact sums in any order, as 1, -2 and 1/4 do, or a single weight to a sum.

        Such a layer counts or takes differences, and must not be rearranged as one with trained weights can be.
        """
        channels = np.moveaxis(weights, self.channel_axis, 0)
        with np.errstate(invalid="ignore"):
            if channels.size and np.count_nonzero(channels.flat[: min(channels[0].size, 4)] % 2.0**-8) > 1:
                return False  # a whole channel of transposed weights would touch every page of them
            return all(np.count_nonzero(channel % 2.0**-8) <= 1 for channel in channels)

    def infer(self, inputs: Infos) -> Infos:
        x, weights, *bias = inputs
        shape = self.output_shape(x, weights)
        require(self.clamp[0] <= self.clamp[1], f"the clamp {self.clamp} is empty")
        if weights.quantization and weights.quantization.axis not in (None, self.channel_axis):
            raise ArmliteError(f"the weights' scales must run along axis {self.channel_axis}, the output channels")
        integers = x.dtype.kind in "iu"
        if integers:
            fits = weights.dtype.kind in "iu" and max(x.dtype.itemsize, weights.dtype.itemsize) <= 2
        else:
            fits = x.dtype.kind == "f" and (weights.dtype == x.dtype or is_dynamic_range(inputs))
        if not fits:
            raise ArmliteError(f"cannot multiply an input of {x} by weights of {weights}")
        for info in bias:
            require_rank(info, 1, "the bias")
            common_size(info.shape[0], shape[-1], "the sizes of the bias and of the output channels")
            if not (info.dtype.kind == "i" if integers else info.dtype == x.dtype):
                raise ArmliteError(f"a bias of {info} does not suit an input of {x}")
        return [TensorInfo(shape, np.int32 if integers else x.dtype)]

    def check_output(self, inputs: Infos, inferred: TensorInfo, declared: TensorInfo) -> None:
        if inputs[0].quantization and inputs[1].quantization and declared.quantization:
            require(declared.quantization.axis is None, "the output must have one scale, not one for each channel")
            if declared.dtype.itemsize > 4:
                raise ArmliteError(f"cannot give a quantised {declared.dtype} output")
        else:
            super().check_output(inputs, inferred, declared)

    @staticmethod
    def multipliers(inputs: Infos, output: TensorInfo) -> Array:
        """The requantisation factor: one, or one for each output channel."""
        scales = numerics.parameters(inputs[1])[0].ravel().astype(np.float64)
        return numerics.multiplier(inputs[0].scale * scales / output.scale)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, weights, *bias = arrays
        output = outputs[0]
        if x.dtype.kind in "iu":
            sums = self._integer_sums(numerics.centred(x, inputs[0]), weights, inputs) + sum(bias)
            if x.dtype.itemsize == weights.dtype.itemsize == 1:
                sums = sums.astype(np.int32)
            if output.quantization:
                return [numerics.requantize(sums, self.multipliers(inputs, output), output, self.clamp)]
            return [numerics.from_real(sums, output, self.clamp)]
        if is_dynamic_range(inputs):
            axes = tuple(range(x.ndim)) if self.dynamic == "tensor" else self.range_axes(x.ndim)
            steps, scale = quantize_dynamically(x, axes, self.dynamic)
            sums = self._integer_sums(steps, weights, inputs).astype(np.float32)
            values = sums * (scale * numerics.parameters(inputs[1])[0].ravel())
        else:
            values = self.accumulate(numerics.to_real(x, inputs[0]), numerics.to_real(weights, inputs[1]), inputs)
        return [numerics.from_real(values + bias[0] if bias else values, output, self.clamp)]

    def _integer_sums(self, steps: Array, weights: Array, inputs: Infos) -> Array:
        # float64 holds these sums exactly, and lets NumPy use BLAS.
        centred = numerics.centred(weights, inputs[1]).astype(np.float64)
        return self.accumulate(steps.astype(np.float64), centred, inputs).astype(np.int64)


def is_dynamic_range(inputs: Infos) -> bool:
    """Whether a float32 input meets 8-bit weights."""
    return inputs[0].dtype == np.float32 and numerics.is_8bit(inputs[1])


def quantize_dynamically(x: Array, axes: tuple[int, ...], mode: Dynamic) -> tuple[Array, Array]:
    """`x` in 8-bit steps counted from the zero point, and the size of a step."""
    low, high = (extreme(x, axis=axes, keepdims=True, initial=0) for extreme in (np.min, np.max))
    span, levels = (np.maximum(-low, high), 127) if mode == "symmetric" else (high - low, 255)
    scale = span / np.float32(levels)
    scale = np.where(scale == 0, np.float32(1), scale)
    steps = np.rint(x / scale)
    if mode == "symmetric":
        return np.clip(steps, -127, 127), scale
    zero_point = np.clip(np.rint(-low / scale), 0, 255)
    return np.clip(steps + zero_point, 0, 255) - zero_point, scale
