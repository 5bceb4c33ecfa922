"""Reading arithmetic backwards from its result. Only float32 steps whose result is read once are looked through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Dequantize, Elementwise, Reshape, Transpose, Unary, numerics
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.optimizer.rewriter import Rewriter
from armlite.tensor import Array, Tensor

_LONGEST_CHAIN = 6
_LARGEST_FACTOR = 1e12


class Affine(NamedTuple):
    """`scale * base + offset`."""

    base: Tensor
    scale: float = 1.0
    offset: float = 0.0


class ConstantStep(NamedTuple):
    """`scale * x + offset` for constants that broadcast to `x`. `None` is no scale, or no offset."""

    x: Tensor
    scale: Array | None
    offset: Array | None


def near(value: float, wanted: float) -> bool:
    """Whether a constant is the wanted one, as nearly as a few float32 roundings leave it."""
    return math.isclose(value, wanted, rel_tol=1e-6)


def is_modest(factor: float) -> bool:
    """Whether a factor can change places. One beyond this could overflow or vanish where the model's does not."""
    return 1 / _LARGEST_FACTOR <= abs(factor) <= _LARGEST_FACTOR


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype == np.float32


def is_vector(sizes: Sequence[int]) -> bool:
    """Whether the values lie along one axis at most."""
    return 0 < math.prod(sizes) == max(sizes, default=1)


def before_dequantize(rewriter: Rewriter, tensor: Tensor) -> Tensor | None:
    """The quantised tensor that a float one is the real value of."""
    found = rewriter.source(tensor, Dequantize, sole=False)
    return found[0].inputs[0] if found else None


def real_value(rewriter: Rewriter, tensor: Tensor) -> Array | None:
    """The value of a constant, or of one that still waits to be dequantised."""
    if tensor.value is None and (stored := before_dequantize(rewriter, tensor)):
        return None if stored.value is None else numerics.to_real(stored.value, stored.info)
    return tensor.value


def is_constant(rewriter: Rewriter, tensor: Tensor) -> bool:
    return (before_dequantize(rewriter, tensor) or tensor).value is not None


def scalar(tensor: Tensor, partner: Tensor) -> float | None:
    """The one value of a float32 constant that leaves its partner's shape alone."""
    value = tensor.value
    if value is None or value.size != 1 or value.ndim > partner.info.rank or not is_float(tensor):
        return None
    return float(value.item())


def operands(rewriter: Rewriter, tensor: Tensor, op: str, *, sole: bool = True) -> tuple[Tensor, ...] | None:
    """The inputs of the unclamped `Elementwise` or `Unary` layer with this `op` that makes a float32 tensor."""
    found = rewriter.source(tensor, Descriptor, sole=sole)
    match found:
        case (layer, Unary(op=name) | Elementwise(op=name, clamp=numerics.NO_CLAMP)) if name == op:
            return layer.inputs if is_float(tensor) and is_float(layer.inputs[0]) else None
    return None


def either_way(pair: tuple[Tensor, ...] | None) -> list[tuple[Tensor, Tensor]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def constant_step(rewriter: Rewriter, layer: Layer, op: Elementwise) -> ConstantStep | None:
    """A float32 layer that scales or shifts by one finite number, or by one for each index of an axis.

    The largest scale is modest. The layer's clamp is left for the caller to see to.
    """
    if op.op not in ("add", "sub", "mul", "div") or not is_float(layer.outputs[0]):
        return None
    a, b = layer.inputs
    x, other = (b, a) if is_constant(rewriter, a) else (a, b)
    if not is_constant(rewriter, other) or x.shape != layer.outputs[0].shape:
        return None
    if not is_vector(other.info.sizes):
        return None
    value = real_value(rewriter, other)
    if value is None or not np.isfinite(value).all():
        return None
    if op.op == "add":
        return ConstantStep(x, None, value)
    if op.op == "sub":
        return ConstantStep(x, None, -value) if x is a else ConstantStep(x, np.array(-1.0), value)
    if op.op == "div" and (x is b or not value.all()):
        return None
    scale = value if op.op == "mul" else 1 / value.astype(np.float64)
    return ConstantStep(x, scale, None) if is_modest(np.abs(scale).max()) else None


def scalar_step(rewriter: Rewriter, layer: Layer, op: Elementwise) -> Affine | None:
    """A layer that scales or shifts by one number, its clamp aside."""
    a, b = layer.inputs
    if (scalar(b, a) is None and scalar(a, b) is None) or not (step := constant_step(rewriter, layer, op)):
        return None
    return Affine(step.x, _number(step.scale, 1.0), _number(step.offset, 0.0))


def affine(rewriter: Rewriter, tensor: Tensor, *, shifts: bool = True) -> Affine:
    """The tensor in terms of what it is, before any scaling by single numbers and (with `shifts`) one shift.

    Two shifts are never merged, as the sum may lose the smaller where the model first cancels the larger.
    """
    whole = Affine(tensor)
    for _ in range(_LONGEST_CHAIN):
        found = rewriter.source(whole.base, Elementwise)
        step = scalar_step(rewriter, *found) if found and found[1].clamp == NO_CLAMP else None
        if step is None or (step.offset and (whole.offset or not shifts)) or not is_modest(whole.scale * step.scale):
            break
        whole = Affine(step.base, whole.scale * step.scale, whole.scale * step.offset + whole.offset)
    return whole


def before_moves(rewriter: Rewriter, tensor: Tensor, *, sole: bool) -> tuple[Tensor, list[Descriptor]]:
    """What the tensor was before any reshapes and transposes, and those in their order."""
    moves: list[Descriptor] = []
    while (found := rewriter.source(tensor, Descriptor, sole=sole)) and isinstance(found[1], Reshape | Transpose):
        tensor = found[0].inputs[0]
        moves.insert(0, found[1])
    return tensor, moves


def moved(rewriter: Rewriter, tensor: Tensor, moves: Sequence[Descriptor]) -> Tensor:
    for move in moves:
        tensor = rewriter.apply(move, tensor)
    return tensor


def scaled(rewriter: Rewriter, x: Tensor, factor: float) -> Tensor:
    if math.isclose(factor, 1, rel_tol=2e-7):
        return x
    return rewriter.apply(Elementwise(op="mul"), x, rewriter.graph.constant(np.float32(factor)))


def clamped(rewriter: Rewriter, x: Tensor, clamp: Clamp) -> Tensor:
    return x if clamp == NO_CLAMP else rewriter.apply(Unary(op="clamp", alpha=clamp[0], beta=clamp[1]), x)


def _number(value: Array | None, default: float) -> float:
    return default if value is None else float(value.item())
