"""Recognising float32 activations that a model spells out in arithmetic."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from armlite.graph import Layer
from armlite.layers import Elementwise, Unary
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.unary import UnaryOp
from armlite.optimizer.matching import (
    Affine,
    affine,
    clamped,
    either_way,
    is_float,
    near,
    operands,
    scalar,
    scalar_step,
    scaled,
)
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Array, Tensor

_POWERS: dict[float | None, UnaryOp] = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_TANH_GELU = np.array([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)
_DEEPEST_POLYNOMIAL = 6


@rule(Elementwise)
def recognise_power(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    a, b = layer.inputs
    if op.op not in ("pow", "mul", "div") or not is_float(a):
        return None
    exponent = scalar(b, a) if op.op == "pow" else 2 if op.op == "mul" and a is b else None
    if exponent in _POWERS:
        result = rewriter.apply(Unary(op=_POWERS[exponent]), a)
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


@rule(Elementwise)
def recognise_hard_sigmoid(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """A line that is clamped to between 0 and 1, or to between 0 and some height and then divided by it."""
    if op.clamp == (0, 1):
        ramp = _ramp(rewriter, layer, op)
    elif op.op in ("mul", "div") and (step := scalar_step(rewriter, layer, op)):
        found = rewriter.source(step.base, Elementwise)
        ramp = _ramp(rewriter, *found) if found and near(found[1].clamp[1] * step.scale, 1) else None
    else:
        return None
    if ramp is None:
        return None
    result = rewriter.apply(Unary(op="hard_sigmoid", alpha=ramp.scale, beta=ramp.offset), ramp.base)
    return result if op.clamp == (0, 1) else clamped(rewriter, result, op.clamp)


def _ramp(rewriter: Rewriter, layer: Layer, op: Elementwise) -> Affine | None:
    """The argument of the hard sigmoid that this clamped layer is a multiple of."""
    low, height = op.clamp
    if low != 0 or not 0 < height < math.inf or not (step := scalar_step(rewriter, layer, op)):
        return None
    inner = affine(rewriter, step.base)
    offset = inner.offset * step.scale + step.offset
    return Affine(inner.base, inner.scale * step.scale / height, offset / height) if offset else None


class _Gated(NamedTuple):
    """`factor * op(x)`."""

    op: UnaryOp
    factor: float


@rule(Elementwise)
def recognise_gated_activation(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * gate(x)`: GELU, SiLU, hard-swish and Mish. A factor that is left over cancels against the next one."""
    if op.op != "mul" or not is_float(layer.outputs[0]) or any(tensor.value is not None for tensor in layer.inputs):
        return None
    for one, other in either_way(layer.inputs):
        x, factor, _ = affine(rewriter, one, shifts=False)
        if gated := _gate(rewriter, affine(rewriter, other), x):
            result = scaled(rewriter, rewriter.apply(Unary(op=gated.op), x), factor * gated.factor)
            return clamped(rewriter, result, op.clamp)
    return None


def _gate(rewriter: Rewriter, gate: Affine, x: Tensor) -> _Gated | None:
    """The activation that `x * gate` is."""
    if clamp := rewriter.source(gate.base, Elementwise):
        ramp = _ramp(rewriter, *clamp)
        swish = ramp and not gate.offset and ramp.base is x and near(ramp.scale, 1 / 6) and near(ramp.offset, 0.5)
        return _Gated("hard_swish", gate.scale * clamp[1].clamp[1]) if swish else None
    if not (found := rewriter.source(gate.base, Unary)):
        return None
    (argument,), op = found[0].inputs, found[1]
    if near(gate.offset, gate.scale):
        if op.op == "erf" and _is_polynomial(rewriter, argument, x, [0, math.sqrt(0.5)]):
            return _Gated("gelu", 2 * gate.scale)
        if op.op == "tanh" and _is_polynomial(rewriter, argument, x, _TANH_GELU):
            return _Gated("gelu_tanh", 2 * gate.scale)
    if gate.offset:
        return None
    if op.op == "logistic" and argument is x:
        return _Gated("silu", gate.scale)
    if op.op == "hard_sigmoid" and argument is x and near(op.alpha, 1 / 6) and near(op.beta, 0.5):
        return _Gated("hard_swish", gate.scale)
    if op.op == "tanh" and operands(rewriter, argument, "softplus") == (x,):
        return _Gated("mish", gate.scale)
    return None


def _is_polynomial(rewriter: Rewriter, tensor: Tensor, x: Tensor, wanted: ArrayLike) -> bool:
    found = _polynomial(rewriter, tensor, x, _DEEPEST_POLYNOMIAL)
    coefficients = np.asarray(wanted)
    return found is not None and len(found) == len(coefficients) and all(map(near, found, coefficients))


def _polynomial(rewriter: Rewriter, tensor: Tensor, x: Tensor, depth: int) -> Array | None:
    """The tensor's coefficients as a polynomial in `x`, from the constant term up."""
    if tensor is x:
        return np.array([0.0, 1.0])
    if (number := scalar(tensor, x)) is not None:
        return np.array([number])
    layer = rewriter.graph.producer(tensor)
    if layer is None or not depth or rewriter.uses(tensor) != 1:
        return None
    match layer.descriptor:
        case Unary(op="square"):
            name, inputs = "mul", layer.inputs * 2
        case Elementwise(op="add" | "mul" | "div" as name, clamp=clamp) if clamp == NO_CLAMP:
            inputs = layer.inputs
        case _:
            return None
    a, b = (_polynomial(rewriter, each, x, depth - 1) for each in inputs)
    if a is None or b is None:
        return None
    if name == "div":
        return a / b if len(b) == 1 and b[0] else None
    return np.convolve(a, b) if name == "mul" else np.polyadd(a[::-1], b[::-1])[::-1]
