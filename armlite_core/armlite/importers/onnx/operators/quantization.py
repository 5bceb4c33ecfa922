"""Operators that convert to and from quantised numbers, and the integer products between them.

ONNX keeps scales and zero points beside plain integer tensors. Layers keep them in the tensor's type, so each
operator is bracketed by `Bitcast` layers, which the optimizer cancels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, known
from armlite.importers.onnx.dtypes import Type, numpy_type
from armlite.importers.onnx.operators.convolution import Sliding, convolve
from armlite.importers.onnx.operators.matmul import are_weights, multiply
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.checks import axis_index, product, require_indices
from armlite.layers.packed import packed_matrix
from armlite.tensor import Quantization, Tensor


def quantization_of(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 0) -> Quantization | None:
    """The quantisation of `x`, if it is constant and a tensor's type can hold it."""
    if scale.value is None or (zero_point and zero_point.value is None) or scale.dtype != np.float32:
        return None
    if not scale.value.size or (scale.value.size > 1 and scale.value.ndim > 1):
        return None
    if not (np.isfinite(scale.value) & (scale.value > 0)).all():
        return None
    zeros = zero_point.contents if zero_point else np.zeros(1, np.int64)
    if zero_point:
        require_indices(zero_point.info, "the zero point")
    require(
        zeros.size and (1 in (scale.value.size, zeros.size) or scale.value.size == zeros.size),
        f"{scale.value.size} scales do not suit {zeros.size} zero points",
    )
    scales = np.broadcast_to(scale.value.ravel(), max(scale.value.size, zeros.size))
    return Quantization(scales, zeros, axis_index(axis, x.info.rank) if scales.size > 1 else None)


def as_quantised(b: Builder, x: Tensor, quantization: Quantization) -> Tensor:
    if x.value is not None:
        return b.graph.constant(x.value, quantization, x.name)
    return b.apply(layers.Bitcast(dtype=x.dtype, quantization=quantization), x)


def as_plain(b: Builder, x: Tensor) -> Tensor:
    return b.apply(layers.Bitcast(dtype=x.dtype), x)


def _spread(b: Builder, parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, shaped to broadcast against the tensor."""
    b.expect(x.shape)
    if 0 < parameter.info.size < 2:
        return b.reshape(parameter, ())
    if not block_size:
        return b.along(parameter, axis, x.info.rank)
    axis = axis_index(axis, x.info.rank)
    return b.gather(parameter, b.div(b.count_to(known(x.shape[axis])), block_size), axis)


def _stored_type(inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    return inputs[2].dtype if inputs[2] else numpy_type(attributes.get("output_dtype") or 2)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", gives=(_stored_type,))
def quantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1, 10, 11] = 0,
    saturate: Flag = 1,
) -> Tensor:
    dtype = _stored_type([x, scale, zero_point], {"output_dtype": output_dtype})
    require(dtype.kind in "iu" and block_size >= 0, f"cannot quantise to {dtype} in blocks of {block_size}")
    real = numpy_type(precision) if precision else scale.dtype
    x = b.cast(x, real)
    if real == np.float32 and not block_size and (quantization := quantization_of(x, scale, zero_point, axis)):
        return as_plain(b, b.apply(layers.Quantize(dtype=dtype, quantization=quantization), x))
    steps = b.cast(b.unary("round", b.div(x, _spread(b, b.cast(scale, real), x, axis, block_size))), np.float32)
    if zero_point:
        steps = b.add(steps, _spread(b, b.cast(zero_point, np.float32), x, axis, block_size))
    return b.cast(steps, dtype)  # a cast from float saturates


def _real_type(inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    assert inputs[1]
    return numpy_type(attributes["output_dtype"]) if attributes.get("output_dtype") else inputs[1].dtype


def _in_blocks(b: Builder, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block: int) -> Tensor | None:
    """A constant matrix, in the form that lets a product or a lookup read it packed."""
    given = [x, scale, *filter(None, [zero_point])]
    if any(tensor.value is None or tensor.value.ndim != 2 for tensor in given) or x.dtype.itemsize > 1:
        return None
    order = (0, 1) if axis_index(axis, 2) else (1, 0)
    values, scales, *zeros = (tensor.contents.transpose(order) for tensor in given)
    if not values.size or any(each.shape != (len(values), -(-values.shape[1] // block)) for each in (scales, *zeros)):
        return None
    form, matrix = packed_matrix(b.graph, values, scales, zeros[0] if zeros else np.zeros((), x.dtype), block, x.name)
    return b.transpose(b.apply(form, *matrix), order)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", gives=(_real_type,))
def dequantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    require_indices(x.info, "the input")
    require(block_size >= 0, f"cannot dequantise in blocks of {block_size}")
    dtype = _real_type([x, scale], {"output_dtype": output_dtype})
    if not block_size and (quantization := quantization_of(x, scale, zero_point, axis)):
        return b.cast(b.apply(layers.Dequantize(), as_quantised(b, x, quantization)), dtype)
    if block_size and (weights := _in_blocks(b, x, scale, zero_point, axis, block_size)):
        return b.cast(weights, dtype)
    steps = b.cast(x, np.float32)
    if zero_point:
        steps = b.sub(steps, _spread(b, b.cast(zero_point, np.float32), x, axis, block_size))
    return b.cast(b.mul(steps, _spread(b, b.cast(scale, np.float32), x, axis, block_size)), dtype)


@operator("DynamicQuantizeLinear", gives=("uint8", "float32", "uint8"))
def dynamic_quantize(b: Builder, x: Tensor) -> Sequence[Tensor]:
    return b.graph.apply_all(layers.DynamicQuantize(), x)


def _centred(b: Builder, x: Tensor, zero_point: Tensor | None, axis: int, per_channel: bool = False) -> Tensor:
    """8-bit values as an integer layer takes them: with a constant zero point in their type, or else in int16."""
    require(x.dtype.kind in "iu" and x.dtype.itemsize == 1, f"the inputs must be 8-bit integers, not {x.dtype}")
    if zero_point is None:
        return as_quantised(b, x, Quantization(1, 0))
    single = product(zero_point.shape) == 1
    if (single or per_channel) and (found := quantization_of(x, b.constant(1, np.float32), zero_point, axis)):
        return as_quantised(b, x, found)
    if zero_point.info.rank == 1:
        zero_point = b.reshape(zero_point, ()) if single else b.along(zero_point, axis, x.info.rank)
    return b.sub(b.cast(x, np.int16), b.cast(zero_point, np.int16))


@operator("MatMulInteger", gives=("int32",))
def matmul_integer(
    b: Builder, x: Tensor, y: Tensor, x_zero_point: Tensor | None = None, y_zero_point: Tensor | None = None
) -> Tensor:
    return multiply(b, _centred(b, x, x_zero_point, -2), _centred(b, y, y_zero_point, -1, are_weights(b, x, y)))


@operator("ConvInteger", gives=("int32",))
def conv_integer(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    *,
    group: Count = 1,
    window: Sliding,
) -> Tensor:
    filters = _centred(b, weights, weight_zero_point, 0, weights.value is not None)
    return convolve(b, _centred(b, x, x_zero_point, 1), filters, None, window, group)
