"""Layers that move values without changing them. Each is a view where it can be, and strided copies otherwise."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.kernels.movement import Axis
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.strided import Copy, add_copies, add_rearranged, byte_strides, rearranged
from armlite_cpu.program import constant

_MAX_PAD_PIECES = 3**6


@LAYERS.register(layers.Transpose)
def lower_transpose(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Transpose)
    strides = [byte_strides(x)[axis] for axis in descriptor.permutation]
    add_rearranged(lowering, layer, "transpose", lowering.address(x), strides)


@LAYERS.register(layers.Slice)
def lower_slice(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Slice)
    cuts = list(zip(descriptor.ranges(x.info.sizes), byte_strides(x)))
    source = lowering.address(x) + sum(cut.start * stride for cut, stride in cuts)
    add_rearranged(lowering, layer, "slice", source, [cut.step * stride for cut, stride in cuts])


@LAYERS.register(layers.Split)
def lower_split(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Split)
    source, strides, copies = lowering.address(x), byte_strides(x), []
    for part in layer.outputs:
        if part.info.size and (lowering.readers[part] or part in lowering.results):
            copies += rearranged(lowering, part, source, part.info.sizes, strides)
        source += part.info.sizes[descriptor.axis] * strides[descriptor.axis]
    add_copies(lowering, layer, "split", copies)


@LAYERS.register(layers.Broadcast)
def lower_broadcast(lowering: Lowering, layer: Layer) -> None:
    (x,), (result,) = layer.inputs, layer.outputs
    strides = [0] * (result.info.rank - x.info.rank)
    strides += [stride * (size > 1) for size, stride in zip(x.info.sizes, byte_strides(x))]
    add_rearranged(lowering, layer, "broadcast", lowering.address(x), strides)


@LAYERS.register(layers.Tile)
def lower_tile(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Tile)
    sizes = [size for pair in zip(descriptor.repeats, x.info.sizes) for size in pair]
    strides = [each for stride in byte_strides(x) for each in (0, stride)]
    add_copies(lowering, layer, "tile", rearranged(lowering, result, lowering.address(x), sizes, strides))


@LAYERS.register(layers.Concat)
def lower_concat(lowering: Lowering, layer: Layer) -> None:
    descriptor, (result,) = layer.descriptor, layer.outputs
    assert isinstance(descriptor, layers.Concat)
    output = lowering.address(result)
    strides = byte_strides(result)
    copies = []
    is_contiguous = math.prod(result.info.sizes[: descriptor.axis]) == 1
    for part in layer.inputs:
        if part.info.size and part not in lowering.delivered and not (is_contiguous and lowering.embed(part, output)):
            axes = list(map(Axis, part.info.sizes, byte_strides(part), strides))
            copies.append(Copy(lowering.address(part), output, axes, part.dtype.itemsize))
        output += part.info.sizes[descriptor.axis] * strides[descriptor.axis]
    add_copies(lowering, layer, "concat", copies)


class _Piece(NamedTuple):
    """Neighbouring outputs along a padded axis, whose sources are evenly spaced."""

    output: int
    size: int
    source: int
    step: int


def _pieces(descriptor: layers.Pad, size: int, pads: tuple[int, int]) -> Iterator[_Piece]:
    yield _Piece(pads[0], size, 0, 1)
    if descriptor.mode == "constant" or not any(pads):
        return
    sources = np.pad(np.arange(size), pads, descriptor.mode)
    for start, stop in ((0, pads[0]), (pads[0] + size, len(sources))):
        steps = np.diff(sources[start:stop])
        turns = [*(start + 1 + np.flatnonzero(np.diff(steps))).tolist(), stop - 1]
        while start < stop:
            last = next((turn for turn in turns if turn > start), start)
            step = int(sources[start + 1] - sources[start]) if last > start else 0
            yield _Piece(start, last + 1 - start, int(sources[start]), step)
            start = last + 1


def _check_pad(layer: Layer) -> str | None:
    descriptor, sizes = layer.descriptor, layer.inputs[0].info.sizes
    assert isinstance(descriptor, layers.Pad)
    if descriptor.mode == "constant" or not layer.outputs[0].info.size:
        return None
    each = (itertools.islice(_pieces(descriptor, *axis), _MAX_PAD_PIECES + 1) for axis in zip(sizes, descriptor.pads))
    count = math.prod(len(list(pieces)) for pieces in each)
    return "its padding repeats the input too many times" if count > _MAX_PAD_PIECES else None


@LAYERS.register(layers.Pad, check=_check_pad)
def lower_pad(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Pad)
    source = lowering.address(x)
    output = lowering.address(result)
    itemsize = x.dtype.itemsize
    reads, writes, copies = byte_strides(x), byte_strides(result), []
    for box in itertools.product(*(_pieces(descriptor, *axis) for axis in zip(x.info.sizes, descriptor.pads))):
        axes = [Axis(piece.size, piece.step * read, write) for piece, read, write in zip(box, reads, writes)]
        at = _dot([piece.source for piece in box], reads)
        to = _dot([piece.output for piece in box], writes)
        copies.append(Copy(source + at, output + to, axes, itemsize))
    if descriptor.mode == "constant":
        fill = constant(descriptor.fill(x.info).reshape(1))
        for corner, sizes in _margins(x.info.sizes, descriptor.pads):
            axes = [Axis(size, 0, write) for size, write in zip(sizes, writes)]
            copies.append(Copy(fill, output + _dot(corner, writes), axes, itemsize))
    add_copies(lowering, layer, "pad", copies)


def _margins(sizes: Sequence[int], pads: Sequence[tuple[int, int]]) -> Iterator[tuple[list[int], list[int]]]:
    """The corner and the sizes of each box of padding. No two overlap."""
    full = [size + sum(pad) for size, pad in zip(sizes, pads)]
    inside = [before for before, _ in pads]
    for axis, (before, after) in enumerate(pads):
        for start, count in ((0, before), (before + sizes[axis], after)):
            yield [*inside[:axis], start], [*sizes[:axis], count, *full[axis + 1 :]]


def _dot(coordinates: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, coordinates, strides))
