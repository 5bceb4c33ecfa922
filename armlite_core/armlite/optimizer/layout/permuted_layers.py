"""How each layer type does the same work on a tensor whose axes are stored in another order.

An order lists a tensor's axes as they lie in memory: the stored tensor is its transpose by that order.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple, TypeVar

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers.checks import axis_index, axis_indices
from armlite.optimizer.estimates import typical

Order = tuple[int, ...]
Item = TypeVar("Item")


class Reordered(NamedTuple):
    """The descriptor to use, the order in which it reads its data, and the order in which it writes."""

    descriptor: Descriptor
    reads: Order
    writes: Order
    slower: bool = False
    """Whether it would work across the last axis and not along it, which is worth doing only to save a transpose."""


def reordered(layer: Layer, order: Order) -> Reordered | None:
    """The layer for data that is stored in `order`, or `None` if it depends on the order that it has."""
    op, rank = layer.descriptor, len(order)
    match op:
        case layers.Elementwise() | layers.Unary() | layers.Select() | layers.Cast():
            return Reordered(op, order, order)
        case layers.Quantize() | layers.Dequantize() | layers.Bitcast():
            return Reordered(op, order, order)
        case layers.Concat() | layers.Split():
            return Reordered(op.replace(axis=order.index(axis_index(op.axis, rank))), order, order)
        case layers.Pad():
            return Reordered(op.replace(pads=_picked(op.pads, order)), order, order)
        case layers.Slice():
            return Reordered(op.replace(slices=_picked(op.slices, order)), order, order)
        case layers.Tile():
            return Reordered(op.replace(repeats=_picked(op.repeats, order)), order, order)
        case layers.Resize():
            scales = op.scales and _picked(op.scales, order)
            return Reordered(op.replace(sizes=_picked(op.sizes, order), scales=scales), order, order)
        case layers.Softmax():
            axes = _stored([op.axis], order)
            return Reordered(op.replace(axis=axes[0]), order, order, slower=axes != (rank - 1,))
        case layers.Normalize():
            axes = _stored(op.axes, order)
            return Reordered(op.replace(axes=axes), order, order, slower=rank - 1 not in axes)
        case layers.Reduce():
            writes = order if op.keep_dims else _spliced(order, op.axes, 0)
            return Reordered(op.replace(axes=_stored(op.axes, order)), order, writes)
        case layers.ArgReduce():
            writes = order if op.keep_dims else _spliced(order, [op.axis], 0)
            return Reordered(op.replace(axis=_stored([op.axis], order)[0]), order, writes)
        case layers.Gather(batch_dims=0):
            writes = _spliced(order, [op.axis], layer.inputs[1].info.rank)
            return Reordered(op.replace(axis=_stored([op.axis], order)[0]), order, writes)
        case layers.Reshape() if layer.is_static and layer.inputs[0].info.size:
            return _reshape(layer.inputs[0].info.sizes, layer.outputs[0].info.sizes, order)
    return None


def _picked(items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def _stored(axes: Sequence[int], order: Order) -> tuple[int, ...]:
    return tuple(sorted(order.index(axis) for axis in axis_indices(axes, len(order))))


def _spliced(order: Order, axes: Sequence[int], count: int) -> Order:
    """The order once each of the axes has become `count` new ones."""
    gone = axis_indices(axes, len(order))
    labels = [(axis, part) for axis in order for part in range(count if axis in gone else 1)]
    return tuple(map(sorted(labels).index, labels))


def _reshape(before: Sequence[int], after: Sequence[int], order: Order) -> Reordered | None:
    """Each run of axes that the reshape merges or splits stays where its largest axis is stored.

    Where a run is not stored side by side and in order, as at the end of a channel shuffle, `reads` differs from
    `order`, and the transpose between them is the shuffle itself.
    """
    runs = _runs(before, after)
    runs.sort(key=lambda run: order.index(max(run[0], key=lambda axis: typical(before[axis]))))
    reads = [axis for run in runs for axis in run[0]]
    writes = [axis for run in runs for axis in run[1]]
    if reads == sorted(reads) and writes == sorted(writes):
        return None
    wide = iter(reads)
    stored = _with_unit_axes(writes, after)
    descriptor = layers.Reshape(shape=_picked(after, stored))
    return Reordered(descriptor, tuple(axis if before[axis] == 1 else next(wide) for axis in order), stored)


def _runs(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, on both sides of a reshape, that hold the same values. Unit axes are left out."""
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (before, after))
    if not old or not new:
        return []
    ends = {count: end for end, count in enumerate(accumulate((after[axis] for axis in new[:-1]), mul), 1)}
    cuts = [(0, 0)]
    for end, count in enumerate(accumulate((before[axis] for axis in old[:-1]), mul), 1):
        if count in ends:
            cuts.append((end, ends[count]))
    return [(old[a:c], new[b:d]) for (a, b), (c, d) in pairwise([*cuts, (len(old), len(new))])]


def _with_unit_axes(wide: Sequence[int], sizes: Sequence[int]) -> Order:
    """Unit axes go just after the batch, which keeps the channels last."""
    batch = [0] if wide[0] == 0 else []
    return (*batch, *(axis for axis, size in enumerate(sizes) if size == 1), *wide[len(batch) :])
