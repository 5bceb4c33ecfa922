"""Layers that move values without changing them."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, moves, writes
from armlite.exporter.values import END, Value, constant, joined, node, nodes, padded, reshaped, size_along, transposed
from armlite.layers import numerics


@moves(layers.Reshape)
def reshape(call: Call, op: layers.Reshape, x: Value) -> Results:
    return reshaped(x, op.shape)


@moves(layers.Transpose)
def transpose(call: Call, op: layers.Transpose, x: Value) -> Results:
    return node("Transpose", x, perm=op.permutation) if x.node and op.permutation else transposed(x, op.permutation)


@moves(layers.Concat)
def concat(call: Call, op: layers.Concat, *parts: Value) -> Results:
    return joined(parts, op.axis)


@moves(layers.Split)
def split(call: Call, op: layers.Split, x: Value) -> Results:
    sizes = [tensor.shape[op.axis] for tensor in call.layer.outputs]
    types, known = [x.dtype] * len(sizes), [size or 0 for size in sizes]
    if None not in sizes:
        return nodes("Split", [x, known], types, axis=op.axis)
    if isinstance(op.parts, int):
        return nodes("Split", [x], types, axis=op.axis, num_outputs=op.parts)
    rest = node("Gather", node("Shape", x), [op.axis]) - sum(known)
    return nodes("Split", [x, joined([rest if n is None else [n] for n in sizes], 0)], types, axis=op.axis)


@moves(layers.Slice)
def slice_(call: Call, op: layers.Slice, x: Value) -> Results:
    cuts = []
    for axis, ((start, stop, step), size) in enumerate(zip(op.slices, call.x.shape)):
        if size is not None:
            if (taken := range(size)[start:stop:step]) == range(size):
                continue
            start, stop, step = (taken.start, None if taken.stop < 0 else taken.stop, step) if taken else (0, 0, 1)
        near, far = (0, END) if step > 0 else (-1, -END)
        cut = (near if start is None else start, far if stop is None else stop, axis, step)
        if cut != (0, END, axis, 1):
            cuts.append([max(min(number, END), -END) for number in cut])
    return node("Slice", x, *zip(*cuts)) if cuts else x


@moves(layers.Pad)
def pad(call: Call, op: layers.Pad, x: Value) -> Results:
    amounts = [pair[side] for side in (0, 1) for pair in op.pads]
    if not any(amounts):
        return x
    if op.mode == "constant":
        fill = op.fill(call.x) if x.dtype == call.x.dtype else numerics.to_real(op.fill(call.x), call.x)
        return node("Pad", x, amounts, fill if any(fill.tobytes()) else None)
    if op.mode != "symmetric" and all(size is None or max(pair) < size for size, pair in zip(call.x.shape, op.pads)):
        return node("Pad", x, amounts, mode=op.mode)
    for axis, (size, (before, after)) in enumerate(zip(call.x.shape, op.pads)):
        if size is not None and before + after:
            x = node("Gather", x, np.pad(np.arange(size), (before, after), op.mode), axis=axis)
        elif before + after and op.mode == "symmetric":
            length = size_along(x, axis)
            places = node("Mod", node("Range", -before, length + after, 1), 2 * length)
            x = node("Gather", x, node("Min", places, 2 * length - 1 - places), axis=axis)
        elif before + after:
            x = padded(x, call.x.rank, {axis: (before, after)}, mode=op.mode)
    return x


@writes(layers.Broadcast)
def broadcast(call: Call, op: layers.Broadcast, x: Value) -> Results:
    return node("Expand", x, op.shape)


@writes(layers.Tile)
def tile(call: Call, op: layers.Tile, x: Value) -> Results:
    return node("Tile", x, op.repeats) if op.repeats else x


@writes(layers.ShapeOf)
def shape(call: Call, op: layers.ShapeOf, x: Value) -> Results:
    return node("Shape", x)


@writes(layers.SizeList)
def size_list(call: Call, op: layers.SizeList) -> Results:
    return constant(op.evaluate([], [], [])[0])


@writes(layers.ReadSizes)
def read_sizes(call: Call, op: layers.ReadSizes, x: Value) -> Results:
    return x
