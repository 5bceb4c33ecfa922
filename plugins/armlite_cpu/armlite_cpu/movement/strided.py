"""Planning strided copies: the fewest axes, and a tile that fills vectors on both sides.

Sizes and strides may be open. No copy reads past the end of a caller's array, so sources may be exact addresses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from armlite import Tensor
from armlite.backends import Layer
from armlite.sizes import Dim, evaluate, least
from armlite_cpu.conv.pictures import sized
from armlite_cpu.ir.kernel import floor_power
from armlite_cpu.ir.shuffles import SEGMENT_BYTES
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.views import View
from armlite_cpu.movement.strided_kernel import PARTS, Axis, CopyRuns, CopyTiles, Move, TransposeTiles
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, Rows, scaled
from armlite_cpu.targets.base import Target

_LARGE = 1009
"""What an open size is planned as: longer than any tile, and a multiple of nothing."""
_TILE_VECTORS = 8
_UNROLL = 4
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
    fits: int = 1
    """It is used where this is above 0."""


class Tiling(NamedTuple):
    blocks: dict[int, int]
    """How much of each axis a tile covers."""
    part: tuple[int, int] | None = None
    """Of a tile that is transposed. The other fields are those of `CopyTiles`."""
    lanes: int = 1
    shuffles: bool = False


def dense_strides(sizes: Sequence[int], itemsize: int) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) * itemsize for axis in range(len(sizes))]


def byte_strides(tensor: Tensor) -> list[int]:
    return dense_strides(tensor.info.sizes, tensor.dtype.itemsize)


def rearranged(
    lowering: Lowering, result: Tensor, source: View, sizes: Sequence[int], strides: Iterable[int]
) -> list[Copy]:
    """The copy that makes `result` from a strided source, or none if it is now a view of that source.

    The sizes are the result's, or a pair of factors for each of those.
    """
    itemsize, strides = source.type.itemsize, list(strides)
    writes = dense_strides(sizes, itemsize)
    if all(size == 1 or read == write for size, read, write in zip(sizes, strides, writes)):
        lowering.alias(result, View.dense(result, source.address, source.type))
        return []
    if result in lowering.homes.slices:
        lowering.alias(result, source)
        return []
    output = lowering.destination(result, source.type)
    channels = len(sizes) - len(sizes) // result.info.rank
    writes[:channels] = dense_strides(sizes[:channels], output.pitch * itemsize)
    return [Copy(source.address, output.address, list(map(Axis, sizes, strides, writes)), itemsize)]


def add_rearranged(lowering: Lowering, layer: Layer, name: str, source: View, strides: Iterable[int]) -> None:
    """Make the layer's output from a source with a stride for each of its axes."""
    (x,), (result,) = layer.inputs, layer.outputs
    copies = rearranged(lowering, result, source, result.info.sizes, strides)

    def emit_rows(chunk: Chunk, start: int, stop: int) -> None:
        source, output, (batch, rows, *axes), itemsize = copies[0]
        for picture, first, end in chunk.spans(start, stop, rows.size):
            at, to = picture * batch.source + first * rows.source, picture * batch.output + first * rows.output
            band = Copy(source + at, output + to, [rows._replace(size=end - first), *axes], itemsize)
            call_copy(chunk, lowering.target, band)

    rows = None
    if copies and result.info.rank == 4:  # it may read any of its source, and so can only start a chain of bands
        rows = sized(Rows(x, False, result, copies[0].output, lambda *_: (0, 0), lambda _: 0, emit_rows), lowering)
    add_copies(lowering, layer, name, copies, rows)


def add_copies(
    lowering: Lowering, layer: Layer, name: str, copies: Iterable[Copy], rows: Rows | None = None, needed: int = 1
) -> None:
    """One operation for copies whose outputs do not overlap. A share is the same fraction of each."""
    copies = [copy for copy in copies if all(axis.size for axis in copy.axes)]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for copy in copies:
            call_copy(chunk, lowering.target, copy, start, stop)

    if copies:
        lowering.add(Operation((layer,), name, PARTS, sum(map(_cycles, copies)), emit, rows=rows, needed=needed))


def call_copy(chunk: Chunk, target: Target, copy: Copy, start: int = 0, stop: int = PARTS) -> None:
    """Make a copy, or a share of it, as part of an operation."""
    for kernel, loops, fits in _plans(copy, target.vector_bytes):
        for _ in chunk.when(fits):
            chunk.call(kernel, start, stop, copy.source, copy.output, *(number for loop in loops for number in loop))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that go through the same places as these, which come innermost first."""
    fewest: list[Axis] = []
    for axis in axes:
        if fewest and axis[1:] == (fewest[-1].size * fewest[-1].source, fewest[-1].size * fewest[-1].output):
            fewest[-1] = fewest[-1]._replace(size=fewest[-1].size * axis.size)
        elif axis.size != 1 or not fewest:
            fewest.append(axis)
    return fewest


def _large(size: int) -> int:
    return max(abs(evaluate(size, lambda _: _LARGE)), _LARGE) if isinstance(size, Dim) else size


def _factor(size: int) -> int:
    """The greatest number that surely divides the size, and so the least that it can be, apart from 0."""
    return math.gcd(*size.terms.values()) if isinstance(size, Dim) else size


def _byte_axes(copy: Copy) -> list[Axis]:
    """The fewest axes, the output's densest first. The very first is a run of bytes."""
    return merged([Axis(copy.itemsize, 1, 1), *sorted(copy.axes, key=lambda axis: _large(axis.output))])


def _cycles(copy: Copy) -> int:
    axes = _byte_axes(copy)
    return scaled(math.prod(axis.size for axis in axes), 1 / min(max(_large(axes[0].size), 6), 16))


def _plans(copy: Copy, vector_bytes: int) -> list[Plan]:
    """The plan for large sizes, and one for the rest if open sizes may be too small for its tile."""
    run, *axes = _byte_axes(copy)
    if isinstance(run.size, Dim):
        return [Plan(CopyRuns(U8, (), (*[1] * len(axes), _LINE_BYTES)), (*reversed(axes), run))]
    unit = math.gcd(8, run.size, *(_factor(stride) for axis in axes for stride in axis[1:]))
    axes = [Axis(size, source // unit, output // unit) for size, source, output in axes]
    if run.size > unit:
        axes.insert(0, Axis(run.size // unit, 1, 1))

    def plan(assumed: Callable[[int], int]) -> Plan:
        numbers = tuple(Axis(assumed(size), _large(source), _large(output)) for size, source, output in axes)
        return _plan(axes, _tiling(numbers, unit, vector_bytes), unit, not copy.source.buffer.has_slack)

    wide = plan(_large)
    return [wide, plan(_factor)._replace(fits=1 - wide.fits)] if isinstance(wide.fits, Dim) else [wide]


def _plan(axes: Sequence[Axis], tiling: Tiling, unit: int, exact: bool) -> Plan:
    """The tile and the loops around it, with those that stay nearest in memory innermost."""
    blocks, part, lanes, shuffles = tiling
    tile = tuple(axes[index]._replace(size=block) for index, block in sorted(blocks.items()) if block > 1)
    loops = [(axis, blocks.get(index, 1)) for index, axis in enumerate(axes) if blocks.get(index, 1) != axis.size]
    loops.sort(key=lambda loop: _nearness(*map(_large, loop[0])), reverse=True)
    loops = loops or [(Axis(1, 0, 0), 1)]
    fields = Type("u", 8 * unit), tile, tuple(block for _, block in loops)
    return Plan(
        TransposeTiles(*fields, part) if part else CopyTiles(*fields, lanes, shuffles, exact and shuffles),
        tuple(Axis(size, source * unit, output * unit) for (size, source, output), _ in loops),
        least(*[axis.size - block + 1 for axis, block in loops if _factor(axis.size) < block] or [1]),
    )


def _nearness(size: int, source: int, output: int) -> tuple[float, int]:
    return min(abs(source) or math.inf, output), size


@functools.lru_cache(maxsize=1024)
def _tiling(axes: tuple[Axis, ...], unit: int, vector_bytes: int) -> Tiling:
    """For axes of numbers, counted in elements of `unit` bytes."""
    wide = vector_bytes // unit
    if blocks := _transposing_tile(axes, SEGMENT_BYTES // unit, wide):
        height, width = blocks.values()
        return Tiling(_whole_lines(axes, blocks, unit), (height, width))
    run = axes[0].size * unit if axes and axes[0][1:] == (1, 1) else unit
    lanes = wide if unit >= 4 or all(axis.source == 0 for axis in axes) else SEGMENT_BYTES // unit
    blocks = _shuffling_tile(axes, lanes) if run < SEGMENT_BYTES else {}
    shuffles = bool(blocks)
    if not shuffles:
        lanes = wide
        if run > unit:
            blocks = {0: axes[0].size if axes[0].size <= _TILE_VECTORS * wide else _UNROLL * wide}
    _unroll(axes, blocks, lanes)
    return Tiling(blocks, None, lanes, shuffles)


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
