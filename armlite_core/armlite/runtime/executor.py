"""Running a graph for whatever input shapes arrive."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

from armlite.backends.contract import Backend
from armlite.backends.ref import RefBackend
from armlite.backends.workload import Subgraph, Workload
from armlite.errors import ArmliteError
from armlite.graph import Graph
from armlite.layers.control import Runner
from armlite.optimizer.assignment import assign
from armlite.optimizer.passes import tidy
from armlite.runtime.frame import Frame
from armlite.runtime.plan import Plan, check_sizes
from armlite.runtime.state import StateStore
from armlite.tensor import Array

MAX_PLANS = 32
Shapes = tuple[tuple[int, ...], ...]


class Executor:
    """A tidied graph, with a bounded cache of plans by input shapes."""

    def __init__(self, graph: Graph, backends: Sequence[Backend], state: StateStore | None = None) -> None:
        self.graph, self.backends = graph, backends
        self.state = state or StateStore(graph.states)
        self.latest: Plan | None = None
        self._plans: dict[Shapes, Plan] = {}
        self._lock = threading.RLock()

    def plan(self, shapes: Shapes) -> Plan:
        with self._lock:
            plan = self._plans.pop(shapes, None) or self._compile(shapes)
            self._plans[shapes] = self.latest = plan  # the most recently used comes last
            if len(self._plans) > MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            return plan

    def run(self, plan: Plan, arrays: Sequence[Array]) -> dict[str, Array]:
        try:
            frame = plan.idle.pop()
        except IndexError:
            frame = Frame(plan, self.state)
        try:
            for buffer, array in zip(frame.inputs, arrays):
                buffer[...] = array
            for call in frame.calls:
                call()
            return {name: buffer.copy() for name, buffer in frame.outputs.items()}
        finally:
            plan.idle.append(frame)

    def _compile(self, shapes: Shapes) -> Plan:
        graph = self.graph
        for (name, tensor), shape in zip(graph.inputs.items(), shapes):
            if not tensor.info.admits(shape):
                raise ArmliteError(f"input {name!r} wants {tensor.info}, but got the shape {shape}")
        if not all(tensor.info.is_static for tensor in graph.inputs.values()):
            known = {name: tensor.info.with_shape(shape) for (name, tensor), shape in zip(graph.inputs.items(), shapes)}
            graph = tidy(graph.specialise(known))
        check_sizes(graph)
        return Plan(graph, *assign(graph, self.backends, self._compile_on))

    def _compile_on(self, backend: Backend, subgraph: Subgraph) -> Workload:
        if isinstance(backend, RefBackend):
            return backend.compile(subgraph, partial(_compile_body, self.backends))
        return backend.compile(subgraph)


def _compile_body(backends: Sequence[Backend], body: Graph) -> Runner:
    if not all(tensor.info.is_static for tensor in body.sources):
        return body.evaluate  # shapes that change from turn to turn would compile at every turn
    executor = Executor(body, backends)
    return lambda *arrays: list(executor.run(executor.plan(tuple(a.shape for a in arrays)), arrays).values())
