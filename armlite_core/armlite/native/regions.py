"""What a run of a program with open sizes needs of Python: its inputs' places, its memory, and its outputs' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from armlite._limits import limits
from armlite.execution.memory import HOST, Slot
from armlite.native.program import Program
from armlite.sizes import Symbol
from armlite.tensor import Array

HEADROOM = 1.5
"""Room that is never touched costs nothing, and spares the next few sizes a move."""


class Regions:
    """Memory that grows to what the runs need, and is kept between them. Outputs are made afresh for each."""

    def __init__(self, program: Program, words: Array, ports: Sequence[object]) -> None:
        self._program, self._words = program, words.data
        self._memory: dict[int, Array] = {}
        slots = {port: slot for port, slot in enumerate(ports) if isinstance(slot, Slot)}
        for port, word in program.open_inputs.items():
            slots[port].followers.append(partial(self._words.__setitem__, word))
            self._words[word] = slots[port].array.ctypes.data
        outputs = [(slots[port], *each) for port, each in program.open_outputs.items()]
        self._outputs = [(slot, np.dtype(dtype), at, shape) for slot, at, shape, dtype, over in outputs if over is None]
        in_place = [(slot, slots[over]) for slot, *_, over in outputs if over is not None]
        self._in_place = [(slot, source) for slot, source in in_place if slot is not source]
        self._fresh = {output.region for output in program.open_outputs.values() if output.region is not None}

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in list(self._memory.values()))

    def begin(self, sizes: dict[Symbol, int]) -> None:
        words = self._words
        for symbol, word in self._program.given.items():
            words[word] = sizes.get(symbol, 0)
        for region in self._program.regions:
            words[region.need] = -1

    def grow(self, held: int) -> bool:
        """Give each region what it now needs, unless that would be over the limits."""
        words, regions = self._words, self._program.regions
        needs = [words[region.need] for region in regions]
        if held + sum(needs) > limits.memory_bytes:
            return False
        for index, (need, (address, capacity, _, keeps_contents)) in enumerate(zip(needs, regions)):
            if need <= words[capacity]:
                continue
            if keeps_contents and need > limits.tensor_bytes:
                return False
            room = need if index in self._fresh and not keeps_contents else int(need * HEADROOM)
            old = self._memory.get(index) if keeps_contents else None
            words[capacity] = -1  # so that it holds even if there is no memory to be had
            self._memory.pop(index, None)
            self._memory[index] = block = HOST.empty(room)
            if old is not None:
                block[: min(len(old), room)] = old[:room]
            words[address], words[capacity] = block.ctypes.data, room
        return True

    def found(self, position: int | None = None) -> dict[Symbol, int]:
        """The sizes from data, or those that come before a position."""
        known = self._program.found.items()
        return {symbol: self._words[word] for symbol, (word, at) in known if position is None or at <= position}

    def deliver(self) -> None:
        for slot, source in self._in_place:
            slot.give(source.array)
        for slot, dtype, region, shape in self._outputs:
            memory = None if region is None else self._memory[region].data
            slot.give(np.ndarray([self._words[word] for word in shape], dtype, memory))

    def end(self) -> None:
        for region in self._fresh:
            self._words[self._program.regions[region].capacity] = -1
            self._memory.pop(region, None)
