"""Functions of one tensor, element by element: activations, mathematics and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import DType
from armlite.layers import numerics
from armlite.tensor import Array, TensorInfo

UnaryOp = Literal[
    "clamp", "leaky_relu", "elu", "selu", "celu", "logistic", "hard_sigmoid", "hard_swish", "silu", "gelu", "gelu_tanh",
    "softplus", "softsign", "mish", "tanh", "exp", "log", "sqrt", "rsqrt", "reciprocal", "erf", "sin", "cos", "tan",
    "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "abs", "neg", "sign", "square", "floor", "ceil",
    "round", "not", "is_nan", "is_inf", "real", "imag",
]  # fmt: skip


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_FUNCTIONS: dict[str, Callable[[Array, float, float], Any]] = {
    "clamp": lambda x, alpha, beta: numerics.clamped(x, (alpha, beta)),
    "leaky_relu": lambda x, alpha, _: np.where(x < 0, x * alpha, x),
    "elu": lambda x, alpha, _: np.where(x < 0, alpha * np.expm1(x), x),
    "selu": lambda x, alpha, beta: beta * np.where(x < 0, alpha * np.expm1(x), x),
    "celu": lambda x, alpha, _: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0),
    "logistic": lambda x, *_: _logistic(x),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
    "hard_swish": lambda x, *_: x * np.clip(x / 6 + 0.5, 0, 1),
    "silu": lambda x, *_: x * _logistic(x),
    "gelu": lambda x, *_: 0.5 * x * (1 + _erf(np.asarray(x * math.sqrt(0.5)))),
    "gelu_tanh": lambda x, *_: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "softplus": lambda x, *_: np.logaddexp(x, 0),
    "softsign": lambda x, *_: x / (1 + np.abs(x)),
    "mish": lambda x, *_: x * np.tanh(np.logaddexp(x, 0)),
    "rsqrt": lambda x, *_: 1 / np.sqrt(x),
    "reciprocal": lambda x, *_: 1 / x,
    "erf": lambda x, *_: _erf(x),
}
_NUMPY_NAMES = {"neg": "negative", "round": "rint", "not": "invert", "is_nan": "isnan", "is_inf": "isinf"}
_KINDS = {
    "clamp": "iuf", "abs": "iufc", "neg": "iufc", "sign": "iuf", "square": "iuf", "not": "biu", "real": "c", "imag": "c"
}  # fmt: skip


class Unary(Descriptor):
    """`op` of each element. A quantised input is looked up in `table`.

    `alpha` and `beta` are the bounds of "clamp"; `alpha` is the slope or scale of "leaky_relu", "elu" and "celu";
    "selu" is `beta * elu(x)`; "hard_sigmoid" is `clamp(alpha * x + beta, 0, 1)`. "round" takes ties to even.
    """

    rescales = True

    op: UnaryOp
    alpha: float = 0.0
    beta: float = 0.0

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        kind = "f" if x.quantization else x.dtype.kind
        require(kind in _KINDS.get(self.op, "f"), f"is not defined for {x.dtype}")
        require(self.op != "clamp" or self.alpha <= self.beta, f"the clamp ({self.alpha}, {self.beta}) is empty")
        if self.op in ("is_nan", "is_inf"):
            return [TensorInfo(x.shape, bool)]
        if kind == "c" and self.op != "neg":
            return [TensorInfo(x.shape, np.finfo(x.dtype).dtype)]
        return [x]

    def table(self, source: TensorInfo, output: TensorInfo) -> Array:
        """The output for every value of an 8- or 16-bit input, indexed by its bits read as unsigned."""
        return numerics.table(lambda values: self._quantised(values, source, output), source)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,), (source,), (output,) = arrays, inputs, outputs
        if numerics.is_8bit(source):
            return [self.table(source, output)[x.view(np.uint8)]]
        if source.quantization:
            return [self._quantised(x, source, output)]
        return [self._function(numerics.to_real(x, source)).astype(output.dtype, copy=False)]

    def _quantised(self, x: Array, source: TensorInfo, output: TensorInfo) -> Array:
        return numerics.from_real(self._function(np.asarray(numerics.centred(x, source) * source.scale)), output)

    def _function(self, x: Array) -> Array:
        if self.op in _FUNCTIONS:
            return np.asarray(_FUNCTIONS[self.op](x, self.alpha, self.beta))
        return np.asarray(getattr(np, _NUMPY_NAMES.get(self.op, self.op))(x))


class Cast(Descriptor):
    """Converts stored values, ignoring any quantisation.

    A float becomes an integer by truncating and saturating, with 0 for NaN; a narrower integer keeps the low bits.
    """

    dtype: DType

    def infer(self, inputs: Infos) -> Infos:
        return [TensorInfo(inputs[0].shape, self.dtype)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,) = arrays
        if x.dtype.kind == "c" and self.dtype.kind not in "cb":
            x = x.real
        if x.dtype.kind == "f" and self.dtype.kind in "iu":
            bounds, wide = np.iinfo(self.dtype), x.astype(np.float64)
            inside = np.where((wide > bounds.min) & (wide < bounds.max), wide, 0).astype(self.dtype)
            low, high = self.dtype.type(bounds.min), self.dtype.type(bounds.max)
            return [np.where(wide >= bounds.max, high, np.where(wide <= bounds.min, low, inside))]
        return [x.astype(self.dtype)]
