"""The inputs and outputs of a routine that need no buffer on the host, as only a device touches them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from armlite.errors import ArmliteError
from armlite.execution.memory import HOST, DeviceArray, Memory, Slot, Stored
from armlite.execution.routine import Copy, Routine, Step
from armlite.tensor import Array, Tensor


class Crossings:
    def __init__(self, routine: Routine[Step], buffer: Callable[[Tensor, Memory], Any]) -> None:
        """`buffer` gives a tensor's place in a memory, for one frame."""
        graph, steps = routine.graph, list(enumerate(routine.steps))
        reads = Counter(state.update for state in graph.states)
        reads.update(graph.outputs[state.patch[0]] for state in graph.states if state.patch)
        reads.update(t for _, step in steps if not isinstance(step, Copy) and step.memory is HOST for t in step.inputs)
        copies = [(turn, step) for turn, step in steps if isinstance(step, Copy)]
        inputs = {tensor: (place, name) for place, (name, tensor) in enumerate(graph.inputs.items())}
        self._uploads = [
            (turn, *inputs[copy.tensor], copy, buffer(copy.tensor, copy.destination))
            for turn, copy in copies
            if copy.tensor in inputs and not reads[copy.tensor] and copy.tensor not in graph.outputs.values()
        ]
        self.sent = frozenset(place for _, place, *_ in self._uploads)
        """The places among the inputs of those that `shortcuts` sends."""
        # Once a later step has run, a device may have reused a tensor's bytes.
        downloads = [copy for _, copy in copies if copy.destination is HOST and not reads[copy.tensor]]
        closing = [copy for copy, step in zip(downloads[::-1], reversed(routine.steps)) if copy is step]
        self.outputs = {t: Stored(source, buffer(t, source), t.info) for t, source, _ in closing}
        """Those that are read straight into the caller's arrays. Their copies are the last steps, which a run skips."""

    def shortcuts(self, arrays: Sequence[Array | DeviceArray]) -> dict[int, Callable[[], object]]:
        """What a run does in place of some of its copies, by their turn."""
        calls: dict[int, Callable[[], object]] = {}
        for turn, place, name, copy, buffer in self._uploads:
            array, memory, info = arrays[place], copy.destination, copy.tensor.info
            if isinstance(array, DeviceArray) and _holds(memory, array, f"input {name!r}"):
                calls[turn] = partial(memory.copy_in, buffer, info, array)
            else:
                calls[turn] = partial(memory.write, buffer, info, np.asarray(array, info.dtype, "C"))
        return calls


def require_usable(routine: Routine[Step], name: str, target: DeviceArray) -> None:
    """Let the memory in which an output is made refuse its target, before the run."""
    for step in routine.steps:
        if not isinstance(step, Copy) and routine.graph.outputs[name] in step.outputs:
            _holds(step.memory, target, f"out= for {name!r}")


def deliver(stored: Stored, target: Array | DeviceArray) -> bool:
    """Copy an output from its device to a target of its type. False if it has to go by way of another array."""
    if stored.shape != target.shape:
        return False
    if isinstance(target, DeviceArray):
        if is_direct := stored.memory.holds(target):
            stored.memory.copy_out(stored.buffer, stored.info, target)
    elif is_direct := target.flags.c_contiguous and target.flags.aligned:
        stored.memory.read(stored.buffer, stored.info, target)
    return is_direct


def lend(name: str, slot: Slot, array: Array | DeviceArray) -> None:
    """Put an input of open size in its slot."""
    if isinstance(array, DeviceArray) and _holds(slot.memory, array, f"input {name!r}"):
        slot.keep(array)
    else:
        slot.lend(np.asarray(array))


def _holds(memory: Memory, array: DeviceArray, title: str) -> bool:
    try:
        return memory.holds(array)
    except ArmliteError as error:
        raise ArmliteError(f"{title} cannot be used: {error}") from None
