"""Recognising float32 powers that have a cheaper form."""

from __future__ import annotations

import numpy as np

from armlite.graph import Layer
from armlite.layers import Elementwise, Pool2d, Pool3d, Reduce, Reshape, Select, Transpose, Unary
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.unary import UnaryOp
from armlite.optimizer.matching import before_dequantize, clamped, is_float, operands, scalar
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Tensor

_POWERS: dict[float | None, UnaryOp] = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_DEEPEST_SIGN = 8


@rule(Elementwise)
def recognise_power(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    a, b = layer.inputs
    if op.op not in ("pow", "mul", "div") or not is_float(a):
        return None
    exponent = scalar(b, a) if op.op == "pow" else 2 if op.op == "mul" and a is b else None
    if exponent in _POWERS:
        base = _as_root_takes_it(rewriter, a) if exponent in (0.5, -0.5) else a
        result = rewriter.apply(Unary(op=_POWERS[exponent]), base)
    elif exponent == 3:
        result = rewriter.apply(Elementwise(op="mul"), rewriter.apply(Unary(op="square"), a), a)
    elif op.op == "div" and scalar(a, b) == 1:
        result = rewriter.apply(Unary(op="reciprocal"), b)
    else:
        return None
    return clamped(rewriter, result, op.clamp)


@rule(Unary)
def recognise_rsqrt(rewriter: Rewriter, layer: Layer, op: Unary) -> StandIns:
    root = operands(rewriter, layer.inputs[0], "sqrt") if op.op == "reciprocal" else None
    return rewriter.apply(Unary(op="rsqrt"), *root) if root else None


def _as_root_takes_it(rewriter: Rewriter, x: Tensor) -> Tensor:
    """`pow` takes -0 for 0 and minus infinity for infinity, which a square root does not."""
    if before_dequantize(rewriter, x) or _has_no_sign(rewriter, x, _DEEPEST_SIGN):
        return x
    zero, lowest, highest = (rewriter.graph.constant(np.float32(number)) for number in (0, -np.inf, np.inf))
    is_lowest = rewriter.apply(Elementwise(op="equal"), x, lowest)
    return rewriter.apply(Select(), is_lowest, highest, rewriter.apply(Elementwise(op="add"), x, zero))


def _has_no_sign(rewriter: Rewriter, x: Tensor, depth: int) -> bool:
    """Whether it is sure to be neither negative nor -0, as a variance is."""
    if x.value is not None:
        return not np.signbit(x.value).any()
    if not depth or (layer := rewriter.graph.producer(x)) is None:
        return False
    if getattr(layer.descriptor, "clamp", NO_CLAMP) != NO_CLAMP:
        return False
    match layer.descriptor:
        case Unary(op="square" | "abs" | "exp") | Elementwise(op="squared_difference"):
            return True
        case Reduce(op="sum" | "mean") | Elementwise(op="add" | "mul" | "div"):
            pass
        case Pool2d(op="average") | Pool3d(op="average") | Reshape() | Transpose():
            pass
        case _:
            return False
    return all(_has_no_sign(rewriter, each, depth - 1) for each in layer.inputs)
