"""Turning float layers between `Dequantize` and `Quantize` into 8-bit layers.

Moving a conversion past a layer that only moves data is exact. An integer layer skips the float32 roundings of the
layer that it replaces, so a value that lies next to a tie can land one step away.
"""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Dequantize, Quantize, numerics
from armlite.layers.checks import axis_index
from armlite.layers.pooling import Pooling
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import before_dequantize, real_value
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.optimizer.rounding import ROUNDINGS
from armlite.optimizer.simplify.movement import is_per_channel
from armlite.sizes import Dim, hint
from armlite.tensor import Array, Tensor

_ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum")
_DEEPEST_SUM = 2**31 // 255**2
"""How many products of two bytes an int32 is sure to hold."""
_BIAS_TOLERANCE = 1 / 16
"""How far a bias may move, in steps of the output, when it is brought into the units and range of the sum."""


def _bytes_of(rewriter: Rewriter, tensor: Tensor) -> Tensor | None:
    """As `_stored`, for 8 bits with one scale."""
    stored = before_dequantize(rewriter, tensor)
    return stored if stored and numerics.is_8bit(stored.info) and not is_per_channel(stored) else None


@rule(layers.Reshape, layers.Transpose, layers.Slice, layers.Split, layers.Gather)
def move_before_dequantize(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    """There are fewer bytes to move, weights stay quantised, and an embedding table is never dequantised whole."""
    if not (stored := before_dequantize(rewriter, layer.inputs[0])):
        return None
    if not is_per_channel(stored) or isinstance(op, layers.Transpose):
        return [rewriter.apply(Dequantize(), part) for part in rewriter.graph.apply_all(op, stored, *layer.inputs[1:])]
    if stored.value is not None and isinstance(op, layers.Reshape):
        return _reshape_per_channel(rewriter, stored, op, layer.outputs[0].info.sizes)
    if stored.value is not None and isinstance(op, layers.Gather) and not op.batch_dims:
        return _gather_per_channel(rewriter, stored, op, layer.inputs[1])
    return None


def _reshape_per_channel(rewriter: Rewriter, stored: Tensor, op: Descriptor, sizes: tuple[int, ...]) -> Tensor | None:
    quantization, before = stored.info.quantization, stored.info.sizes
    assert quantization and quantization.axis is not None
    place = (math.prod(before[: quantization.axis]), before[quantization.axis])
    for axis, size in enumerate(sizes):
        if (math.prod(sizes[:axis]), size) == place:
            values = rewriter.apply(op, rewriter.apply(layers.Bitcast(dtype=stored.dtype), stored))
            labelled = layers.Bitcast(dtype=stored.dtype, quantization=quantization.replace(axis=axis))
            return rewriter.apply(Dequantize(), rewriter.apply(labelled, values))
    return None


def _gather_per_channel(rewriter: Rewriter, stored: Tensor, op: layers.Gather, indices: Tensor) -> Tensor | None:
    """Gather the stored values, and the zero points and scales that go with them."""
    if stored.dtype.itemsize > 2 or stored.info.rank + indices.info.rank > 8:
        return None
    rank = stored.info.rank
    axis = axis_index(op.axis, rank)
    plain = rewriter.apply(op, rewriter.apply(layers.Bitcast(dtype=stored.dtype), stored), indices)
    result = rewriter.apply(layers.Cast(dtype=np.dtype(np.float32)), plain)
    scales, zero_points = numerics.parameters(stored.info)
    for step, values in ((layers.Elementwise(op="sub"), zero_points), (layers.Elementwise(op="mul"), scales)):
        if not values.any():
            continue
        shape = (1,) * (rank - values.ndim) + values.shape
        operand = rewriter.graph.constant(values.astype(np.float32).reshape(shape))
        if shape[axis] > 1:
            operand = rewriter.apply(op, operand, indices)
        else:
            operand = rewriter.reshape(operand, (*shape[:axis], *(1,) * indices.info.rank, *shape[axis + 1 :]))
        result = rewriter.apply(step, result, operand)
    return result


@rule(layers.Bitcast)
def label_before_moving(rewriter: Rewriter, layer: Layer, op: layers.Bitcast) -> StandIns:
    """Plain bytes that are moved and then given a quantisation may as well have it first, where it often cancels."""
    (x,), (y,) = layer.inputs, layer.outputs
    found = rewriter.source(x, Descriptor)
    if found is None or x.dtype != y.dtype or x.info.quantization or not numerics.is_8bit(y.info) or is_per_channel(y):
        return None
    before, move = found
    match move:
        case layers.Concat():
            return rewriter.apply(move, *(rewriter.apply(op, tensor) for tensor in before.inputs))
        case layers.Reshape() | layers.Transpose() | layers.Slice() | layers.Gather() | layers.Resize():
            pass
        case layers.Pad():
            move = move.replace(value=int(move.fill(x.info)))
        case Pooling(op="max", clamp=numerics.NO_CLAMP):
            pass
        case _:
            return None
    return rewriter.apply(move, rewriter.apply(op, before.inputs[0]), *before.inputs[1:])


@rule(Quantize)
def quantize_before_moving(rewriter: Rewriter, layer: Layer, op: Quantize) -> StandIns:
    (x,), (y,) = layer.inputs, layer.outputs
    before = rewriter.graph.producer(x)
    if before is None or rewriter.uses(x) != 1 or x.dtype != np.float32 or is_per_channel(y):
        return None
    match move := before.descriptor:
        case layers.Reshape() | layers.Transpose() | layers.Tile() | layers.Resize(op="nearest"):
            pass
        case layers.Concat() if any(before_dequantize(rewriter, tensor) for tensor in before.inputs):
            pass
        case layers.Pad():
            with np.errstate(all="ignore"):
                move = move.replace(value=int(numerics.from_real(move.fill(x.info), y.info)))
        case layers.Resize() if (stored := _bytes_of(rewriter, before.inputs[0])) and stored.info.is_static:
            same = (stored.dtype, stored.info.quantization) == (y.dtype, op.quantization)
            return rewriter.apply(move, stored) if same and move.is_fixed_point(stored.info) else None
        case _:
            return None
    return rewriter.apply(move, *(rewriter.apply(op, tensor) for tensor in before.inputs))


@rule(Quantize)
def requantize_directly(rewriter: Rewriter, layer: Layer, op: Quantize) -> StandIns:
    stored = before_dequantize(rewriter, layer.inputs[0])
    if stored is None or stored.dtype.itemsize > 2 or is_per_channel(stored) or is_per_channel(layer.outputs[0]):
        return None
    source, output = stored.info, layer.outputs[0].info
    if source == output:
        return stored
    # One factor in place of two may break a tie the other way, and there are few enough values to try them all.
    values = np.arange(np.iinfo(source.dtype).min, np.iinfo(source.dtype).max + 1).astype(source.dtype)
    wanted = numerics.from_real(numerics.to_real(values, source), output)
    return rewriter.apply(op, stored) if np.array_equal(numerics.rescale(values, source, output), wanted) else None


@rule(Quantize)
def make_integer_layer(rewriter: Rewriter, layer: Layer, op: Quantize) -> StandIns:
    (x,), (y,) = layer.inputs, layer.outputs
    before = rewriter.graph.producer(x)
    if before is None or rewriter.uses(x) != 1 or not numerics.is_8bit(y.info) or is_per_channel(y):
        return None
    match source := before.descriptor:
        case Weighted():
            return _weighted(rewriter, before, source, y)
        case layers.Unary(op="clamp") if inner := rewriter.source(before.inputs[0], Descriptor):
            if before_dequantize(rewriter, before.inputs[0]) is None:
                return _clamp_afterwards(rewriter, source, op, inner[0])
        case layers.Unary() if source.op in ROUNDINGS:
            return None  # a table is made from real values that are not rounded to float32
        case layers.MatMul() if not _sum_fits(rewriter, before, source):
            return None
        case layers.Unary() | Pooling() | layers.MatMul() | layers.Softmax(log=False):
            pass
        case layers.Elementwise() if source.op in _ARITHMETIC:
            pass
        case layers.Reduce() if source.op != "prod":
            pass
        case _:
            return None
    inputs = [stored for tensor in before.inputs if (stored := _bytes_of(rewriter, tensor))]
    return rewriter.apply(source, *inputs, like=y) if len(inputs) == len(before.inputs) else None


def _sum_fits(rewriter: Rewriter, layer: Layer, op: layers.MatMul) -> bool:
    """An open depth gets a guard, as only the integer layer gives the bytes that the model does at a fixed size."""
    depth = layer.inputs[0].shape[-2 if op.transpose_a else -1]
    if not depth or not all(_bytes_of(rewriter, tensor) for tensor in layer.inputs):
        return False
    fits = hint(depth) <= _DEEPEST_SUM
    if isinstance(depth, Dim):
        rewriter.graph.guards.add(_DEEPEST_SUM - depth if fits else depth - _DEEPEST_SUM - 1)
    return fits


def _clamp_afterwards(rewriter: Rewriter, clamp: layers.Unary, op: Quantize, inner: Layer) -> Tensor | None:
    """For a layer with no `clamp` of its own. Clamping and rounding can be done in either order."""
    if not all(_bytes_of(rewriter, tensor) for tensor in inner.inputs) or len(inner.outputs) != 1:
        return None
    return rewriter.apply(clamp, rewriter.apply(op, inner.outputs[0]))


def _weighted(rewriter: Rewriter, layer: Layer, op: Weighted, y: Tensor) -> Tensor | None:
    x = _bytes_of(rewriter, layer.inputs[0])
    weights = before_dequantize(rewriter, layer.inputs[1])
    if x is None or weights is None or not numerics.is_8bit(weights.info) or not weights.info.is_fixed:
        return None
    assert weights.info.quantization
    if weights.info.quantization.axis not in (None, op.channel_axis):
        return None
    units = x.info.scale * np.array(weights.info.quantization.scale)
    real = real_value(rewriter, layer.inputs[2]) if len(layer.inputs) == 3 else np.zeros(1)
    if real is None or not weights.info.size:
        return None
    steps = np.rint(real / units)
    room = _room_for_bias(x, weights, op.channel_axis, np.abs(steps).max())
    steps = np.clip(steps, -room, room)
    if not (np.all(room >= 0) and np.all(np.abs(steps * units - real) <= y.info.scale * _BIAS_TOLERANCE)):
        return None
    biases = [rewriter.graph.constant(steps.astype(np.int32), name=bias.name) for bias in layer.inputs[2:]]
    return rewriter.apply(op, x, weights, *biases, like=y)


def _room_for_bias(x: Tensor, weights: Tensor, channel_axis: int, wanted: float) -> Array:
    """The largest bias with which an int32 sum cannot overflow. Weights are read only if their type leaves doubt."""
    depth = weights.info.size // weights.info.sizes[channel_axis]
    room = np.array(2**31 - 1 - _largest_step(x) * _largest_step(weights) * depth)
    if room >= wanted or weights.value is None:
        return room
    others = tuple(axis for axis in range(weights.info.rank) if axis != channel_axis)
    return np.asarray(2**31 - 1 - _largest_step(x) * np.abs(numerics.centred(weights.value, weights.info)).sum(others))


def _largest_step(tensor: Tensor) -> int:
    bounds = np.iinfo(tensor.dtype)
    zero_points = numerics.parameters(tensor.info)[1]
    return int(max(bounds.max - zero_points.min(), zero_points.max() - bounds.min))
