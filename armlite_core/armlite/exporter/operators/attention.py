"""Attention, and what a decoder does to its keys, spelled out as exporters spell them."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, computes, writes
from armlite.exporter.values import (
    NoForm,
    Value,
    cast,
    count_to,
    joined,
    node,
    reshaped,
    size_along,
    sliced,
    transposed,
    unsqueezed,
)
from armlite.layers import numerics
from armlite.layers.attention import FAR
from armlite.tensor import Shape

_SWAP = (0, 2, 1, 3)
"""Of the heads and the tokens."""
_RECOGNISED = {"heads first", "boolean mask", "guard"}
"""The features with which the optimizer finds the layer again."""


@writes(layers.Attention)
def attention(call: Call, op: layers.Attention, *inputs: Value) -> Results:
    def spelled(*stored: Value) -> Value:
        return call.stored(_attended(call, op, call.reals(stored)))

    return spelled(*inputs) if op.features(call.inputs) <= _RECOGNISED else call.kept(inputs, spelled)


def _attended(call: Call, op: layers.Attention, inputs: list[Value]) -> Value:
    shapes = op.by_head(call.inputs)
    query, key, value = (
        x if info.rank == 4 else _heads_first(x, shape) for x, info, shape in zip(inputs, call.inputs, shapes)
    )
    if op.keys is not None:
        key, value = sliced(key, 2, 0, op.keys), sliced(value, 2, 0, op.keys)
    if op.group > 1:
        key, value = (node("Gather", x, np.arange(op.heads) // op.group, axis=1) for x in (key, value))
    scores = node("MatMul", query, _turned(key))
    scores = scores if op.scale == 1 else scores * op.scale
    if op.soft_cap:
        scores = node("Tanh", scores / op.soft_cap) * op.soft_cap
    for mask in inputs[3 : 3 + len(op.masks(call.inputs))]:
        scores = node("Where", mask, scores, op.fill) if mask.dtype == bool else scores + mask
    length = size_along(key, 2, shapes[1][2] if op.keys is None else op.keys)
    places = count_to(length)
    if op.lengths(call.inputs):
        length = reshaped(node("Clip", cast(inputs[-1], np.int64), 0, length), (-1, 1, 1, 1))
        is_present = node("Less", places, length)
        scores = node("Where", is_present, scores, -math.inf)
        value = node("Where", transposed(is_present, (0, 1, 3, 2)), value, 0)
    if op.reach != (FAR, FAR):
        queries = size_along(query, 2, shapes[0][2])
        positions = unsqueezed(count_to(queries), 1)
        ahead = places - (positions + (length - queries) if op.align == "end" else positions)
        is_near = node("And", node("GreaterOrEqual", ahead, -op.reach[0]), node("LessOrEqual", ahead, op.reach[1]))
        scores = node("Where", is_near, scores, -math.inf)
    weights = node("Softmax", scores, axis=-1)
    if op.guard == "nan":
        weights = node("Where", node("IsNaN", weights), 0, weights)
    elif op.guard:
        weights = node("Where", node("Equal", node("ReduceMax", scores, [-1]), -math.inf), 0, weights)
    y = node("MatMul", weights, value)
    return y if call.x.rank == 4 else node("Reshape", transposed(y, _SWAP), [0, 0, call.y.shape[2] or -1])


def _heads_first(x: Value, shape: Shape) -> Value:
    return transposed(node("Reshape", x, [0, 0, shape[1] or -1, shape[3] or -1]), _SWAP)


def _turned(key: Value) -> Value:
    if key.node and key.node.kind == "Transpose" and (source := key.node.inputs[0]):
        return transposed(source, [key.node.attributes["perm"][axis] for axis in (0, 1, 3, 2)])
    return transposed(key, (0, 1, 3, 2))


@computes(layers.Rotary)
def rotary(call: Call, op: layers.Rotary, x: Value, cos: Value, sin: Value) -> Results:
    if (turned := call.inputs[1].shape[3] or call.inputs[2].shape[3]) is None:
        raise NoForm("the width of its tables is open")
    part = x if turned == call.x.shape[3] else sliced(x, 3, 0, turned)
    if op.interleaved:
        first, second = (unsqueezed(sliced(part, 3, start, turned, 2), 4) for start in (0, 1))
        partners = node("Reshape", joined([node("Neg", second), first], 4), [0, 0, 0, turned])
    else:
        partners = joined([node("Neg", sliced(part, 3, turned // 2)), sliced(part, 3, 0, turned // 2)], 3)
    y = part * cos + partners * sin
    return y if part is x else joined([y, sliced(x, 3, turned)], 3)


@writes(layers.Append)
def append(call: Call, op: layers.Append, *inputs: Value) -> Results:
    def spelled(cache: Value, new: Value, positions: Value) -> Value:
        if call.inputs[1].rank == 3:
            sizes = [node("Shape", new, end=2), node("Gather", node("Shape", cache), [1, 3])]
            new = transposed(node("Reshape", new, joined(sizes, 0), allowzero=1), _SWAP)
        room = joined([[0] * 6, op.length - node("Shape", cache, start=2, end=3), [0]], 0)
        cache = node("Pad", cache, room, numerics.parameters(call.x)[1].astype(cache.dtype))
        places = reshaped(cast(positions, np.int64), (-1, 1, 1, 1)) + unsqueezed(count_to(size_along(new, 2)), 1)
        return node("ScatterElements", cache, node("Expand", places, node("Shape", new)), new, axis=2)

    return call.kept(inputs, spelled)
