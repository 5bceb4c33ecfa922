"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, number
from armlite.importers.onnx.dtypes import Type, Unsupported, numpy_type
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.elementwise import BinaryOp
from armlite.layers.unary import UnaryOp
from armlite.tensor import Tensor

_UNARY: dict[str, UnaryOp] = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh", "Atan": "atan", "Atanh": "atanh",
    "BitwiseNot": "not", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Erf": "erf", "Exp": "exp", "Floor": "floor",
    "HardSwish": "hard_swish", "Log": "log", "Mish": "mish", "Neg": "neg", "Not": "not", "Reciprocal": "reciprocal",
    "Round": "round", "Sigmoid": "logistic", "Sign": "sign", "Sin": "sin", "Sinh": "sinh", "Softplus": "softplus",
    "Softsign": "softsign", "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh", "com.microsoft.Gelu": "gelu",
}  # fmt: skip
_BINARY: dict[str, BinaryOp] = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "PRelu": "prelu", "And": "and", "Or": "or", "Xor": "xor",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
}  # fmt: skip
_COMPARISONS: dict[str, BinaryOp] = {
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}  # fmt: skip
_VARIADIC: dict[str, BinaryOp] = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}

Rounding = Literal["up", "down", "nearest"]


@operator(*_UNARY)
def unary(b: Builder, x: Tensor) -> Tensor:
    return b.unary(_UNARY[b.kind], x)


@operator(*_BINARY)
def binary(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.binary(_BINARY[b.kind], x, y)


@operator(*_COMPARISONS, gives=("bool",))
def compare(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.binary(_COMPARISONS[b.kind], x, y)


@operator(*_VARIADIC)
def variadic(b: Builder, *parts: Tensor) -> Tensor:
    total = functools.reduce(functools.partial(b.binary, _VARIADIC[b.kind]), parts)
    return b.div(total, len(parts)) if b.kind == "Mean" else total


@operator("Pow")
def power(b: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    common = np.dtype(np.float64) if x.dtype.kind != "f" and exponent.dtype.kind == "f" else x.dtype
    return b.cast(b.binary("pow", b.cast(x, common), b.cast(exponent, common)), x.dtype)


@operator("Mod")
def modulo(b: Builder, x: Tensor, y: Tensor, *, fmod: Flag = 0) -> Tensor:
    return b.binary("fmod" if fmod else "floor_mod", x, y)


@operator("BitShift")
def shift(b: Builder, x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return b.binary("shift_left" if direction == "LEFT" else "shift_right", x, y)


@operator("Where", gives=(1,))
def where(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return b.select(condition, x, y)


@operator("IsNaN", gives=("bool",))
def is_nan(b: Builder, x: Tensor) -> Tensor:
    return b.unary("is_nan", x)


@operator("IsInf", gives=("bool",))
def is_inf(b: Builder, x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    if detect_negative and detect_positive:
        return b.unary("is_inf", x)
    return b.binary("equal", x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@operator("Expm1")
def expm1(b: Builder, x: Tensor) -> Tensor:
    # Near zero, exp(x) - 1 would cancel to nothing.
    return b.mul(b.unary("tanh", b.mul(x, 0.5)), b.add(b.unary("exp", x), 1))


@operator("Log1p")
def log1p(b: Builder, x: Tensor) -> Tensor:
    shifted = b.add(x, 1)
    exact = b.mul(b.unary("atanh", b.div(x, b.add(x, 2))), 2)
    return b.select(b.binary("less", b.unary("abs", x), 0.5), exact, b.unary("log", shifted))


@operator("Relu")
def relu(b: Builder, x: Tensor) -> Tensor:
    return b.unary("clamp", x, 0, math.inf)


@operator("Clip", moved=("min", "max"))
def clip(b: Builder, x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    if x.dtype.kind == "f" and all(bound is None or bound.value is not None for bound in (min, max)):
        low, high = number(min) if min else -math.inf, number(max) if max else math.inf
        if low <= high:
            return b.unary("clamp", x, low, high)
    if min:
        x = b.binary("maximum", x, b.reshape(b.cast(min, x.dtype), ()))
    return b.binary("minimum", x, b.reshape(b.cast(max, x.dtype), ())) if max else x


@operator("LeakyRelu")
def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return b.unary("leaky_relu", x, alpha)


@operator("Elu", "Celu")
def elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.unary("elu" if b.kind == "Elu" else "celu", x, alpha)


@operator("Selu")
def selu(b: Builder, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return b.unary("selu", x, alpha, gamma)


@operator("HardSigmoid")
def hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return b.unary("hard_sigmoid", x, alpha, beta)


@operator("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.select(b.binary("greater", x, alpha), x, 0)


@operator("Gelu")
def gelu(b: Builder, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return b.unary("gelu" if approximate == "none" else "gelu_tanh", x)


@operator("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def biased_gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return b.unary("gelu_tanh" if b.kind.endswith("FastGelu") else "gelu", b.add(x, bias))


@operator("Swish", "com.microsoft.QuickGelu")
def swish(b: Builder, x: Tensor, *, alpha: float | None = None) -> Tensor:
    slope = alpha if alpha is not None else 1.0 if b.kind == "Swish" else 1.702
    return b.unary("silu", x) if slope == 1 else b.mul(x, b.unary("logistic", b.mul(x, slope)))


@operator("Identity", "OptionalGetElement", as_given=True)
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


@operator("OptionalHasElement", gives=("bool",))
def is_present(b: Builder, x: Tensor | None = None) -> Tensor:
    return b.constant(x is not None, bool)


@operator("Dropout", gives=(0, "bool"), moved=("ratio",))
def dropout(
    b: Builder, x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> Sequence[Tensor]:
    b.expect(x.shape, x.shape)
    if training_mode and number(training_mode) and (not ratio or number(ratio)):
        raise Unsupported("training_mode; export the model for inference")
    return [x] if b.outputs == 1 else [x, b.broadcast(b.constant(True, bool), x.info.sizes)]


def _target(_: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    return numpy_type(attributes["to"])


# `saturate` and `round_mode` concern only 8-bit floats, which are refused as types.
@operator("Cast", gives=(_target,))
def cast(b: Builder, x: Tensor, *, to: int, saturate: Flag = 1, round_mode: Rounding = "up") -> Tensor:
    return b.convert(x, numpy_type(to))


@operator("CastLike", gives=(1,))
def cast_like(b: Builder, x: Tensor, like: Tensor, *, saturate: Flag = 1, round_mode: Rounding = "up") -> Tensor:
    return b.convert(x, like.dtype)


@operator("BitCast", gives=(_target,))
def bit_cast(b: Builder, x: Tensor, *, to: int) -> Tensor:
    dtype = numpy_type(to)
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in size")
    return b.cast(x, bool) if dtype.kind == "b" else b.apply(layers.Bitcast(dtype=dtype), x)
