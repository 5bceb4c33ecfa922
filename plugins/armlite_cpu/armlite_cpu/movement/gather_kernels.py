"""Copying from and to positions that come from data."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.movement.byte_kernel import copy_bytes
from armlite_cpu.targets.base import Target


def checked_position(b: Builder, coordinates: Pointer, sizes: Sequence[Value]) -> Value:
    """The row-major position of some coordinates, of which a negative one counts from the end.

    One that is out of range ends the kernel with a status.
    """
    position = b.index(0)
    for axis, size in enumerate(sizes):
        index = (coordinates + axis).load().to(I64)
        if coordinates.type.kind == "i":
            index = index + ((index >> 63) & size)
        with b.when(~index.within(size)):
            b.finish(1)
        position = position * size + index
    return position


class GatherRuns(Kernel, frozen=True):
    """`output[table, n] = source[table, indices[table // sharing, n]]`, for runs of `run` bytes. Nothing is over-read.

    Its arguments are the first and the end run of output, how many each table gives, `sharing`, the bytes of a table,
    the source, the indices, the output, and the `depth` sizes that an index has coordinates for.
    """

    index: Type
    depth: int
    run: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, count, sharing, table_bytes = (b.integer() for _ in range(5))
        source, indices, output = b.pointer(U8), b.pointer(self.index), b.pointer(U8)
        sizes = [b.integer() for _ in range(self.depth)]
        with b.loop(first // count, (end + count - 1) // count) as table:
            own, start = source + table * table_bytes, table * count
            coordinates = indices + (table // sharing * count - start) * self.depth
            with b.loop(start.max(first), (start + count).min(end)) as item:
                position = checked_position(b, coordinates + item * self.depth, sizes)
                if self.run:
                    copy_bytes(b, target, own + position * self.run, output + item * self.run, self.run)


class GatherValues(Kernel, frozen=True):
    """One value for each index, which replaces the value's own coordinate on one axis of the source.

    Its arguments are the first and the end value, the size and the stride of that axis, the source, the indices and the
    output. Then come the size and the source's stride for each axis of the output, innermost first. Strides are bytes.
    """

    index: Type
    itemsize: int
    outer_axes: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, size, stride = (b.integer() for _ in range(4))
        source, indices, output = b.pointer(U8), b.pointer(self.index), b.pointer(U8)
        (length, step), *outer = [(b.integer(), b.integer()) for _ in range(1 + self.outer_axes)]
        with b.loop(first // length, (end + length - 1) // length) as line:
            start, rest = line * length, line
            for count, each in outer[:-1]:
                source, rest = source + rest % count * each, rest // count
            source += rest * outer[-1][1] if outer else 0
            with b.loop(start.max(first), (start + length).min(end)) as item:
                at = (item - start) * step + checked_position(b, indices + item, [size]) * stride
                copy_bytes(b, target, source + at, output + item * self.itemsize, self.itemsize)


class ScatterRuns(Kernel, frozen=True):
    """`output[indices[n]] = updates[n]` in order, for runs of `run` bytes.

    Its arguments are the first and the end run, the updates, the indices, the output, and the `depth` sizes.
    """

    index: Type
    depth: int
    run: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end = b.integer(), b.integer()
        updates, indices, output = b.pointer(U8), b.pointer(self.index), b.pointer(U8)
        sizes = [b.integer() for _ in range(self.depth)]
        with b.loop(first, end) as item:
            position = checked_position(b, indices + item * self.depth, sizes)
            self.place(b, target, updates + item * self.run, output + position * self.run)

    def place(self, b: Builder, target: Target, update: Pointer, output: Pointer) -> None:
        copy_bytes(b, target, update, output, self.run)


class CombineRuns(ScatterRuns, frozen=True):
    """Combines each update with what is in its place, by one of the layer's operations."""

    op: str
    element: Type

    def place(self, b: Builder, target: Target, update: Pointer, output: Pointer) -> None:
        combine = {"add": operator.add, "mul": operator.mul, "max": target.maximum, "min": target.minimum}[self.op]

        def piece(start: Index, count: int) -> None:
            old, new = (pointer.cast(self.element) + start for pointer in (output, update))
            old.store(combine(old.load(count), new.load(count)))

        in_pieces(b, self.run // self.element.itemsize, target.lanes, piece)
