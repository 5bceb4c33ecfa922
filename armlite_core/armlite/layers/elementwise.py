"""Functions of several tensors, element by element, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.layers import numerics
from armlite.layers.checks import broadcast, require_alike
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.tensor import Array, TensorInfo

BinaryOp = Literal[
    "add", "sub", "mul", "div", "floor_div", "floor_mod", "fmod", "pow", "maximum", "minimum", "squared_difference",
    "prelu", "atan2", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "and", "or", "xor",
    "shift_left", "shift_right",
]  # fmt: skip
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


_FUNCTIONS: dict[str, Callable[[Array, Array], Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "floor_div": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "floor_mod": np.mod,
    "pow": _power,
    "squared_difference": lambda a, b: np.square(a - b),
    "prelu": lambda a, b: np.where(a < 0, a * b, a),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}
_KINDS = {
    **dict.fromkeys(("add", "sub", "mul", "div"), "iufc"),
    **dict.fromkeys(("equal", "not_equal"), "biufc"),
    **dict.fromkeys(("and", "or", "xor"), "biu"),
    **dict.fromkeys(("shift_left", "shift_right"), "iu"),
    "atan2": "f",
}


class Elementwise(Descriptor):
    """`op` of two tensors of one type. Integers wrap, "div" truncates them, and dividing one by zero gives 0.

    With quantised inputs, where `a` and `b` are stored values less their zero points and `m` is `multipliers`,
    "add" and "sub" round `float32(a) * m[0] + float32(b) * m[1]`, and "mul" rounds `float32(a * b) * m[0]`.
    Every other `op` dequantises, computes in float32 and quantises.
    """

    arity = (2, 2)
    rescales = True

    op: BinaryOp
    clamp: Clamp = NO_CLAMP
    """The least and the greatest real value of the result: a fused ReLU is `(0, inf)`."""

    def infer(self, inputs: Infos) -> Infos:
        a, b = inputs
        if not (a.quantization and b.quantization):
            require_alike(a, b)
        kind = "f" if a.quantization else a.dtype.kind
        if kind not in _KINDS.get(self.op, "iuf"):
            raise ArmliteError(f"is not defined for {a.dtype}")
        if self.clamp != NO_CLAMP:
            require(self.clamp[0] <= self.clamp[1], f"the clamp {self.clamp} is empty")
            require(kind in "iuf" and self.op not in COMPARISONS, "this result cannot be clamped")
        shape = broadcast(a.shape, b.shape)
        return [TensorInfo(shape, bool) if self.op in COMPARISONS else a.with_shape(shape)]

    def multipliers(self, inputs: Infos, output: TensorInfo) -> Array:
        """The float32 factors of a quantised "add", "sub" (whose second is negative) or "mul"."""
        a, b = (info.scale for info in inputs)
        if self.op == "mul":
            return numerics.multiplier([a * b / output.scale])
        ratios = np.array([a, b]) / output.scale
        ratios /= max(ratios.max() / 2.0**60, 1)  # capped together, so that the sum keeps its sign
        return np.asarray(ratios * (1, -1 if self.op == "sub" else 1), np.float32)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        output = outputs[0]
        if output.quantization and self.op in ("add", "sub", "mul"):
            a, b = map(numerics.centred, arrays, inputs)
            factors = self.multipliers(inputs, output)
            if self.op == "mul":
                return [numerics.requantize(np.asarray(a * b), factors[0], output, self.clamp)]
            total = a.astype(np.float32) * factors[0] + b.astype(np.float32) * factors[1]
            return [numerics.round_to(total, output, self.clamp)]
        function = _FUNCTIONS.get(self.op) or getattr(np, self.op)
        return [numerics.from_real(np.asarray(function(*map(numerics.to_real, arrays, inputs))), output, self.clamp)]


class Select(Descriptor):
    """The second input where the first is true, and the third elsewhere."""

    arity = (3, 3)

    def infer(self, inputs: Infos) -> Infos:
        condition, a, b = inputs
        require(condition.dtype == bool, f"the condition must be bool, not {condition.dtype}")
        require_alike(a, b)
        return [a.with_shape(broadcast(condition.shape, a.shape, b.shape))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.where(arrays[0], arrays[1], arrays[2])]
