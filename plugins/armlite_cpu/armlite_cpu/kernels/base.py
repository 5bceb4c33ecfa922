"""What a kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.targets.base import Target


class Kernel(ABC):
    """A frozen dataclass of numbers, types and fixed words. Its `repr` keys the cache, so it must settle the code.

    Whatever varies without changing the code (addresses, counts, scales) is an argument instead. Every buffer may be
    read up to 256 bytes past its end, and must never be written there.
    """

    @abstractmethod
    def emit(self, b: Builder, target: Target) -> None:
        """Take the arguments from `b`, in the order in which calls pass them, and write the body."""


def in_pieces(b: Builder, count: int, width: int, body: Callable[[Index, int], None]) -> None:
    """Call `body(start, length)` in a loop over whole pieces of `width`, and once more for what is left."""
    whole = count - count % width
    if whole == width:
        body(0, width)
    elif whole:
        with b.loop(0, whole, width) as start:
            body(start, width)
    if count > whole:
        body(whole, count - whole)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def floor_power(number: int) -> int:
    """The greatest power of two that is no greater."""
    return 1 << (number.bit_length() - 1)
