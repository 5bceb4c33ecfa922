"""Large inputs and outputs of fixed shape, which a run reads and writes where the caller has them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from armlite._deadline import check_deadline
from armlite.execution.memory import HOST
from armlite.execution.routine import Copy, Mover, Routine, Step, Task
from armlite.tensor import Array, Tensor

_LEAST_BYTES = 64 << 10
"""Anything smaller is copied in less time than it takes to say where it is."""
_LEAST_TOTAL_BYTES = 2 << 20
"""Of all inputs, or all outputs. A copy of less brings it into the CPU's cache faster than a kernel would."""
_PAGE_BYTES = 4096
_PIECE_BYTES = 16 << 20


class Movable:
    """Stands in for the buffer of such a tensor. Every run must first put an input in, or `aim` an output."""

    def __init__(self, buffer: Array, movers: Sequence[Mover]) -> None:
        self._buffer = self._array = buffer
        self._movers = movers

    def __setitem__(self, _: object, array: Array) -> None:
        if not self._move_to(array):
            _copy(self._buffer, np.asarray(array))
            self._tell(self._buffer.ctypes.data)

    def aim(self, target: object = None) -> None:
        """Have the output written to the target if that suits, and otherwise to a new array."""
        if isinstance(target, np.ndarray) and self._move_to(target):
            self._array = target
        else:
            self._array = HOST.empty(self._buffer.nbytes).view(self._buffer.dtype).reshape(self._buffer.shape)
            self._tell(self._array.ctypes.data)

    def copy(self) -> Array:
        """The output, for the caller to keep."""
        array, self._array = self._array, self._buffer
        return array

    def _move_to(self, array: Array) -> bool:
        buffer = self._buffer
        if type(array) is not np.ndarray or array.shape != buffer.shape or array.dtype != buffer.dtype:
            return False
        address, flags = array.ctypes.data, array.flags
        # What follows it is sure to be readable only as far as its last page goes.
        if suits := flags.c_contiguous and flags.aligned and -(address + array.nbytes) % _PAGE_BYTES >= HOST.slack:
            self._tell(address)
        return suits

    def _tell(self, address: int) -> None:
        for move in self._movers:
            move(address)


def movables(routine: Routine[Step], tasks: Sequence[Task], buffer: Callable[[Tensor], Array]) -> dict[Tensor, Movable]:
    """For each large input and output that only tasks with a `mover` touch."""
    graph, made = routine.graph, routine.made
    ends = Counter([*graph.sources, *graph.results])
    large: set[Tensor] = set()
    for side in (graph.inputs.values(), made.intersection(graph.outputs.values())):
        own = [t for t in side if ends[t] == 1 and t.info.is_fixed and t.info.nbytes >= _LEAST_BYTES]
        large.update(own if sum(tensor.info.nbytes for tensor in own) >= _LEAST_TOTAL_BYTES else ())
    movers: defaultdict[Tensor, list[Mover]] = defaultdict(list)
    for step, task in zip(routine.steps, tasks):
        for port, tensor in enumerate([step.tensor] if isinstance(step, Copy) else step.inputs + step.outputs):
            if tensor in large and task.mover:
                movers[tensor].append(task.mover(port))
            else:
                large.discard(tensor)
    return {tensor: Movable(buffer(tensor), movers[tensor]) for tensor in large}


def _copy(target: Array, source: Array) -> None:
    """In pieces, so that a timeout need not wait for all of it."""
    if target.nbytes <= _PIECE_BYTES:
        check_deadline()
        target[...] = source
    else:
        for part in (0,) if len(target) == 1 else np.s_[: len(target) // 2, len(target) // 2 :]:
            _copy(target[part], source[part])
