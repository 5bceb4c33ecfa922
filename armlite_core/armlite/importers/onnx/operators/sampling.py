"""Operators that read or write pictures at computed positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, counted, known, sizes_in, unknown
from armlite.importers.onnx.operators.convolution import Sliding, lifted
from armlite.importers.onnx.registry import Count, Flag, Ints, operator
from armlite.layers.checks import require_rank
from armlite.sizes import agree, greatest
from armlite.tensor import Tensor

Taps = list[tuple[Tensor, Tensor]]
"""Along one axis: whole positions, as floats, each with its weight."""
Border = Literal["zeros", "border", "reflection"]
_FAR = 1 << 60
"""Outside any picture, but not so far that a position in pixels overflows."""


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
    require(x.info.rank > 2, f"the input needs a spatial axis, unlike {x.info}")
    b.expect((*x.shape[:2], *grid.shape[1:-1]))
    sizes, taps = x.info.sizes[2:], []
    fits = agree(grid.info.sizes[-1], len(sizes)) and len(sizes) <= 3
    require(fits, f"the grid needs {len(sizes)} coordinates, and at most 3")
    grid = b.cast(grid, np.promote_types(grid.dtype, np.float32))
    # As in ONNX Runtime, what is not finite counts as -1.
    grid = b.select(b.binary("less", b.unary("abs", grid), math.inf), b.clamp(grid, -_FAR, _FAR), -1)
    for size, coordinate in zip(sizes, b.split(grid, len(sizes), -1)[::-1]):
        edges = (0, size - 1) if align_corners else (-0.5, size)
        position = b.mul(b.add(coordinate, 1), edges[1])
        position = b.add(b.mul(position, 0.5), edges[0])
        if not mode.endswith("cubic"):
            position = _brought_inside(b, position, size, edges, padding_mode)
        taps.append(
            [(_brought_inside(b, at, size, edges, padding_mode), share) for at, share in _taps(b, position, mode)]
        )
    return b.move_axis(_sample(b, b.move_axis(x, 1, -1), taps), -1, 1)


@operator("AffineGrid")
def affine_grid(b: Builder, theta: Tensor, size: Tensor, *, align_corners: Flag = 0) -> Tensor:
    count = int(size.info.size) - 2
    problem = f"needs float matrices of 2x3 and 4 sizes, or of 3x4 and 5, not {theta.info} and {count + 2}"
    require(count in (2, 3) and theta.dtype.kind == "f" and theta.info.rank == 3, problem)
    b.expect((theta.shape[0], *[None] * count, count))
    require(all(map(agree, map(known, theta.shape[1:]), (count, count + 1))), problem)
    sizes = sizes_in(size)[2:]
    require(all(length >= 0 for length in sizes), f"the sizes {sizes} must not be negative")
    # The matrices' columns multiply x, y and z, which run along the axes from the last to the first.
    *columns, grid = (b.unsqueeze(b.gather(theta, index, 2), *range(1, count + 1)) for index in range(count + 1))
    for axis, (length, column) in enumerate(zip(sizes, reversed(columns))):
        # Counted back from the end, so that with aligned corners a lone position is at 1, as in ONNX Runtime.
        left = b.mul(b.cast(b.sub(length - 1, b.count_to(length)), theta.dtype), 2)
        fractions = b.div(left, greatest(length - 1, 1)) if align_corners else b.div(b.add(left, 1), length)
        grid = b.add(grid, b.mul(column, b.along(b.sub(1, fractions), axis + 1, count + 2)))
    return grid


def _brought_inside(b: Builder, position: Tensor, size: int, edges: tuple[float, int], border: Border) -> Tensor:
    """`edges` has where the picture starts, and how far it reaches from there."""
    if border == "zeros":
        return position
    require(size > 0, "an empty picture has no border")
    if border == "reflection":
        low, span = edges[0], greatest(edges[1], 1)
        folded = b.unary("abs", b.sub(b.binary("floor_mod", b.sub(position, low), 2 * span), span))
        position = b.sub(b.add(b.constant(span, position.dtype), low), folded)
    return b.clamp(position, 0, size - 1)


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
        whole = [b.add(b.cast(b.clamp(at, -1, size), np.int64), 1) for at, _ in taps[axis]]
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
    require_rank(weights.info, 4, "the weights")
    b.expect((x.shape[0], weights.shape[0], None, None))
    window.check_kernel(x, weights)
    batch, channels, *sizes = x.info.sizes
    kernel = weights.info.sizes[2:]
    geometry = layers.Conv2d(**window.fields(x)).window_over(sizes, kernel)
    layout = (batch * offset_group, *kernel, *geometry.output, 1)
    taps = []
    for axis, shifts in enumerate(b.split(b.reshape(offsets, (*layout[:3], 2, *layout[3:])), 2, 3)):
        regular = b.unsqueeze(b.cast(_tap_positions(b, geometry, axis), offsets.dtype), -1)
        taps.append(_taps(b, b.add(b.reshape(shifts, layout), regular), "linear"))
    seen = _sample(b, b.move_axis(b.reshape(x, (layout[0], -1, *sizes)), 1, -1), taps)
    seen = b.mul(seen, b.reshape(mask, layout)) if mask else seen
    # With each channel's taps side by side, what is left is a 1x1 convolution.
    columns = b.reshape(b.move_axis(seen, -1, 1), (batch, channels * math.prod(kernel), *geometry.output))
    return b.onnx("Conv", columns, b.reshape(weights, (weights.shape[0], -1, 1, 1)), bias, group=group)


def _tap_positions(b: Builder, window: layers.Window, axis: int) -> Tensor:
    """Where each tap of each window lies along one axis, shaped to broadcast against `[*kernel, *outputs]`."""
    count = len(window.input)
    starts = b.steps(window.output[axis], window.strides[axis], -window.pads[axis][0], count + axis, 2 * count)
    return b.add(starts, b.steps(window.kernel[axis], window.dilations[axis], 0, axis, 2 * count))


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
    require(
        len(kernel_shape) == len(strides) == len(pads) / 2 == count, f"the kernel, strides and pads must suit {x.info}"
    )
    axes = zip(sizes[2:], strides, kernel_shape, pads[:count], pads[count:], strict=True)
    shape = [
        *sizes[:2],
        *((size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in axes),
    ]
    shape = sizes_in(output_shape) if output_shape else shape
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
    sizes = sizes_in(image_shape)
    kernel = counted(block_shape, len(sizes), "sizes of a block")
    require(kernel and all(side > 0 for side in kernel), f"a block cannot have the shape {kernel}")
    batch = x.info.sizes[0]
    area = math.prod(sizes)
    channels = x.info.sizes[1] // math.prod(kernel)
    zeros = b.broadcast(b.constant(0, x.dtype), (batch, channels, *sizes))
    fields = Sliding(dilations=dilations, pads=pads, strides=strides).fields(zeros)
    window = (layers.Conv3d if len(sizes) == 3 else layers.Conv2d)(**fields).window_over(
        lifted(sizes, 1), lifted(kernel, 1)
    )
    blocks = x.info.sizes[2]
    require(agree(math.prod(window.output), blocks), f"{blocks} blocks do not fit an image of {sizes}")
    places, inside = b.constant(0), b.constant(True, bool)
    for axis, size in enumerate(window.input):
        along = _tap_positions(b, window, axis)
        places = b.add(b.mul(places, size), along)
        inside = b.binary("and", inside, b.binary("equal", along, b.clamp(along, 0, size - 1)))
    # What falls on the padding goes to one spare position.
    targets = b.reshape(b.select(inside, places, area), [math.prod(kernel) * blocks])
    values = b.reshape(x, (batch, channels, targets.info.size))
    blank = b.broadcast(b.constant(0, x.dtype), (batch, channels, area + 1))
    indices = b.broadcast(targets, values.info.sizes)
    sums = b.apply(layers.ScatterElements(op="add", axis=2), blank, indices, values)
    return b.reshape(b.slice(sums, 2, 0, area), zeros.shape)
