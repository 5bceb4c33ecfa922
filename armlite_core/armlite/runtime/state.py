"""The values that a model carries from run to run."""

from __future__ import annotations

from collections.abc import Sequence

from armlite.backends.arena import Block, plan_arena
from armlite.backends.memory import HOST
from armlite.graph import State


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
        self.reset()

    def commit(self) -> None:
        self._current_bytes[:] = self._following_bytes

    def reset(self) -> None:
        for buffer, initial in zip(self.current, self._initial):
            buffer[...] = initial
