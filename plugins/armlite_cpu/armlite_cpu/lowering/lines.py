"""Running a `LineKernel`: choosing which way its vectors go, and sharing its lines out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from armlite import Tensor
from armlite.backends import Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.base import ceil_div, floor_power, round_up
from armlite_cpu.kernels.lines import LineKernel, Walk
from armlite_cpu.kernels.movement import Axis
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.strided import Copy, call_copy
from armlite_cpu.program import Address, Argument, Chunk, Operation

_TURNED_BYTES = 12 << 10
"""Short lines are transposed in blocks of about this size, which stay in the first-level cache."""


class Extent(NamedTuple):
    outer: int
    length: int
    inner: int


def extent_of(sizes: Sequence[int], axes: Sequence[int]) -> Extent | None:
    """The tensor as lines that run over the axes, unless another axis lies between those."""
    own = {axis % len(sizes) for axis in axes}
    long = [axis for axis in sorted(own) if sizes[axis] > 1]
    if not long:
        return Extent(1, 1, math.prod(sizes))
    first, end = long[0], long[-1] + 1
    if any(sizes[axis] > 1 and axis not in own for axis in range(first, end)):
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


@dataclass(frozen=True)
class LineWork:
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
    x = layer.inputs[0]
    result = layer.outputs[0]
    source = lowering.address(x)
    output = lowering.address(result)
    lanes = lowering.target.lanes
    turns = inner == 1 and length < work.short and outer >= 2 * lanes
    if inner == 1 and not turns:
        walk = Walk(True, _width_along(length, work.lanes, lanes))
    else:
        walk = Walk(False, min(work.lanes, floor_power(outer if turns else inner)))
    kernel = work.kernel(walk, Type.of(x.dtype), Type.of(result.dtype))
    staging = [4 * work.staged * (1 if walk.along else walk.width)] if work.staged else []

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, length, inner, source, output, *work.arguments, *chunk.local(*staging))

    count = outer if walk.along else outer * ceil_div(inner, walk.width)
    operation = Operation((layer,), work.name, count, x.info.size * work.cycles, emit)
    if turns:
        _turn(lowering, operation, work, kernel, (x, result), staging)
    lowering.add(operation)


def _width_along(length: int, most: int, least: int) -> int:
    """The widest vector whose last step back repeats little work."""
    width = min(most, floor_power(length))
    while width > least and length % width and length < 4 * width:
        width //= 2
    return width


def _turn(
    lowering: Lowering,
    operation: Operation,
    work: LineWork,
    kernel: LineKernel,
    tensors: tuple[Tensor, Tensor],
    staging: Sequence[int],
) -> None:
    """Make the operation's items blocks of lines, which are transposed in local memory."""
    (rows, length, _), width = work.extent, kernel.walk.width
    source, output = map(lowering.address, tensors)
    read, written = kernel.source.itemsize, kernel.output.itemsize
    even = ceil_div(rows, ceil_div(rows * length * read, _TURNED_BYTES))
    block = min(round_up(even, width), rows)
    keeps_lines = tensors[0].info.size == tensors[1].info.size

    def transpose(chunk: Chunk, source: Address, output: Address, height: int, width: int, itemsize: int) -> None:
        axes = Axis(height, width * itemsize, itemsize), Axis(width, itemsize, height * itemsize)
        call_copy(chunk, lowering.target, Copy(source, output, axes, itemsize))

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        turned, results, *local = chunk.local(block * length * read, block * length * written * keeps_lines, *staging)
        for index in range(start, stop):
            first = min(index * block, rows - block)
            transpose(chunk, source + first * length * read, turned, block, length, read)
            place = results if keeps_lines else output + first * written
            chunk.call(kernel, 0, ceil_div(block, width), length, block, turned, place, *work.arguments, *local)
            if keeps_lines:
                transpose(chunk, results, output + first * length * written, length, block, written)

    operation.count, operation.emit = ceil_div(rows, block), emit
