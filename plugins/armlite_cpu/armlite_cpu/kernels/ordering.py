"""Kernels that go through each line in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.kernels.lines import LineKernel, Lines
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class Accumulate(LineKernel):
    """Running sums or products. Each line has one lane."""

    op: str
    exclusive: bool
    reverse: bool

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        combine, neutral = (Value.__mul__, 1) if self.op == "prod" else (Value.__add__, 0)

        def compute(lines: Lines) -> None:
            total = b.variable(b.constant(self.source.times(self.walk.width), neutral))
            with lines.positions() as step:
                position = lines.length - 1 - step if self.reverse else step
                before = total.value
                total.value = combine(before, lines.load(source, position))
                lines.at(output, position).store(before if self.exclusive else total.value)

        return compute


@dataclass(frozen=True)
class KeepBest(Kernel):
    """Insertion sort into the `k` places of each line's output, which most values never enter.

    Its arguments are the first and the end line, `length`, `inner`, `k`, the source, the values and their indices.
    """

    type: Type
    index: Type
    largest: bool

    def emit(self, b: Builder, target: Target) -> None:
        first, end, length, inner, k = (b.integer() for _ in range(5))
        source, values, indices = b.pointer(self.type), b.pointer(self.type), b.pointer(self.index)
        with b.loop(first, end) as line:
            outer, column = line // inner, line % inner
            own, start = source + (outer * length * inner + column), outer * k * inner + column
            last = start + (k - 1) * inner
            with b.loop(0, length) as position:
                x = (own + position * inner).load()
                with b.when((position < k) | self._beats(x, (values + last).load())):
                    place = b.variable(start + position.min(k - 1) * inner)
                    with b.forever() as settled:
                        b.leave(settled, place.value.equals(start))
                        above = place.value - inner
                        b.leave(settled, ~self._beats(x, (values + above).load()))
                        for array in (values, indices):
                            (array + place.value).store((array + above).load())
                        place.value = above
                    (values + place.value).store(x)
                    (indices + place.value).store(position.to(self.index))

    def _beats(self, x: Value, other: Value) -> Value:
        high, low = (x, other) if self.largest else (other, x)
        return (high > low) | (high.differs(high) & low.equals(low)) if self.type.kind == "f" else high > low
