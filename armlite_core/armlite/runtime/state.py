"""The values that a model carries from run to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import setitem
from typing import Any

import numpy as np

from armlite.execution.arena import Block, plan_arena
from armlite.execution.edges import State
from armlite.execution.memory import HOST, Slot
from armlite.tensor import Array


class StateStore:
    """A run reads `current` and fills `following`. One copy then commits them all, so a failed run changes nothing."""

    def __init__(self, states: Sequence[State]) -> None:
        offsets, size = plan_arena({state: Block(state.initial.nbytes, 0, 0) for state in states})
        blocks = HOST.allocate(size), HOST.allocate(size)
        self.current, self.following = (
            [HOST.view(block, offsets[state], state.tensor.info) for state in states] for block in blocks
        )
        self._current_bytes, self._following_bytes = (block.data for block in blocks)
        self._initial = [state.initial for state in states]
        self.occupied: dict[tuple[str, ...], list[Slot]] = {}
        """The slots, in some frame, that hold the buffers of caches, by the names of the inputs that grow together."""
        self.reset()

    def changed(self) -> list[Array]:
        """`current`, for writing to. A run that commits it whole calls this too, as it may fail halfway."""
        self._is_level = False
        return self.current

    def commit(self) -> None:
        self._current_bytes[:] = self._following_bytes

    def level(self) -> None:
        """Start a run that commits patches: it needs `following` to be as `current` is."""
        if not self._is_level:
            self._following_bytes[:] = self._current_bytes
        self._is_level = False

    def commit_patches(self, patches: Sequence[tuple[Array, Array, Array | None, int]]) -> None:
        """Each is a state in `current` and in `following` and, unless all of it is new, where how many tokens are."""
        parts: list[Any] = [... if at is None else np.s_[:, :, at[0] : at[0] + count] for *_, at, count in patches]
        news = [patch[1][part] for patch, part in zip(patches, parts)]
        put: Callable[..., object] = setitem
        any(map(put, [patch[0] for patch in patches], parts, news))  # in one step, which no interrupt falls within
        self._is_level = True

    def vacate(self, names: tuple[str, ...]) -> None:
        """The last slot is emptied first and filled last, so that it speaks for all even after an interrupt."""
        for slot in reversed(self.occupied.get(names, ())):
            slot.clear()

    def reset(self) -> None:
        for names in self.occupied:
            self.vacate(names)
        for buffer, initial in zip(self.changed(), self._initial):
            buffer[...] = initial
