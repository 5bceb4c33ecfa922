"""The frames of a plan, which are kept from run to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

from armlite.errors import ArmliteError
from armlite.execution.routine import Routine, Step
from armlite.runtime.frame import Frame
from armlite.runtime.state import StateStore
from armlite.tensor import Array

SPARE_FRAME_BYTES = 64 << 20
"""How much working memory is kept for plans other than the latest."""

Plan = TypeVar("Plan", bound=Routine[Step])


class FramePool(Generic[Plan]):
    def __init__(self, plan: Plan, state: StateStore | None = None) -> None:
        self.plan, self._state = plan, state or StateStore(())
        self.idle: list[Frame] = []
        """Frames that no run is using. A run puts its own back here."""

    def take(self) -> Frame:
        try:
            return self.idle.pop()
        except IndexError:
            return Frame(self.plan, self._state)

    def __call__(self, *arrays: Array) -> list[Array]:
        """Run the plan as the body of a branch or a loop."""
        frame = self.take()
        try:
            if (results := frame.try_run(arrays)) is None:
                for tensor, array in () if self.plan.is_open else zip(self.plan.graph.sources, arrays, strict=True):
                    if not tensor.info.admits(array.shape):
                        raise ArmliteError(f"a body takes {tensor.info}, but got the shape {array.shape}")
                results = frame.run(arrays, Frame.results)
            return list(results.values())
        finally:
            self.idle.append(frame)


def trim(pools: Sequence[FramePool[Plan]]) -> None:
    """Free the idle frames of all but the last few of these."""
    room = SPARE_FRAME_BYTES
    for pool in reversed(pools):
        room -= sum(frame.nbytes for frame in list(pool.idle))
        if room < 0:
            pool.idle.clear()
