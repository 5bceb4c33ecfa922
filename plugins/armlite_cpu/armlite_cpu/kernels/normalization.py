"""Kernels that scale each line by a statistic of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from armlite.layers import Softmax
from armlite_cpu.ir import functions
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, F64, I32, I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value, vector
from armlite_cpu.kernels.lines import LineKernel, Lines, extreme_of, quantized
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


@dataclass(frozen=True)
class SoftmaxLines(LineKernel):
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


@dataclass(frozen=True)
class TableSoftmaxLines(LineKernel):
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


@dataclass(frozen=True)
class NormalizeLines(LineKernel):
    """Its own arguments are the `Formats`, epsilon and the layer's `rounder` as float64, and `operands` vectors.

    Those are a float32 scale and offset, and run the way that the lanes do. An 8-bit result takes the reference's own
    steps, in float64.
    """

    op: str
    operands: int

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        type = F64 if self.output.bits == 8 else F32
        formats, doubles = Formats(self, b.pointer(F32)), b.pointer(F64)
        epsilon, rounder = doubles.load().to(type), (doubles + 1).load()
        operands = [b.pointer(F32) for _ in range(self.operands)]

        def compute(lines: Lines) -> None:
            def real(position: Value) -> Value:
                return formats.real(lines.load(source, position)).to(type)

            def square(position: Value) -> Value:
                x = centred(position)
                return x * x + rounder - rounder if type == F64 else x * x

            count = lines.length.to(type)
            centred = self._centred(b, lines, real, count) if self.op == "layer" else real
            squares = lines.total(square, type)
            if self.op == "l2":
                size = squares.intrinsic("sqrt").max(epsilon)
            else:
                size = (squares / count + epsilon).intrinsic("sqrt")
            factor = 1.0 / size
            with lines.positions() as position:
                x = centred(position) * factor if type == F32 else centred(position) / size
                for combine, operand in zip((Value.__mul__, Value.__add__), operands):
                    own = operand + (position if self.walk.along else lines.column)
                    x = combine(x, own.load(self.walk.width).to(type))
                lines.at(output, position).store(formats.stored(x))

        return compute

    def _centred(
        self, b: Builder, lines: Lines, real: Callable[[Value], Value], count: Value
    ) -> Callable[[Value], Value]:
        """Values less their mean. Counting from the first keeps a mean far above their spread from drowning them."""
        origin = real(b.index(0))
        origin = origin.like(0) if count.type == F64 else origin.lane(0) if self.walk.along else origin
        mean = lines.total(lambda at: real(at) - origin, count.type) / count
        return lambda at: real(at) - origin - mean


@dataclass(frozen=True)
class LocalResponseLines(LineKernel):
    """Its own arguments are float32 bias, alpha and -beta, and local memory for a line of squares and its margins."""

    before: int
    after: int

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        numbers = b.pointer(F32)
        local = b.pointer(F32)
        width = self.walk.width
        bias, alpha, power = ((numbers + index).load() for index in range(3))

        def compute(lines: Lines) -> None:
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
