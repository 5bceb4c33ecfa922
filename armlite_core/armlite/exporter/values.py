"""ONNX nodes as expressions. A value knows the node that gives it, so only what the outputs need is ever written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from armlite.errors import ArmliteError
from armlite.importers.onnx.dtypes import Type, type_code
from armlite.layers import numerics
from armlite.tensor import Array, Shape, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

OPSET = 20
"""A file gets a newer one only where a node needs it."""
END = np.iinfo(np.int64).max

_serials = itertools.count()
_FLAGS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")
_GIVES = {
    **dict.fromkeys(_FLAGS, "bool"),
    **dict.fromkeys(("Shape", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"), "int64"),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), "int32"),
    "DequantizeLinear": "float32",
}


class NoForm(ArmliteError):
    """ONNX cannot say what a layer does. The message is the reason."""


def _operator(kind: str) -> tuple[Callable[[Value, Operand], Value], Callable[[Value, Operand], Value]]:
    return lambda a, b: node(kind, a, b), lambda a, b: node(kind, b, a)


@dataclass(eq=False)
class Value:
    """A tensor in the file: a node's result, a constant, or else an input."""

    dtype: Type
    node: Node | None = None
    array: Array | None = None
    name: str = ""
    """A wish, which gets a suffix if it is taken."""
    nibbles: bool = False
    """Whether a constant of int8 or uint8 is stored in 4 bits."""
    default: Array | None = None
    """What an input is when a run leaves it out."""

    __array_ufunc__ = None
    __add__, __radd__ = _operator("Add")
    __sub__, __rsub__ = _operator("Sub")
    __mul__, __rmul__ = _operator("Mul")
    __truediv__, __rtruediv__ = _operator("Div")


Operand = Value | Array | float | Sequence[int] | None
"""A number takes the type of the values beside it, and a list is int64."""


@dataclass(eq=False)
class Node:
    kind: str
    """With its domain in front, if that is not ONNX's own."""
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    outputs: Sequence[Value] = ()
    opset: int = OPSET
    function: Body | None = None
    """Its definition, where the file has to give one."""
    name: str = ""
    serial: int = field(default_factory=lambda: next(_serials))
    """Nodes can run in the order in which they were made."""


@dataclass(eq=False)
class Body:
    """A subgraph or a function. It holds the nodes that are made after it, and may read older values."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    shapes: dict[Value, Shape] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))

    def input(self, dtype: DTypeLike, shape: Shape | None = None) -> Value:
        self.inputs.append(value := Value(np.dtype(dtype), name="input"))
        return self._shaped(value, shape)

    def output(self, value: Value, shape: Shape | None = None) -> None:
        is_own = value.node and value.node.serial > self.serial and value not in self.outputs
        self.outputs.append(self._shaped(value if is_own else node("Identity", value), shape))

    def _shaped(self, value: Value, shape: Shape | None) -> Value:
        if shape is not None:
            self.shapes[value] = shape
        return value


def shape_of(info: TensorInfo) -> Shape | None:
    return info.shape if info.ranked else None


def constant(values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Value:
    with np.errstate(over="ignore"):
        array = np.asarray(values, dtype)
    return Value(array.dtype, array=array, name=name)


def nodes(kind: str, inputs: Sequence[Operand], dtypes: Sequence[DTypeLike], /, **attributes: Any) -> Sequence[Value]:
    """A node with an output for each of the types. Attributes that are `None` are left out."""
    given = [_value(operand, _common_type(kind, inputs)) for operand in inputs]
    while given and given[-1] is None:
        given.pop()
    made = Node(kind, given, {name: value for name, value in attributes.items() if value is not None})
    made.outputs = [Value(np.dtype(dtype), made) for dtype in dtypes]
    return made.outputs


def node(kind: str, /, *inputs: Operand, **attributes: Any) -> Value:
    return nodes(kind, inputs, [_GIVES.get(kind) or _common_type(kind, inputs)], **attributes)[0]


def since(opset: int, value: Value) -> Value:
    """Note that the node needs a newer opset."""
    assert value.node
    value.node.opset = max(opset, OPSET)
    return value


def _common_type(kind: str, inputs: Sequence[Operand]) -> Type:
    values = (each for each in inputs[kind == "Where" :] if isinstance(each, Value | np.ndarray))
    return next((each.dtype for each in values), np.dtype(np.float32))


def _value(operand: Operand, dtype: Type) -> Value | None:
    if operand is None or isinstance(operand, Value):
        return operand
    if isinstance(operand, np.ndarray):
        return constant(operand)
    return constant(operand, np.int64 if isinstance(operand, Sequence) else dtype)


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else nodes("Cast", [x], [dtype], to=type_code(np.dtype(dtype)))[0]


def transposed(x: Value, permutation: Sequence[int]) -> Value:
    """Weights are rearranged at once, as runtimes fuse a `DequantizeLinear` only where it feeds its layer directly."""
    order = list(permutation)
    if order == sorted(order):
        return x
    if x.array is not None:
        return Value(x.dtype, array=x.array.transpose(order), name=x.name, nibbles=x.nibbles)
    if x.node and x.node.kind == "DequantizeLinear" and (stored := x.node.inputs[0]) and stored.array is not None:
        attributes, parameters = dict(x.node.attributes), x.node.inputs[1:]
        if "axis" in attributes:
            attributes["axis"] = order.index(attributes["axis"] % len(order))
        if "block_size" in attributes:
            parameters = [each and transposed(each, order) for each in parameters]
        (real,) = nodes(x.node.kind, [transposed(stored, order), *parameters], [x.dtype], **attributes)
        return since(x.node.opset, real)
    return _paired(node("Transpose", x, perm=order), x)


def _paired(y: Value, x: Value) -> Value:
    """If `x` was dequantised and then only moved, runtimes want a QDQ pair after the move too."""
    if not (x.node and x.node.kind == "DequantizeLinear" and "axis" not in x.node.attributes):
        return y
    stored, *parameters = filter(None, x.node.inputs)
    if stored.dtype.itemsize > 1 or len(parameters) < 2:
        return y
    return node("DequantizeLinear", *nodes("QuantizeLinear", [y, *parameters], [stored.dtype]), *parameters)


def moved(x: Value, rank: int, source: int, target: int) -> Value:
    order = list(range(rank))
    order.insert(target % rank, order.pop(source))
    return transposed(x, order)


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    """One size may be -1."""
    if x.array is not None:
        return constant(x.array.reshape(shape), name=x.name)
    return node("Reshape", x, shape, allowzero=1 if 0 in shape else None)


def unsqueezed(x: Value, *axes: int) -> Value:
    return constant(np.expand_dims(x.array, axes), name=x.name) if x.array is not None else node("Unsqueeze", x, axes)


def sliced(x: Value, axis: int, start: int, stop: int = END, step: int = 1) -> Value:
    return node("Slice", x, [start], [stop], [axis], None if step == 1 else [step])


def padded(
    x: Value, rank: int, pads: Mapping[int, tuple[int, int]], fill: Operand = None, mode: str | None = None
) -> Value:
    """With an entry for every axis: ONNX Runtime misreads a list of axes where it moves a transpose."""
    each = {axis % rank: pair for axis, pair in pads.items()}
    return node("Pad", x, [each.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)], fill, mode=mode)


def joined(parts: Sequence[Operand], axis: int) -> Value:
    return node("Concat", *parts, axis=axis)


def size_along(x: Value, axis: int, known: int | None = None) -> Value:
    """As an int64 scalar."""
    return node("Gather", node("Shape", x), axis) if known is None else constant(known, np.int64)


def count_to(limit: Value) -> Value:
    return node("Range", 0, limit, 1)


def as_indices(x: Value) -> Value:
    return x if x.dtype == np.int32 else cast(x, np.int64)


def clamped(x: Value, clamp: tuple[float, float]) -> Value:
    low, high = clamp
    if x.dtype.kind == "f":
        if clamp == (0, np.inf):
            return node("Relu", x)
        least, most = -np.inf, np.inf
    else:
        least, most = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        low, high = (int(min(max(limit, least), most)) for limit in clamp)
    return x if (low, high) == (least, most) else node("Clip", x, low, high)


def dequantized(x: Value, info: TensorInfo) -> Value:
    if not info.quantization:
        return x
    if _is_too_wide(info):
        return in_floats(x, info)
    real = node("DequantizeLinear", x, *_parameters(info), axis=info.quantization.axis)
    return since(21, real) if info.dtype.itemsize == 2 else real


def in_floats(x: Value, info: TensorInfo) -> Value:
    """Real numbers by plain arithmetic, where a runtime is not to see the start of an integer layer."""
    if not info.quantization:
        return x
    scale, zero_point = numerics.parameters(info)
    return cast(cast(x, np.int64) - zero_point if zero_point.any() else x, np.float32) * scale


def quantized(x: Value, info: TensorInfo) -> Value:
    """Real numbers, as a tensor stores them."""
    if not info.quantization:
        return cast(x, info.dtype)
    if info.dtype.itemsize > 2:
        (scale, zero_point), bounds = numerics.parameters(info), np.iinfo(info.dtype)
        steps = cast(node("Round", x / scale.astype(x.dtype)), np.float64) + zero_point.astype(np.float64)
        return cast(clamped(steps, (bounds.min, bounds.max)), info.dtype)
    inputs = [cast(x, np.float32), *_parameters(info)]
    (stored,) = nodes("QuantizeLinear", inputs, [info.dtype], axis=info.quantization.axis)
    return since(21, stored) if info.dtype.itemsize == 2 else stored


def _is_too_wide(info: TensorInfo) -> bool:
    assert info.quantization
    return info.dtype.itemsize > 2 and (info.dtype != np.int32 or any(info.quantization.zero_point))


def _parameters(info: TensorInfo) -> list[Value]:
    quantization = info.quantization
    assert quantization
    shape = () if quantization.axis is None else (-1,)
    return [
        constant(np.reshape(quantization.scale, shape), np.float32, "scale"),
        constant(np.reshape(quantization.zero_point, shape), info.dtype, "zero_point"),
    ]
