"""Recording the calls that a thread makes for its share of an operation.

An operation's `emit` runs once, with symbols for the ends of the share, so that its record serves every share and
every size. It computes with them as with open sizes, but no guard can stand for them: it loops and chooses through
`Chunk`. Where all is numbers, loops are unrolled and choices are made at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from armlite.sizes import Dim, Symbol, greatest, least, surely_at_least
from armlite_cpu.ir.kernel import Kernel, ceil_div, round_up
from armlite_cpu.scheduling.addresses import LOCAL, Address, Argument, Buffer

Value = TypeVar("Value")


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Argument, ...]


class Let(NamedTuple):
    symbol: Symbol
    size: int


class When(NamedTuple):
    """The body runs if the size is above 0."""

    size: int
    body: list[Statement]


class Loop(NamedTuple):
    """The body runs for each value of the symbol from 0 up to `stop`."""

    symbol: Symbol
    stop: int
    step: int
    body: list[Statement]


Statement = Call | Let | When | Loop


class Chunk:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.calls: list[Call] = []
        """All that are in the body, however deep."""
        self.local_bytes = 0
        self.held_bytes = 0
        self.moved: dict[Buffer, Address] = {}
        """Buffers that exist only as a band of rows in local memory, and where their start would be."""
        self._own: set[Symbol] = set()
        self._open = self.body

    def call(self, kernel: Kernel, *arguments: Argument) -> None:
        if self.moved:
            arguments = tuple(
                self.moved[a.buffer] + a.offset if isinstance(a, Address) and a.buffer in self.moved else a
                for a in arguments
            )
        self.calls.append(Call(kernel, arguments))
        self._open.append(self.calls[-1])

    def local(self, *sizes: int) -> list[Address]:
        """Distinct stretches of the thread's own memory, which the next request will use again.

        The sizes may be open, but must be the same for every share.
        """
        addresses, end = [], self.held_bytes
        for size in sizes:
            assert not self.varies(size), f"{size} bytes of local memory depend on the share"
            addresses.append(Address(LOCAL, end))
            end += round_up(size, 64) + 64
        self.local_bytes = greatest(self.local_bytes, end)
        return addresses

    def hold(self, size: int) -> Address:
        """A stretch of the thread's own memory that lasts to the end of the chunk."""
        address, end = self.local(size, 0)
        self.held_bytes = end.offset
        return address

    def symbol(self, low: float = 0) -> Symbol:
        self._own.add(symbol := Symbol(f"i{len(self._own)}", low=low))
        return symbol

    def varies(self, size: int) -> bool:
        """Whether it may differ from share to share, or from turn to turn."""
        return isinstance(size, Dim) and not self._own.isdisjoint(size.symbols)

    def let(self, size: int, low: float = -math.inf) -> int:
        """The size under a name, which keeps later expressions short. The caller vouches that it is at least `low`."""
        if not isinstance(size, Dim):
            return size
        self._open.append(Let(symbol := self.symbol(low), size))
        return symbol.size

    def when(self, size: int) -> Iterator[None]:
        """Yields once, for calls that are made only if the size is above 0."""
        if surely_at_least(size, 1):
            yield
        elif not surely_at_least(0, size):
            yield from self._inside(When(size, []), None)

    def loop(self, start: int, stop: int, step: int = 1) -> Iterator[int]:
        """`range`, with a step above 0."""
        if not any(isinstance(size, Dim) for size in (start, stop, step)):
            yield from range(start, stop, step)
        elif step == stop - start:
            yield start
        else:
            symbol = self.symbol()
            yield from self._inside(Loop(symbol, stop - start, step, []), start + symbol.size)

    def stretch(self, first: int, end: int, at_least: int = 0) -> Iterator[tuple[int, int]]:
        """Yields the range unless it is empty, in a form that shows so. The caller may vouch for a least length."""
        for _ in self.when(at_least or end - first):
            first, length = self.let(first, 0), self.let(end - first, at_least or 1)
            yield first, first + length

    def spans(self, start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Cut a range of items at multiples of `length`: the number of each stretch, and the range within it."""
        for index in self.loop(self.let(start // length, 0), self.let(ceil_div(stop, length))):
            base = index * length
            for first, end in self.stretch(greatest(start - base, 0), least(stop - base, length), at_least=1):
                yield index, first, end

    def fitting(self, count: int, *widths: int) -> Iterator[int]:
        """Yields the widths for kernels that need at least as many items: one of them runs, the first that fits.

        The last must be 1. A count that is a number and under the first width is itself the one width.
        """
        if not isinstance(count, Dim):
            yield min(widths[0], count)
            return
        above = None
        for width in dict.fromkeys(widths):
            fits = count - width + 1
            for _ in self.when(fits if above is None else least(fits, above - count)):
                yield width
            if surely_at_least(count, width):
                return
            above = width

    def _inside(self, statement: When | Loop, value: Value) -> Iterator[Value]:
        outer, self._open = self._open, statement.body
        outer.append(statement)
        yield value
        self._open = outer
