"""Recognising float32 normalisations that a model spells out in arithmetic."""

from __future__ import annotations

import math
from typing import NamedTuple

from armlite.graph import Layer
from armlite.layers import Elementwise, Normalize, Reduce, Reshape
from armlite.layers.checks import axis_indices
from armlite.layers.numerics import NO_CLAMP
from armlite.optimizer.matching import clamped, either_way, is_float, operands, scalar
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Shape, Tensor


class _Mean(NamedTuple):
    of: Tensor
    axes: tuple[int, ...]


@rule(Elementwise, regroups=True)
def recognise_normalization(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x / sqrt(mean(x * x) + epsilon)` is an RMS norm, and a layer norm if `x` is `y - mean(y)`."""
    pairs = either_way(layer.inputs)
    for x, factor in {"div": pairs[:1], "mul": pairs}.get(op.op, ()):
        factor, scale = _unscaled(rewriter, factor) if op.op == "mul" else (factor, None)
        if not (root := operands(rewriter, factor, "sqrt" if op.op == "div" else "rsqrt")):
            continue
        centred = operands(rewriter, x, "sub", sole=False)
        y = _layer_norm(rewriter, layer, *centred, power=root[0]) if centred else None
        if y := y or _rms_norm(rewriter, x, root[0]):
            return clamped(rewriter, _times(rewriter, y, scale), op.clamp)
    return None


@rule(Elementwise, regroups=True)
def recognise_keras_layer_norm(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * factor + (offset - mean * factor)`, where `factor` is `rsqrt(variance + epsilon) * scale`."""
    for product, rest in either_way(layer.inputs) if op.op == "add" else ():
        shift = operands(rewriter, rest, "sub")
        if not shift or shift[0].value is None:
            continue
        for x, factor in either_way(operands(rewriter, product, "mul")):
            means = [a for a, b in either_way(operands(rewriter, shift[1], "mul")) if b is factor]
            inverse, scale = _unscaled(rewriter, factor, sole=False)
            root = operands(rewriter, inverse, "rsqrt", sole=False)
            if not means or not root or x.shape != layer.outputs[0].shape:
                continue
            if y := _layer_norm(rewriter, layer, x, means[0], power=root[0]):
                y = _times(rewriter, y, scale)
                is_idle = op.clamp == NO_CLAMP and not shift[0].value.any()
                return y if is_idle else rewriter.apply(op, y, shift[0])
    return None


@rule(Reshape, regroups=True)
def recognise_group_norm(rewriter: Rewriter, layer: Layer, op: Reshape) -> StandIns:
    """Exporters flatten each group into a row. With its channels and pixels apart, transposes can pass through."""
    norm = rewriter.source(layer.inputs[0], Normalize)
    if norm is None or not (flatten := rewriter.source(norm[0].inputs[0], Reshape, sole=False)):
        return None
    (x,), (rows, *affine), (y,) = flatten[0].inputs, norm[0].inputs, layer.outputs
    if not (is_float(x) and is_float(y) and x.info.is_static and rows.info.is_static and x.shape == y.shape):
        return None
    if x.info.rank < 3 or rows.info.rank != 3 or axis_indices(norm[1].axes, 3) != (2,) or rows.shape[0] != x.shape[0]:
        return None
    (batch, channels, *sides), groups = x.info.sizes, rows.info.sizes[1]
    if type(channels) is not int or type(groups) is not int or not 0 < groups <= channels or channels % groups:
        return None
    if not all(each.value is not None and is_float(each) and each.shape in _by_group(groups) for each in affine):
        return None
    apart = rewriter.apply(Reshape(shape=(batch, groups, channels // groups, *sides)), x)
    normal = rewriter.apply(norm[1].replace(axes=tuple(range(2, apart.info.rank))), apart)
    y = rewriter.apply(Reshape(shape=x.info.sizes), normal)
    for step, neutral, operand in zip((Elementwise(op="mul"), Elementwise(op="add")), (1, 0), affine):
        if (operand.contents != neutral).any():
            by_channel = operand.contents.repeat(channels // groups).reshape(-1, *[1] * len(sides))
            y = rewriter.apply(step, y, rewriter.graph.constant(by_channel))
    return y


def _by_group(groups: int) -> list[Shape]:
    return [(groups, 1), (1, groups, 1)]


def _layer_norm(rewriter: Rewriter, last: Layer, x: Tensor, centre: Tensor, *, power: Tensor) -> Tensor | None:
    """If `centre` is the mean of `x`, `power` is its variance and an epsilon, and both serve `last` alone."""
    variance, epsilon = _without_epsilon(rewriter, power)
    mean = _mean(rewriter, centre)
    if mean is None or mean.of is not x:
        return None
    squares = _mean(rewriter, _uncorrected(rewriter, variance, mean, centre))
    if squares is None or squares.axes != mean.axes or not _is_squared_difference(rewriter, squares.of, x, centre):
        return None
    if rewriter.graph.producer(centre) not in rewriter.replaced_with(last, [x]):
        return None
    return rewriter.apply(Normalize(op="layer", axes=mean.axes, epsilon=epsilon), x)


def _rms_norm(rewriter: Rewriter, x: Tensor, power: Tensor) -> Tensor | None:
    reshaped, shape = rewriter.source(power, Reshape), power.shape
    power, epsilon = _without_epsilon(rewriter, reshaped[0].inputs[0] if reshaped else power)
    squares = _mean(rewriter, power, shape if reshaped else None)
    if squares is None or rewriter.uses(power) != 1 or operands(rewriter, squares.of, "square") != (x,):
        return None
    return rewriter.apply(Normalize(op="rms", axes=squares.axes, epsilon=epsilon), x)


def _uncorrected(rewriter: Rewriter, variance: Tensor, mean: _Mean, centre: Tensor) -> Tensor:
    """TensorFlow takes `mean(x - mean(x)) ** 2` off a variance, to make up for the rounding of that mean."""
    found = rewriter.source(variance, Elementwise)
    if found is None or found[1].op != "sub" or found[1].clamp not in (NO_CLAMP, (0, math.inf)):
        return variance
    plain, correction = found[0].inputs
    square = operands(rewriter, correction, "square")
    error = _mean(rewriter, square[0]) if square else None
    if error and error.axes == mean.axes and operands(rewriter, error.of, "sub", sole=False) == (mean.of, centre):
        return plain
    return variance


def _unscaled(rewriter: Rewriter, factor: Tensor, *, sole: bool = True) -> tuple[Tensor, Tensor | None]:
    """A factor, and the constant that it is multiplied by, if any."""
    for inner, scale in either_way(operands(rewriter, factor, "mul", sole=sole)):
        if scale.value is not None:
            return inner, scale
    return factor, None


def _times(rewriter: Rewriter, x: Tensor, scale: Tensor | None) -> Tensor:
    return rewriter.apply(Elementwise(op="mul"), x, scale) if scale else x


def _mean(rewriter: Rewriter, tensor: Tensor, reshaped: Shape | None = None) -> _Mean | None:
    """`reshaped` is the shape that it is given before it meets what it is the mean of."""
    found = rewriter.source(tensor, Reduce, sole=False)
    if found is None or found[1].op != "mean":
        return None
    x = found[0].inputs[0]
    axes = axis_indices(found[1].axes, x.info.rank)
    if reshaped is not None:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return _Mean(x, axes) if x.info.is_static and reshaped == kept else None
    # Broadcasting puts leading axes back.
    return _Mean(x, axes) if found[1].keep_dims or set(axes) == set(range(len(axes))) else None


def _without_epsilon(rewriter: Rewriter, tensor: Tensor) -> tuple[Tensor, float]:
    for power, other in either_way(operands(rewriter, tensor, "add")):
        if (epsilon := scalar(other, power)) is not None and 0 <= epsilon < math.inf:
            return power, epsilon
    return tensor, 0.0


def _is_squared_difference(rewriter: Rewriter, tensor: Tensor, a: Tensor, b: Tensor) -> bool:
    if square := operands(rewriter, tensor, "square"):
        return (a, b) in either_way(operands(rewriter, square[0], "sub", sole=False))
    return (a, b) in either_way(operands(rewriter, tensor, "squared_difference"))
