"""ONNX has no complex arithmetic, so a complex tensor is written as its real and its imaginary part."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.exporter.values import NoForm, Value, cast, constant, joined, node, nodes, padded, sliced, unsqueezed
from armlite.graph import Layer

Parts = tuple[Value, Value]

_PART_BY_PART = (
    layers.Broadcast, layers.Concat, layers.Gather, layers.GatherElements, layers.GatherNd, layers.Pad, layers.Reshape,
    layers.Select, layers.Slice, layers.Split, layers.Tile, layers.Transpose,
)  # fmt: skip
_MOVES = ("Expand", "Pad", "Reshape", "Slice", "Split", "Tile")
_PAIR = "Complex"
"""A node that only holds two parts together, and is never written."""


def parts(x: Value) -> Parts:
    if x.array is not None:
        return constant(x.array.real), constant(x.array.imag)
    if x.dtype.kind != "c":
        return x, node("Expand", constant(0, x.dtype), node("Shape", x))
    if not x.node:
        raise NoForm("ONNX has no operator that takes a complex input apart")
    real, imaginary = filter(None, x.node.inputs)
    return real, imaginary


def whole(real: Value, imaginary: Value, dtype: np.typing.DTypeLike) -> Value:
    each = np.zeros((), dtype).real.dtype
    return nodes(_PAIR, [cast(real, each), cast(imaginary, each)], [dtype])[0]


def write_complex(
    layer: Layer, inputs: Sequence[Value], write: Callable[[Sequence[Value]], Sequence[Value]]
) -> Sequence[Value]:
    """`write` is the layer's own function, for real numbers."""
    op, dtype = layer.descriptor, layer.outputs[0].dtype
    if _is_linear(op):
        sides = [write([parts(x)[side] if x.dtype.kind == "c" else x for x in inputs]) for side in (0, 1)]
        return [whole(real, imaginary, dtype) for real, imaginary in zip(*sides)]
    a, b = parts(inputs[0])
    match op:
        case layers.ShapeOf():
            return write([a])
        case layers.Fft():
            a, b = _transformed(op, inputs[0], layer.inputs[0].shape)
        case layers.Cast() if dtype.kind == "b":
            return [node("Or", cast(a, bool), cast(b, bool))]
        case layers.Cast() if dtype.kind != "c":
            return write([a])
        case layers.Cast() | layers.Unary(op="real"):
            pass
        case layers.Unary(op="imag"):
            a = b
        case layers.Unary(op="abs"):
            a = node("Sqrt", a * a + b * b)
        case layers.Unary(op="neg"):
            a, b = node("Neg", a), node("Neg", b)
        case layers.Elementwise(op="add" | "sub" | "mul" | "div"):
            a, b = _arithmetic(op.op, (a, b), parts(inputs[1]))
        case _:
            raise NoForm("ONNX has no such arithmetic on complex numbers")
    return [whole(a, b, dtype) if dtype.kind == "c" else cast(a, dtype)]


def _is_linear(op: Descriptor) -> bool:
    if isinstance(op, layers.Pad) and op.value:
        return False
    return type(op) in _PART_BY_PART or (isinstance(op, layers.Deferred) and op.label in _MOVES)


def _arithmetic(op: str, left: Parts, right: Parts) -> Parts:
    (a, b), (c, d) = left, right
    if op == "mul":
        return a * c - b * d, a * d + b * c
    if op == "div":
        size = c * c + d * d
        return (a * c + b * d) / size, (b * c - a * d) / size
    return (a + c, b + d) if op == "add" else (a - c, b - d)


def _transformed(op: layers.Fft, x: Value, shape: Sequence[int | None]) -> Parts:
    """`DFT` takes one axis at a time, with a batch in front and the parts last."""
    wide = np.float64 if x.dtype in (np.float64, np.complex128) else np.float32
    given = [cast(part, wide) for part in (parts(x) if x.dtype.kind == "c" or op.inverse else [x])]
    y, last = joined([unsqueezed(part, 0, -1) for part in given], -1), len(shape)
    axes = list(enumerate(op.lengths, last + 1 - len(op.lengths)))
    for axis, length in axes if op.inverse else reversed(axes):
        is_halved = op.real and axis == last
        if is_halved and op.inverse:  # the other half of the frequencies are the conjugates of these
            places = np.arange(length)
            y = sliced(padded(y, last + 2, {axis: (0, length // 2 + 1)}), axis, 0, length // 2 + 1)
            y = node("Gather", y, np.minimum(places, length - places), axis=axis)
            y = y * np.where(2 * places[:, None] > length, [1, -1], 1).astype(wide)
        flags = {"inverse": int(op.inverse), "onesided": int(is_halved and not op.inverse)}
        y = node("DFT", y, constant(length, np.int64), constant(axis, np.int64), **flags)
    y = node("Squeeze", y, [0])
    return node("Gather", y, constant(0, np.int64), axis=-1), node("Gather", y, constant(1, np.int64), axis=-1)
