"""Layers that read or write at indices, or that give indices."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, computes, moves, writes
from armlite.exporter.values import (
    NoForm,
    Value,
    as_indices,
    cast,
    constant,
    moved,
    node,
    nodes,
    reshaped,
    sliced,
    transposed,
    unsqueezed,
)


@moves(layers.Gather)
def gather(call: Call, op: layers.Gather, x: Value, indices: Value) -> Results:
    if not op.batch_dims:
        return node("Gather", x, as_indices(indices), axis=op.axis)
    axis, batch = op.axis % call.x.rank, op.batch_dims
    coordinates = unsqueezed(cast(indices, np.int64), -1)
    y = node("GatherND", moved(x, call.x.rank, axis, batch), coordinates, batch_dims=batch)
    end = call.inputs[1].rank  # of the indices' own axes, which come before those that `axis` was moved past
    skipped = range(end, end + axis - batch)
    return transposed(y, [*range(batch), *skipped, *range(batch, end), *range(skipped.stop, call.y.rank)])


@writes(layers.GatherNd)
def gather_nd(call: Call, op: layers.GatherNd, x: Value, indices: Value) -> Results:
    _require_coordinates(call)
    return node("GatherND", x, cast(indices, np.int64), batch_dims=op.batch_dims)


@writes(layers.GatherElements)
def gather_elements(call: Call, op: layers.GatherElements, x: Value, indices: Value) -> Results:
    return node("GatherElements", x, as_indices(indices), axis=op.axis)


@writes(layers.ScatterNd, layers.ScatterElements)
def scatter(call: Call, op: layers.ScatterNd | layers.ScatterElements, x: Value, at: Value, new: Value) -> Results:
    reduction = None if op.op == "set" else op.op
    if reduction and x.dtype in (bool, np.float16):
        x, new = cast(x, np.float32), cast(new, np.float32)
    if isinstance(op, layers.ScatterElements):
        y = node("ScatterElements", x, as_indices(at), new, axis=op.axis, reduction=reduction)
    else:
        _require_coordinates(call)
        y = node("ScatterND", x, cast(at, np.int64), new, reduction=reduction)
    return cast(y, call.y.dtype)


def _require_coordinates(call: Call) -> None:
    if call.inputs[1].shape[-1] == 0:
        raise NoForm("ONNX has no coordinates of length 0")


@writes(layers.OneHot)
def one_hot(call: Call, op: layers.OneHot, indices: Value, on: Value, off: Value) -> Results:
    """ONNX's own would count a negative index from the end."""
    axis = op.axis % call.y.rank
    places = np.arange(op.depth).reshape(-1, *[1] * (call.y.rank - 1 - axis))
    is_hot = node("Equal", unsqueezed(cast(indices, np.int64), axis), places)
    return node("Gather", node("Concat", unsqueezed(off, 0), unsqueezed(on, 0), axis=0), cast(is_hot, np.int32))


@computes(layers.NonZero)
def non_zero(call: Call, op: layers.NonZero, x: Value) -> Results:
    found = transposed(node("NonZero", cast(x if call.x.rank else unsqueezed(x, 0), bool)), (1, 0))
    return found if call.x.rank else sliced(found, 1, 0, 0)


@computes(layers.Range)
def range_(call: Call, op: layers.Range, *ends: Value) -> Results:
    scalars = [reshaped(each, ()) if info.rank else each for each, info in zip(ends, call.inputs)]
    return node("Range", *(cast(each, np.int64) if each.dtype.kind == "u" else each for each in scalars))


@computes(layers.TopK)
def top_k(call: Call, op: layers.TopK, x: Value) -> Results:
    x = cast(x, np.int32) if x.dtype == bool else x
    if not op.k:
        return [sliced(x, op.axis, 0, 0)] * 2
    return nodes("TopK", [x, constant([op.k], np.int64)], [x.dtype, np.int64], axis=op.axis, largest=int(op.largest))


@writes(layers.Unique)
def unique(call: Call, op: layers.Unique, x: Value) -> Results:
    wide = cast(x, np.int64 if x.dtype.kind != "f" else np.promote_types(x.dtype, np.float32))
    results = nodes("Unique", [wide], [wide.dtype, *[np.int64] * 3], axis=op.axis, sorted=int(op.sort))
    return [cast(result, tensor.dtype) for result, tensor in zip(results, call.layer.outputs)]
