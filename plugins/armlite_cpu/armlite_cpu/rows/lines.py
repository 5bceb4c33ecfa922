"""Running a `LineKernel`: choosing which way its vectors go, and sharing its lines out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from armlite import Tensor
from armlite.backends import Layer
from armlite.sizes import Dim, greatest, least, surely_at_least
from armlite_cpu.ir.kernel import ceil_div, floor_power, round_up
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.rounds import add_in_rounds
from armlite_cpu.movement.strided import Copy, call_copy
from armlite_cpu.movement.strided_kernel import Axis
from armlite_cpu.rows.line_kernel import STATE_BYTES, LineKernel, Walk, turn_values
from armlite_cpu.scheduling.addresses import Address, Argument
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled

_TURNED_BYTES = 12 << 10
"""Short lines are transposed in blocks of about this size, which stay in the first-level cache."""
_OPEN_TURNED_BYTES = 3 << 10
"""The same for an open number of lines. Less than a block is not transposed."""
LONG_VALUES = 1 << 21
"""An item with more values than this is done in rounds, so that the run can pause within it."""


class Extent(NamedTuple):
    outer: int
    length: int
    inner: int


def extent_of(sizes: Sequence[int], axes: Sequence[int]) -> Extent | None:
    """The tensor as lines that run over the axes, unless another axis lies between those."""
    own = {axis % len(sizes) for axis in axes}
    long = [axis for axis in sorted(own) if sizes[axis] != 1]
    if not long:
        return Extent(1, 1, math.prod(sizes))
    first, end = long[0], long[-1] + 1
    if any(sizes[axis] != 1 and axis not in own for axis in range(first, end)):
        return None
    return Extent(math.prod(sizes[:first]), math.prod(sizes[first:end]), math.prod(sizes[end:]))


def extent_along(tensor: Tensor, axis: int) -> Extent:
    sizes, axis = tensor.info.sizes, axis % tensor.info.rank
    return Extent(math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :]))


def axes_last(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    """The permutation that moves the axes to the end."""
    own = {axis % rank for axis in axes}
    return tuple(sorted(range(rank), key=own.__contains__))


def last_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    """Where `axes_last` puts the axes. A file may list one twice."""
    return tuple(range(-len({axis % rank for axis in axes}), 0))


class LineWork(Struct, frozen=True):
    """What a layer wants done to the lines of its first input."""

    name: str
    extent: Extent
    kernel: Callable[[Walk, Type, Type], LineKernel]
    arguments: Sequence[Argument]
    lanes: int
    """The most that the kernel should work on at once."""
    cycles: float
    """For each value."""
    short: int = 0
    """Dense lines under this length are transposed, so that each gets a lane."""
    staged: int = 0
    """If the last argument is local memory: how many four-byte values it holds for each line."""


def add_lines(lowering: Lowering, layer: Layer, work: LineWork) -> None:
    outer, length, inner = work.extent
    (x, *_), (result,) = layer.inputs, layer.outputs
    lanes, along = lowering.target.lanes, inner == 1
    is_short = along and not isinstance(length, Dim) and 0 < length < work.short
    turns = is_short and not surely_at_least(2 * lanes - 1, outer)
    source = lowering.address(x) if turns else lowering.exact_address(x)
    output = lowering.address(result)
    span = greatest(length, 1) if along else inner
    widths = _widths(span, work.lanes, lanes if along else work.lanes)
    is_long = 0 if turns else least(greatest(length - LONG_VALUES // (1 if along else widths[0]), 0), 1)

    def call(chunk: Chunk, walk: Walk, *arguments: Argument, staging: Sequence[Address] = ()) -> None:
        kernel = work.kernel(walk, Type.of(x.dtype), Type.of(result.dtype))
        staging = staging or chunk.local(*(size * (1 - is_long) for size in _staging(work, walk)))
        chunk.call(kernel, *arguments, *work.arguments, *staging)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for width in chunk.fitting(span, *widths):
            # Where only a narrower kernel fits, an item is all the lines that lie side by side.
            each = 1 if along or width == widths[0] else ceil_div(inner, width)
            call(chunk, Walk(along, width), start * each, stop * each, length, inner, source, output)

    if is_long != 1:
        cycles = scaled(x.info.size, work.cycles) + result.info.size // lanes
        operation = Operation((layer,), work.name, outer * ceil_div(inner, widths[0]) * (1 - is_long), cycles, emit)
        if turns:
            _turn(lowering, operation, work, call, (x, result))
        lowering.add(operation)
    if is_long != 0:
        _add_long_lines(lowering, layer, work, widths[:1] if along else widths, is_long)


def _add_long_lines(lowering: Lowering, layer: Layer, work: LineWork, widths: Sequence[int], is_long: int) -> None:
    """`is_long` is 1, or 0 in a run that has no use for this."""
    outer, length, inner = work.extent
    (x, *_), (result,), along = layer.inputs, layer.outputs, inner == 1
    source, output = lowering.exact_address(x), lowering.address(result)
    count = outer * ceil_div(inner, widths[0]) * is_long
    # A narrower kernel makes several items of one.
    states = lowering.temporary(count * STATE_BYTES * (widths[0] // widths[-1]))
    lines = 1 if along else widths[0]
    staging = [lowering.temporary(4 * count * lines * work.staged)] if work.staged else []
    turn_cycles = scaled(turn_values(Walk(along, widths[0])), max(work.cycles, 1))

    def emit(chunk: Chunk, round: Address, start: int, stop: int) -> None:
        for width in widths if along else chunk.fitting(inner, *widths):
            each = 1 if width == widths[0] else ceil_div(inner, width)
            kernel = work.kernel(Walk(along, width, in_rounds=True), Type.of(x.dtype), Type.of(result.dtype))
            pausing = round, turn_cycles, states, work.staged * (1 if along else width)
            items = start * each, stop * each, length, inner, source, output
            chunk.call(kernel, *pausing, *items, *work.arguments, *staging)

    add_in_rounds(lowering, layer, work.name, emit, count=count, turns=length, turn_cycles=turn_cycles)


def _widths(span: int, most: int, plenty: int) -> tuple[int, ...]:
    """Of the vectors for an axis. Above `plenty` lanes, a vector's last step back must repeat little work."""
    if isinstance(span, Dim):
        return most, max(most // 4, 1), 1
    width = min(most, floor_power(span))
    while width > plenty and span % width and span < 4 * width:
        width //= 2
    return (width,)


def _staging(work: LineWork, walk: Walk) -> list[int]:
    return [4 * work.staged * (1 if walk.along else walk.width)] if work.staged else []


def _turn(
    lowering: Lowering, operation: Operation, work: LineWork, call: Callable[..., None], tensors: tuple[Tensor, Tensor]
) -> None:
    """Make the operation's items blocks of lines, which are transposed in local memory."""
    (rows, length, _), emit_unturned = work.extent, operation.emit
    source, output = map(lowering.address, tensors)
    read, written = (tensor.dtype.itemsize for tensor in tensors)
    walk = Walk(False, work.lanes if isinstance(rows, Dim) else min(work.lanes, floor_power(rows)))
    if isinstance(rows, Dim):
        block = round_up(ceil_div(_OPEN_TURNED_BYTES, length * read), walk.width)
    else:
        block = min(round_up(ceil_div(rows, ceil_div(rows * length * read, _TURNED_BYTES)), walk.width), rows)
    keeps_lines = tensors[0].info.size == tensors[1].info.size
    sizes = block * length * read, block * length * written * keeps_lines, *_staging(work, walk)

    def transpose(chunk: Chunk, source: Address, output: Address, height: int, width: int, itemsize: int) -> None:
        axes = Axis(height, width * itemsize, itemsize), Axis(width, itemsize, height * itemsize)
        call_copy(chunk, lowering.target, Copy(source, output, axes, itemsize))

    def emit_block(chunk: Chunk, first: int) -> None:
        turned, results, *staging = chunk.local(*sizes)
        transpose(chunk, source + first * length * read, turned, block, length, read)
        place = results if keeps_lines else output + first * written
        call(chunk, walk, 0, ceil_div(block, walk.width), length, block, turned, place, staging=staging)
        if keeps_lines:
            transpose(chunk, results, output + first * length * written, length, block, written)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for _ in chunk.when(block - rows):
            emit_unturned(chunk, 0, rows)
        for _ in chunk.when(rows - block + 1):
            for index in chunk.loop(start, stop):
                emit_block(chunk, least(index * block, rows - block))

    operation.count, operation.emit = ceil_div(rows, block), emit
