"""Copying runs of bytes."""

from __future__ import annotations

from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import U8
from armlite_cpu.ir.values import Pointer
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.targets.base import Target


def copy_bytes(b: Builder, target: Target, source: Pointer, output: Pointer, count: int, spill: bool = False) -> None:
    """Copy `count` bytes. With `spill`, up to a vector's worth of whatever follows them may be copied too."""
    source, output = source.cast(U8), output.cast(U8)
    width = min(target.vector_bytes, 1 << (count - 1).bit_length() if spill else 1 << (count.bit_length() - 1))
    looped = count // (4 * width) * 4 * width if count > 8 * width else 0
    if looped:
        with b.loop(0, looped, 4 * width) as start:
            for offset in range(0, 4 * width, width):
                (output + start + offset).store((source + start + offset).load(width))
    for offset in range(looped, count, width):
        at = offset if spill else min(offset, count - width)
        (output + at).store((source + at).load(width))


@dataclass(frozen=True)
class CopyBytes(Kernel):
    """Copies a count of bytes forwards, so that the output may overlap the source from below."""

    def emit(self, b: Builder, target: Target) -> None:
        count, source, output = b.integer(), b.pointer(U8), b.pointer(U8)
        done = b.index(0)
        for width in (2 * target.vector_bytes, 8, 1):
            stop = count & -width
            with b.loop(done, stop, width) as at:
                (output + at).store((source + at).load(width))
            done = stop
