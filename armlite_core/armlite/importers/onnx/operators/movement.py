"""Operators that cut, join, pad and rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, counted, integers, known, number, sizes_in, unknown
from armlite.importers.onnx.registry import Count, Ints, operator
from armlite.layers.checks import axis_index, require_rank
from armlite.sizes import at_least, greatest, least
from armlite.tensor import Shape, Tensor

Cut = tuple[int | None, int | None, int]
BlockOrder = Literal["DCR", "CRD"]


def _chosen(x: Tensor, axes: Tensor | Sequence[int] | None, count: int) -> list[int]:
    """The axes named, in their own order, or else the first `count`."""
    given = range(count) if axes is None else integers(axes) if isinstance(axes, Tensor) else axes
    chosen = [axis_index(axis, x.info.rank) for axis in given]
    require(len(set(chosen)) == len(chosen) == count, f"needs {count} different axes, not {chosen}")
    return chosen


def _loosened(x: Tensor, axes: Sequence[int]) -> Shape:
    return tuple(None if axis in axes else size for axis, size in enumerate(x.shape))


@operator("Concat")
def concat(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    index = axis_index(axis, parts[0].info.rank)
    filled = [part for part in parts if part.shape[index : index + 1] != (0,)]
    return b.concat(filled or parts, index)


@operator("Split", moved=("split",))
def split(
    b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, num_outputs: Count | None = None
) -> Sequence[Tensor]:
    axis, count = axis_index(axis, x.info.rank), b.outputs
    b.expect(*[_loosened(x, [axis])] * count)
    if split and split.shape != (0,):
        sizes = sizes_in(split)
        require(all(at_least(size, 0) for size in sizes), f"the sizes {sizes} must not be negative")
        return b.split(x, sizes, axis)
    if num_outputs is None:
        return b.split(x, count, axis)
    require(num_outputs == count, f"num_outputs is {num_outputs}, but there are {count} outputs")
    total = known(x.shape[axis])
    each = -(-total // count)
    return b.split(x, [greatest(least(each, total - index * each), 0) for index in range(count)], axis)


@operator("Slice", moved=("starts", "ends", "axes"))
def slice_(
    b: Builder, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    b.expect(unknown(x.info.rank))
    chosen = _chosen(x, axes, starts.info.size)
    b.expect(_loosened(x, chosen))
    strides = list(map(int, counted(steps, len(chosen), "steps"))) if steps else [1] * len(chosen)
    cuts: list[Cut] = [(None, None, 1)] * x.info.rank
    for axis, start, end, step in zip(
        chosen, sizes_in(starts), counted(ends, len(chosen), "ends"), strides, strict=True
    ):
        if step < 0 and start < -1:
            # ONNX starts at the first value, where Python takes nothing.
            start = least(greatest(start, -known(x.shape[axis])), -1)
        cuts[axis] = (start, end, step)
    return b.apply(layers.Slice(slices=tuple(cuts)), x)


@operator("Pad", moved=("pads", "value"))
def pad(
    b: Builder,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    b.expect(unknown(x.info.rank))
    amounts = sizes_in(pads)
    count = len(amounts) // 2
    require(len(amounts) == 2 * (axes.info.size if axes else x.info.rank), f"{amounts} are not two pads for each axis")
    pairs = dict(zip(_chosen(x, axes, count), zip(amounts[:count], amounts[count:])))
    each = [pairs.get(axis, (0, 0)) for axis in range(x.info.rank)]
    if not value or mode != "constant" or value.info.size < 1:
        return _padded(b, x, each, mode)
    if value.value is not None:
        return _padded(b, x, each, mode, number(value))
    inside = _padded(b, b.broadcast(b.constant(True, bool), x.info.sizes), each)
    return b.select(inside, _padded(b, x, each), b.reshape(b.cast(value, x.dtype), ()))


def _padded(b: Builder, x: Tensor, pairs: Sequence[tuple[int, int]], mode: Any = "constant", fill: float = 0) -> Tensor:
    """Negative amounts crop. They may even reach into a constant that pads the other end."""
    cuts = tuple((-before if before < 0 else 0, after if after < 0 else None, 1) for before, after in pairs)
    pads = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    steps: list[layers.Descriptor] = []
    if any(amount < 0 for pair in pairs for amount in pair):
        steps.append(layers.Slice(slices=cuts))
    if any(map(any, pads)):
        steps.insert(0 if mode == "constant" else 1, layers.Pad(pads=pads, mode=mode, value=fill or None))
    for step in steps:
        x = b.apply(step, x)
    return x


@operator("CenterCropPad")
def center_crop_pad(b: Builder, x: Tensor, shape: Tensor, *, axes: Ints | None = None) -> Tensor:
    chosen = _chosen(x, axes, x.info.rank if axes is None else len(axes))
    b.expect(_loosened(x, chosen))
    pairs = [(0, 0)] * x.info.rank
    for axis, size in zip(chosen, counted(shape, len(chosen), "sizes"), strict=True):
        change = size - known(x.shape[axis])
        before = change // 2 if change > 0 else -(-change // 2)
        pairs[axis] = (before, change - before)
    return _padded(b, x, pairs)


@operator("Tile")
def tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    b.expect(unknown(x.info.rank))
    return b.apply(layers.Tile(repeats=tuple(sizes_in(repeats))), x)


@operator("DepthToSpace")
def depth_to_space(b: Builder, x: Tensor, *, blocksize: Count, mode: BlockOrder = "DCR") -> Tensor:
    require_rank(x.info, 4)
    b.expect((x.shape[0], x.shape[1] and x.shape[1] // blocksize**2, None, None))
    batch, channels, height, width = x.info.sizes
    depth = channels // blocksize**2
    blocks = (blocksize, blocksize, depth) if mode == "DCR" else (depth, blocksize, blocksize)
    y = b.reshape(b.move_axis(x, 1, -1), (batch, height, width, *blocks))
    y = b.transpose(y, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return b.move_axis(b.reshape(y, (batch, height * blocksize, width * blocksize, depth)), -1, 1)


@operator("SpaceToDepth")
def space_to_depth(b: Builder, x: Tensor, *, blocksize: Count, mode: BlockOrder = "DCR") -> Tensor:
    require_rank(x.info, 4)
    b.expect((x.shape[0], x.shape[1] and x.shape[1] * blocksize**2, None, None))
    batch, channels, height, width = x.info.sizes
    rows, columns = height // blocksize, width // blocksize
    y = b.reshape(b.move_axis(x, 1, -1), (batch, rows, blocksize, columns, blocksize, channels))
    y = b.transpose(y, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.move_axis(b.reshape(y, (batch, rows, columns, channels * blocksize**2)), -1, 1)
