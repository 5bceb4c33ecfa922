"""Operators that move values, or that give shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, conform, lowers
from armlite.layers.checks import axis_index, axis_indices, broadcast, common_size, is_empty, same_sizes
from armlite.layers.shapes import indices_below, size_tensor
from armlite.sizes import agree, at_least, greatest, least
from armlite.tensor import Tensor

Cut = tuple[int | None, int | None, int]
_WHOLE: Cut = (None, None, 1)


@lowers("RESHAPE", options="Reshape")
def reshape(call: Call) -> Tensor:
    given = call.optional(1)
    if given is not None and given.info.rank == 1:
        shape = call.sizes_or_rest(1)
    else:
        shape = call.options["new_shape"].tolist()
        shape = [] if shape == [0] else shape  # how old files write a scalar
    if -1 in shape and is_empty(*(size for size in shape if size != -1)):
        held, known = (math.prod(size for size in sizes if size > 0) for sizes in (call[0].info.sizes, shape))
        shape[shape.index(-1)] = held // known
    return call.apply(layers.Reshape(shape=tuple(shape)), call[0])


@lowers("SQUEEZE", options="Squeeze")
def squeeze(call: Call) -> Tensor:
    x, named = call[0], call.options["squeeze_dims"].tolist()
    axes = axis_indices(named, x.info.rank) or [axis for axis, size in enumerate(x.info.sizes) if 0 < size < 2]
    require(all(agree(x.shape[axis] or x.info.sizes[axis], 1) for axis in axes), f"cannot squeeze {axes} from {x.info}")
    return call.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@lowers("EXPAND_DIMS")
def expand_dims(call: Call) -> Tensor:
    return _with_axis(call, call[0], call.integers(1, 1)[0])


def _with_axis(call: Call, x: Tensor, axis: int) -> Tensor:
    axis = axis_index(axis, x.info.rank + 1)
    return call.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lowers("TRANSPOSE")
def transpose(call: Call) -> Tensor:
    return call.transpose(call[0], *(axis_index(axis, call[0].info.rank) for axis in call.integers(1)))


def _joined(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    rescaled = call.output.dtype.itemsize <= 2 and call.output.quantization
    parts = [call.stored(part) if rescaled and part.info.quantization else call.plain(part) for part in parts]
    if rescaled:
        parts = [conform(call.graph, part, call.output) for part in parts]
    return call.apply(layers.Concat(axis=axis), *parts)


@lowers("CONCATENATION", options="Concatenation")
def concatenation(call: Call) -> Tensor:
    parts = [part if part.info.rank else call.reshape(part, (1,)) for part in call.all_inputs()]
    return call.activate(_joined(call, parts, call.options["axis"]))


@lowers("PACK", options="Pack")
def pack(call: Call) -> Tensor:
    axis = call.options["axis"]
    return _joined(call, [_with_axis(call, part, axis) for part in call.all_inputs()], axis)


@lowers("UNPACK", options="Unpack")
def unpack(call: Call) -> Sequence[Tensor]:
    x, count = call[0], len(call.node.outputs)
    axis = axis_index(call.options["axis"], x.info.rank)
    parts = call.graph.apply_all(layers.Split(axis=axis, parts=(1,) * count), x)
    return [call.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


@lowers("SPLIT")
def split(call: Call) -> Sequence[Tensor]:
    return call.graph.apply_all(layers.Split(axis=call.integers(0, 1)[0], parts=len(call.node.outputs)), call[1])


@lowers("SPLIT_V")
def split_v(call: Call) -> Sequence[Tensor]:
    sizes = call.sizes_or_rest(1, len(call.node.outputs))
    return call.graph.apply_all(layers.Split(axis=call.integers(2, 1)[0], parts=tuple(sizes)), call[0])


def _pads(call: Call) -> tuple[tuple[int, int], ...]:
    amounts = call.positions(1, 2 * call[0].info.rank)
    return tuple(zip(amounts[::2], amounts[1::2]))


@lowers("PAD", "PADV2")
def pad(call: Call) -> Tensor:
    x, pads, fill = call[0], _pads(call), call.optional(2)
    if fill is None:
        return call.apply(layers.Pad(pads=pads), x)
    return padded(call, x, pads, call.scalar(2))


def padded(call: Call, x: Tensor, pads: tuple[tuple[int, int], ...], fill: Tensor) -> Tensor:
    """Pads with a scalar that need not be a constant."""
    fill = call.like(fill, x)
    if fill.value is not None and x.dtype.kind != "c":
        return call.apply(layers.Pad(pads=pads, value=fill.value.item() + 0), x)
    inside = call.apply(layers.Broadcast(shape=x.info.sizes), call.constant(True, bool))
    return call.apply(layers.Select(), *(call.apply(layers.Pad(pads=pads), t) for t in (inside, x)), fill)


@lowers("MIRROR_PAD", options="MirrorPad")
def mirror_pad(call: Call) -> Tensor:
    return call.apply(layers.Pad(pads=_pads(call), mode="symmetric" if call.options["mode"] else "reflect"), call[0])


@lowers("SLICE")
def slice_(call: Call) -> Tensor:
    x = call[0]
    counts = call.sizes_or_rest(2, x.info.rank)
    require(all(count >= -1 for count in counts), f"the sizes {counts} are negative")
    if -1 not in counts and x.info.is_static and _from_data(call, call[1]):
        return _slice_at(call, x, call.reshape(call[1], (x.info.rank,)), counts)
    cuts = []
    for axis, (start, count) in enumerate(zip(call.positions(1, x.info.rank), counts)):
        whole = (start, count) == (0, -1)
        fits = whole or (at_least(start, 0) and at_least(x.shape[axis] or x.info.sizes[axis], start + max(count, 0)))
        require(fits, f"{count} values from {start} do not lie within axis {axis} of {x.info}")
        cuts.append((start, None if count < 0 else start + count, 1))
    return _sliced(call, x, cuts, [None if count < 0 else count for count in counts])


def _sliced(call: Call, x: Tensor, cuts: Sequence[Cut], counts: Sequence[int | None]) -> Tensor:
    """A slice that is known to lie inside. Saying so makes an open length such as `min(size, 1)` plainly 1."""
    y = call.apply(layers.Slice(slices=tuple(cuts)), x)
    for found, count in zip(y.shape, counts):
        common_size(found, count, "the lengths of the slice")
    return y


def _from_data(call: Call, tensor: Tensor) -> bool:
    """Whether it is still not known of a tensor what it holds, once the graph's input shapes are."""
    if tensor.value is not None or tensor.entries is not None:
        return False
    return all(source.info.is_static for source in call.graph.sources) or call.graph.producer(tensor) is None


def _slice_at(call: Call, x: Tensor, starts: Tensor, counts: Sequence[int]) -> Tensor:
    """A slice of known size at a place that comes from data is a gather, which keeps the shape known."""
    for axis, (count, size) in enumerate(zip(counts, x.info.sizes)):
        require(at_least(size, count), f"{count} values do not lie within axis {axis} of {x.info}")
        if count != size:
            offsets = indices_below(call.graph, count, starts.dtype)
            indices = call.binary("add", call.cut(starts, 0, axis, axis + 1), offsets)
            x = call.apply(layers.Gather(axis=axis), x, indices)
    return x


@lowers("STRIDED_SLICE", options="StridedSlice")
def strided_slice(call: Call) -> Tensor:
    x, starts = call[0], call.positions(1)
    ends, steps = call.positions(2, len(starts)), call.integers(3, len(starts))

    def marked(mask: str, place: int) -> bool:
        return bool(call.options[f"{mask}_mask"] >> place & 1)

    places = range(len(starts))
    ellipses = [place for place in places if marked("ellipsis", place)]
    named = sum(not marked("new_axis", place) for place in places if place not in ellipses)
    require(len(ellipses) <= 1 and named <= x.info.rank, f"the slice names more axes than {x.info} has")
    cuts: list[Cut] = []
    kept: list[int | None] = []  # the input axis behind each output axis; None for a new one
    for place, start, end, step in zip(places, starts, ends, steps):
        axis = len(cuts)
        if place in ellipses:
            cuts += [_WHOLE] * (x.info.rank - named)
            kept += range(axis, len(cuts))
        elif marked("new_axis", place):
            kept.append(None)
        elif marked("shrink_axis", place):
            start = 0 if marked("begin", place) else start
            size = x.shape[axis] or x.info.sizes[axis]
            fits = at_least(start, -size) and at_least(size, start + 1)
            require(fits, f"index {start} is out of range for axis {axis} of {x.info}")
            start += size if start < 0 else 0
            cuts.append((start, start + 1, 1))
        else:
            if call.options["offset"]:
                size = x.info.sizes[axis]
                start = 0 if marked("begin", place) else greatest(start + size, 0) if start < 0 else least(start, size)
                end += start
            cuts.append((None if marked("begin", place) else start, None if marked("end", place) else end, step))
            kept.append(axis)
    kept += range(len(cuts), x.info.rank)
    cuts += [_WHOLE] * (x.info.rank - len(cuts))
    y = _sliced(call, x, cuts, [None if axis in kept else 1 for axis in range(x.info.rank)])
    if kept == list(range(x.info.rank)):
        return y
    return call.reshape(y, [1 if source is None else y.shape[source] for source in kept])


@lowers("REVERSE_V2")
def reverse(call: Call) -> Tensor:
    rank = call[0].info.rank
    axes = axis_indices(call.integers(1), rank)
    return call.apply(layers.Slice(slices=tuple((None, None, -1 if a in axes else 1) for a in range(rank))), call[0])


@lowers("TILE")
def tile(call: Call) -> Tensor:
    return call.apply(layers.Tile(repeats=tuple(call.sizes(1))), call[0])


@lowers("BROADCAST_TO")
def broadcast_to(call: Call) -> Tensor:
    shape = tuple(call.sizes(1))
    require(same_sizes(broadcast(call[0].info.sizes, shape), shape), f"cannot broadcast {call[0].info} to {shape}")
    return call.apply(layers.Broadcast(shape=shape), call[0])


@lowers("BROADCAST_ARGS")
def broadcast_args(call: Call) -> Tensor:
    sizes = [size or 0 for size in broadcast(tuple(call.sizes(0)), tuple(call.sizes(1)))]
    return size_tensor(call.graph, sizes, dtype=call.output.dtype)


@lowers("FILL")
def fill(call: Call) -> Tensor:
    return call.apply(layers.Broadcast(shape=tuple(call.sizes(0))), call.scalar(1))


@lowers("ZEROS_LIKE")
def zeros_like(call: Call) -> Tensor:
    return call.apply(
        layers.Broadcast(shape=call[0].info.sizes), call.constant(call.output.zero_point, call.output.dtype)
    )


@lowers("SHAPE")
def shape(call: Call) -> Tensor:
    return call.cast(call.apply(layers.ShapeOf(), call[0]), call.output.dtype)


@lowers("RANK")
def rank(call: Call) -> Tensor:
    return call.constant(call[0].info.rank, call.output.dtype)


@lowers("BITCAST")
def bitcast(call: Call) -> Tensor:
    """Between types of different sizes, a last axis holds the parts of each wider value, the lowest first."""
    x, dtype = call.plain(call[0]), call.output.dtype
    old, new = x.dtype.itemsize, dtype.itemsize
    require(max(old, new) <= 8, "values of more than 8 bytes cannot be cast")
    if old != new:
        wide = np.dtype(f"u{max(old, new)}")
        shifts = call.constant(np.arange(0, 8 * wide.itemsize, 8 * min(old, new)), wide)
        bits = call.cast(call.apply(layers.Bitcast(dtype=np.dtype(f"u{old}")), x), wide)
        if old > new:
            x = call.cast(call.binary("shift_right", _with_axis(call, bits, -1), shifts), np.dtype(f"u{new}"))
        else:
            require(
                same_sizes(x.info.sizes[-1:], (new // old,)), f"the last axis of {x.info} does not make one {dtype}"
            )
            x = call.apply(layers.Reduce(op="sum", axes=(-1,)), call.binary("shift_left", bits, shifts))
    return call.apply(layers.Bitcast(dtype=dtype), x)
