"""Walking the lines of a tensor, seen as `[outer, length, inner]`: what reductions and normalisations are built on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from armlite_cpu.ir.builder import Builder, Variable
from armlite_cpu.ir.functions import round_small
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I32, I64, U8, U64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.rounds import Round
from armlite_cpu.targets.base import Target

Combine = Callable[[Value, Value], Value]

_PARTIAL_SUM_STEPS = 128
"""A long float sum is made of partial sums this long, or its later terms would be rounded away."""
_SLOT_BYTES = 512
STATE_BYTES = 8 * _SLOT_BYTES
"""What an item keeps between rounds: how far it is, and a vector for each pass over its lines."""


class Walk(NamedTuple):
    """How `width` lanes are used: `along` one line if `inner` is 1, or else each on a line of its own."""

    along: bool
    width: int
    in_rounds: bool = False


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
        with self._pass() as (first, end), self._b.loop(first, end, self._step) as start:
            yield self._stepped_back(start)

    def scan(self, step: Combine, initial: Value) -> Value:
        """Take a vector through the `positions`, by `step(vector, position)`."""
        result = self._b.variable(initial.splat(self._walk.width))
        with self._pass(result) as (first, end), self._b.loop(first, end, self._step) as start:
            result.value = step(result.value, self._stepped_back(start))
        return result.value

    def extreme(self, term: Callable[[Value], Value], combine: Combine, initial: Value) -> Value:
        """Reduce by an operation that does not mind meeting a term twice."""
        return self._folded(self.scan(lambda result, at: combine(result, term(at)), initial), combine)

    def total(
        self,
        term: Callable[[Value], Value],
        type: Type,
        combine: Combine = Value.__add__,
        neutral: int = 0,
        *,
        widens: bool = False,
    ) -> Value:
        """Terms and partial sums have the `type`. Those of 32-bit integers, if `widens`, add up to 64 bits."""
        b, span = self._b, self._step * _PARTIAL_SUM_STEPS
        nothing = b.constant(type.times(self._walk.width), neutral)
        wide = I64 if widens else type
        result, whole = b.variable(nothing.to(wide)), self.length & -self._step
        with self._pass(result) as (first, end), b.loop(first, end.min(whole), span) as start:
            partial = b.variable(nothing)
            with b.loop(start, (start + span).min(whole), self._step) as position:
                partial.value = combine(partial.value, term(position))
            result.value = combine(result.value, partial.value.to(wide))
        if self._step > 1:
            with b.when(whole < self.length):
                is_new = self.numbers(b.index(0), I32) >= (self._step - (self.length - whole)).to(I32)
                result.value = combine(result.value, is_new.select(term(self.length - self._step), nothing).to(wide))
        return self._folded(result.value, combine)

    @contextmanager
    def _pass(self, result: Variable | None = None) -> Iterator[tuple[Value, Value]]:
        """The positions that a pass over the lines is to take now."""
        yield self._b.index(0), self.length

    def _stepped_back(self, start: Value) -> Value:
        return start.min(self.length - self._step) if self._step > 1 else start

    def _folded(self, value: Value, combine: Combine) -> Value:
        return value.fold(combine) if self._walk.along else value


class _LongLines(Lines):
    """Lines that take many rounds. Each runs the item's code from its start, and leaves it in the pass that is due.

    A pass that was finished earlier only gives its result again. Rounds end between partial sums, which they leave as
    they would be without them.
    """

    def resume(self, round: Round, turn_cycles: Value, state: Pointer, staged: Value, paused: str) -> None:
        self._round, self._state, self._staged, self._paused, self._passes = round, state, staged, paused, 0
        self._done = round.is_first.select(0, state.cast(I64).load())
        self._due = self._done + (round.budget // turn_cycles).max(1)
        state.cast(I64).store(self._due)

    def staged(self, local: Pointer, position: Value) -> Pointer:
        return super().staged(local + self._staged, position)

    @contextmanager
    def _pass(self, result: Variable | None = None) -> Iterator[tuple[Value, Value]]:
        span = self._step * _PARTIAL_SUM_STEPS
        before = (self.length + (span - 1)) // span * self._passes
        first, end = (((turn - before) * span).max(0).min(self.length) for turn in (self._done, self._due))
        self._passes += 1
        assert self._passes < STATE_BYTES // _SLOT_BYTES
        slot = self._state + self._passes * _SLOT_BYTES
        if result:
            type = result.value.type
            assert type.lanes * type.element.itemsize <= _SLOT_BYTES
            with self._b.when(first > 0):
                result.value = slot.cast(type.element).load(type.lanes)
        yield first, end
        if result:
            slot.cast(type.element).store(result.value)
        self._round.repeat_if(end < self.length)
        self._b.leave(self._paused, end < self.length)


def turn_values(walk: Walk) -> int:
    """Rounds count in turns, each of which takes this many values through one pass."""
    return walk.width * _PARTIAL_SUM_STEPS


class LineKernel(Kernel, frozen=True):
    """Its arguments are the first and the end item, `length`, `inner`, the source, the output, and then its own.

    In rounds, those come after the `Round`, the cycles of a turn, the items' states, and the words that each stages.

    An item is one line, or `width` neighbouring ones. Vectors of several lanes must fit the axis that they run along.
    """

    walk: Walk
    source: Type
    output: Type

    def emit(self, b: Builder, target: Target) -> None:
        if self.walk.in_rounds:
            round, turn_cycles, states, staged = Round(b), b.integer(), b.pointer(U8), b.integer()
        first, end, length, inner = (b.integer() for _ in range(4))
        compute = self.prepare(b, target, b.pointer(self.source), b.pointer(self.output))
        width, kind = self.walk.width, _LongLines if self.walk.in_rounds else Lines
        with b.loop(first, end) as item:
            if self.walk.along:
                lines = kind(b, self.walk, length, b.index(1), item, b.index(0))
            else:
                blocks = (inner + (width - 1)).to(U64) // width
                outer = (item.to(U64) // blocks).to(item.type)
                column = ((item - outer * blocks) * width).min(inner - width)
                lines = kind(b, self.walk, length, inner, outer, column)
            after = b.label()
            if isinstance(lines, _LongLines):
                lines.resume(round, turn_cycles, states + item * STATE_BYTES, item * staged, after)
            compute(lines)
            b.jump(after)
            b.place(after)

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
