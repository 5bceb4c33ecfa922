"""Fourier transforms of a power-of-two length."""

from __future__ import annotations

import numpy as np

from armlite.backends import Array
from armlite.sizes import least
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target

Planes = tuple[Pointer, Pointer]
"""The real parts and the imaginary parts."""


class FftLines(Kernel, frozen=True):
    """Transforms along the middle axis of `[outer, size, inner]`, and writes complex `[outer, kept, inner]`.

    The arguments are the first and the end line, the source, the output, the `twiddles`, and `work_bytes` of local
    memory. Stockham's order reads both halves straight through at every stage, so that all stages use whole vectors.
    """

    length: int
    size: int
    kept: int
    inner: int
    real_source: bool
    inverse: bool

    @property
    def strides(self) -> list[int]:
        return [1 << stage for stage in range(self.length.bit_length() - 1)]

    @property
    def work_bytes(self) -> int:
        return 16 * self.length

    def twiddles(self) -> Array:
        """`[stages, 2, length / 2]`."""
        places = np.arange(self.length // 2)
        strides = np.array(self.strides, int)[:, None]
        angles = places // strides * strides * ((2 if self.inverse else -2) * np.pi / self.length)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)

    def emit(self, b: Builder, target: Target) -> None:
        first, end = b.integer(), b.integer()
        source, output, twiddles, work = (b.pointer(F32) for _ in range(4))
        lanes = min(target.lanes, max(self.length // 2, 1))
        with b.loop(first, end) as line:
            outer, inner = b.unravel(line, [self.inner])
            now, then = ((work + at, work + at + self.length) for at in (0, 2 * self.length))
            self._load(b, source + (outer * (self.size * self.inner) + inner) * (2 - self.real_source), now, lanes)
            for stage, stride in enumerate(self.strides):
                self._stage(b, now, then, twiddles + stage * self.length, stride, lanes)
                now, then = then, now
            self._store(b, now, output + (outer * (self.kept * self.inner) + inner) * 2, lanes)

    def _load(self, b: Builder, source: Pointer, planes: Planes, lanes: int) -> None:
        with b.loop(0, 2 * self.length, lanes) as at:
            (planes[0] + at).store(b.constant(F32.times(lanes), 0))
        parts = 2 - self.real_source
        width = lanes if self.inner == 1 else 1

        def piece(at: Index, count: int) -> None:
            values = (source + at * (parts * self.inner)).load(parts * width)
            for part in range(parts):
                (planes[part] + at).store(values.shuffle(range(part, parts * count, parts)))

        in_pieces(b, least(self.size, self.length), width, piece)

    def _stage(self, b: Builder, now: Planes, then: Planes, twiddles: Pointer, stride: int, lanes: int) -> None:
        """The sums and the turned differences of the two halves take turns, in runs of `stride`."""
        half = self.length // 2
        with b.loop(0, half, lanes) as at:
            low, high, (cos, sin) = (
                [(plane + at + offset).load(lanes) for plane in planes]
                for planes, offset in ((now, 0), (now, half), ((twiddles, twiddles + half), 0))
            )
            real, imaginary = low[0] - high[0], low[1] - high[1]
            turned = real.mul_add(cos, -(imaginary * sin)), real.mul_add(sin, imaginary * cos)
            for plane, a, c, difference in zip(then, low, high, turned):
                if stride >= lanes:
                    place = plane + (at + (at & -stride))
                    place.store(a + c)
                    (place + stride).store(difference)
                else:
                    (plane + at * 2).store(_in_turns(a + c, difference, stride))

    def _store(self, b: Builder, planes: Planes, output: Pointer, lanes: int) -> None:
        width = lanes if self.inner == 1 else 1

        def piece(at: Index, count: int) -> None:
            pairs = _in_turns((planes[0] + at).load(width), (planes[1] + at).load(width), 1)
            (output + at * (2 * self.inner)).store(pairs * (1 / self.length) if self.inverse else pairs, 2 * count)

        in_pieces(b, self.kept, width, piece)


def _in_turns(a: Value, b: Value, run: int) -> Value:
    lanes = a.type.lanes
    return a.shuffle((at + lane + side for at in range(0, lanes, run) for side in (0, lanes) for lane in range(run)), b)
