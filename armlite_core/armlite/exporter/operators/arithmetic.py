"""Arithmetic, activations and conversions, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, computes, writes
from armlite.exporter.values import Value, cast, clamped, dequantized, node, nodes, quantized, since
from armlite.importers.onnx.dtypes import type_code

_UNARY = {
    "abs": "Abs", "acos": "Acos", "acosh": "Acosh", "asin": "Asin", "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh",
    "ceil": "Ceil", "cos": "Cos", "cosh": "Cosh", "erf": "Erf", "exp": "Exp", "floor": "Floor", "gelu": "Gelu",
    "hard_swish": "HardSwish", "is_inf": "IsInf", "is_nan": "IsNaN", "log": "Log", "logistic": "Sigmoid",
    "mish": "Mish", "reciprocal": "Reciprocal", "round": "Round", "sign": "Sign", "sin": "Sin", "sinh": "Sinh",
    "softplus": "Softplus", "softsign": "Softsign", "sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_SPELLED: dict[str, Callable[[Value, float, float], Value]] = {
    "clamp": lambda x, alpha, beta: clamped(x, (alpha, beta)),
    "leaky_relu": lambda x, alpha, _: node("LeakyRelu", x, alpha=alpha),
    "elu": lambda x, alpha, _: node("Elu", x, alpha=alpha),
    "celu": lambda x, alpha, _: cast(node("Celu", cast(x, np.float32), alpha=alpha), x.dtype),
    "selu": lambda x, alpha, beta: node("Selu", x, alpha=alpha, gamma=beta),
    "hard_sigmoid": lambda x, alpha, beta: node("HardSigmoid", x, alpha=alpha, beta=beta),
    "gelu_tanh": lambda x, *_: node("Gelu", x, approximate="tanh"),
    "silu": lambda x, *_: x * node("Sigmoid", x),
    "rsqrt": lambda x, *_: node("Reciprocal", node("Sqrt", x)),
    "square": lambda x, *_: x * x,
    "neg": lambda x, *_: 0 - x if x.dtype.kind == "u" else node("Neg", x),
    "not": lambda x, *_: node("Not" if x.dtype == bool else "BitwiseNot", x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "scaled_tanh": lambda x, alpha, beta: node("Tanh", x * beta) * alpha,
    "thresholded_relu": lambda x, alpha, _: node("ThresholdedRelu", x, alpha=alpha),
}
_BINARY = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "maximum": "Max", "minimum": "Min",
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}  # fmt: skip


def activated(op: layers.Unary | layers.Activation, x: Value) -> Value:
    return node(_UNARY[op.op], x) if op.op in _UNARY else _SPELLED[op.op](x, op.alpha, op.beta)


@computes(layers.Unary)
def unary(call: Call, op: layers.Unary, x: Value) -> Results:
    return activated(op, x)


@computes(layers.Elementwise)
def elementwise(call: Call, op: layers.Elementwise, a: Value, b: Value) -> Results:
    is_float = a.dtype.kind == "f"
    match op.op:
        case "not_equal":
            return node("Not", node("Equal", a, b))
        case "and" | "or" | "xor":
            return node("Bitwise" * (a.dtype != bool) + op.op.title(), a, b)
        case "squared_difference":
            return (difference := a - b) * difference
        case "prelu" if is_float and call.x.shape == call.y.shape and None not in call.inputs[1].shape:
            return node("PRelu", a, b)
        case "prelu":
            return node("Where", node("Less", a, 0), a * b, a)
        case "fmod":
            return node("Mod", a, b, fmod=1) if is_float else a - a / b * b
        case "floor_mod":
            return _float_modulo(a, b) if is_float else node("Mod", a, b)
        case "floor_div":
            return node("Floor", a / b) if is_float else (a - node("Mod", a, b)) / b
        case "atan2":
            return _angle(a, b)
        case "shift_left" | "shift_right":
            return _shifted(a, b, op.op.removeprefix("shift_").upper())
    return node(_BINARY[op.op], a, b)


def _float_modulo(a: Value, b: Value) -> Value:
    rest = node("Mod", a, b, fmod=1)
    return node("Where", node("Less", node("Sign", rest) * b, 0), rest + b, rest)


def _angle(y: Value, x: Value) -> Value:
    def is_negative(value: Value) -> Value:
        return node("Less", value + 1 / value, 0)  # -0 too

    half_turn = node("Where", is_negative(y), np.array(-math.pi, x.dtype), math.pi)
    angle = node("Atan", node("Where", node("Equal", y, 0), y, y / x))
    return node("Where", is_negative(x), angle + half_turn, angle)


def _shifted(a: Value, count: Value, direction: str) -> Value:
    """`BitShift` takes unsigned numbers, so a negative one is inverted around a shift to the right."""
    count = cast(count, np.uint64)
    is_within = cast(node("Less", count, 64), a.dtype)

    def shift(x: Value) -> Value:
        return cast(node("BitShift", cast(x, np.uint64), count, direction=direction), a.dtype) * is_within

    if direction == "LEFT" or a.dtype.kind == "u":
        return shift(a)
    return node("Where", node("Less", a, 0), -1 - shift(-1 - a), shift(a))


@writes(layers.Select)
def select(call: Call, op: layers.Select, condition: Value, a: Value, b: Value) -> Results:
    common = a.dtype if a.dtype.kind == "f" else np.int32 if np.can_cast(a.dtype, np.int32) else np.int64
    return cast(node("Where", condition, cast(a, common), cast(b, common)), a.dtype)


@writes(layers.Cast)
def convert(call: Call, op: layers.Cast, x: Value) -> Results:
    if x.dtype.kind == "f" and op.dtype.kind in "iu" and op.dtype.itemsize <= 2:
        x = clamped(x, (np.iinfo(op.dtype).min, np.iinfo(op.dtype).max))  # ONNX does not saturate
    return cast(x, op.dtype)


@writes(layers.Bitcast)
def bitcast(call: Call, op: layers.Bitcast, x: Value) -> Results:
    if x.dtype == op.dtype or "f" not in (x.dtype.kind, op.dtype.kind):
        return cast(x, op.dtype)
    return since(26, nodes("BitCast", [x], [op.dtype], to=type_code(op.dtype))[0])


@writes(layers.Quantize, layers.Dequantize)
def requantize(call: Call, op: layers.Descriptor, x: Value) -> Results:
    return quantized(dequantized(x, call.x), call.y)


@writes(layers.DynamicQuantize)
def dynamic_quantize(call: Call, op: layers.DynamicQuantize, x: Value) -> Results:
    return nodes("DynamicQuantizeLinear", [x], ["uint8", "float32", "uint8"])


@writes(layers.Random)
def random(call: Call, op: layers.Random, like: Value, draw: Value | None = None) -> Results:
    """ONNX's seed is a float, whose bits the importer takes. Other runtimes draw other numbers from it."""
    seed = None if op.seed is None else float(np.uint32(op.seed % 0x7F800000).view(np.float32))
    return nodes(f"Random{op.op.title()}Like", [like], [op.dtype], dtype=type_code(op.dtype), seed=seed)
