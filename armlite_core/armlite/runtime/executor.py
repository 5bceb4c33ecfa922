"""Running a graph for whatever input shapes arrive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from armlite._locks import fork_safe
from armlite.graph import Graph
from armlite.optimizer.passes import tidy
from armlite.runtime.frame import Frame
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.outputs import Delivery
from armlite.runtime.plan import Plan
from armlite.runtime.samples import Shapes, likely_graph, shaped
from armlite.runtime.state import StateStore
from armlite.tensor import Array

MAX_PLANS = 32
SPARE_FRAME_BYTES = 64 << 20
"""How much working memory is kept for shapes other than the latest."""


class Executor:
    """A tidied graph, with a bounded cache of plans by input shapes. Threads may share it if it has no state."""

    def __init__(self, graph: Graph, make_plan: Callable[[Graph], Plan], state: StateStore) -> None:
        self.graph, self.state, self.make_plan = graph, state, make_plan
        self.inputs = {name: tensor.info for name, tensor in graph.inputs.items()}
        self.is_static = all(info.is_static for info in self.inputs.values())
        self._latest: Plan | None = None
        self._idle: list[Frame] = []
        """The idle frames of the latest plan."""
        self._plans: dict[Shapes, Plan] = {}
        # Two locks, so that a thread with a known shape need not wait while another compiles for a new one.
        self._cache_lock = fork_safe(threading.Lock())
        self._compile_lock = fork_safe(threading.Lock())

    def run(self, inputs: Sequence[Any]) -> dict[str, Array]:
        """The usual call: arrays like those of the last run go straight to a frame that is already bound."""
        idle = self._idle
        try:
            frame = idle.pop()
        except IndexError:
            pass
        else:
            try:
                results = frame.try_run(inputs) or frame.try_run(self._in_order(inputs))
            finally:
                idle.append(frame)
            if results:
                return results
        return self.run_checked(inputs)

    def run_checked(self, inputs: Sequence[Any], out: Any = None, floats: bool = False) -> dict[str, Array]:
        arrays = checked_inputs(inputs, self.inputs, floats)
        plan = self.plan(tuple(array.shape for array in arrays))
        delivery = Delivery(plan.graph.outputs, out, floats)
        try:
            frame = plan.idle.pop()
        except IndexError:
            self._drop_spare_frames()
            frame = Frame(plan, self.state)
        try:
            frame.fill(arrays)
            frame.execute()
            return delivery.collect(frame)
        finally:
            plan.idle.append(frame)

    def plan(self, shapes: Shapes) -> Plan:
        """The plan for shapes that the inputs admit."""
        return self._recall(shapes) or self._compile(shapes, shaped(self.graph, shapes))

    def current_plan(self) -> Plan:
        """The plan of the latest run or, before any, one for the likeliest shapes that the graph can follow."""
        if self._latest:
            return self._latest
        graph = likely_graph(self.graph)
        return self._compile(tuple(tensor.info.sizes for tensor in graph.inputs.values()), graph)

    def _in_order(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(inputs) == 1 and type(inputs[0]) is dict and len(inputs[0]) == len(self.inputs):
            return list(map(inputs[0].get, self.inputs))
        return inputs

    def _compile(self, shapes: Shapes, graph: Graph) -> Plan:
        with self._compile_lock:
            if known := self._recall(shapes):
                return known
            plan = self.make_plan(graph if self.is_static else tidy(graph))
            with self._cache_lock:
                self._make_latest(shapes, plan)
            return plan

    def _recall(self, shapes: Shapes) -> Plan | None:
        with self._cache_lock:
            if plan := self._plans.pop(shapes, None):
                self._make_latest(shapes, plan)
            return plan

    def _make_latest(self, shapes: Shapes, plan: Plan) -> None:
        self._plans[shapes] = plan
        self._latest = plan
        self._idle = plan.idle
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]  # the least recently used comes first

    def _drop_spare_frames(self) -> None:
        with self._cache_lock:
            others = list(self._plans.values())[:-1]
        room = SPARE_FRAME_BYTES
        for plan in reversed(others):
            room -= plan.frame_bytes * len(plan.idle)
            if room < 0:
                plan.idle.clear()
