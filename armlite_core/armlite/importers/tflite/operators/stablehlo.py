"""The part of StableHLO that LiteRT has kernels for, with DILATE and REDUCE_WINDOW, which were split off from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.importers.tflite.operators.movement import padded
from armlite.layers.checks import is_empty, require_indices, require_rank, same_sizes
from armlite.layers.shapes import indices_below
from armlite.sizes import agree, greatest
from armlite.tensor import MAX_RANK, Tensor

_BINARY = {f"STABLEHLO_{op.upper()}": op for op in ("add", "maximum", "minimum", "and", "shift_left")}
_BINARY["STABLEHLO_MULTIPLY"] = "mul"
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_REDUCE_FUNCTIONS = dict(enumerate(("add", "mul", "minimum", "maximum", "and", "or"), 1))
_SCATTERS: dict[str, Any] = {"set": "set", "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}


def _combined(call: Call, op: str, a: Tensor, b: Tensor) -> Tensor:
    return call.binary(_ON_BOOLS.get(op, op) if a.dtype == bool else op, a, b)


def _numbers(call: Call, option: str, count: int | None = None) -> list[int]:
    found = call.options[option]
    fits = len(found) <= MAX_RANK if count is None else len(found) == count
    require(fits, f"its {option} has {len(found)} values, which does not fit {call[0].info}")
    return [int(number) for number in found]


def _axes(call: Call, option: str, rank: int) -> list[int]:
    axes = _numbers(call, option)
    require(len(set(axes) & set(range(rank))) == len(axes), f"its {option} {axes} are not distinct axes of {rank}")
    return axes


def _arranged(call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else call.transpose(x, *order)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowers(*_BINARY)
def binary(call: Call) -> Tensor:
    return call.stored(_combined(call, _BINARY[call.kind], call.real(call[0]), call.real(call[1])))


def _dilated(call: Call, x: Tensor, dilations: Sequence[int], fill: Tensor) -> Tensor:
    """Moves neighbours along each axis that many places apart."""
    require(min(dilations, default=1) > 0, f"the dilations {dilations} are not positive")
    for axis, step in enumerate(dilations):
        if step > 1 and (size := x.info.sizes[axis]) not in (0, 1):
            before, after = x.info.sizes[:axis], x.info.sizes[axis + 1 :]
            rows = call.reshape(x, (math.prod(before) * size, 1, math.prod(after)))
            spaced = padded(call, rows, ((0, 0), (0, step - 1), (0, 0)), fill)
            x = call.cut(call.reshape(spaced, (*before, size * step, *after)), axis, None, 1 - step)
    return x


def _with_margins(call: Call, x: Tensor, low: Sequence[int], high: Sequence[int], fill: Tensor) -> Tensor:
    """A negative margin crops."""
    if max((*low, *high), default=0) > 0:
        x = padded(call, x, tuple((max(before, 0), max(after, 0)) for before, after in zip(low, high)), fill)
    if min((*low, *high), default=0) < 0:
        kept = tuple((max(-before, 0), after if after < 0 else None, 1) for before, after in zip(low, high))
        x = call.apply(layers.Slice(slices=kept), x)
    return x


@lowers("DILATE")
def dilate(call: Call) -> Tensor:
    return _dilated(call, call[0], call.integers(1, call[0].info.rank), call.scalar(2))


@lowers("STABLEHLO_PAD", options="StablehloPad")
def pad(call: Call) -> Tensor:
    x, fill = call[0], call.scalar(1)
    low, high, gaps = (_numbers(call, option, x.info.rank) for option in call.options)
    return _with_margins(call, _dilated(call, x, [gap + 1 for gap in gaps], fill), low, high, fill)


@lowers("REDUCE_WINDOW", options="ReduceWindow")
def reduce_window(call: Call) -> Tensor:
    function = call.options["reduce_function"]
    require(function in _REDUCE_FUNCTIONS, f"there is no reduce_function number {function}")
    window, strides, dilations = (call.integers(index, call[0].info.rank) for index in (2, 3, 4))
    return _over_windows(call, _REDUCE_FUNCTIONS[function], call[0], window, strides, dilations)


@lowers("STABLEHLO_REDUCE_WINDOW", options="StablehloReduceWindow", region="body_subgraph_index")
def padded_reduce_window(call: Call) -> Tensor:
    x, rank, op = call[0], call[0].info.rank, call.options["combination"]
    require(op != "set", "its body computes nothing")
    strides, spacing, dilations = (
        _numbers(call, option, rank) if len(call.options[option]) else [1] * rank
        for option in ("window_strides", "base_dilations", "window_dilations")
    )
    margins = _numbers(call, "padding", 2 * rank) if len(call.options["padding"]) else []
    x = _with_margins(call, _dilated(call, x, spacing, call.scalar(1)), margins[::2], margins[1::2], call.scalar(1))
    return _over_windows(call, op, x, _numbers(call, "window_dimensions", rank), strides, dilations)


def _over_windows(
    call: Call, op: str, x: Tensor, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Reduces one axis at a time. The second input is the value that each window starts from."""
    require(min((*window, *strides, *dilations), default=1) > 0, "a window, a stride or a dilation is not positive")
    x = call.real(x)
    for axis, (taps, stride, dilation) in enumerate(zip(window, strides, dilations)):
        x = _slid(call, op, x, axis, taps, dilation)
        x = call.cut(x, axis, None, None, stride) if stride > 1 else x
    return call.stored(_combined(call, op, x, call.real(call.scalar(1))))


def _slid(call: Call, op: str, x: Tensor, axis: int, taps: int, dilation: int) -> Tensor:
    """The window at every place along an axis. It is made from two of half the size, so a long one takes few layers."""
    if taps == 1:
        return x
    half, reach = _slid(call, op, x, axis, taps // 2, dilation), taps // 2 * dilation
    y = _combined(call, op, call.cut(half, axis, None, -reach), call.cut(half, axis, reach, None))
    if taps % 2:
        y = _combined(call, op, call.cut(y, axis, None, -dilation), call.cut(x, axis, 2 * reach, None))
    return y


class _Windows:
    """Windows into the first input, which start at the coordinates in the second.

    The axes that every window spans go last, and the others are merged, so that a window is a list of rows.
    """

    def __init__(self, call: Call, indexed: Sequence[int], window: Sequence[int]) -> None:
        self._call, self._window, self._sizes = call, window, call[0].info.sizes
        require(all(0 <= n <= size for n, size in zip(window, self._sizes)), f"{window} is no window of {call[0].info}")
        indices, vector = call.plain(call[1]), call.options["index_vector_dim"]
        require_indices(indices.info)
        require(0 <= vector <= indices.info.rank, f"its index_vector_dim {vector} does not fit {indices.info}")
        if vector == indices.info.rank:
            indices = call.reshape(indices, (*indices.info.sizes, 1))
        indices = _arranged(call, indices, sorted(range(indices.info.rank), key=lambda axis: axis == vector))
        *self.batch, length = indices.info.sizes
        require(agree(length, len(indexed)), f"coordinates of length {length} do not fit the axes {indexed}")
        starts = call.reshape(call.cast(indices, np.int64), (math.prod(self.batch), length))
        self._starts = {axis: call.cut(starts, 1, place, place + 1) for place, axis in enumerate(indexed)}
        self._merged = [axis for axis, size in enumerate(self._sizes) if axis in indexed or window[axis] != size]
        spanned = [axis for axis in range(len(window)) if axis not in self._merged]
        self.order = self._merged + spanned
        self.width = math.prod(self._sizes[axis] for axis in spanned)
        self.height = math.prod(self._sizes[axis] for axis in self._merged)

    def table(self) -> Tensor:
        return self._call.reshape(_arranged(self._call, self._call[0], self.order), (self.height, self.width))

    def rows(self, *, move_inside: bool) -> Tensor:
        """The rows of each window in turn. Unless windows move to fit, a row outside the table is `height`."""
        call, count = self._call, math.prod(self.batch)
        zero = call.apply(layers.Broadcast(shape=(count, 1)), call.constant(0, np.int64))
        rows, length = zero, 1
        for axis in self._merged:
            size, taps = self._sizes[axis], self._window[axis]
            low, high = (0, size - taps) if move_inside else (-taps, size)
            start = self._clamped(self._starts.get(axis, zero), low, high)
            offsets = indices_below(call.graph, taps)
            places = call.reshape(call.binary("add", start, offsets), (count, 1, taps))
            if not move_inside:
                inside = call.binary("equal", places, self._clamped(places, 0, greatest(size - 1, 0)))
                places = call.apply(layers.Select(), inside, places, call.constant(self.height, np.int64))
            rows = call.binary("add", call.reshape(call.binary("mul", rows, size), (count, length, 1)), places)
            rows = rows if move_inside else call.binary("minimum", rows, self.height)
            length *= taps
        return call.reshape(rows, (count * length,))

    def _clamped(self, x: Tensor, low: int, high: int) -> Tensor:
        return self._call.binary("minimum", self._call.binary("maximum", x, low), high)


@lowers("STABLEHLO_GATHER", options="StablehloGather")
def gather(call: Call) -> Tensor:
    rank = call[0].info.rank
    window, collapsed = _numbers(call, "slice_sizes", rank), _axes(call, "collapsed_slice_dims", rank)
    require(all(window[axis] == 1 for axis in collapsed), f"a slice of {window} cannot lose the axes {collapsed}")
    windows = _Windows(call, _axes(call, "start_index_map", rank), window)
    kept = [axis for axis in windows.order if axis not in collapsed]
    rows = call.apply(layers.Gather(), windows.table(), windows.rows(move_inside=True))
    y = call.reshape(rows, (*windows.batch, *(window[axis] for axis in kept)))
    offsets = _axes(call, "offset_dims", y.info.rank)
    require(len(offsets) == len(kept), f"its offset_dims {offsets} do not fit a slice of {window}")
    places = dict(zip(sorted(kept), offsets))
    order = [*(axis for axis in range(y.info.rank) if axis not in offsets), *(places[axis] for axis in kept)]
    return _arranged(call, y, _inverse(order))


@lowers("STABLEHLO_SCATTER", options="StablehloScatter", region="update_computation_subgraph_index")
def scatter(call: Call) -> Tensor:
    """Updates that fall outside are dropped, by way of an extra row."""
    x, updates, op = call[0], call.like(call[2], call[0]), call.options["combination"]
    op = {"or": "maximum", "and": "minimum"}.get(op, op) if x.dtype == bool else op
    require(op in _SCATTERS, f"cannot combine {x.dtype} with {op!r}")
    inserted = _axes(call, "inserted_window_dims", x.info.rank)
    offsets = _axes(call, "update_window_dims", updates.info.rank)
    require_rank(x.info, len(inserted) + len(offsets))
    places = dict(zip((axis for axis in range(x.info.rank) if axis not in inserted), offsets))
    window = [updates.info.sizes[places[axis]] if axis in places else 1 for axis in range(x.info.rank)]
    if is_empty(*x.info.sizes):
        return x
    windows = _Windows(call, _axes(call, "scatter_dims_to_operand_dims", x.info.rank), window)
    batch = [axis for axis in range(updates.info.rank) if axis not in offsets]
    fits = same_sizes([updates.info.sizes[axis] for axis in batch], windows.batch)
    require(fits, f"{updates.info} does not fit the indices")
    updates = _arranged(call, updates, [*batch, *(places[axis] for axis in windows.order if axis in places)])
    rows = windows.rows(move_inside=False)
    count = rows.info.sizes[0]
    table = call.apply(
        layers.ScatterNd(op=_SCATTERS[op]),
        call.apply(layers.Pad(pads=((0, 1), (0, 0))), windows.table()),
        call.reshape(rows, (count, 1)),
        call.reshape(updates, (count, windows.width)),
    )
    y = call.reshape(call.cut(table, 0, None, -1), [x.info.sizes[axis] for axis in windows.order])
    return _arranged(call, y, _inverse(windows.order))
