"""Kernels that go through each line in order."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.rounds import Round
from armlite_cpu.rows.line_kernel import LineKernel, Lines
from armlite_cpu.targets.base import Target


class Accumulate(LineKernel, frozen=True):
    """Running sums or products. Each line has one lane."""

    op: str
    exclusive: bool
    reverse: bool

    def prepare(self, b: Builder, target: Target, source: Pointer, output: Pointer) -> Callable[[Lines], None]:
        combine, neutral = (Value.__mul__, 1) if self.op == "prod" else (Value.__add__, 0)

        def compute(lines: Lines) -> None:
            def advance(before: Value, step: Value) -> Value:
                position = lines.length - 1 - step if self.reverse else step
                total = combine(before, lines.load(source, position))
                lines.at(output, position).store(before if self.exclusive else total)
                return total

            lines.scan(advance, b.constant(self.source, neutral))

        return compute


class KeepBest(Kernel, frozen=True):
    """The `k` places of each line's output are a heap, which most values never enter, and which is then sorted.

    Its arguments are the `Round`, the first and the end line, `length`, `inner`, `k`, the cycles of a turn, the source,
    the values and their indices. A turn looks at one value, or puts one in its final place.
    """

    type: Type
    index: Type
    largest: bool
    few: bool
    """Then the heap is a chain, which is in order all along."""

    def emit(self, b: Builder, target: Target) -> None:
        round = Round(b)
        first, end, length, inner, k, turn_cycles = (b.integer() for _ in range(6))
        source, values, indices = b.pointer(self.type), b.pointer(self.type), b.pointer(self.index)
        start, stop = round.stretch(length if self.few else length + k - 1, turn_cycles)
        with b.loop(first, end) as line:
            outer, column = line // inner, line % inner
            own, root = source + (outer * length * inner + column), outer * k * inner + column
            root, stride = (root + (k - 1) * inner, -inner) if self.few else (root, inner)
            heap = (_Chain if self.few else _Heap)(b, (values + root, indices + root), stride, self._beats)
            with b.loop(start, stop.min(k)) as position:
                heap.append(((own + position * inner).load(), position.to(self.index)), position)
            worst = b.variable(heap.entry(0)[0])
            with b.loop(start.max(k), stop.min(length)) as position:
                x = (own + position * inner).load()
                with b.when(self._beats(x, worst.value)):
                    heap.replace_worst((x, position.to(self.index)), k)
                    worst.value = heap.entry(0)[0]
            if not self.few:
                with b.loop(start.max(length), stop) as turn:
                    heap.move_worst_to(length + k - 1 - turn)

    def _beats(self, x: Value, other: Value) -> Value:
        high, low = (x, other) if self.largest else (other, x)
        return ~(high <= low) & low.equals(low) if self.type.kind == "f" else high > low


Entry = tuple[Value, ...]
"""A value and its index."""


class _Heap(Struct):
    """No entry ranks after the one above it, so the worst is at place 0."""

    b: Builder
    arrays: tuple[Pointer, Pointer]
    stride: Value
    beats: Callable[[Value, Value], Value]

    def entry(self, place: Index) -> Entry:
        return tuple((array + self.stride * place).load() for array in self.arrays)

    def put(self, place: Value, entry: Entry) -> None:
        for array, value in zip(self.arrays, entry):
            (array + self.stride * place).store(value)

    def append(self, entry: Entry, size: Value) -> None:
        """Its index is the greatest so far."""
        b, place = self.b, self.b.variable(size)
        with b.forever() as settled:
            b.leave(settled, place.value.equals(0))
            parent = self._parent(place.value)
            above = self.entry(parent)
            b.leave(settled, self.beats(entry[0], above[0]))
            self.put(place.value, above)
            place.value = parent
        self.put(place.value, entry)

    def replace_worst(self, entry: Entry, size: Value) -> None:
        b, place = self.b, self.b.variable(0)
        with b.forever() as settled:
            child = self._worst_child(place.value, size)
            b.leave(settled, child >= size)
            below = self.entry(child)
            b.leave(settled, ~self._ranks_before(entry, below))
            self.put(place.value, below)
            place.value = child
        self.put(place.value, entry)

    def move_worst_to(self, last: Value) -> None:
        """The heap then ends before that place."""
        entry = self.entry(last)
        self.put(last, self.entry(0))
        self.replace_worst(entry, last)

    def _parent(self, place: Value) -> Value:
        return (place - 1) >> 1

    def _worst_child(self, place: Value, size: Value) -> Value:
        left = place * 2 + 1
        one, other = (self.entry(child.min(size - 1)) for child in (left, left + 1))
        return left + self._ranks_before(one, other).to(I64)

    def _ranks_before(self, one: Entry, other: Entry) -> Value:
        return self.beats(one[0], other[0]) | (~self.beats(other[0], one[0]) & (one[1] < other[1]))


class _Chain(_Heap):
    """Each place has one below it, which makes this an insertion sort. Only new values enter, so ties are settled."""

    def _parent(self, place: Value) -> Value:
        return place - 1

    def _worst_child(self, place: Value, size: Value) -> Value:
        return place + 1

    def _ranks_before(self, one: Entry, other: Entry) -> Value:
        return self.beats(one[0], other[0])
