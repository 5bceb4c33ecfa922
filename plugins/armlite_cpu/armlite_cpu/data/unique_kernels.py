"""The kernels of Unique. They move the indices of slices, and never the slices, until those are written out."""

from __future__ import annotations

from enum import IntEnum

from msgspec import Struct

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import F16, FLAG, I64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target


class State(IntEnum):
    """The int64s that the kernels hand on."""

    WIDTH = 0  # of the runs that are in order
    SIDE = 1  # where in the memory for two orders the latest begins
    GROUPS = 2
    NUMBERED = 3


class Slices(Struct, frozen=True):
    """The source is `[outer, count, inner]`."""

    type: Type
    outer: int
    inner: int
    nan_is_nan: bool


class _Work:
    """The arguments that all start with: the first and the end slice, the count, the source, the state, the orders."""

    def __init__(self, b: Builder, target: Target, slices: Slices) -> None:
        self._b, self._target, self._slices = b, target, slices
        self.first, self.end, self.count = b.integer(), b.integer(), b.integer()
        self.source, self.state, orders = b.pointer(slices.type), b.pointer(I64), b.pointer(I64)
        side = (self.state + State.SIDE).load()
        self.order, self.spare = orders + side, orders + (self.count - side)

    def at(self, tensor: Pointer, count: Value, outer: Index, index: Value, inner: Index) -> Pointer:
        return tensor + ((count * outer + index) * self._slices.inner + inner)

    def precedes(self, one: Value, other: Value, or_holds_nan: bool = False) -> Value:
        """Whether one slice sorts before the other. NaN comes after every number."""
        b, slices = self._b, self._slices
        result, settled = b.variable(b.constant(FLAG, 0)), b.label()
        with b.loop(0, slices.outer) as outer, b.loop(0, slices.inner) as inner:
            x, y = (self.at(self.source, self.count, outer, index, inner).load() for index in (one, other))
            if slices.type == F16:
                x, y = map(self._target.from_half, (x, y))
            result.value = _less(x, y) | x.differs(x) if or_holds_nan else _less(x, y)
            b.leave(settled, result.value | _less(y, x))
        b.jump(settled)
        b.place(settled)
        return result.value


def _less(x: Value, y: Value) -> Value:
    return (x < y) | (x.equals(x) & y.differs(y))


class Merge(Kernel, frozen=True):
    """Writes part of the next order, in which each two runs are one. Equal slices keep their order."""

    slices: Slices

    def emit(self, b: Builder, target: Target) -> None:
        work = _Work(b, target, self.slices)
        width = (work.state + State.WIDTH).load()

        def index(place: Value) -> Value:
            return width.equals(1).select(place, (work.order + place).load())  # there is no order before the first

        with b.loop(work.first & (width * -2), work.end, width * 2) as base:
            middle, top = (base + width).min(work.count), (base + width * 2).min(work.count)
            first = base.max(work.first)
            # Bisect for how far the left run has been used up by the first place to write.
            left, bound = b.variable(base.max(first - (top - middle))), b.variable(middle.min(first))
            with b.forever() as found:
                b.leave(found, left.value >= bound.value)
                probe = (left.value + bound.value) >> 1
                is_past = work.precedes(index(middle + first - probe - 1), index(probe))
                left.value, bound.value = is_past.select(left.value, probe + 1), is_past.select(probe, bound.value)
            with b.loop(first, top.min(work.end)) as place:
                right = middle + place - left.value
                one, other = index(left.value.min(middle - 1)), index(right.min(top - 1))
                takes_right = left.value.equals(middle) | ((right < top) & work.precedes(other, one))
                (work.spare + place).store(takes_right.select(other, one))
                left.value += (~takes_right).to(I64)


class Double(Kernel, frozen=True):
    """Ends a round of merging, with a status if another is needed. Its arguments are the count and the state."""

    def emit(self, b: Builder, target: Target) -> None:
        count, state = b.integer(), b.pointer(I64)
        width, side = state + State.WIDTH, state + State.SIDE
        width.store(width.load() * 2)
        side.store(count - side.load())
        b.finish((width.load() < count).to(I64))


class Group(Kernel, frozen=True):
    """Its last argument gets each slice's leader, the first of its equals. The spare order gets each leader's tally."""

    slices: Slices

    def emit(self, b: Builder, target: Target) -> None:
        work, leaders = _Work(b, target, self.slices), b.pointer(I64)
        groups = work.state + State.GROUPS
        with b.loop(work.first, work.end) as place:
            before, index = (work.order + (place - 1).max(0)).load(), (work.order + place).load()
            leads = place.equals(0) | work.precedes(before, index, or_holds_nan=not self.slices.nan_is_nan)
            (leaders + index).store(leader := leads.select(index, (leaders + before).load()))
            (work.spare + leader).store(leads.select(1, (work.spare + leader).load() + 1))
            groups.store(groups.load() + leads.to(I64))


class Number(Kernel, frozen=True):
    """Its last arguments are the leaders and the layer's outputs. In either order, a leader is met first."""

    slices: Slices
    index: Type
    sort: bool

    def emit(self, b: Builder, target: Target) -> None:
        work, leaders, values = _Work(b, target, self.slices), b.pointer(I64), b.pointer(self.slices.type)
        firsts, numbers, tallies = (b.pointer(self.index) for _ in range(3))
        groups, numbered = (work.state + State.GROUPS).load(), work.state + State.NUMBERED
        with b.loop(work.first, work.end) as place:
            index = (work.order + place).load() if self.sort else place
            leader = (leaders + index).load()
            with b.when(leader.equals(index)):
                number = numbered.load()
                numbered.store(number + 1)
                (numbers + index).store(number.to(self.index))
                (firsts + number).store(index.to(self.index))
                (tallies + number).store((work.spare + index).load().to(self.index))
                with b.loop(0, self.slices.outer) as outer, b.loop(0, self.slices.inner) as inner:
                    value = work.at(work.source, work.count, outer, index, inner).load()
                    work.at(values, groups, outer, number, inner).store(value)
            (numbers + index).store((numbers + leader).load())
