"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, unknown
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.operators.convolution import Sliding, channels_first, channels_last, lifted
from armlite.importers.onnx.operators.reduction import lp_norm
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.pooling import Pooling
from armlite.sizes import greatest, least
from armlite.tensor import Tensor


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
    layer = pooling("average", x, window, ceil_mode, count_padding=1)
    b.expect((*x.shape[:2], *unknown(x.info.rank - 2)))
    powers = b.binary("pow", b.unary("abs", channels_last(b, x)), p)
    if ceil_mode:  # with padding under all of the last window, every sum has the same divisor
        layer.infer([powers.info])
        slid = layer.window([powers.info])
        pads = tuple(
            (before, greatest(slid.reach(axis, slid.output[axis]) - slid.input[axis] - before, 0))
            for axis, (before, _) in enumerate(slid.pads)
        )
        layer = layer.replace(padding=pads, ceil_mode=False)
    sums = b.mul(b.apply(layer, powers), float(math.prod(layer.kernel)))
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
    area, slid = math.prod(sizes), layer.window([source.info])
    seen = _positions_seen(b, slid, by_columns=False)
    best = b.apply(layers.ArgReduce(op="max", axis=3), b.gather(b.reshape(x, (batch, channels, area)), seen, 2))
    seen = _positions_seen(b, slid, by_columns=True) if storage_order else seen
    windows, taps = seen.info.sizes
    within = b.gather(b.reshape(seen, [windows * taps]), b.add(best, b.steps(windows, taps, 0, 0, 1)))
    planes = b.reshape(b.steps(batch * channels, area, 0, 0, 1), (batch, channels, 1))
    return [peaks, b.reshape(b.add(within, planes), peaks.shape)]


def _positions_seen(b: Builder, window: layers.Window, by_columns: bool) -> Tensor:
    """`[outputs, taps]`: the input positions in each window. One that holds fewer repeats its last."""
    count, seen = len(window.input), b.constant(0)
    taps = [greatest(least(*pair), 1) for pair in zip(window.kernel, window.input)]
    for axis, (size, dilation) in enumerate(zip(window.input, window.dilations)):
        starts = b.steps(window.output[axis], window.strides[axis], -window.pads[axis][0], axis, 2 * count)
        first = b.binary("maximum", starts, b.binary("floor_mod", starts, dilation))
        edge = b.sub(size - 1, b.binary("floor_mod", b.sub(size - 1, starts), dilation))
        last = b.binary("minimum", b.add(starts, window.reach(axis) - 1), edge)
        along = b.binary("minimum", b.add(first, b.steps(taps[axis], dilation, 0, count + axis, 2 * count)), last)
        stride = math.prod(window.input[:axis] if by_columns else window.input[axis + 1 :])
        seen = b.add(seen, b.mul(b.binary("maximum", along, 0), stride))
    return b.reshape(seen, (math.prod(window.output), math.prod(taps)))


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, x: Tensor) -> Tensor:
    return b.reduce("max" if b.kind == "GlobalMaxPool" else "mean", x, _spatial_axes(x))


@operator("GlobalLpPool")
def global_lp_pool(b: Builder, x: Tensor, *, p: Count = 2) -> Tensor:
    return lp_norm(b, x, p, _spatial_axes(x))


def _spatial_axes(x: Tensor) -> range:
    require(x.info.rank >= 2, f"the input needs a batch axis and a channel axis, unlike {x.info}")
    return range(2, x.info.rank)
