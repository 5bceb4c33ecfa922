"""Recognising float32 activations that a model spells out in arithmetic."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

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
    is_modest,
    near,
    operands,
    scalar,
    scalar_step,
    scaled,
)
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Array, Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_TANH_GELU = np.array([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)
_DEEPEST_POLYNOMIAL = 6
_GATED = ("gelu", "gelu_tanh", "silu", "mish")


@rule(Elementwise, regroups=True)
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
    inner = affine(rewriter, step.base, shifts=not step.offset)
    ramp = Affine(inner.base, inner.scale * step.scale / height, (inner.offset * step.scale + step.offset) / height)
    # A ramp that lies far from zero would be the small difference of two large numbers.
    return ramp if 0 < abs(ramp.offset) <= 1 and is_modest(ramp.scale) else None


class _Gated(NamedTuple):
    """`factor * op(x)`."""

    op: UnaryOp
    factor: float


@rule(Elementwise, regroups=True)
def recognise_gated_activation(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * gate(x)`: GELU, SiLU, hard-swish and Mish. A factor that is left over cancels against the next one."""
    if op.op != "mul" or not is_float(layer.outputs[0]) or any(tensor.value is not None for tensor in layer.inputs):
        return None
    for one, other in either_way(layer.inputs):
        x, factor, _ = affine(rewriter, one, shifts=False)
        if (gated := _gate(rewriter, affine(rewriter, other), x)) and is_modest(factor * gated.factor):
            result = scaled(rewriter, rewriter.apply(Unary(op=gated.op), x), factor * gated.factor)
            return clamped(rewriter, result, op.clamp)
    return None


@rule(Elementwise, regroups=True)
def cancel_gate_factor(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """The factor that a recognised activation left over, and the one that the model applies last."""
    if op.op not in ("mul", "div") or not (last := scalar_step(rewriter, layer, op)):
        return None
    base, factor, _ = affine(rewriter, last.base, shifts=False)
    found = rewriter.source(base, Unary)
    if found is None or found[1].op not in _GATED or not near(factor * last.scale, 1):
        return None
    return clamped(rewriter, rewriter.apply(found[1], *found[0].inputs), op.clamp)


def _gate(rewriter: Rewriter, gate: Affine, x: Tensor) -> _Gated | None:
    """The activation that `x * gate` is."""
    if clamp := rewriter.source(gate.base, Elementwise):
        ramp = _ramp(rewriter, *clamp)
        swish = ramp and not gate.offset and ramp.base is x and near(ramp.scale, 1 / 6) and near(ramp.offset, 0.5)
        return _Gated("hard_swish", gate.scale * clamp[1].clamp[1]) if swish else None
    if not (found := rewriter.source(gate.base, Unary)):
        return None
    (argument,), op = found[0].inputs, found[1]
    if gate.offset == gate.scale:  # far below zero, the least difference is all that is left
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
        return np.array([number]) if number > 0 and is_modest(number) else None  # so that no terms cancel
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
