"""Kernels that give one result for each line."""

from __future__ import annotations

import math
from collections.abc import Callable

from armlite.layers import numerics
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, F64, I32, I64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.rows.line_kernel import LineKernel, Lines, extreme_of, quantized
from armlite_cpu.targets.base import Target

EXTREMES = {"max": "max", "min": "min", "any": "max", "all": "min"}
_GREATEST_FACTOR = float(numerics.multiplier(math.inf))


class ReduceLines(LineKernel, frozen=True):
    """Its own arguments are an integer to take off a result, and a float64 ratio and zero point to requantise it."""

    op: str
    sums: Type
    requantizes: bool

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        excess, numbers = b.integer(), b.pointer(F64)
        ratio, zero_point = numbers.load(), (numbers + 1).load().to(F32)

        def compute(lines: Lines) -> None:
            result = self._reduce(b, target, lines, source).to(self.sums)
            if self.requantizes:
                factor = ratio / lines.length.max(1).to(F64) if self.op == "mean" else ratio
                steps = (result - excess.to(self.sums)).to(F32) * factor.min(_GREATEST_FACTOR).to(F32)
                result = quantized(steps, zero_point, self.output)
            elif self.op == "mean":
                count = lines.length.to(self.sums)
                result = result / count if self.sums.kind == "f" else result // count.max(1)
            (output + lines.index).store(result.to(self.output))

        return compute

    def _reduce(self, b: Builder, target: Target, lines: Lines, source: Pointer) -> Value:
        if self.op in EXTREMES:
            combine, initial = extreme_of(target, EXTREMES[self.op], self.source)
            initial = 1 if self.op == "all" else initial
            return lines.extreme(lambda at: lines.load(source, at), combine, b.constant(self.source, initial))
        combine, neutral = (Value.__mul__, 1) if self.op == "prod" else (Value.__add__, 0)
        widens = self.requantizes and self.sums == I64
        terms = I32 if widens else self.sums
        return lines.total(lambda at: lines.load(source, at).to(terms), terms, combine, neutral, widens=widens)


class FindExtreme(LineKernel, frozen=True):
    """The position of each line's first or `last` extreme value. `counter` is an unsigned type that holds it."""

    op: str
    last: bool
    counter: Type

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        combine, initial = extreme_of(target, self.op, self.source)
        prefer, nowhere = extreme_of(target, "max" if self.last else "min", self.counter)

        def compute(lines: Lines) -> None:
            best = lines.extreme(lambda at: lines.load(source, at), combine, b.constant(self.source, initial))

            def candidate(position: Value) -> Value:
                x = lines.load(source, position)
                wins = x.equals(best) | x.differs(x) if self.source.kind == "f" else x.equals(best)
                return wins.select(lines.numbers(position, self.counter), nowhere)

            found = lines.extreme(candidate, prefer, b.constant(self.counter, nowhere))
            (output + lines.index).store(found.to(self.output))

        return compute
