"""Running a graph for whatever input shapes arrive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from time import perf_counter
from typing import Any, Generic, TypeVar

from armlite._deadline import time_left
from armlite.execution.edges import CARRIED, Edges, Shapes
from armlite.runtime.frame import Frame
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.outputs import Delivery
from armlite.runtime.pool import FramePool, Plan
from armlite.runtime.state import StateStore
from armlite.sizes import Misfit
from armlite.tensor import Array

Result = TypeVar("Result")
Observed = Mapping[str, int]
"""The values that sizes from data had in a run, by name."""


class Executor(ABC, Generic[Plan]):
    """The edges of a graph, and the plans for it. Threads may share it if it has no state."""

    def __init__(self, graph: Edges, state: StateStore) -> None:
        self.graph, self.state = graph, state
        self.inputs = {name: tensor.info for name, tensor in graph.inputs.items()}
        self.callers_inputs = {name: i for name, i in self.inputs.items() if CARRIED + name not in graph.outputs}
        self._latest: tuple[Plan, Shapes] | None = None
        self._idle: list[Frame] = []
        """The idle frames of the latest plan, if all its sizes are fixed."""

    @abstractmethod
    def candidates(self, shapes: Shapes) -> Generator[FramePool[Plan], Observed, None]:
        """Plans to try in turn, each after a misfit of the one before. It raises an error when there are no more."""

    @abstractmethod
    def drop_spare_frames(self, kept: FramePool[Plan]) -> None:
        """Called before a new frame is made."""

    def note_run(self, pool: FramePool[Plan], shapes: Shapes, seconds: float) -> None:
        """Called after a run that went well."""
        self._latest, self._idle = (pool.plan, shapes), [] if pool.plan.is_open else pool.idle

    def run(self, inputs: Sequence[Any], are_checked: bool = False) -> dict[str, Array]:
        """The usual call: arrays like those of the last run go straight to a frame that is already bound."""
        idle = self._idle
        try:
            frame = idle.pop()
        except IndexError:
            pass
        else:
            try:
                if (results := frame.try_run(inputs)) is None:
                    results = frame.try_run(self._in_order(inputs))
            finally:
                idle.append(frame)
            if results is not None:
                return results
            del frame  # its plan may be about to go
        return self._run_on_a_plan(inputs if are_checked else checked_inputs(inputs, self.inputs), None, False)

    def run_arrays(self, arrays: Sequence[Array], out: Any, floats: bool) -> dict[str, Array]:
        """A run on inputs that are already checked."""
        if self._idle and out is None and not floats and time_left() is None:
            return self.run(arrays, are_checked=True)
        return self._run_on_a_plan(arrays, out, floats)

    def _run_on_a_plan(self, arrays: Sequence[Array], out: Any, floats: bool) -> dict[str, Array]:
        def run(pool: FramePool[Plan]) -> dict[str, Array]:
            is_plain = out is None and not floats
            delivery = None if is_plain else Delivery(pool.plan, (array.shape for array in arrays), out, floats)
            if not pool.idle:
                self.drop_spare_frames(pool)
            frame = pool.take()
            try:
                if delivery is None:
                    return frame.run(arrays, Frame.results)
                return frame.run(arrays, delivery.collect, delivery.on_host)
            finally:
                pool.idle.append(frame)

        return self.on_a_plan(arrays, run)

    def on_a_plan(self, arrays: Sequence[Array], action: Callable[[FramePool[Plan]], Result]) -> Result:
        """Do something with the first plan for these inputs that it does not find to be a misfit."""
        shapes = tuple([array.shape for array in arrays])
        candidates = self.candidates(shapes)
        pool = next(candidates)
        while True:
            start = perf_counter()
            try:
                result = action(pool)
            except Misfit as misfit:
                observed = misfit.observed
            else:
                self.note_run(pool, shapes, perf_counter() - start)
                return result
            pool = candidates.send(observed)

    @property
    def latest_shapes(self) -> Shapes | None:
        return self._latest and self._latest[1]

    @property
    def has_cut_caches(self) -> bool:
        """Whether the latest run may have left tokens out of a cache that it copied."""
        return self._latest is not None and self._latest[0].graph.cuts_caches

    def _in_order(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(inputs) == 1 and type(inputs[0]) is dict and len(inputs[0]) == len(self.inputs):
            return list(map(inputs[0].get, self.inputs))
        return inputs
