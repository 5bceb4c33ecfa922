"""Layers that move values without changing them. Each is a view where it can be, and strided copies otherwise."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial

from armlite import layers
from armlite.backends import Layer
from armlite.sizes import greatest
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.views import channels_of
from armlite_cpu.movement.margin_kernel import FillMargins
from armlite_cpu.movement.strided import Copy, add_copies, add_rearranged, dense_strides, rearranged
from armlite_cpu.movement.strided_kernel import Axis
from armlite_cpu.scheduling.addresses import constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, filled

_register = partial(LAYERS.register, open_sizes=True, takes_empty=True)


@_register(layers.Transpose)
def lower_transpose(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Transpose)
    source = lowering.exact_view(x)
    strides = source.strides(x.info.sizes)
    add_rearranged(lowering, layer, "transpose", source, [strides[axis] for axis in descriptor.permutation])


@_register(layers.Slice)
def lower_slice(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Slice)
    source = lowering.exact_view(x)
    cuts = list(zip(descriptor.cuts(x.info.sizes), source.strides(x.info.sizes)))
    source = source._replace(address=source.address + sum(cut.start * stride for cut, stride in cuts))
    add_rearranged(lowering, layer, "slice", source, [cut.step * stride for cut, stride in cuts])


@_register(layers.Split)
def lower_split(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Split)
    source, copies = lowering.exact_view(x), []
    strides = source.strides(x.info.sizes)
    for part in layer.outputs:
        if part.info.size and (lowering.readers[part] or part in lowering.results):
            copies += rearranged(lowering, part, source, part.info.sizes, strides)
        source = source._replace(address=source.address + part.info.sizes[descriptor.axis] * strides[descriptor.axis])
    add_copies(lowering, layer, "split", copies)


@_register(layers.Broadcast)
def lower_broadcast(lowering: Lowering, layer: Layer) -> None:
    (x,), (result,) = layer.inputs, layer.outputs
    source, strides = lowering.exact_view(x), [0] * (result.info.rank - x.info.rank)
    strides += [stride * (size != 1) for size, stride in zip(x.info.sizes, source.strides(x.info.sizes))]
    add_rearranged(lowering, layer, "broadcast", source, strides)


@_register(layers.Tile)
def lower_tile(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Tile)
    sizes = [size for pair in zip(descriptor.repeats, x.info.sizes) for size in pair]
    source = lowering.exact_view(x)
    strides = [each for stride in source.strides(x.info.sizes) for each in (0, stride)]
    add_copies(lowering, layer, "tile", rearranged(lowering, result, source, sizes, strides))


@_register(layers.Concat)
def lower_concat(lowering: Lowering, layer: Layer) -> None:
    descriptor, (result,) = layer.descriptor, layer.outputs
    assert isinstance(descriptor, layers.Concat)
    output, type, pitch = whole = lowering.destination(result)
    strides, copies = whole.strides(result.info.sizes), []
    is_contiguous = math.prod(result.info.sizes[: descriptor.axis]) == 1 and pitch == channels_of(result)
    for part in layer.inputs:
        if part.info.size and (source := lowering.exact_view(part)) != (output, type, pitch):
            source = source if source.type == type else lowering.dense(part, type)
            may_move = is_contiguous and source.pitch == channels_of(part)
            if not (may_move and lowering.embed(source.address, part.info.size * type.itemsize, output)):
                axes = list(map(Axis, part.info.sizes, source.strides(part.info.sizes), strides))
                copies.append(Copy(source.address, output, axes, type.itemsize))
        output += part.info.sizes[descriptor.axis] * strides[descriptor.axis]
    add_copies(lowering, layer, "concat", copies)


@_register(layers.Pad)
def lower_pad(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Pad)
    source = lowering.exact_view(x)
    output, itemsize = lowering.destination(result, source.type, spaced=False).address, source.type.itemsize
    reads, writes = source.strides(x.info.sizes), dense_strides(result.info.sizes, itemsize)
    inside = output + _dot([before for before, _ in descriptor.pads], writes)
    copies = [Copy(source.address, inside, list(map(Axis, x.info.sizes, reads, writes)), itemsize)]
    if descriptor.mode == "constant":
        fill = constant(descriptor.fill(x.info).reshape(1).astype(source.type.dtype))
        for corner, sizes in _margins(x.info.sizes, descriptor.pads):
            axes = [Axis(size, 0, write) for size, write in zip(sizes, writes)]
            copies.append(Copy(fill, output + _dot(corner, writes), axes, itemsize))
    add_copies(lowering, layer, "pad", copies)
    for axis, pads in reversed(list(enumerate(descriptor.pads))):
        if descriptor.mode != "constant" and any(pads):
            _repeat_into_margins(lowering, layer, descriptor, axis)


def _repeat_into_margins(lowering: Lowering, layer: Layer, descriptor: layers.Pad, axis: int) -> None:
    """Fill the result's margins on one axis from its middle, once the later axes are done."""
    (x,), (result,), mode = layer.inputs, layer.outputs, descriptor.mode
    (before, after), size, view = descriptor.pads[axis], x.info.sizes[axis], lowering.exact_view(result)
    strides, itemsize = view.strides(result.info.sizes), view.type.itemsize
    output, run = view.address, strides[axis]
    # The step of the sources, and the first of them for each margin, if the middle is long enough to hold them all.
    step, starts = {
        "edge": (0, (0, size - 1)),
        "wrap": (1, (size - before, 0)),
        "reflect": (-1, (before, size - 2)),
        "symmetric": (-1, (before - 1, size - 1)),
    }[mode]
    is_short = 1 if mode == "edge" else filled(greatest(size + (mode != "reflect") - greatest(before, after), 0))
    middle = output + _dot([pad for pad, _ in descriptor.pads[: axis + 1]], strides)
    others = [*map(Axis, x.info.sizes[:axis], strides, strides), Axis(run // itemsize, itemsize, itemsize)]
    copies = [
        Copy(middle + start * run, middle + place * run, [*others, Axis(count, step * run, run)], itemsize)
        for start, place, count in zip(starts, (-before, size), (before, after))
    ]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(FillMargins(mode, run), start, stop, before, size, after, output)

    if is_short:
        add_copies(lowering, layer, "pad", copies, needed=is_short)
    if count := math.prod(result.info.sizes[:axis]) * (before + after) * filled(run) * (1 - is_short):
        lowering.add(Operation((layer,), "pad", count, count * (20 + run // 16), emit))


def _margins(sizes: Sequence[int], pads: Sequence[tuple[int, int]]) -> Iterator[tuple[list[int], list[int]]]:
    """The corner and the sizes of each box of padding. No two overlap."""
    full = [size + sum(pad) for size, pad in zip(sizes, pads)]
    inside = [before for before, _ in pads]
    for axis, (before, after) in enumerate(pads):
        for start, count in ((0, before), (before + sizes[axis], after)):
            yield [*inside[:axis], start], [*sizes[:axis], count, *full[axis + 1 :]]


def _dot(coordinates: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, coordinates, strides))
