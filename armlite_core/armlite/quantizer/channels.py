"""Rounding weights to bytes with a scale for each output channel."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.quantizer.moments import Moments
from armlite.tensor import Array, Quantization

_LARGEST_BYTE = 127
_LARGEST_BIAS = 1 << 29
_SMALLEST_SCALE = 1e-18


class Channels(NamedTuple):
    values: Array
    quantization: Quantization


def by_channel(op: Descriptor, weights: Array, moments: Moments | None = None, least: Array | float = 0) -> Channels:
    """`least` bounds the scales from below."""
    axis = op.channel_axis if isinstance(op, layers.Weighted) else 0
    rows = np.moveaxis(weights, axis, 0)
    flat = rows.reshape(len(rows), -1)
    scales = np.maximum(np.maximum(flat.max(axis=1), -flat.min(axis=1)) / _LARGEST_BYTE, least)
    scales = np.where(scales > 0, np.maximum(scales, _SMALLEST_SCALE), 1 / _LARGEST_BYTE).astype(np.float32)
    steps = flat / scales[:, None]
    if moments:
        steps = moments.rounded(steps, np.ones(()), -_LARGEST_BYTE, _LARGEST_BYTE)
    elif isinstance(op, layers.Weighted) and rows.ndim > 2:
        taps = math.prod(weights.shape[1:-1])
        steps = _balanced(steps.reshape(len(rows), taps if taps > 1 else steps.shape[1], -1))
    values = np.rint(steps).astype(np.int8).reshape(rows.shape)
    values = np.ascontiguousarray(np.moveaxis(values, 0, axis))
    values.flags.writeable = False
    return Channels(values, Quantization(scales, 0, axis))


def least_scales(bias: Array, input_scale: float) -> Array:
    """A channel that is all but pruned needs coarser weights, or its bias would not fit the int32 sum."""
    return np.asarray(np.abs(bias, dtype=np.float64) / (input_scale * _LARGEST_BIAS))


def integer_bias(layer: Layer, rounded: Channels, input_scale: float, input_mean: Array | None) -> Array:
    """The layer's bias in steps of its sum, less the mean error that the rounding of its weights causes."""
    op, (_, weights, *bias) = layer.descriptor, layer.inputs
    scales = np.array(rounded.quantization.scale)
    real = bias[0].contents.astype(np.float64) if bias else np.zeros(len(scales))
    if input_mean is not None:
        real += _response(op, weights.contents, input_mean) - _response(op, rounded.values, input_mean) * scales
    return np.asarray(np.rint(real / (input_scale * scales)), np.int32)


def _balanced(steps: Array) -> Array:
    """Round so that the errors along axis 1 add up to half a step at most. Neighbouring pixels are much alike."""
    rounded = np.rint(steps)
    errors = steps - rounded
    short = np.rint(errors.sum(axis=1, keepdims=True))
    direction = np.sign(short)
    ranks = np.argsort(np.argsort(-errors * direction, axis=1), axis=1)
    return np.asarray((rounded + direction * (ranks < abs(short))).clip(-_LARGEST_BYTE, _LARGEST_BYTE))


def _response(op: Descriptor, weights: Array, mean: Array) -> Array:
    """The mean of each output channel, given that of each input channel. Borders are left out of account."""
    if isinstance(op, layers.DepthwiseConv2d):
        return np.asarray(weights.sum((0, 1, 2), np.float64) * mean.repeat(weights.shape[3] // len(mean)))
    each = weights.shape[-1]
    taps = weights.sum(tuple(range(1, weights.ndim - 1)), np.float64).reshape(len(mean) // each, -1, each)
    response = np.einsum("goi,gi->go", taps, mean.reshape(-1, each)).ravel()
    if isinstance(op, layers.TransposeConv2d | layers.TransposeConv3d):
        return np.asarray(response / math.prod(op.steps()[0]))  # an output meets only some of the taps
    return np.asarray(response)
