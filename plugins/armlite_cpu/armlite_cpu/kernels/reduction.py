"""Kernels that give one result for each line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.lines import LineKernel, Lines, extreme_of, quantized
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class ReduceLines(LineKernel):
    """Its own arguments are an integer to take off a result, and a float32 factor and zero point to requantise it."""

    op: str
    sums: Type
    requantizes: bool

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        excess, numbers = b.integer(), b.pointer(F32)

        def compute(lines: Lines) -> None:
            result = self._reduce(b, target, lines, source).to(self.sums)
            if self.requantizes:
                steps = (result - excess.to(self.sums)).to(F32) * numbers.load()
                result = quantized(steps, (numbers + 1).load(), self.output)
            elif self.op == "mean":
                count = lines.length.to(self.sums)
                result = result / count if self.sums.kind == "f" else result // count
            (output + lines.index).store(result.to(self.output))

        return compute

    def _reduce(self, b: Builder, target: Target, lines: Lines, source: Pointer) -> Value:
        if self.op in ("max", "min"):
            combine, initial = extreme_of(target, self.op, self.source)
            return lines.extreme(lambda at: lines.load(source, at), combine, b.constant(self.source, initial))
        combine, neutral = (Value.__mul__, 1) if self.op == "prod" else (Value.__add__, 0)
        return lines.total(lambda at: lines.load(source, at).to(self.sums), self.sums, combine, neutral)


@dataclass(frozen=True)
class FindExtreme(LineKernel):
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
