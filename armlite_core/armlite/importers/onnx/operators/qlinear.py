"""Operators that take quantised tensors with their scales and zero points.

Most are lowered as dequantise, the float operator, quantise, which the optimizer folds into one integer layer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, integer, number
from armlite.importers.onnx.dtypes import Type
from armlite.importers.onnx.operators.convolution import Sliding, convolve
from armlite.importers.onnx.operators.matmul import are_weights, multiply
from armlite.importers.onnx.operators.pooling import average_pool
from armlite.importers.onnx.operators.quantization import as_plain, as_quantised, quantization_of
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.checks import broadcast
from armlite.tensor import Quantization, Tensor, TensorInfo

Optional = Tensor | None


def _typed(b: Builder, x: Tensor, scale: Tensor, zero_point: Optional, axis: int = 0) -> Tensor | None:
    """`x` with its quantisation in its type, where that is possible."""
    found = quantization_of(x, b.cast(scale, np.float32), zero_point, axis)
    return as_quantised(b, x, found) if found else None


def _declared(scale: Tensor, zero_point: Tensor) -> TensorInfo:
    return TensorInfo((), zero_point.dtype, Quantization(number(scale), integer(zero_point)), ranked=False)


def real(b: Builder, x: Tensor, scale: Tensor, zero_point: Optional, axis: int = 0) -> Tensor:
    return b.onnx("DequantizeLinear", x, b.cast(scale, np.float32), zero_point, axis=axis)


def stored(b: Builder, y: Tensor, scale: Tensor, zero_point: Optional, like: Tensor) -> Tensor:
    return b.onnx("QuantizeLinear", y, b.cast(scale, np.float32), zero_point or b.constant(0, like.dtype))


@operator("QLinearConv", gives=(7,))
def conv(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Optional = None,
    *,
    group: Count = 1,
    window: Sliding,
) -> Tensor:
    window.fields(x)
    b.expect((x.shape[0], *w.shape[:1], *[None] * (x.info.rank - 2)))
    window.check_kernel(x, w)
    source = as_quantised(b, x, Quantization(number(x_scale), integer(x_zero)))
    broadcast((w_scale.info.size,), (w_zero.info.size,))
    scales, zeros = np.broadcast_arrays(w_scale.contents.ravel(), w_zero.contents.ravel())
    weights = b.graph.constant(w.contents, Quantization(scales, zeros, 0), w.name)
    return as_plain(b, convolve(b, source, weights, bias, window, group, _declared(y_scale, y_zero)))


@operator("QLinearMatMul", gives=(7,))
def matmul(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    if min(x.info.rank, w.info.rank) > 1:
        b.expect((*broadcast(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1]))
    output = _declared(y_scale, y_zero)
    if x_scale.contents.size == 1 and (w_scale.contents.size == 1 or are_weights(b, x, w)):
        left, right = _typed(b, x, x_scale, x_zero), _typed(b, w, w_scale, w_zero, -1)
        if left and right:
            return as_plain(b, multiply(b, left, right, output))
    sums = b.cast(b.onnx("MatMulInteger", x, w, x_zero, w_zero), np.float32)
    rows = b.along(x_scale, 0, 2) if x_scale.info.rank == 1 and x_scale.info.size > 1 else x_scale
    return stored(b, b.mul(sums, b.cast(b.mul(rows, w_scale), np.float32)), y_scale, y_zero, x)


def _gemm_type(inputs: Sequence[Optional], _: Mapping[str, Any]) -> Type:
    like = inputs[7] and (inputs[8] or inputs[0])
    return like.dtype if like else np.dtype(np.float32)


@operator("com.microsoft.QGemm", gives=(_gemm_type,))
def gemm(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    bias: Optional = None,
    y_scale: Optional = None,
    y_zero: Optional = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Tensor:
    w_scale = b.mul(w_scale, alpha)
    addend = bias and real(b, bias, b.mul(w_scale, x_scale), None, -1)
    factors = real(b, x, x_scale, x_zero), real(b, w, w_scale, w_zero, 0 if transB else 1)
    y = b.onnx("Gemm", *factors, addend, transA=transA, transB=transB)
    return stored(b, y, y_scale, y_zero, x) if y_scale else y


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Optional,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Optional,
    y_scale: Tensor,
    y_zero: Optional,
) -> Tensor:
    y = b.binary("add" if b.kind.endswith("Add") else "mul", real(b, x, x_scale, x_zero), real(b, w, w_scale, w_zero))
    return stored(b, y, y_scale, y_zero, x)


@operator("com.microsoft.QLinearWhere", gives=(1,))
def where(b: Builder, condition: Tensor, *rest: Tensor) -> Tensor:
    require(len(rest) == 8, f"takes 9 inputs, not {len(rest) + 1}")
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = rest
    y = b.select(condition, real(b, x, x_scale, x_zero), real(b, w, w_scale, w_zero))
    return stored(b, y, y_scale, y_zero, x)


@operator("com.microsoft.QLinearConcat", gives=(1,))
def concat(b: Builder, y_scale: Tensor, y_zero: Tensor, *rest: Tensor, axis: int) -> Tensor:
    require(len(rest) % 3 == 0, "each input needs a scale and a zero point")
    parts = [real(b, *triple) for triple in zip(rest[::3], rest[1::3], rest[2::3], strict=True)]
    return stored(b, b.concat(parts, axis), y_scale, y_zero, y_zero)


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(b: Builder, x: Tensor, x_scale: Tensor, x_zero: Optional, y_scale: Tensor, y_zero: Optional) -> Tensor:
    return stored(b, b.unary("logistic", real(b, x, x_scale, x_zero)), y_scale, y_zero, x)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    b: Builder, x: Tensor, x_scale: Tensor, x_zero: Optional, y_scale: Tensor, y_zero: Optional, *, alpha: float = 0.01
) -> Tensor:
    return stored(b, b.unary("leaky_relu", real(b, x, x_scale, x_zero), alpha), y_scale, y_zero, x)


@operator("com.microsoft.QLinearSoftmax")
def softmax(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Optional,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    (y,) = b.add_node(b.graph, "Softmax", opset, [real(b, x, x_scale, x_zero)], {"axis": axis}, 1)
    return stored(b, y, y_scale, y_zero, x)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    b: Builder, x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: Flag = 0
) -> Tensor:
    axes = range(1, x.info.rank - 1) if channels_last else range(2, x.info.rank)
    return stored(b, b.reduce("mean", real(b, x, x_scale, x_zero), axes), y_scale, y_zero, x)


@operator("com.microsoft.QLinearAveragePool")
def pool(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Optional,
    y_scale: Tensor,
    y_zero: Optional,
    *,
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
    window: Sliding,
) -> Tensor:
    axis = -1 if channels_last else 1
    planes = b.move_axis(real(b, x, x_scale, x_zero), axis, 1)
    y = average_pool(b, planes, ceil_mode=ceil_mode, count_include_pad=count_include_pad, window=window)
    return stored(b, b.move_axis(y, 1, axis), y_scale, y_zero, x)


@operator("com.microsoft.MatMulIntegerToFloat", gives=(2,))
def matmul_to_float(
    b: Builder,
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    x_zero: Optional = None,
    w_zero: Optional = None,
    bias: Optional = None,
) -> Tensor:
    sums = b.cast(b.onnx("MatMulInteger", x, w, x_zero, w_zero), np.float32)
    return b.add(b.cast(b.mul(sums, b.cast(b.mul(x_scale, w_scale), np.float32)), x_scale.dtype), bias)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Builder, x: Tensor, w: Tensor, w_scale: Tensor, w_zero: Optional = None, bias: Optional = None
) -> Tensor:
    values, scale, zero_point = b.graph.apply_all(layers.DynamicQuantize(), x)
    return matmul_to_float(b, values, w, scale, w_scale, zero_point, w_zero, bias)
