"""Operators that read or write pictures at computed positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, integers, unknown
from armlite.importers.onnx.operators.convolution import Sliding, lifted
from armlite.importers.onnx.registry import Count, Flag, Ints, operator
from armlite.layers.checks import require_rank
from armlite.tensor import Tensor

Taps = list[tuple[Tensor, Tensor]]
"""Along one axis: whole positions, as floats, each with its weight."""
Border = Literal["zeros", "border", "reflection"]


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    b: Builder,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Border = "zeros",
) -> Tensor:
    require_rank(grid.info, x.info.rank, "the grid")
    b.expect((*x.shape[:2], *grid.shape[1:-1]))
    sizes, taps = x.info.sizes[2:], []
    require(grid.info.sizes[-1] == len(sizes) <= 3, f"the grid needs {len(sizes)} coordinates, and at most 3")
    for size, coordinate in zip(sizes, b.split(grid, len(sizes), -1)[::-1]):
        edges = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        position = b.mul(b.add(b.cast(coordinate, np.promote_types(grid.dtype, np.float32)), 1), edges[1] - edges[0])
        position = b.add(b.mul(position, 0.5), edges[0])
        if not mode.endswith("cubic"):
            position = _brought_inside(b, position, size, edges, padding_mode)
        taps.append(
            [(_brought_inside(b, at, size, edges, padding_mode), share) for at, share in _taps(b, position, mode)]
        )
    return b.move_axis(_sample(b, b.move_axis(x, 1, -1), taps), -1, 1)


def _brought_inside(b: Builder, position: Tensor, size: int, edges: tuple[float, float], border: Border) -> Tensor:
    low, span = edges[0], edges[1] - edges[0]
    if border == "reflection" and span:
        folded = b.unary("abs", b.sub(b.binary("floor_mod", b.sub(position, low), 2 * span), span))
        position = b.sub(low + span, folded)
    return position if border == "zeros" else b.unary("clamp", position, 0, size - 1)


def _taps(b: Builder, position: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return [(b.unary("round", position), b.constant(1, position.dtype))]
    below = b.unary("floor", position)
    past = b.sub(position, below)
    rest = b.sub(1, past)
    if mode.endswith("linear"):
        return [(below, rest), (b.add(below, 1), past)]

    def polynomial(distance: Tensor, *coefficients: float) -> Tensor:
        start = b.constant(coefficients[0], distance.dtype)
        return functools.reduce(lambda total, next_: b.add(b.mul(total, distance), next_), coefficients[1:], start)

    # Keys' cubic with a = -0.75, within one pixel and between one and two.
    near, far = (1.25, -2.25, 0, 1), (-0.75, 1.5, -0.75, 0)
    shares = polynomial(past, *far), polynomial(past, *near), polynomial(rest, *near), polynomial(rest, *far)
    return [(b.add(below, shift), share) for shift, share in zip((-1, 0, 1, 2), shares)]


def _sample(b: Builder, x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Weighted sums of a channels-last picture, which is zero outside. Positions are `[batch, ..., 1]`."""
    batch, *sizes, channels = x.info.sizes
    # A frame of zeros takes every position that lies outside.
    framed = b.apply(layers.Pad(pads=((0, 0), *[(1, 1)] * len(sizes), (0, 0))), x)
    pixels = b.reshape(framed, (batch, math.prod(size + 2 for size in sizes), channels))
    offsets = []
    for axis, size in enumerate(sizes):
        stride = math.prod(later + 2 for later in sizes[axis + 1 :])
        whole = [b.add(b.cast(b.unary("clamp", at, -1, size), np.int64), 1) for at, _ in taps[axis]]
        offsets.append([(b.mul(at, stride), share) for at, (_, share) in zip(whole, taps[axis])])
    terms = []
    for corner in itertools.product(*offsets):
        index = b.squeeze(functools.reduce(b.add, (offset for offset, _ in corner)), -1)
        weight = functools.reduce(b.mul, (share for _, share in corner))
        terms.append(b.mul(b.cast(b.apply(layers.Gather(axis=1, batch_dims=1), pixels, index), weight.dtype), weight))
    return b.cast(functools.reduce(b.add, terms), x.dtype)


@operator("DeformConv")
def deformable_conv(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: Count = 1,
    offset_group: Count = 1,
    window: Sliding,
) -> Tensor:
    require_rank(x.info, 4)
    window.check_kernel(x, weights)
    b.expect((x.shape[0], weights.shape[0], None, None))
    batch, channels, *sizes = x.info.sizes
    kernel = weights.info.sizes[2:]
    geometry = layers.Conv2d(**window.fields(x)).window_over(sizes, kernel)
    layout = (batch * offset_group, *kernel, *geometry.output, 1)
    taps = []
    for axis, shifts in enumerate(b.split(b.reshape(offsets, (*layout[:3], 2, *layout[3:])), 2, 3)):
        starts = np.arange(geometry.output[axis]) * geometry.strides[axis] - geometry.pads[axis][0]
        within = np.arange(kernel[axis]) * geometry.dilations[axis]
        regular = starts.reshape(-1, *[1] * (2 - axis)) + within.reshape(-1, *[1] * (4 - axis))
        taps.append(_taps(b, b.add(b.reshape(shifts, layout), regular), "linear"))
    seen = _sample(b, b.move_axis(b.reshape(x, (layout[0], -1, *sizes)), 1, -1), taps)
    seen = b.mul(seen, b.reshape(mask, layout)) if mask else seen
    # With each channel's taps side by side, what is left is a 1x1 convolution.
    columns = b.reshape(b.move_axis(seen, -1, 1), (batch, channels * math.prod(kernel), *geometry.output))
    return b.onnx("Conv", columns, b.reshape(weights, (weights.shape[0], -1, 1, 1)), bias, group=group)


@operator("RoiAlign")
def roi_align(
    b: Builder,
    x: Tensor,
    boxes: Tensor,
    pictures: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: Count = 1,
    output_width: Count = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    layer = layers.RoiAlign(
        op="average" if mode == "avg" else "max",
        size=(output_height, output_width),
        samples=max(sampling_ratio, 0),
        scale=spatial_scale,
        half_pixel=coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else b.opset >= 16,
    )
    return b.move_axis(b.apply(layer, b.move_axis(x, 1, -1), boxes, pictures), -1, 1)


@operator("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    b.expect(unknown(x.info.rank))
    count, sizes = x.info.rank - 2, x.info.sizes
    pads, strides = pads or (0,) * 2 * count, strides or (1,) * count
    axes = zip(sizes[2:], strides, kernel_shape, pads[:count], pads[count:], strict=True)
    shape = [
        *sizes[:2],
        *((size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in axes),
    ]
    shape = integers(output_shape) if output_shape else shape
    zeros = b.broadcast(b.constant(0, x.dtype), [math.prod(shape)])
    return b.reshape(b.apply(layers.ScatterElements(), zeros, b.reshape(indices, [-1]), b.reshape(x, [-1])), shape)


@operator("Col2Im")
def columns_to_image(
    b: Builder,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    require_rank(x.info, 3)
    b.expect(unknown(image_shape.info.size + 2))
    sizes = integers(image_shape)
    kernel = integers(block_shape)
    batch = x.info.sizes[0]
    area = math.prod(sizes)
    channels = x.info.sizes[1] // math.prod(kernel)
    limits.check("tensor_bytes", area * 8, "the image")
    zeros = b.broadcast(b.constant(0, x.dtype), (batch, channels, *sizes))
    fields = Sliding(dilations=dilations, pads=pads, strides=strides).fields(zeros)
    window = (layers.Conv3d if len(sizes) == 3 else layers.Conv2d)(**fields).window_over(
        lifted(sizes, 1), lifted(kernel, 1)
    )
    require(math.prod(window.output) == x.shape[2], f"{x.shape[2]} blocks do not fit an image of {sizes}")
    # What falls on the padding goes to one spare position.
    targets = np.concatenate(
        [tap.ravel() for _, tap in window.taps(np.arange(area).reshape(1, *window.input, 1), area)]
    )
    values = b.reshape(x, (batch, channels, len(targets)))
    blank = b.broadcast(b.constant(0, x.dtype), (batch, channels, area + 1))
    indices = b.broadcast(b.constant(targets), values.info.sizes)
    sums = b.apply(layers.ScatterElements(op="add", axis=2), blank, indices, values)
    return b.reshape(b.slice(sums, 2, 0, area), zeros.shape)
