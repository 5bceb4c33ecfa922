"""Recognising float32 normalisations that a model spells out in arithmetic."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from armlite.graph import Layer
from armlite.layers import Elementwise, Normalize, Reduce
from armlite.layers.checks import axis_indices
from armlite.layers.numerics import NO_CLAMP
from armlite.optimizer.matching import clamped, either_way, operands, scalar
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Tensor


class _Mean(NamedTuple):
    of: Tensor
    axes: tuple[int, ...]
    epsilon: float = 0.0


@rule(Elementwise)
def recognise_normalization(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x / sqrt(mean(x * x) + epsilon)` is an RMS norm, and a layer norm if `x` is `y - mean(y)`."""
    pairs = either_way(layer.inputs)
    for x, divisor in {"div": pairs[:1], "mul": pairs}.get(op.op, ()):
        root = operands(rewriter, divisor, "sqrt" if op.op == "div" else "rsqrt")
        if not root or not (power := _mean_plus_epsilon(rewriter, root[0])):
            continue
        squared = operands(rewriter, power.of, "square") == (x,)
        centred = operands(rewriter, x, "sub", sole=False) if rewriter.uses(x) == 1 + squared else None
        if centred and _is_mean(rewriter, centred[1], centred[0], power.axes, uses=2 - squared):
            if squared or _is_squared_difference(rewriter, power.of, *centred):
                return clamped(rewriter, rewriter.apply(_normalize("layer", power), centred[0]), op.clamp)
        elif squared:
            return clamped(rewriter, rewriter.apply(_normalize("rms", power), x), op.clamp)
    return None


@rule(Elementwise)
def recognise_keras_layer_norm(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * factor + (offset - mean * factor)`, where `factor` is `rsqrt(variance + epsilon) * scale`."""
    for product, rest in either_way(layer.inputs) if op.op == "add" else ():
        shift = operands(rewriter, rest, "sub")
        if not shift or shift[0].value is None:
            continue
        for x, factor in either_way(operands(rewriter, product, "mul")):
            means = [a for a, b in either_way(operands(rewriter, shift[1], "mul")) if b is factor]
            if means and x.shape == layer.outputs[0].shape and (y := _scaled_norm(rewriter, x, means[0], factor)):
                is_idle = op.clamp == NO_CLAMP and not shift[0].value.any()
                return y if is_idle else rewriter.apply(op, y, shift[0])
    return None


@rule(Elementwise)
def drop_variance_correction(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """TensorFlow takes `mean(x - mean(x)) ** 2` off a variance, which is only the rounding of that mean."""
    if op.op != "sub" or op.clamp not in (NO_CLAMP, (0, math.inf)):
        return None
    square = operands(rewriter, layer.inputs[1], "square")
    error = _mean(rewriter, square[0]) if square else None
    variance = _mean(rewriter, layer.inputs[0])
    if not error or not variance or variance.axes != error.axes or layer.inputs[0].shape != layer.outputs[0].shape:
        return None
    centred = operands(rewriter, error.of, "sub", sole=False)
    if not centred or not _is_mean(rewriter, centred[1], centred[0], error.axes, rewriter.uses(centred[1])):
        return None
    return layer.inputs[0] if _is_squared_difference(rewriter, variance.of, *centred) else None


@rule(Elementwise)
def scale_after_normalizing(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * (rsqrt(...) * scale)` is `(x * rsqrt(...)) * scale`, the first part of which may be a normalisation."""
    for x, factor in either_way(layer.inputs) if op.op == "mul" else ():
        for inverse, scale in either_way(operands(rewriter, factor, "mul")):
            if scale.value is not None and x.value is None and operands(rewriter, inverse, "rsqrt"):
                return rewriter.apply(op, rewriter.apply(Elementwise(op="mul"), x, inverse), scale)
    return None


def _scaled_norm(rewriter: Rewriter, x: Tensor, mean: Tensor, factor: Tensor) -> Tensor | None:
    """`(x - mean) * factor`, if that is a layer norm and perhaps a scale."""
    if rewriter.uses(factor) != 2:
        return None
    scalings = [(a, b) for a, b in either_way(operands(rewriter, factor, "mul", sole=False)) if b.value is not None]
    inverse = scalings[0][0] if scalings else factor
    root = operands(rewriter, inverse, "rsqrt", sole=bool(scalings))
    variance = _mean_plus_epsilon(rewriter, root[0]) if root else None
    if variance is None or not _is_mean(rewriter, mean, x, variance.axes, uses=2):
        return None
    if not _is_squared_difference(rewriter, variance.of, x, mean):
        return None
    y = rewriter.apply(_normalize("layer", variance), x)
    return rewriter.apply(Elementwise(op="mul"), y, scalings[0][1]) if scalings else y


def _normalize(op: Literal["layer", "rms"], power: _Mean) -> Normalize:
    return Normalize(op=op, axes=power.axes, epsilon=power.epsilon)


def _mean(rewriter: Rewriter, tensor: Tensor, uses: int = 1) -> _Mean | None:
    found = rewriter.source(tensor, Reduce, sole=False)
    if found is None or found[1].op != "mean" or rewriter.uses(tensor) != uses:
        return None
    x = found[0].inputs[0]
    axes = axis_indices(found[1].axes, x.info.rank)
    # Broadcasting puts leading axes back.
    return _Mean(x, axes) if found[1].keep_dims or set(axes) == set(range(len(axes))) else None


def _is_mean(rewriter: Rewriter, tensor: Tensor, of: Tensor, axes: tuple[int, ...], uses: int) -> bool:
    return _mean(rewriter, tensor, uses) == _Mean(of, axes)


def _mean_plus_epsilon(rewriter: Rewriter, tensor: Tensor) -> _Mean | None:
    for power, other in either_way(operands(rewriter, tensor, "add")):
        if (epsilon := scalar(other, power)) is not None and epsilon >= 0 and (mean := _mean(rewriter, power)):
            return mean._replace(epsilon=epsilon)
    return _mean(rewriter, tensor)


def _is_squared_difference(rewriter: Rewriter, tensor: Tensor, a: Tensor, b: Tensor) -> bool:
    square = operands(rewriter, tensor, "square")
    pair = operands(rewriter, square[0], "sub") if square else operands(rewriter, tensor, "squared_difference")
    return (a, b) in either_way(pair)
