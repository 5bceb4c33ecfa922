"""Walking the lines of a tensor, seen as `[outer, length, inner]`: what reductions and normalisations are built on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.functions import round_small
from armlite_cpu.ir.types import I32, U64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.targets.base import Target

Combine = Callable[[Value, Value], Value]

_PARTIAL_SUM_STEPS = 128
"""A long float sum is made of partial sums this long, or its later terms would be rounded away."""


class Walk(NamedTuple):
    """How `width` lanes are used: `along` one line if `inner` is 1, or else each on a line of its own."""

    along: bool
    width: int


class Lines:
    """The lines of one item. A position counts along them, and a statistic has one lane for each."""

    def __init__(self, b: Builder, walk: Walk, length: Value, inner: Value, outer: Value, column: Value) -> None:
        self._b, self._walk, self._inner = b, walk, inner
        self.length, self.column = length, column
        self.start, self.index = outer * length * inner + column, outer * inner + column
        """The offsets of the first value, and of the first line's result."""
        self._step = walk.width if walk.along else 1

    def at(self, tensor: Pointer, position: Value) -> Pointer:
        return tensor + self.start + (position if self._walk.along else position * self._inner)

    def load(self, tensor: Pointer, position: Value) -> Value:
        return self.at(tensor, position).load(self._walk.width)

    def staged(self, local: Pointer, position: Value) -> Pointer:
        """A place in memory that holds only this item's values."""
        return local + (position if self._walk.along else position * self._walk.width)

    def numbers(self, position: Value, type: Type) -> Value:
        """How far along its line each lane is."""
        width, first = self._walk.width, position.to(type)
        if self._walk.along and width > 1:
            return self._b.constant(type.times(width), range(width)) + first
        return first.splat(width)

    @contextmanager
    def positions(self) -> Iterator[Value]:
        """Loop over every position. The last vector steps back over the one before it."""
        with self._b.loop(0, self.length, self._step) as start:
            yield self._stepped_back(start)

    def extreme(self, term: Callable[[Value], Value], combine: Combine, initial: Value) -> Value:
        """Reduce by an operation that does not mind meeting a term twice."""
        result = self._b.variable(initial.splat(self._walk.width))
        with self.positions() as position:
            result.value = combine(result.value, term(position))
        return self._folded(result.value, combine)

    def total(
        self, term: Callable[[Value], Value], type: Type, combine: Combine = Value.__add__, neutral: int = 0
    ) -> Value:
        b, span = self._b, self._step * _PARTIAL_SUM_STEPS
        nothing = b.constant(type.times(self._walk.width), neutral)
        result, whole = b.variable(nothing), self.length & -self._step
        with b.loop(0, whole, span) as start:
            partial = b.variable(nothing)
            with b.loop(start, (start + span).min(whole), self._step) as position:
                partial.value = combine(partial.value, term(position))
            result.value = combine(result.value, partial.value)
        if self._step > 1:
            with b.when(whole < self.length):
                is_new = self.numbers(b.index(0), I32) >= (self._step - (self.length - whole)).to(I32)
                result.value = combine(result.value, is_new.select(term(self.length - self._step), nothing))
        return self._folded(result.value, combine)

    def _stepped_back(self, start: Value) -> Value:
        return start.min(self.length - self._step) if self._step > 1 else start

    def _folded(self, value: Value, combine: Combine) -> Value:
        return value.fold(combine) if self._walk.along else value


@dataclass(frozen=True)
class LineKernel(Kernel):
    """Its arguments are the first and the end item, `length`, `inner`, the source, the output, and then its own.

    An item is one line, or `width` neighbouring ones. The axis that vectors run along is at least `width` long.
    """

    walk: Walk
    source: Type
    output: Type

    def emit(self, b: Builder, target: Target) -> None:
        first, end, length, inner = (b.integer() for _ in range(4))
        compute = self.prepare(b, target, b.pointer(self.source), b.pointer(self.output))
        width = self.walk.width
        with b.loop(first, end) as item:
            if self.walk.along:
                compute(Lines(b, self.walk, length, b.index(1), item, b.index(0)))
            else:
                blocks = (inner + (width - 1)).to(U64) // width
                outer = (item.to(U64) // blocks).to(item.type)
                column = ((item - outer * blocks) * width).min(inner - width)
                compute(Lines(b, self.walk, length, inner, outer, column))

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        """Take the kernel's own arguments, and give the function that writes the code for one item."""
        raise NotImplementedError


def quantized(steps: Value, zero_point: Value, output: Type) -> Value:
    """`saturate(round_half_even(steps) + zero_point)` in 8 or 16 bits. NaN gives the least value."""
    bounds = np.iinfo(output.dtype)
    low, high = bounds.min - zero_point, bounds.max - zero_point
    clamped = (steps > low).select(steps, low).min(high)
    whole = round_small(clamped) if steps.type.bits == 32 else clamped.intrinsic("rint")
    return (whole + zero_point).to(I32).to(output)


def extreme_of(target: Target, op: str, type: Type) -> tuple[Combine, float]:
    """The function for "max" or "min", which NaN wins, and the value that never wins."""
    if type.kind == "f":
        return (target.maximum, -np.inf) if op == "max" else (target.minimum, np.inf)
    bounds = np.iinfo(type.dtype)
    return (Value.max, bounds.min) if op == "max" else (Value.min, bounds.max)
