"""Quantising activations over their own range as they arrive."""

from __future__ import annotations

from collections.abc import Callable

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.functions import round_small
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import F32, I32, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target


class QuantizeRanges(Kernel, frozen=True):
    """Quantises stretches of floats, each over its own range: to uint8, or to int16 with the zero point taken off.

    Its arguments are the first and the end stretch, a stretch's length (at least `width`), the source, the output, how
    many times to repeat each stretch's parameters, where their float32 scales and int32 zero points go, and the
    part of each stretch to convert.
    """

    symmetric: bool
    output: Type
    width: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, length = b.integer(), b.integer(), b.integer()
        source = b.pointer(F32)
        output = b.pointer(self.output)
        repeats = b.integer()
        scales = b.pointer(F32)
        zero_points = b.pointer(I32)
        part_start = b.integer()
        part_stop = b.integer()
        with b.loop(first, end) as stretch:
            values, results = source + stretch * length, output + stretch * length
            scale, zero_point, to_steps = find_range(b, values, length, self.width, self.symmetric)
            with b.loop(part_start, part_stop, self.width) as start:
                at = start.min(part_stop - self.width)
                steps = to_steps((values + at).load(self.width))
                stored = steps + zero_point if self.output == U8 else steps
                (results + at).store(_integer(stored).to(self.output))
            with b.loop(stretch * repeats, (stretch + 1) * repeats) as row:
                (scales + row).store(scale)
                (zero_points + row).store(_integer(zero_point))


def find_range(
    b: Builder, values: Pointer, length: Value, width: int, symmetric: bool
) -> tuple[Value, Value, Callable[[Value], Value]]:
    """The scale, the zero point, and the function from values to whole steps from that zero point."""
    scale, zero_point = _parameters(*_extremes(b, values, length, width), symmetric)
    low, high = (-127.0, 127.0) if symmetric else (-zero_point, 255.0 - zero_point)
    return scale, zero_point, lambda x: round_small((x / scale).max(low).min(high))


def _extremes(b: Builder, values: Pointer, length: Value, width: int) -> tuple[Value, Value]:
    """The least and the greatest, with 0 among them. The greatest is NaN if any value is NaN or infinite."""
    low, high, spoilt = (b.variable(b.constant(F32.times(width), 0)) for _ in range(3))
    with b.loop(0, length, width) as start:
        x = (values + start.min(length - width)).load(width)
        low.value = low.value.min(x)
        high.value = high.value.max(x)
        spoilt.value = x.mul_add(0.0, spoilt.value)
    return low.value.fold(Value.min), high.value.fold(Value.max) + spoilt.value.fold(Value.__add__)


def _parameters(low: Value, high: Value, symmetric: bool) -> tuple[Value, Value]:
    scale = high.max(-low) / 127.0 if symmetric else (high - low) / 255.0
    scale = scale.equals(0.0).select(1.0, scale)
    return scale, scale.like(128.0) if symmetric else round_small((-low / scale).max(0.0).min(255.0))


def _integer(whole: Value) -> Value:
    """A small whole float as an integer. Unlike a conversion, this is defined for NaN."""
    return (whole + 1.5 * 2**23).bitcast(I32) - 0x4B400000
