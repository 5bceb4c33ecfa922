"""Reductions, running totals, softmax and the normalisations."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, computes, writes
from armlite.exporter.values import Value, cast, constant, node, padded, since
from armlite.layers.checks import axis_indices


@computes(layers.Reduce)
def reduce(call: Call, op: layers.Reduce, x: Value) -> Results:
    axes, keep = axis_indices(op.axes, call.x.rank), int(op.keep_dims)
    if not axes:
        return x
    if x.dtype == bool:
        kind = "ReduceMax" if op.op in ("any", "max") else "ReduceMin"
        return node("Greater", node(kind, cast(x, np.int32), axes, keepdims=keep), 0)
    if op.op == "mean" and keep and x.dtype == np.float32 and axes == (2, 3) and call.x.rank == 4:
        return node("GlobalAveragePool", x)
    return node(f"Reduce{op.op.title()}", x, axes, keepdims=keep)


@writes(layers.ArgReduce)
def arg_reduce(call: Call, op: layers.ArgReduce, x: Value) -> Results:
    """Stored values are in the same order as real ones."""
    if x.dtype in ("bool", "int16", "uint16", "uint32"):
        x = cast(x, np.promote_types(x.dtype, np.int32))
    flags = {"keepdims": int(op.keep_dims), "select_last_index": int(op.last)}
    return cast(node(f"Arg{op.op.title()}", x, axis=op.axis, **flags), op.dtype)


@computes(layers.Cumulative)
def cumulative(call: Call, op: layers.Cumulative, x: Value) -> Results:
    flags = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    y = node(f"Cum{op.op.title()}", x, constant(op.axis, np.int64), **flags)
    return since(26, y) if op.op == "prod" else y


@computes(layers.Softmax)
def softmax(call: Call, op: layers.Softmax, x: Value) -> Results:
    return node("LogSoftmax" if op.log else "Softmax", x if op.beta == 1 else x * op.beta, axis=op.axis)


@computes(layers.Normalize)
def normalize(call: Call, op: layers.Normalize, x: Value, *affine: Value) -> Results:
    axes = axis_indices(op.axes, call.x.rank)
    affine = tuple(cast(each, x.dtype) for each in affine)
    if op.op == "layer" and axes and (whole := _in_one_node(call, op, x, affine, axes)):
        return whole

    def over_axes(kind: str, values: Value) -> Value:
        return node(kind, values, axes) if axes else values

    if op.op == "layer":
        x = x - over_axes("ReduceMean", x)
    if op.op == "l2":
        x = x / node("Max", node("Sqrt", over_axes("ReduceSum", x * x)), op.epsilon)
    else:
        x = x / node("Sqrt", over_axes("ReduceMean", node("Pow", x, 2)) + op.epsilon)
    for kind, operand in zip(("Mul", "Add"), affine):
        x = node(kind, x, operand)
    return x


def _in_one_node(
    call: Call, op: layers.Normalize, x: Value, affine: tuple[Value, ...], axes: tuple[int, ...]
) -> Value | None:
    """As a layer or an instance normalisation, if the axes are the last ones and the scale and offset suit either."""
    shape, first = call.x.shape, axes[0]
    if axes != tuple(range(first, len(shape))) or any(each.array is None for each in affine):
        return None
    given = [each.array for each in affine if each.array is not None]
    given += [np.ones((), x.dtype), np.zeros((), x.dtype)][len(given) :]
    scale, offset = (each.reshape((1,) * (len(shape) - each.ndim) + each.shape) for each in given)
    varying = {axis for each in (scale, offset) for axis, size in enumerate(each.shape) if size != 1}
    if varying <= set(axes) and all(shape[first:]) and (affine or len(axes) == 1):
        sizes = [size or 0 for size in shape[first:]]
        parameters = [np.broadcast_to(each[(0,) * first], sizes).copy() for each in (scale, offset)]
        return node("LayerNormalization", x, *parameters[: len(affine) or 1], axis=first, epsilon=op.epsilon)
    if varying <= {1} and first == 2 and shape[1] and x.dtype == np.float32:
        parameters = [np.broadcast_to(each.ravel(), shape[1]) for each in (scale, offset)]
        return node("InstanceNormalization", x, *parameters, epsilon=op.epsilon)
    return None


@computes(layers.LocalResponseNorm)
def local_response_norm(call: Call, op: layers.LocalResponseNorm, x: Value) -> Results:
    size, axis = op.before + op.after + 1, 1 if call.x.rank > 2 else -1
    if call.x.rank == 4 and op.before == op.after and min(op.alpha, op.beta) > 0 and x.dtype == np.float32:
        return node("LRN", x, size=size, alpha=op.alpha * size, beta=op.beta, bias=op.bias)
    channels = call.x.shape[axis]
    before, after = (side if channels is None else min(side, channels) for side in (op.before, op.after))
    squares = padded(x * x, call.x.rank, {axis: (before, after + 1)})
    neighbours = [node("Slice", squares, [at], [at - before - after - 1], [axis]) for at in range(before + after + 1)]
    return x / node("Pow", node("Sum", *neighbours) * op.alpha + op.bias, op.beta)
