"""What a kernel is."""

from __future__ import annotations

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator

from msgspec import Struct, StructMeta

from armlite.sizes import Dim, mapped
from armlite_cpu.ir.builder import PARAMETERS, Builder, Index
from armlite_cpu.ir.values import Value
from armlite_cpu.targets.base import Target


class _Abstract(StructMeta, ABCMeta):
    pass


class Kernel(Struct, frozen=True, metaclass=_Abstract):
    """A frozen struct of numbers, types and fixed words. Its `repr` keys the cache, so it must settle the code.

    Whatever varies without changing the code (addresses, counts, scales) is an argument instead. A field may hold
    open sizes, which `emit` computes with as it would with numbers and IR values, but cannot compare. Every buffer may
    be read up to 256 bytes past its end, and must never be written there.
    """

    @abstractmethod
    def emit(self, b: Builder, target: Target) -> None:
        """Take the arguments from `b`, in the order in which calls pass them, and write the body."""


def with_parameters(kernel: Kernel) -> tuple[Kernel, list[int]]:
    """The kernel with a parameter in place of each open size in its fields, and those sizes."""
    places: dict[int, int] = {}
    return mapped(kernel, lambda size: PARAMETERS[places.setdefault(size, len(places))].size), list(places)


def in_pieces(b: Builder, count: int, width: int, body: Callable[[Index, int], None]) -> None:
    """Call `body(start, length)` in a loop over whole pieces of `width`, and once more for what is left.

    What is left of an open count goes in quarters of the width, and then one by one.
    """
    if isinstance(count, Dim):
        done = 0
        for piece in dict.fromkeys((width, max(width // 4, 1), 1)):
            with b.loop(done, count - (piece - 1), piece) as start:
                body(start, piece)
            done += (count - done) // piece * piece
        return
    whole = count - count % width
    if whole == width:
        body(0, width)
    elif whole:
        with b.loop(0, whole, width) as start:
            body(start, width)
    if count > whole:
        body(whole, count - whole)


def in_vectors(b: Builder, start: Value, stop: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Yields a place and a width for a loop over whole vectors, and then for one over the single items left."""
    middle = stop - (stop - start) % lanes
    with b.loop(start, middle, lanes) as at:
        yield at, lanes
    with b.loop(middle, stop) as at:
        yield at, 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def floor_power(number: int) -> int:
    """The greatest power of two that is no greater."""
    return 1 << (number.bit_length() - 1)
