"""Cases for layers that move or resample values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import get_args

import numpy as np

from armlite import layers
from armlite.layers.resize import Coordinates
from armlite.tensor import Array, Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import ANY, CHANNELS, COMMON, MANY, ROWS, Draw


def any_tensor(draw: Draw, least_rank: int = 0, elements: int = 2000) -> Tensor:
    return draw.input(draw.info(draw.shape(least_rank, 8, elements), draw.pick(*ANY)))


def regrouped(draw: Draw, shape: Sequence[int]) -> list[int]:
    """Another shape with as many elements."""
    sizes = [1] * draw.random.randint(math.prod(shape) != 1, 6)
    for size in shape if sizes else ():
        for factor in (2, size // 2) if size % 2 == 0 else (size,):
            sizes[draw.random.randrange(len(sizes))] *= factor
    return sizes


def cuts(draw: Draw, total: int, count: int) -> list[int]:
    """Sizes that add up to the total. Only where there is no other way is one of them zero."""
    inner = draw.random.sample(range(1, total), count - 1) if total >= count else [total] * (count - 1)
    edges = [0, *sorted(inner), total]
    return [end - start for start, end in itertools.pairwise(edges)]


def margins(draw: Draw) -> tuple[int, int]:
    before, after = draw.random.choices((0, 1, 1, 2, 5), k=2)
    return before, after


def indices(draw: Draw, shape: Sequence[int], bounds: int | Array) -> Tensor:
    """Indices below `bounds`, counted from either end. One of the edge values is out of range."""
    info = TensorInfo(shape, draw.pick("int32", "int64"))
    limit = np.maximum(bounds, 1)
    good, bad = (np.asarray(draw.rng.integers(-limit, limit, info.sizes), info.dtype) for _ in range(2))
    if draw.one_in(4):
        return draw.constant(info, good)
    if bad.size:
        position = draw.random.randrange(bad.size)
        size = int(np.broadcast_to(bounds, info.sizes).flat[position])
        extremes = np.iinfo(info.dtype)
        bad.flat[position] = (size, -size - 1, extremes.min, extremes.max // 2 + 1)[draw.pick(0, 1, 2, 3)]
    return draw.input(info, good, bad)


@generates(layers.Reshape)
def _reshape(draw: Draw) -> None:
    x = any_tensor(draw)
    shape = regrouped(draw, x.info.sizes)
    if shape and x.info.size and draw.one_in(2):
        shape[draw.random.randrange(len(shape))] = -1
    draw.add(layers.Reshape(shape=tuple(shape)), x)


@generates(layers.Transpose)
def _transpose(draw: Draw) -> None:
    x = any_tensor(draw)
    draw.add(layers.Transpose(permutation=tuple(draw.random.sample(range(x.info.rank), x.info.rank))), x)


@generates(layers.Pad, breadth=2)
def _pad(draw: Draw) -> None:
    x = any_tensor(draw, elements=600)
    padded = draw.random.sample(range(x.info.rank), min(x.info.rank, draw.pick(1, 2, 3)))
    pads = tuple(margins(draw) if axis in padded else (0, 0) for axis in range(x.info.rank))
    mode = draw.pick(*("constant",) * 5, "reflect", "symmetric", "edge", "wrap")
    value = draw.pick(None, None, 1 if x.dtype.kind == "b" else 7) if mode == "constant" else None
    draw.add(layers.Pad(pads=pads, mode=mode, value=value), x)


@generates(layers.Split)
def _split(draw: Draw) -> None:
    x = any_tensor(draw, 1)
    axis, count = draw.axis(x.info.rank), draw.pick(1, 2, 2, 3, 4)
    total = x.info.sizes[axis]
    parts = cuts(draw, total, count)
    if draw.one_in(3):
        parts[draw.random.randrange(count)] = -1
    draw.add(layers.Split(axis=axis, parts=count if total % count == 0 else tuple(parts)), x)


@generates(layers.Concat)
def _concat(draw: Draw) -> None:
    x = any_tensor(draw, 1, 600)
    axis, parts = draw.axis(x.info.rank), [x]
    for _ in range(draw.pick(0, 1, 1, 2, 4)):
        shape = list(x.info.sizes)
        shape[axis] = draw.random.choice((1, 2, 3, 4, 8, 17))
        parts.append(x if draw.one_in(6) else draw.operand(x.info.with_shape(shape)))
    draw.add(layers.Concat(axis=axis), *draw.random.sample(parts, len(parts)))


@generates(layers.Slice)
def _slice(draw: Draw) -> None:
    x, slices = any_tensor(draw), []
    for size in x.info.sizes:
        low = draw.random.randint(0, size // 2)
        high = draw.random.randint(low + 1, size + 2)
        kinds = [(None, None, 1), (low, high, 1), (low - size, None, 1), (low, high, 2), (None, None, -1)]
        slices.append(draw.random.choice([*kinds, (high, None, -3)]))
    draw.add(layers.Slice(slices=tuple(slices)), x)


@generates(layers.Broadcast)
def _broadcast(draw: Draw) -> None:
    shape = draw.shape(0, 8)
    draw.add(layers.Broadcast(shape=shape), draw.input(draw.info(draw.narrowed(shape), draw.pick(*ANY))))


@generates(layers.Tile)
def _tile(draw: Draw) -> None:
    x = any_tensor(draw, elements=200)
    draw.add(layers.Tile(repeats=tuple(draw.random.choices((1, 1, 2, 3), k=x.info.rank))), x)


@generates(layers.ShapeOf)
def _shape_of(draw: Draw) -> None:
    draw.add(layers.ShapeOf(), any_tensor(draw))


def _looked_up(draw: Draw, data: Tensor, where: Tensor) -> tuple[Tensor, Tensor]:
    """The data may be a constant table, if the indices are not constant too."""
    return (draw.constant(data.info) if where.value is None and draw.one_in(3) else data), where


@generates(layers.Gather)
def _gather(draw: Draw) -> None:
    x = draw.tensor(draw.pick(*ANY), 1, 4)
    axis = draw.axis(x.info.rank)
    batch_dims = draw.random.randint(0, axis % x.info.rank) if draw.one_in(3) else 0
    where = indices(draw, x.info.sizes[:batch_dims] + draw.shape(0, 2, 12), x.info.sizes[axis])
    draw.add(layers.Gather(axis=axis, batch_dims=batch_dims), *_looked_up(draw, x, where))


@generates(layers.GatherNd)
def _gather_nd(draw: Draw) -> None:
    x = draw.tensor(draw.pick(*ANY), 1, 4)
    sizes = x.info.sizes
    batch_dims = draw.random.randrange(len(sizes)) if draw.one_in(3) else 0
    addressed = sizes[batch_dims : draw.random.randint(batch_dims + 1, len(sizes))]
    where = indices(draw, (*sizes[:batch_dims], *draw.shape(0, 2, 12), len(addressed)), np.array(addressed))
    draw.add(layers.GatherNd(batch_dims=batch_dims), *_looked_up(draw, x, where))


@generates(layers.Resize, breadth=2)
def _resize(draw: Draw) -> None:
    if draw.one_in(5):
        shape = draw.shape(1, 4, 300)
        moved = draw.random.sample(range(len(shape)), min(len(shape), 2))
    else:
        shape = (draw.batch(), draw.random.randint(1, 12), draw.random.randint(1, 12), draw.pick(*CHANNELS))
        shape = draw.enlarged(shape, (70, ROWS, ROWS, MANY))
        moved = [1, 2]
    x = draw.input(draw.info(shape, draw.pick(*COMMON, *COMMON, "qint16")))
    doubled = draw.one_in(3)
    sizes = [(2 * n if doubled else draw.random.randint(1, 25)) if a in moved else None for a, n in enumerate(shape)]
    descriptor = layers.Resize(
        op=draw.pick("nearest", "nearest", "linear", "linear", "linear", "cubic"),
        sizes=tuple(sizes),
        coordinates=draw.pick("half_pixel", "align_corners", "asymmetric", *get_args(Coordinates)),
        rounding=draw.pick("floor", "ceil", "half_up", "half_down"),
        exclude_outside=draw.one_in(7),
        antialias=draw.one_in(7),
    )
    draw.add(descriptor, x)
