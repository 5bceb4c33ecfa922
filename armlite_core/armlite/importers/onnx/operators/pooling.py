"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, unknown
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.operators.convolution import Sliding, channels_first, channels_last, lifted
from armlite.importers.onnx.operators.reduction import lp_norm
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.pooling import Pooling
from armlite.tensor import Array, Tensor


def pooling(op: Any, x: Tensor, window: Sliding, ceil_mode: int, count_padding: int = 0) -> Pooling:
    fields = window.fields(x)
    kind = layers.Pool3d if x.info.rank == 5 else layers.Pool2d
    kernel = lifted(window.kernel_shape, 1)
    return kind(op=op, kernel=kernel, ceil_mode=bool(ceil_mode), count_padding=bool(count_padding), **fields)


@operator("AveragePool")
def average_pool(b: Builder, x: Tensor, *, ceil_mode: Flag = 0, count_include_pad: Flag = 0, window: Sliding) -> Tensor:
    if ceil_mode and count_include_pad and max(window.dilations, default=1) > 1:
        raise Unsupported("dilations, ceil_mode and count_include_pad together, on whose divisor runtimes disagree")
    layer = pooling("average", x, window, ceil_mode, count_include_pad)
    return channels_first(b, b.apply(layer, channels_last(b, x)), x.info.rank)


@operator("LpPool")
def lp_pool(b: Builder, x: Tensor, *, ceil_mode: Flag = 0, p: Count = 2, window: Sliding) -> Tensor:
    layer = pooling("average", x, window, ceil_mode)
    b.expect((*x.shape[:2], *unknown(x.info.rank - 2)))
    powers = b.binary("pow", b.unary("abs", channels_last(b, x)), p)
    means = b.apply(layer, powers)
    limits.check("tensor_bytes", math.prod(means.info.sizes[1:-1]) * 8, "the output")
    sums = b.mul(means, layer.counts([powers.info])[..., None])
    return channels_first(b, b.binary("pow", sums, 1 / p), x.info.rank)


@operator("MaxPool", gives=(0, "int64"))
def max_pool(
    b: Builder, x: Tensor, *, ceil_mode: Flag = 0, storage_order: Flag = 0, window: Sliding
) -> Sequence[Tensor]:
    layer = pooling("max", x, window, ceil_mode)
    source = channels_last(b, x)
    peaks = channels_first(b, b.apply(layer, source), x.info.rank)
    if b.outputs == 1:
        return [peaks]
    b.expect(peaks.shape, peaks.shape)
    batch, channels, *sizes = x.info.sizes
    area = math.prod(sizes)
    seen = _positions_seen(layer.window([source.info]))
    candidates = b.gather(b.reshape(x, (batch, channels, area)), seen, 2)
    best = b.apply(layers.ArgReduce(op="max", axis=3), candidates)
    if storage_order:
        seen = np.arange(area).reshape(sizes[::-1]).T.ravel()[seen]
    within = b.gather(b.constant(seen.ravel()), b.add(best, np.arange(len(seen)) * seen.shape[1]))
    limits.check("tensor_bytes", (batch or 1) * (channels or 1) * 8, "the indices")
    planes = np.arange(batch * channels).reshape(batch, channels, 1) * area
    return [peaks, b.reshape(b.add(within, planes), peaks.shape)]


def _positions_seen(window: layers.Window) -> Array:
    """`[outputs, taps]`: the input position under each tap. A tap on the padding repeats the first real one."""
    count = max(math.prod(window.output) * math.prod(window.kernel), math.prod(window.input))
    limits.check("tensor_bytes", count * 8, "the table of pooling windows")
    positions = np.arange(math.prod(window.input)).reshape(1, *window.input, 1)
    seen = np.stack([tap.ravel() for _, tap in window.taps(positions, -1)], axis=1)
    first = np.take_along_axis(seen, (seen >= 0).argmax(axis=1, keepdims=True), axis=1)
    return np.where(seen < 0, first, seen)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, x: Tensor) -> Tensor:
    return b.reduce("max" if b.kind == "GlobalMaxPool" else "mean", x, _spatial_axes(x))


@operator("GlobalLpPool")
def global_lp_pool(b: Builder, x: Tensor, *, p: Count = 2) -> Tensor:
    return lp_norm(b, x, p, _spatial_axes(x))


def _spatial_axes(x: Tensor) -> range:
    require(x.info.rank >= 2, f"the input needs a batch axis and a channel axis, unlike {x.info}")
    return range(2, x.info.rank)
