"""Convolutions and matrix products, in each number format."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from armlite import layers
from armlite.exporter.operators.windows import lacks_padding, window, with_same_padding
from armlite.exporter.scope import Call, Results, writes
from armlite.exporter.values import (
    NoForm,
    Value,
    cast,
    constant,
    dequantized,
    in_floats,
    joined,
    moved,
    node,
    nodes,
    padded,
    quantized,
    reshaped,
    transposed,
)
from armlite.layers import Weighted, numerics
from armlite.layers.convolution import Filtering, TransposeConvolution
from armlite.tensor import Quantization, Shape, TensorInfo

_FILTERS = (layers.Conv2d, layers.Conv3d, layers.DepthwiseConv2d, layers.TransposeConv2d, layers.TransposeConv3d)


@writes(layers.FullyConnected, *_FILTERS)
def weighted(call: Call, op: Weighted, x: Value, weights: Value, bias: Value | None = None) -> Results:
    if layers.is_dynamic_range(call.inputs):
        return _dynamic_range(call, op, x, weights, bias)
    if x.dtype.kind != "f" and not call.y.quantization:
        sums = _integer_sums(call, op, x, weights)
        return call.stored(sums + _by_channel(call, cast(bias, sums.dtype)) if bias else sums)
    bias = bias and _real_bias(call, bias)
    if isinstance(op, Filtering):
        x, weights = call.reals([x, weights])
        return call.stored(_convolved(call, op, call.x.shape, x, weights, bias))
    if call.x.rank != 2 and not (bias and call.y.quantization):
        x, weights = call.reals([x, weights])
        product = node("MatMul", x, transposed(weights, (1, 0)))
        return call.stored(product + bias if bias else product)
    # Only Gemm has the bias within the integer sum, and it takes matrices.
    rows = x if call.x.rank == 2 else _between_pairs(x, call.x, constant([-1, call.inputs[1].shape[1] or 0], np.int64))
    y = call.stored(node("Gemm", *call.reals([rows, weights]), bias, transB=1))
    return y if call.x.rank == 2 else _between_pairs(y, call.y, _output_shape(call, x))


def _between_pairs(x: Value, info: TensorInfo, shape: Value) -> Value:
    if info.dtype.itemsize > 2:
        return node("Reshape", x, shape, allowzero=1)
    is_empty = shape.array is None or 0 in shape.array
    return quantized(node("Reshape", dequantized(x, info), shape, allowzero=int(is_empty) or None), info)


def _output_shape(call: Call, x: Value) -> Value:
    if call.y.shape.count(None) <= 1 and 0 not in call.y.shape:
        return constant([size or -1 for size in call.y.shape], np.int64)
    return joined([node("Shape", x, end=-1), [call.y.shape[-1] or -1]], 0)


def _real_bias(call: Call, bias: Value) -> Value:
    if bias.dtype.kind == "f":
        return cast(bias, np.promote_types(bias.dtype, np.float32))
    units = (call.x.scale * numerics.parameters(call.inputs[1])[0].ravel().astype(np.float64)).astype(np.float32)
    if bias.dtype != np.int32 or not (np.isfinite(units) & (units > 0)).all():
        return cast(bias, np.float32) * units
    return dequantized(bias, TensorInfo((None,), np.int32, Quantization(units, 0, 0)))


def _by_channel(call: Call, vector: Value) -> Value:
    """Shaped to broadcast against the output, where a convolution has the channels first."""
    is_dense = isinstance(call.layer.descriptor, layers.FullyConnected)
    return vector if is_dense else reshaped(vector, (-1, *[1] * (call.y.rank - 2)))


def _convolved(call: Call, op: Filtering, shape: Shape, x: Value, weights: Value, bias: Value | None) -> Value:
    if isinstance(op, TransposeConvolution):
        return _spread(call, op, shape, x, weights, bias)
    attributes = _filter_attributes(call, op, shape)
    if lacks_padding(attributes):
        x = with_same_padding(x, op, attributes["kernel_shape"])
    return node("Conv", x, _as_filters(op, weights), bias, **attributes)


def _as_filters(op: Filtering, weights: Value) -> Value:
    if isinstance(op, layers.DepthwiseConv2d):
        return transposed(weights, (3, 0, 1, 2))
    return moved(weights, op.dimensions + 2, -1, 1)


def _filter_attributes(call: Call, op: Filtering, shape: Shape) -> dict[str, Any]:
    """Where a depthwise layer's channels are open, it came from ONNX and has one filter for each."""
    weights = call.inputs[1].shape
    groups = getattr(op, "groups", None) or shape[1] or weights[3]
    if groups is None:
        raise NoForm("the number of its channels is open")
    return {"group": groups, **window(op, shape[2:], weights[1:-1])}


def _spread(call: Call, op: TransposeConvolution, shape: Shape, x: Value, weights: Value, bias: Value | None) -> Value:
    info, count = call.inputs[1], op.dimensions
    if not info.is_static:
        raise NoForm("the shape of its weights is open")
    if op.groups > 1:
        made, *kernel, each = info.sizes
        grouped = moved(reshaped(weights, (op.groups, made // op.groups, *kernel, each)), count + 3, -1, 1)
        weights = reshaped(grouped, (op.groups * each, made // op.groups, *kernel))
    else:
        weights = transposed(weights, (count + 1, 0, *range(1, count + 1)))
    # What is cropped at either end does not depend on the input's size, so any that is large enough will do.
    sizes = [sum(pair) + 1 for pair in op.padding] if isinstance(op.padding, tuple) else [1] * count
    slid = op.window([TensorInfo((1, *sizes, 1)), info])
    before = [pair[0] for pair in slid.pads]
    after = [slid.reach(axis, sizes[axis]) - before[axis] - slid.output[axis] for axis in range(count)]
    attributes = {"group": op.groups, "kernel_shape": slid.kernel, "strides": slid.strides, "dilations": slid.dilations}
    attributes["pads"], extra = before + [max(end, 0) for end in after], [max(-end, 0) for end in after]
    if all(more < stride for more, stride in zip(extra, slid.strides)):
        return node("ConvTranspose", x, weights, bias, output_padding=extra if any(extra) else None, **attributes)
    y = node("ConvTranspose", x, weights, **attributes | {"pads": None})
    y = padded(y, count + 2, {axis + 2: (-before[axis], -after[axis]) for axis in range(count)})
    return y + _by_channel(call, bias) if bias else y


def _bytes_and_zero(x: Value, info: TensorInfo) -> tuple[Value, Value | None] | None:
    """For ONNX's integer operators. The importer widens a tensor to take off a zero point that is not a constant."""
    if x.dtype.itemsize == 1:
        zeros = np.array(info.quantization.zero_point if info.quantization else [0], x.dtype)
        return x, constant(zeros if len(set(zeros)) > 1 else zeros[0]) if zeros.any() else None
    while x.node and x.node.kind == "Cast" and x.node.inputs[0]:
        x = x.node.inputs[0]
    if info.quantization or not (x.node and x.node.kind == "Sub"):
        return None
    sides = list(filter(None, x.node.inputs))
    for _ in range(2):
        sides = [each.node.inputs[0] or each if each.node and each.node.kind == "Cast" else each for each in sides]
    is_zero_point = sides[1].node and sides[1].node.kind == "DynamicQuantizeLinear" and sides[1].node.outputs[2]
    return (sides[0], sides[1]) if is_zero_point is sides[1] and sides[0].dtype == np.uint8 else None


def _centred(x: Value, info: TensorInfo, dtype: Any) -> Value:
    zeros = numerics.parameters(info)[1]
    return cast(x, dtype) - zeros.astype(dtype) if zeros.any() else cast(x, dtype)


def _integer_sums(call: Call, op: Weighted, x: Value, weights: Value) -> Value:
    left, right = _bytes_and_zero(x, call.x), _bytes_and_zero(weights, call.inputs[1])
    if left and right and (sums := _byte_sums(call, op, left, right)):
        return sums
    if not isinstance(op, Filtering):
        return node(
            "MatMul", _centred(x, call.x, np.int32), moved(_centred(weights, call.inputs[1], np.int32), 2, 0, 1)
        )
    # Sums of bytes times bytes are exact in float32 while they stay below 2**24.
    depth = math.prod(size or math.inf for size in call.inputs[1].shape) / (call.y.shape[1] or 1)
    if depth * 256.0 ** (x.dtype.itemsize + weights.dtype.itemsize) > 2**24:
        raise NoForm("ONNX has no convolution that gives plain sums of such integers")
    reals = _centred(x, call.x, np.float32), _centred(weights, call.inputs[1], np.float32)
    return cast(node("Round", _convolved(call, op, call.x.shape, *reals, None)), np.int32)


def _byte_sums(
    call: Call, op: Weighted, left: tuple[Value, Value | None], right: tuple[Value, Value | None]
) -> Value | None:
    (x, zero), (weights, zeros) = left, right
    if not isinstance(op, Filtering):
        return node("MatMulInteger", x, transposed(weights, (1, 0)), zero, zeros)
    if isinstance(op, TransposeConvolution) or (zeros and zeros.array is not None and zeros.array.ndim):
        return None
    attributes = _filter_attributes(call, op, call.x.shape)
    return (
        None
        if lacks_padding(attributes)
        else node("ConvInteger", x, _as_filters(op, weights), zero, zeros, **attributes)
    )


def _dynamic_range(call: Call, op: Weighted, x: Value, weights: Value, bias: Value | None) -> Results:
    info, is_dense = call.inputs[1], isinstance(op, layers.FullyConnected)
    is_one_row = is_dense and all(size == 1 for size in call.x.shape[:-1])
    if op.dynamic != "tensor" and not (op.dynamic == "asymmetric" and is_one_row):
        return call.kept([x, weights, *filter(None, [bias])], lambda *inputs: _by_rows(call, op, *inputs))
    values, scale, zero = nodes("DynamicQuantizeLinear", [x], ["uint8", "float32", "uint8"])
    right = _bytes_and_zero(weights, info)
    if right and (sums := _byte_sums(call, op, (values, zero), right)):
        scales = numerics.parameters(info)[0].ravel()
        y = cast(sums, np.float32) * (scale * (_by_channel(call, constant(scales)) if scales.size > 1 else scales[0]))
        return call.stored(y + _by_channel(call, bias) if bias else y)
    assert isinstance(op, Filtering)
    rounded = node("DequantizeLinear", values, scale, zero)
    return call.stored(_convolved(call, op, call.x.shape, rounded, in_floats(weights, info), bias))


def _by_rows(call: Call, op: Weighted, x: Value, weights: Value, bias: Value | None = None) -> Value:
    rank, info = call.x.rank, call.inputs[1]
    if isinstance(op, Filtering):
        steps, scale = in_steps(x, op.range_axes(rank), op.dynamic)
        shape = (call.x.shape[0], call.x.shape[-1], *call.x.shape[1:-1])
        y = _convolved(call, op, shape, moved(steps * scale, rank, -1, 1), in_floats(weights, info), bias)
        return call.stored(moved(y, rank, 1, -1))
    y = hybrid_product(x, weights, info, op.dynamic)
    return call.stored(y + bias if bias else y)


def in_steps(x: Value, axes: tuple[int, ...], mode: str) -> tuple[Value, Value]:
    """As `quantize_dynamically`: the steps from the zero point, and the size of one."""
    low, high = node("Min", node("ReduceMin", x, axes), 0), node("Max", node("ReduceMax", x, axes), 0)
    scale = node("Max", node("Neg", low), high) / 127 if mode == "symmetric" else (high - low) / 255
    scale = node("Where", node("Equal", scale, 0), 1, scale)
    steps = node("Round", x / scale)
    if mode == "symmetric":
        return steps, scale
    zero = node("Round", node("Neg", low) / scale)
    return node("Clip", steps + zero, 0, 255) - zero, scale


def hybrid_product(x: Value, weights: Value, info: TensorInfo, mode: str) -> Value:
    """`x @ weights.T` for 8-bit weights, with each row of `x` rounded to 8 bits."""
    steps, scale = in_steps(x, (-1,), mode)
    if mode == "symmetric" and (right := _bytes_and_zero(weights, info)):
        values, zero = cast(steps + 128, np.uint8), np.array(128, np.uint8)
        sums = cast(node("MatMulInteger", values, transposed(weights, (1, 0)), zero, right[1]), np.float32)
    else:
        sums = node("MatMul", steps, transposed(_centred(weights, info, np.float32), (1, 0)))
    # In two steps: ONNX Runtime would take a product of scales for that of one range, and fuse it.
    return sums * scale * numerics.parameters(info)[0].ravel()


@writes(layers.MatMul)
def matmul(call: Call, op: layers.MatMul, a: Value, b: Value) -> Results:
    def oriented(values: list[Value]) -> list[Value]:
        sides = zip(values, call.inputs, (op.transpose_a, op.transpose_b))
        return [moved(x, info.rank, -1, -2) if is_turned else x for x, info, is_turned in sides]

    if call.y.quantization or a.dtype.kind == "f" or a.dtype.itemsize > 2:
        return call.stored(node("MatMul", *oriented(call.reals([a, b]))))
    left, right = _bytes_and_zero(a, call.x), _bytes_and_zero(b, call.inputs[1])
    if left and right:
        return node("MatMulInteger", *oriented([left[0], right[0]]), left[1], right[1])
    return node("MatMul", *oriented([_centred(x, info, np.int32) for x, info in zip((a, b), call.inputs)]))
