"""The buffers that carried caches grow in.

Outside a run, the caches that grow together are one `Front`: their buffers and a length. A run writes only past that
length, and gives a longer front, so a run that fails has changed nothing, and one that goes well has done nothing for
each cache. Any other array, such as a caller's, is first copied into a new buffer.

A cache that drops its first tokens is not moved either: its buffer is taken to start so many tokens later in memory.
What each head has dropped is then room at the end of the head before it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite._limits import limits
from armlite.execution.arena import Block, plan_arena
from armlite.execution.edges import CARRIED, TOKENS, Edges
from armlite.execution.memory import HOST, Memory, Slot, Stored
from armlite.runtime.state import StateStore
from armlite.sizes import RunSizes, Symbol
from armlite.tensor import Array, Shape, Tensor, TensorInfo

_LEAST_SPARE = 256
_FREE_BYTES = 2 << 20
"""Room that is never touched costs nothing, in an array too small for NumPy to ask for huge pages."""


class Buffers(dict[str, "Array | Stored"]):
    """By the name of their input. They have the same capacity, and lie in one block of a memory."""

    def __init__(self, memory: Memory, block: Any, places: Mapping[str, tuple[int, TensorInfo]], slack: int) -> None:
        """Each has its offset, and is followed by room for `slack` more tokens."""
        for name, (offset, info) in places.items():
            view = memory.view(block, offset, info)
            self[name] = view if memory is HOST else Stored(memory, view, info)
        self.memory, self._block, self._places, self.slack = memory, block, places, slack

    def without(self, dropped: int) -> Buffers:
        places = {name: (at + dropped * _row_bytes(info), info) for name, (at, info) in self._places.items()}
        return Buffers(self.memory, self._block, places, self.slack - dropped)


_NO_BUFFERS = Buffers(HOST, None, {}, 0)


class Front:
    """Stands in for each cache of this shape among the buffers, as an input or an output of a run.

    A run is given the fronts of all these buffers, or of none.
    """

    def __init__(self, buffers: Buffers, shape: Sequence[int], length: int, has_dropped: bool = False) -> None:
        self.buffers, self.has_dropped = buffers, has_dropped
        self.shape = (*shape[:TOKENS], length, shape[-1])


def as_array(name: str, carried: Array | Front) -> Array:
    """What an input is given, on the host."""
    if isinstance(carried, Front):
        return np.asarray(carried.buffers[name])[:, :, : carried.shape[TOKENS]]
    return np.asarray(carried)


def cut(carried: Array | Front, length: int) -> Array | Front:
    return Front(carried.buffers, carried.shape, length) if isinstance(carried, Front) else carried[..., :length, :]


class _Place(Slot):
    """The slot of a cache both before and after it is appended to. Its buffer stays there from run to run."""

    def give(self, array: Array) -> None:
        if array is not self.array:  # its backend has made a copy
            self.array[...] = array

    def __setitem__(self, _: object, array: Array) -> None:
        self.give(array)


class Room:
    """A frame's part in the caches that have one `spare`, and so one length."""

    def __init__(self, graph: Edges, spare: Symbol, state: StateStore, memories: Mapping[Tensor, Memory]) -> None:
        """The buffers are in the memory that `memories` has for them all, or else on the host."""
        self._places = {name: at for at, (name, tensor) in enumerate(graph.inputs.items()) if tensor.spare is spare}
        ports = [port for name in self._places for port in (graph.inputs[name], graph.outputs[CARRIED + name])]
        homes = {memories.get(port, HOST) for port in ports}
        self._memory = homes.pop() if len(homes) == 1 else HOST
        self.slots: dict[str, Slot] = {name: _Place(self._memory) for name in self._places}
        self._names = tuple(self._places)
        first = graph.inputs[self._names[0]]
        self._spare, self._length, self._dropped = spare, first.info.sizes[TOKENS] - spare.size, first.dropped
        alike: dict[Shape, list[str]] = {}
        for name in self._names:
            alike.setdefault(graph.inputs[name].shape, []).append(name)
        self._alike = [(names[0], [CARRIED + name for name in names]) for names in alike.values()]
        self._state = state

    def enter(self, arrays: Sequence[Any], sizes: RunSizes) -> dict[str, Front]:
        """See that the slots hold buffers that start with the caches. Gives the outputs of a run that goes well."""
        length, dropped, last = sizes.of(self._length), sizes.of(self._dropped), self._names[-1]
        front = arrays[self._places[last]]
        buffers = front.buffers if isinstance(front, Front) else _NO_BUFFERS
        is_here = buffers.get(last) is (self.slots[last].on_device or self.slots[last].array)
        is_own = is_here or (buffers.memory is self._memory and buffers.keys() == self._places.keys())
        if not (is_own and buffers[last].shape[TOKENS] >= length and buffers.slack >= dropped >= 0):
            sizes.values[self._spare] = 0
            sizes.check()
            self._state.vacate(self._names)
            caches = {name: as_array(name, arrays[at]) for name, at in self._places.items()}
            buffers, is_here = _moved(caches, length, dropped, self._memory), False
        if not is_here:
            self._state.vacate(self._names)
            self._state.occupied[self._names] = list(self.slots.values())
            for name, slot in self.slots.items():
                if isinstance(buffer := buffers[name], Stored):
                    slot.keep(buffer)
                else:
                    slot.lend(buffer)
        sizes.values[self._spare] = buffers[last].shape[TOKENS] - length
        outputs: dict[str, Front] = {}
        buffers = buffers.without(dropped) if dropped else buffers
        for first, keys in self._alike:
            outputs |= dict.fromkeys(keys, Front(buffers, buffers[first].shape, length - dropped, dropped > 0))
        return outputs


def _moved(caches: Mapping[str, Array], length: int, dropped: int, memory: Memory) -> Buffers:
    """Buffers that start with the caches. They lie in one block, as attention reads huge pages faster."""
    token_bytes = [c.itemsize * math.prod((*c.shape[:TOKENS], c.shape[-1])) or 1 for c in caches.values()]
    limits.check("tensor_bytes", length * max(token_bytes), f"a cache of {length} tokens")
    wanted = max(length + max(length // 4, _LEAST_SPARE), _FREE_BYTES // sum(token_bytes))
    capacity = min(wanted, limits.tensor_bytes // max(token_bytes))
    slack = max(capacity, dropped) if dropped else 0
    infos = {
        name: TensorInfo((*cache.shape[:TOKENS], capacity, cache.shape[-1]), cache.dtype.newbyteorder("="))
        for name, cache in caches.items()
    }
    blocks = {name: Block(info.nbytes + slack * _row_bytes(info), 0, 0) for name, info in infos.items()}
    offsets, size = plan_arena(blocks, memory.alignment)
    buffers = Buffers(memory, memory.allocate(size), {name: (offsets[name], infos[name]) for name in infos}, slack)
    for name, buffer in buffers.items():
        whole = np.zeros(buffer.shape, buffer.info.dtype) if isinstance(buffer, Stored) else buffer
        whole[:, :, : caches[name].shape[TOKENS]] = caches[name]
        if isinstance(buffer, Stored):
            memory.write(buffer.buffer, buffer.info, whole)
    return buffers


def _row_bytes(info: TensorInfo) -> int:
    """Of one token in one head."""
    return info.sizes[-1] * info.dtype.itemsize
