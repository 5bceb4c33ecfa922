"""Recognising a product of 8-bit weights and an input that is quantised over its own range as it arrives."""

from __future__ import annotations

import numpy as np

from armlite.graph import Layer
from armlite.layers import Bitcast, Cast, DynamicQuantize, Elementwise, numerics
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.weighted import Weighted
from armlite.optimizer.matching import before_moves, clamped, either_way, is_float, moved, operands
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Array, Quantization, Tensor


@rule(Elementwise)
def recognise_dynamic_range(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`float(product(values - zero_point, weights)) * (scale * weight_scale)`, all three from one `DynamicQuantize`."""
    for sums, factor in either_way(layer.inputs) if op.op == "mul" and is_float(layer.outputs[0]) else ():
        cast = rewriter.source(sums, Cast)
        if cast is None or sums.shape != layer.outputs[0].shape:
            continue
        total, later_moves = before_moves(rewriter, cast[0].inputs[0], sole=True)
        found = rewriter.source(total, Weighted)
        if found is None or len(found[0].inputs) != 2 or found[1].clamp != NO_CLAMP or total.info.quantization:
            continue
        centred, earlier_moves = before_moves(rewriter, found[0].inputs[0], sole=False)
        quantizer = _quantizer(rewriter, centred)
        weights = found[0].inputs[1]
        if quantizer is None or weights.value is None or not numerics.is_8bit(weights.info):
            continue
        if (scales := _weight_scales(rewriter, factor, quantizer.outputs[1])) is None:
            continue
        # Scales that do not clearly run along the output channels stay as a multiplication.
        absorbed = scales.size == 1 or (not later_moves and scales.size == scales.shape[-1] == total.shape[-1])
        weights = _with_scales(rewriter, weights, scales if absorbed else np.ones(1), found[1].channel_axis)
        x = moved(rewriter, quantizer.inputs[0], earlier_moves)
        y = moved(rewriter, rewriter.apply(found[1].replace(dynamic="tensor"), x, weights), later_moves)
        if absorbed:
            return clamped(rewriter, y, op.clamp)
        return rewriter.apply(op, y, rewriter.graph.constant(scales))
    return None


@rule(Elementwise)
def separate_integer_bias(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """Some quantisers add the bias to the integer sums. Scaled by itself, it lets the product be recognised."""
    for total, factor in either_way(layer.inputs) if op.op == "mul" and is_float(layer.outputs[0]) else ():
        cast = rewriter.source(total, Cast)
        add = rewriter.source(cast[0].inputs[0], Elementwise) if cast else None
        if cast is None or add is None or add[1] != Elementwise(op="add") or add[0].outputs[0].info.quantization:
            continue
        for sums, bias in either_way(add[0].inputs):
            product = rewriter.source(before_moves(rewriter, sums, sole=True)[0], Weighted)
            if product and _quantizer(rewriter, before_moves(rewriter, product[0].inputs[0], sole=False)[0]):
                terms = [
                    rewriter.apply(Elementwise(op="mul"), rewriter.apply(cast[1], t), factor) for t in (sums, bias)
                ]
                return rewriter.apply(Elementwise(op="add", clamp=op.clamp), *terms)
    return None


@rule(DynamicQuantize)
def find_range_before_moving(rewriter: Rewriter, layer: Layer, op: DynamicQuantize) -> StandIns:
    """Where only the scale is still used, the order of the values does not matter."""
    x, moves = before_moves(rewriter, layer.inputs[0], sole=False)
    if rewriter.uses(layer.outputs[0]) or not moves:
        return None
    values, *parameters = rewriter.graph.apply_all(op, x)
    return [moved(rewriter, values, moves), *parameters]


def _quantizer(rewriter: Rewriter, centred: Tensor) -> Layer | None:
    """The `DynamicQuantize` whose values less its zero point this tensor holds."""
    found = rewriter.source(centred, Elementwise, sole=False)
    if found is None or found[1] != Elementwise(op="sub") or centred.dtype != np.int16 or centred.info.quantization:
        return None
    casts = [rewriter.source(tensor, Cast, sole=False) for tensor in found[0].inputs]
    narrow = tuple(cast[0].inputs[0] for cast in casts if cast)
    quantizer = rewriter.source(narrow[0], DynamicQuantize, sole=False) if narrow else None
    return quantizer[0] if quantizer and quantizer[0].outputs[::2] == narrow else None


def _weight_scales(rewriter: Rewriter, factor: Tensor, input_scale: Tensor) -> Array | None:
    if factor is input_scale:
        return np.ones(1, np.float32)
    for one, other in either_way(operands(rewriter, factor, "mul", sole=False)):
        if one is input_scale and other.value is not None and (np.isfinite(other.value) & (other.value > 0)).all():
            return other.value
    return None


def _with_scales(rewriter: Rewriter, weights: Tensor, factors: Array, axis: int) -> Tensor:
    own, zero_points = (values.ravel() for values in numerics.parameters(weights.info))
    quantization = Quantization(own * factors.ravel(), zero_points, axis)
    return rewriter.apply(Bitcast(dtype=weights.dtype, quantization=quantization), weights)
