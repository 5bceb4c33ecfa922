"""Kernels that scale each line by a statistic of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from armlite.layers import Softmax
from armlite_cpu.ir import functions
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, F64, I32, I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value, vector
from armlite_cpu.rows.line_kernel import LineKernel, Lines, extreme_of, quantized
from armlite_cpu.targets.base import Target


class Formats:
    """Converts a kernel's source and output, given the scale and the zero point of each, as four float32."""

    def __init__(self, kernel: LineKernel, numbers: Pointer) -> None:
        self._output = kernel.output
        self._scale, self._zero_point, *self._result = ((numbers + index).load() for index in range(4))

    def real(self, stored: Value) -> Value:
        return stored if stored.type.kind == "f" else (stored.to(F32) - self._zero_point) * self._scale

    def stored(self, real: Value) -> Value:
        if self._output.kind == "f":
            return real
        scale, zero_point = (number.to(real.type.element) for number in self._result)
        return quantized(real / scale, zero_point, self._output)


class SoftmaxLines(LineKernel, frozen=True):
    """Its own arguments are the `Formats` followed by beta, and local memory for an item's values as float32."""

    log: bool

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        numbers, local = b.pointer(F32), b.pointer(F32)
        formats, beta = Formats(self, numbers), (numbers + 4).load()
        lowest = b.constant(self.source, extreme_of(target, "max", self.source)[1])

        def compute(lines: Lines) -> None:
            # A NaN need not win here, as it spoils the total anyway.
            peak = formats.real(lines.extreme(lambda at: lines.load(source, at), Value.max, lowest))

            def weight(position: Value) -> Value:
                shifted = (formats.real(lines.load(source, position)) - peak) * beta
                power = functions.exp_of_negative(shifted)
                lines.staged(local, position).store(shifted if self.log else power)
                return shifted.equals(0.0).select(0.0, power) if self.log else power

            def is_peak(position: Value) -> Value:
                staged = lines.staged(local, position).load(self.walk.width)
                return staged.equals(0.0).select(staged.like(1.0), 0.0)

            total = lines.total(weight, F32)
            if self.log:  # the peak's weight of 1 stays out of the total, where it would swamp the small ones
                rest = total + (lines.total(is_peak, F32) - 1.0)
                term = (rest < 2.0**-8).select(rest - rest * rest * 0.5, functions.log(rest + 1.0))
            else:
                term = 1.0 / total
            with lines.positions() as position:
                staged = lines.staged(local, position).load(self.walk.width)
                lines.at(output, position).store(formats.stored(staged - term if self.log else staged * term))

        return compute


class TableSoftmaxLines(LineKernel, frozen=True):
    """The 8-bit softmax. Its own arguments are the table, three float32, and local memory.

    Those are the multiplier, or the slope for `log`, and the output's zero point and scale.
    """

    sums: Type
    log: bool

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        table, numbers, local = b.pointer(I32), b.pointer(F32), b.pointer(I32)
        multiplier = numbers.load()
        zero_point = (numbers + 1).load()
        width = self.walk.width
        lowest = b.constant(self.source, extreme_of(target, "max", self.source)[1])

        def compute(lines: Lines) -> None:
            peak = lines.extreme(lambda at: lines.load(source, at), Value.max, lowest)

            def weight(position: Value) -> Value:
                below = (peak - lines.load(source, position)).to(U8)
                weights = vector([(table + below.lane(lane)).load() for lane in range(width)])
                lines.staged(local, position).store(below.to(I32) if self.log else weights)
                return weights.to(self.sums)

            total = lines.total(weight, self.sums).to(I64)
            term = _log_of_total(total) if self.log else (total.like(2**62) // total).to(F32) * multiplier
            with lines.positions() as position:
                steps = lines.staged(local, position).load(width).to(F32)
                steps = -(steps * multiplier + term) / (numbers + 2).load() if self.log else steps * term
                lines.at(output, position).store(quantized(steps, zero_point, self.output))

        return compute


def _log_of_total(total: Value) -> Value:
    """`log(total / 2**23)`, in the reference's own steps."""
    bits = total.to(F32).bitcast(I32)
    mantissa = ((bits & 0x7FFFFF) | 0x3F800000).bitcast(F32)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    series = z.like(0.0)
    for coefficient in Softmax.LOG_SERIES:
        series = series * (z * z) + coefficient
    return ((bits >> 23) - (127 + 23)).to(F32) * math.log(2) + series * z


class NormalizeLines(LineKernel, frozen=True):
    """Its own arguments are the `Formats`, float64 epsilon and `greatest_square`, and `operands` vectors.

    Those are a float32 scale and offset, and run the way that the lanes do. An 8-bit result takes the reference's own
    steps, in float64.
    """

    op: str
    operands: int

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        type = F64 if self.output.bits == 8 else F32
        formats, doubles = Formats(self, b.pointer(F32)), b.pointer(F64)
        epsilon, greatest_square = doubles.load().to(type), (doubles + 1).load()
        operands = [b.pointer(F32) for _ in range(self.operands)]

        def compute(lines: Lines) -> None:
            count = lines.length.to(type)
            rounder = _power_above(lines.length.to(F64) * greatest_square)

            def real(position: Value) -> Value:
                return formats.real(lines.load(source, position)).to(type)

            def measure(gain: Value | None) -> _Spread:
                """Counting from the first value keeps a mean far above the spread from drowning it."""
                spread = _Spread(gain, count.like(0), count.like(0), count)
                if self.op == "layer":
                    origin = real(b.index(0)) if gain is None else real(b.index(0)) * gain
                    origin = origin.like(0) if type == F64 else origin.lane(0) if self.walk.along else origin
                    total = lines.total(lambda at: self._centred(real(at), _Spread(gain, origin, *spread[2:])), type)
                    spread = spread._replace(origin=origin, mean=total / count)

                def square(position: Value) -> Value:
                    x = self._centred(real(position), spread)
                    return x * x + rounder - rounder if type == F64 else x * x

                squares, least = lines.total(square, type), epsilon if gain is None else gain * epsilon
                if self.op == "l2":
                    return spread._replace(size=squares.intrinsic("sqrt").max(least))
                size = (squares / count + (least if gain is None else gain * least)).intrinsic("sqrt")
                return spread._replace(size=size)

            spread = measure(None) if type == F64 else _within_range(b, measure)
            factor = 1.0 / spread.size
            with lines.positions() as position:
                x = self._centred(real(position), spread)
                x = x * factor if type == F32 else x / spread.size
                for combine, operand in zip((Value.__mul__, Value.__add__), operands):
                    own = operand + (position if self.walk.along else lines.column)
                    x = combine(x, own.load(self.walk.width).to(type))
                lines.at(output, position).store(formats.stored(x))

        return compute

    def _centred(self, x: Value, spread: _Spread) -> Value:
        x = x if spread.gain is None else x * spread.gain
        return x - spread.origin - spread.mean if self.op == "layer" else x


class _Spread(NamedTuple):
    """Normalised values are `(x * gain - origin - mean) / size`."""

    gain: Value | None
    origin: Value
    mean: Value
    size: Value


def _within_range(b: Builder, measure: Callable[[Value | None], _Spread]) -> _Spread:
    """Lines whose squares leave the range of float32 are measured again, with a power of two for a gain."""
    size = (plain := measure(None)).size
    is_tiny, is_huge = size < 2.0**-50, ~(size < math.inf)
    kept = [b.variable(value) for value in (size.like(1.0), *plain[1:])]
    with b.when((is_tiny | is_huge).to(I32).fold(Value.max).differs(0)):
        gain = is_tiny.select(2.0**80, is_huge.select(2.0**-80, size.like(1.0)))
        for variable, value in zip(kept, (gain, *measure(gain)[1:])):
            variable.value = value
    return _Spread(*(variable.value for variable in kept))


def _power_above(x: Value) -> Value:
    """The least power of two that is above a float64, or 0 for 0."""
    return (x.bitcast(I64) & (0x7FF << 52)).bitcast(F64) * 2.0


class LocalResponseLines(LineKernel, frozen=True):
    """Its own arguments are float32 bias, alpha and -beta, and local memory for a line of squares and its margins."""

    before: int
    after: int

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        numbers, staging = b.pointer(F32), b.pointer(F32)
        width = self.walk.width
        bias, alpha, power = ((numbers + index).load() for index in range(3))

        def compute(lines: Lines) -> None:
            local = lines.staged(staging, b.index(0))
            for margin, count in ((local, self.before), (local + self.before + lines.length, self.after)):
                if count:
                    margin.store(b.constant(F32.times(count), 0))
            with lines.positions() as position:
                x = lines.load(source, position)
                (local + self.before + position).store(x * x)
            with lines.positions() as position:
                squares = [(local + position + shift).load(width) for shift in range(self.before + self.after + 1)]
                base = functools.reduce(Value.__add__, squares).mul_add(alpha, bias)
                lines.at(output, position).store(
                    lines.load(source, position) * functions.exp(functions.log(base) * power)
                )

        return compute
