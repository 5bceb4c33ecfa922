"""Copying runs of bytes."""

from __future__ import annotations

import itertools

from armlite.sizes import Dim
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target


def copy_bytes(b: Builder, target: Target, source: Pointer, output: Pointer, count: Index, spill: bool = False) -> None:
    """Copy `count` bytes. With `spill`, up to a vector's worth of whatever follows them may be copied too."""
    source, output = source.cast(U8), output.cast(U8)
    if isinstance(count, Value | Dim):
        _copy_any_count(b, target, source, output, b.index(count))
        return
    width = min(target.vector_bytes, 1 << (count - 1).bit_length() if spill else 1 << (count.bit_length() - 1))
    looped = count // (4 * width) * 4 * width if count > 8 * width else 0
    if looped:
        with b.loop(0, looped, 4 * width) as start:
            for offset in range(0, 4 * width, width):
                (output + start + offset).store((source + start + offset).load(width))
    for offset in range(looped, count, width):
        at = offset if spill else min(offset, count - width)
        (output + at).store((source + at).load(width))


def _copy_any_count(b: Builder, target: Target, source: Pointer, output: Pointer, count: Value) -> None:
    """In the widest pieces that fit, of which the last steps back over the one before it."""
    vector = target.vector_bytes
    for wider, width in itertools.pairwise((1 << 62, 4 * vector, vector, 4, 1)):
        with b.when((count >= width) & (count < wider)), b.loop(0, count, width) as start:
            at = start.min(count - width)
            for offset in range(0, width, vector):
                (output + at + offset).store((source + at + offset).load(min(width, vector)))


class CopyBytes(Kernel, frozen=True):
    """Copies a count of bytes forwards, so that the output may overlap the source from below."""

    def emit(self, b: Builder, target: Target) -> None:
        count, source, output = b.integer(), b.pointer(U8), b.pointer(U8)
        done = b.index(0)
        for width in (max(2 * target.vector_bytes, 128), 16, 4, 1):
            stop = count & -width
            with b.loop(done, stop, width) as at:
                (output + at).store((source + at).load(width))
            done = stop


class ConvertRows(Kernel, frozen=True):
    """Its arguments are the number of rows, their length (at least `width`), the source, its pitch, and the output."""

    source: Type
    output: Type
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        count, length = b.integer(), b.integer()
        source, pitch, output = b.pointer(self.source), b.integer(), b.pointer(self.output)
        with b.loop(0, count) as row, b.loop(0, length, self.width) as start:
            at = start.min(length - self.width)
            (output + row * length + at).store((source + row * pitch + at).load(self.width).to(self.output))
