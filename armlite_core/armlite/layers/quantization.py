"""Conversions between real numbers and their quantised forms."""

from __future__ import annotations

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import DType
from armlite.layers import numerics
from armlite.layers.checks import require_real
from armlite.tensor import Quantization, Shape, TensorInfo


class Quantize(Descriptor):
    """Quantises floats, as `round_half_even(x / scale) + zero_point`, or requantises with `numerics.rescale`."""

    folds_on_import = False

    dtype: DType
    quantization: Quantization

    def infer(self, inputs: Infos) -> Infos:
        require_real(inputs[0])
        require(self.dtype.itemsize <= 4, f"cannot quantise to {self.dtype}")
        return [_quantised(inputs[0].shape, self.dtype, self.quantization)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        if inputs[0].quantization and self.quantization.axis is None:
            return [numerics.rescale(arrays[0], inputs[0], outputs[0])]
        return [numerics.from_real(numerics.to_real(arrays[0], inputs[0]), outputs[0])]


class Dequantize(Descriptor):
    """`float32(stored - zero_point) * scale`."""

    per_channel_inputs = (0,)
    folds_on_import = False  # quantised weights must still be visible when the optimizer looks for integer layers

    def infer(self, inputs: Infos) -> Infos:
        require(inputs[0].quantization, f"the input must be quantised, not {inputs[0]}")
        return [TensorInfo(inputs[0].shape, np.float32)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [numerics.to_real(arrays[0], inputs[0])]


class DynamicQuantize(Descriptor):
    """Quantises float32 to uint8 over its own range. Gives the plain values, the scale and the zero point."""

    def infer(self, inputs: Infos) -> Infos:
        require(inputs[0].dtype == np.float32, f"the input must be float32, not {inputs[0].dtype}")
        return [TensorInfo(inputs[0].shape, np.uint8), TensorInfo((), np.float32), TensorInfo((), np.uint8)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,) = arrays
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / np.float32(255) or np.float32(1)
        zero_point = np.clip(np.rint(-low / scale), 0, 255)
        values = np.clip(np.rint(x / scale) + zero_point, 0, 255)
        return [values.astype(np.uint8), np.asarray(scale), zero_point.astype(np.uint8)]


class Bitcast(Descriptor):
    """The same bytes, read as another type of the same size or with another quantisation."""

    per_channel_inputs = (0,)

    dtype: DType
    quantization: Quantization | None = None

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require(x.dtype.itemsize == self.dtype.itemsize, f"{x.dtype} and {self.dtype} differ in size")
        require(self.dtype.kind != "b" or x.dtype.kind == "b", "not every byte is a valid bool")
        return [_quantised(x.shape, self.dtype, self.quantization)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0].view(self.dtype)]


def _quantised(shape: Shape, dtype: DType, quantization: Quantization | None) -> TensorInfo:
    """An axis with a scale for each index cannot stay open."""
    scaled = quantization and quantization.axis
    return TensorInfo([n and int(n) if axis == scaled else n for axis, n in enumerate(shape)], dtype, quantization)
