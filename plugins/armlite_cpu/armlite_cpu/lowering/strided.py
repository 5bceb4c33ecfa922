"""Planning strided copies: the fewest axes, a tile that fills vectors on both sides, and shares for threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from armlite import Tensor
from armlite.backends import Layer
from armlite_cpu.ir.shuffles import SEGMENT_BYTES
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.base import floor_power
from armlite_cpu.kernels.movement import Axis, CopyTiles, Move, TransposeTiles
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.fusion import destination
from armlite_cpu.program import Address, Chunk, Operation, Rows, spans
from armlite_cpu.targets.base import Target

_SHARES = 256
_TILE_VECTORS = 8
_UNROLL = 4
_ENOUGH_TO_SHARE = 16
_LINE_BYTES = 64
_CROWDED_BYTES = 512
"""Lines that are a multiple of this apart compete for a few sets of the cache."""


class Copy(NamedTuple):
    """Items of `itemsize` bytes, over axes whose strides are in bytes."""

    source: Address
    output: Address
    axes: Sequence[Axis]
    itemsize: int


class Plan(NamedTuple):
    kernel: Move
    loops: tuple[Axis, ...]
    cycles: float


def dense_strides(sizes: Sequence[int], itemsize: int) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) * itemsize for axis in range(len(sizes))]


def byte_strides(tensor: Tensor) -> list[int]:
    return dense_strides(tensor.info.sizes, tensor.dtype.itemsize)


def rearranged(
    lowering: Lowering, result: Tensor, source: Address, sizes: Sequence[int], strides: Iterable[int]
) -> list[Copy]:
    """The copy that makes `result` from a strided source, or none if it is now a view of that source."""
    itemsize, strides = result.dtype.itemsize, list(strides)
    writes = dense_strides(sizes, itemsize)
    if all(size == 1 or read == write for size, read, write in zip(sizes, strides, writes)):
        lowering.alias(result, source)
        return []
    output, pitch = destination(lowering, result)
    channels = result.info.sizes[-1]
    writes = [write if write < channels * itemsize else write // channels * pitch for write in writes]
    return [Copy(source, output, list(map(Axis, sizes, strides, writes)), itemsize)]


def add_rearranged(lowering: Lowering, layer: Layer, name: str, source: Address, strides: Iterable[int]) -> None:
    """Make the layer's output from a source with a stride for each of its axes."""
    (x,), (result,) = layer.inputs, layer.outputs
    copies = rearranged(lowering, result, source, result.info.sizes, strides)

    def emit_rows(chunk: Chunk, start: int, stop: int) -> None:
        source, output, (batch, rows, *axes), itemsize = copies[0]
        for picture, first, end in spans(start, stop, rows.size):
            at = picture * batch.source + first * rows.source
            to = picture * batch.output + first * rows.output
            band = Copy(source + at, output + to, [rows._replace(size=end - first), *axes], itemsize)
            call_copy(chunk, lowering.target, band)

    rows = None
    if copies and result.info.rank == 4:  # it may read any of its source, and so can only start a chain of bands
        rows = Rows(x, False, result, copies[0].output, lambda *_: (0, 0), emit_rows)
    add_copies(lowering, layer, name, copies, rows)


def add_copies(lowering: Lowering, layer: Layer, name: str, copies: Iterable[Copy], rows: Rows | None = None) -> None:
    """One operation for copies whose outputs do not overlap. A share is the same fraction of each."""
    planned = [
        (copy, _plan(tuple(copy.axes), copy.itemsize, lowering.target.vector_bytes))
        for copy in copies
        if all(axis.size for axis in copy.axes)
    ]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for copy, plan in planned:
            _call_share(chunk, copy, plan, start, stop)

    if planned:
        lowering.add(Operation((layer,), name, _SHARES, sum(plan.cycles for _, plan in planned), emit, rows=rows))


def call_copy(chunk: Chunk, target: Target, copy: Copy) -> None:
    """Make one whole copy as part of another operation."""
    _call_share(chunk, copy, _plan(tuple(copy.axes), copy.itemsize, target.vector_bytes), 0, _SHARES)


def _call_share(chunk: Chunk, copy: Copy, plan: Plan, start: int, stop: int) -> None:
    loops, blocks = list(plan.loops), plan.kernel.blocks
    tiles = [axis.size // block for axis, block in zip(loops, blocks)]
    cut = max(range(len(loops)), key=lambda index: min(tiles[index], _ENOUGH_TO_SHARE))
    first, end = (tiles[cut] * share // _SHARES * blocks[cut] for share in (start, stop))
    if first < end:
        axis = loops[cut]
        loops[cut] = axis._replace(size=(axis.size if stop == _SHARES else end) - first)
        addresses = copy.source + first * axis.source, copy.output + first * axis.output
        chunk.call(plan.kernel, *addresses, *(number for loop in loops for number in loop))


@functools.lru_cache(maxsize=1024)
def _plan(given: tuple[Axis, ...], itemsize: int, vector_bytes: int) -> Plan:
    unit, axes = _simplified(given, itemsize)
    element, wide = Type("u", 8 * unit), vector_bytes // unit
    run = axes[0].size * unit if axes and axes[0][1:] == (1, 1) else unit
    blocks = _transposing_tile(axes, SEGMENT_BYTES // unit, wide)
    kernel: Move
    if blocks:
        tile, order, loops = _split(axes, _whole_lines(axes, blocks, unit), unit)
        height, width = blocks.values()
        kernel = TransposeTiles(element, tile, order, (height, width))
    else:
        lanes = wide if unit >= 4 or all(axis.source == 0 for axis in axes) else SEGMENT_BYTES // unit
        blocks = _shuffling_tile(axes, lanes) if run < SEGMENT_BYTES else {}
        shuffles = bool(blocks)
        if not shuffles:
            lanes = wide
            if run > unit:
                blocks = {0: axes[0].size if axes[0].size <= _TILE_VECTORS * wide else _UNROLL * wide}
        _unroll(axes, blocks, lanes)
        tile, order, loops = _split(axes, blocks, unit)
        kernel = CopyTiles(element, tile, order, lanes, shuffles)
    nbytes = math.prod(axis.size for axis in axes) * unit
    return Plan(kernel, loops, nbytes / min(max(run, 6), 16))


def _simplified(given: Sequence[Axis], itemsize: int) -> tuple[int, list[Axis]]:
    """The widest element that the copy allows, and the fewest axes counted in it, the output's densest first."""
    axes = [Axis(itemsize, 1, 1)]
    for axis in sorted((axis for axis in given if axis.size > 1), key=lambda axis: axis.output):
        size, source, output = axes[-1]
        if axis[1:] == (size * source, size * output):
            axes[-1] = Axis(size * axis.size, source, output)
        else:
            axes.append(axis)
    unit = math.gcd(8, axes[0].size, *(stride for axis in axes[1:] for stride in axis[1:]))
    run = [Axis(axes[0].size // unit, 1, 1)] if axes[0].size > unit else []
    return unit, run + [Axis(size, source // unit, output // unit) for size, source, output in axes[1:]]


def _transposing_tile(axes: Sequence[Axis], segment: int, lanes: int) -> dict[int, int]:
    """Blocks of two axes, if one is dense in the output and another in the source, and neither is very short."""
    across = next((index for index, axis in enumerate(axes) if axis.source == 1), 0)
    if not across or axes[0].output != 1 or not axes[0].source or min(axes[0].size, axes[across].size) < 4:
        return {}
    return {0: min(lanes, floor_power(axes[0].size)), across: min(segment, floor_power(axes[across].size))}


def _whole_lines(axes: Sequence[Axis], blocks: dict[int, int], unit: int) -> dict[int, int]:
    """Widen a transposing tile to use up the cache lines that would evict each other before the next tile's turn."""
    rows, columns = blocks
    crowded = {rows: axes[columns].output, columns: axes[rows].source}
    return {
        index: block
        if crowded[index] * unit % _CROWDED_BYTES
        else min(_LINE_BYTES // unit, floor_power(axes[index].size))
        for index, block in blocks.items()
    }


def _shuffling_tile(axes: Sequence[Axis], lanes: int) -> dict[int, int]:
    """Blocks that fill vectors of output and use up vectors of source, if few shuffles do that."""
    if not axes or axes[0].output != 1:
        return {}
    writes = _dense_blocks([(axis.output, axis.size) for axis in axes], lanes)
    reads = _dense_blocks([(abs(axis.source), axis.size) for axis in axes], lanes)
    for blocks in ({index: max(writes.get(index, 1), reads.get(index, 1)) for index in writes | reads}, writes):
        offsets = {0}
        for index, block in blocks.items():
            offsets = {offset + step * abs(axes[index].source) for offset in offsets for step in range(block)}
        if 2 * len({offset // lanes for offset in offsets}) <= math.prod(blocks.values()) <= _TILE_VECTORS * lanes:
            return blocks
    return {}


def _dense_blocks(axes: Sequence[tuple[int, int]], lanes: int) -> dict[int, int]:
    """How much of each axis, given by stride and size, it takes to make whole vectors without a gap."""
    blocks, reach = {}, 1
    for index, (stride, size) in sorted(enumerate(axes), key=lambda item: item[1]):
        if stride == reach and reach < lanes:
            blocks[index] = size if reach * size <= 2 * lanes else min(size, lanes // math.gcd(reach, lanes))
            reach *= size
    return blocks


def _unroll(axes: Sequence[Axis], blocks: dict[int, int], lanes: int) -> None:
    """Enlarge a tile that is too small to pay for its loop."""
    index = next((index for index, axis in enumerate(axes) if blocks.get(index, 1) < axis.size), None)
    if index is not None and math.prod(blocks.values()) <= lanes:
        block = blocks.get(index, 1)
        blocks[index] = block * min(_UNROLL, floor_power(axes[index].size // block))


def _split(
    axes: Sequence[Axis], blocks: dict[int, int], unit: int
) -> tuple[tuple[Axis, ...], tuple[int, ...], tuple[Axis, ...]]:
    """The tile, and the blocks and axes of the loops around it, with those that stay nearest in memory innermost."""
    tile = tuple(axes[index]._replace(size=block) for index, block in sorted(blocks.items()) if block > 1)
    loops = [(axis, blocks.get(index, 1)) for index, axis in enumerate(axes) if blocks.get(index, 1) < axis.size]
    loops.sort(key=lambda loop: (min(abs(loop[0].source) or math.inf, loop[0].output), loop[0].size), reverse=True)
    loops = loops or [(Axis(1, 0, 0), 1)]
    in_bytes = tuple(Axis(size, source * unit, output * unit) for (size, source, output), _ in loops)
    return tile, tuple(block for _, block in loops), in_bytes
