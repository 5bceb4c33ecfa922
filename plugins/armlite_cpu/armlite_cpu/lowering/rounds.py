"""Work whose single items may be too long to run without a pause: a sequence, a sort, a contest of boxes.

Its operation is repeated, and each round takes every item on by about a budget of cycles. What an item must remember
stays in memory that is not local.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from armlite.backends import Layer
from armlite.sizes import greatest, least, surely_at_least
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I64
from armlite_cpu.ir.values import Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation
from armlite_cpu.targets.base import Target

ROUND_CYCLES = 1_000_000
_NO_BUDGET = 1 << 62


class _Word(IntEnum):
    NUMBER = 0
    UNFINISHED = 1
    BUDGET = 2


class Round:
    """The round that a kernel is in. Making one takes the kernel's next argument."""

    def __init__(self, b: Builder) -> None:
        self._b, self._words = b, b.pointer(I64)
        self._number, self.budget = ((self._words + word).load() for word in (_Word.NUMBER, _Word.BUDGET))
        self.is_first = self._number.equals(0)

    def repeat_if(self, unfinished: Value) -> None:
        with self._b.when(unfinished):
            (self._words + _Word.UNFINISHED).store(1)

    def stretch(self, turns: Value, turn_cycles: Index) -> tuple[Value, Value]:
        """This round's range of an item's turns, where each takes about the same time."""
        length = (self.budget // turn_cycles).max(1)
        first = self._number * length
        self.repeat_if(first + length < turns)
        return first, (first + length).min(turns)


class _Begin(Kernel, frozen=True):
    def emit(self, b: Builder, target: Target) -> None:
        words, budget = b.pointer(I64), b.integer()
        words.store(b.constant(I64.times(2), 0))
        (words + _Word.BUDGET).store(budget)


class _Repeat(Kernel, frozen=True):
    """Gives a status if there is to be another round."""

    def emit(self, b: Builder, target: Target) -> None:
        words = b.pointer(I64)
        unfinished = (words + _Word.UNFINISHED).load()
        (words + _Word.UNFINISHED).store(0)
        (words + _Word.NUMBER).store((words + _Word.NUMBER).load() + 1)
        b.finish(unfinished)


def add_in_rounds(
    lowering: Lowering,
    layer: Layer,
    name: str,
    emit: Callable[[Chunk, Address, int, int], None],
    *,
    count: int,
    turns: int,
    turn_cycles: int,
) -> Operation:
    """Each of `count` items takes at most `turns`. `emit` also gets the argument for its kernel's `Round`."""
    is_single = surely_at_least(ROUND_CYCLES, turns * turn_cycles)
    words = constant(np.array([0, 0, _NO_BUDGET])) if is_single else lowering.temporary(8 * len(_Word))
    cycles = count * least(greatest(turns, 1) * turn_cycles, greatest(ROUND_CYCLES, turn_cycles))
    work = Operation((layer,), name, count, cycles, lambda chunk, start, stop: emit(chunk, words, start, stop))
    if is_single:
        lowering.add(work)
        return work
    begin = Operation((layer,), name, 1, 10, lambda chunk, *_: chunk.call(_Begin(), words, ROUND_CYCLES))
    repeat = Operation((layer,), name, 1, 10, lambda chunk, *_: chunk.call(_Repeat(), words), jump=work)
    for operation in (begin, work, repeat):
        lowering.add(operation)
    return work
