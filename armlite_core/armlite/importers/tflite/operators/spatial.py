"""Pooling, resizing, and the rearrangements between space, depth and batch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.importers.tflite.operators.weighted import padding
from armlite.layers.checks import divides, is_empty, require_rank
from armlite.layers.shapes import indices_below
from armlite.sizes import Dim, agree, at_least, least
from armlite.tensor import Array, Tensor

_POOLS: dict[str, Any] = {"AVERAGE_POOL_2D": "average", "MAX_POOL_2D": "max", "L2_POOL_2D": "l2"}


@lowers(*_POOLS, options="Pool2D")
def pool(call: Call) -> Tensor:
    options = call.options
    descriptor = layers.Pool2d(
        op=_POOLS[call.kind],
        kernel=(options["filter_height"], options["filter_width"]),
        strides=(options["stride_h"], options["stride_w"]),
        padding=padding(options),
        clamp=call.clamp,
    )
    return call.finish(descriptor, call[0])


@lowers("RESIZE_BILINEAR", options="ResizeBilinear")
@lowers("RESIZE_NEAREST_NEIGHBOR", options="ResizeNearestNeighbor")
def resize(call: Call) -> Tensor:
    x, sizes = call[0], (None, *call.sizes(1, 2), None)
    corners, centres = call.options["align_corners"], call.options["half_pixel_centers"]
    require_rank(x.info, 4)
    if call.kind == "RESIZE_BILINEAR":
        require(not (corners and centres), "align_corners and half_pixel_centers cannot both be set")
        coordinates: Any = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
        return call.apply(layers.Resize(op="linear", sizes=sizes, coordinates=coordinates), x)
    return _resize_nearest(call, x, call.sizes(1, 2), corners, centres)


def _resize_nearest(call: Call, x: Tensor, sizes: list[int], corners: bool, centres: bool) -> Tensor:
    """TFLite finds each source in float32, whose rounding can pick the neighbour of the exact one."""
    descriptor = layers.Resize(
        op="nearest",
        sizes=(None, *sizes, None),
        coordinates="align_corners" if corners else "half_pixel" if centres else "asymmetric",
        rounding="half_up" if corners or centres else "floor",
    )
    old = x.info.sizes[1:3]
    require(not is_empty(*old, *sizes), "cannot resize to or from an empty picture")
    if any(isinstance(size, Dim) for size in (*old, *sizes)):
        if not corners and all(map(_is_exact_ratio, old, sizes)):
            return call.apply(descriptor, x)
        for axis, (size, count) in enumerate(zip(old, sizes), 1):
            x = call.apply(layers.Gather(axis=axis), x, _sources_in_run(call, size, count, corners, centres))
        return x
    limits.check("tensor_bytes", 8 * math.prod(sizes), "the output")
    sources = [_nearest_sources(size, count, corners, centres) for size, count in zip(old, sizes)]
    if all(np.array_equal(descriptor.taps(axis, old[axis - 1])[0][:, 0], sources[axis - 1]) for axis in (1, 2)):
        return call.apply(descriptor, x)
    for axis, indices in enumerate(sources, 1):
        x = call.apply(layers.Gather(axis=axis), x, call.constant(indices, np.int32))
    return x


def _nearest_sources(size: int, count: int, corners: bool, centres: bool) -> Array:
    shrink = 1 if corners and count > 1 else 0
    scale = np.float32(size - shrink) / np.float32(count - shrink)
    positions = ((np.arange(count, dtype=np.float32) + np.float32(0.5 * centres)) * scale).astype(np.float64)
    return np.asarray(np.minimum(np.floor(positions + 0.5 * corners), size - 1), np.int64)


def _is_exact_ratio(size: int, count: int) -> bool:
    """Whether one is the other times a power of two, so that float32 does not round."""
    return any(count == size * 2**power or size == count * 2**power for power in range(8))


def _sources_in_run(call: Call, size: int, count: int, corners: bool, centres: bool) -> Tensor:
    """`_nearest_sources` as layers, for open sizes."""
    shrink = least(count - 1, 1) if corners else 0
    scale = call.binary("div", call.constant(size - shrink, np.float32), count - shrink)
    places = call.cast(indices_below(call.graph, count, np.int32), np.float32)
    positions = call.binary("mul", call.binary("add", places, 0.5) if centres else places, scale)
    if not corners:
        return call.binary("minimum", call.cast(positions, np.int32), size - 1)
    halves = call.cast(call.binary("add", positions, positions), np.int32)  # adding a half could round
    return call.binary("minimum", call.binary("shift_right", call.binary("add", halves, 1), 1), size - 1)


@lowers("SPACE_TO_DEPTH", options="SpaceToDepth")
def space_to_depth(call: Call) -> Tensor:
    x, block = call[0], call.options["block_size"]
    require_rank(x.info, 4)
    batch, height, width, depth = x.info.sizes
    require(block > 0 and divides(block, height) and divides(block, width), f"blocks of {block} do not fit {x.info}")
    tiles = call.reshape(x, (batch * (height // block), block, width // block, block * depth))
    return call.reshape(call.transpose(tiles, 0, 2, 1, 3), (batch, height // block, width // block, depth * block**2))


@lowers("DEPTH_TO_SPACE", options="DepthToSpace")
def depth_to_space(call: Call) -> Tensor:
    x, block = call[0], call.options["block_size"]
    require_rank(x.info, 4)
    batch, height, width, depth = x.info.sizes
    require(block > 0 and divides(block**2, depth), f"blocks of {block} do not fit {x.info}")
    tiles = call.reshape(x, (batch * height, width, block, depth // block))
    return call.reshape(call.transpose(tiles, 0, 2, 1, 3), (batch, height * block, width * block, depth // block**2))


def _blocks(call: Call) -> tuple[list[int], list[tuple[int, int]]]:
    """The block's size and the margins, for each spatial axis."""
    block = call.integers(1)
    require(0 < len(block) < call[0].info.rank and min(block) > 0, f"a block of {block} does not fit {call[0].info}")
    margins = call.positions(2, 2 * len(block))
    require(all(margin >= 0 for margin in margins), "a padding or crop is negative")
    return block, list(zip(margins[::2], margins[1::2]))


@lowers("SPACE_TO_BATCH_ND")
def space_to_batch(call: Call) -> Tensor:
    (block, pads), x = _blocks(call), call[0]
    count = len(block)
    if any(map(sum, pads)):
        x = call.apply(layers.Pad(pads=((0, 0), *pads, *[(0, 0)] * (x.info.rank - count - 1))), x)
    batch = x.info.sizes[0]
    spatial = x.info.sizes[1 : count + 1]
    rest = x.info.sizes[count + 1 :]
    require(all(map(divides, block, spatial)), f"a block of {block} does not fit {x.info}")
    outer = [size // step for size, step in zip(spatial, block)]
    tiles = call.reshape(x, (batch, *(size for pair in zip(outer, block) for size in pair), math.prod(rest)))
    moved = call.transpose(tiles, *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1)
    return call.reshape(moved, (batch * math.prod(block), *outer, *rest))


@lowers("BATCH_TO_SPACE_ND")
def batch_to_space(call: Call) -> Tensor:
    (block, crops), x = _blocks(call), call[0]
    count = len(block)
    spatial, rest = x.info.sizes[1 : count + 1], x.info.sizes[count + 1 :]
    batch, left_over = divmod(x.info.sizes[0], math.prod(block))
    require(agree(left_over, 0), f"a block of {block} does not fit {x.info}")
    tiles = call.reshape(x, (*block, batch, *spatial, math.prod(rest)))
    pairs = (axis for index in range(count) for axis in (count + 1 + index, index))
    full = [size * step for size, step in zip(spatial, block)]
    y = call.reshape(call.transpose(tiles, count, *pairs, 2 * count + 1), (batch, *full, *rest))
    require(all(at_least(size, sum(crop)) for crop, size in zip(crops, full)), "it crops more than there is")
    kept = [(before, size - after, 1) for (before, after), size in zip(crops, full)]
    whole = (None, None, 1)
    return call.apply(layers.Slice(slices=(whole, *kept, *[whole] * len(rest))), y) if any(map(sum, crops)) else y
