"""From a graph to a plan, on a model's backends. The bodies of branches and loops get plans of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from armlite.backends.contract import Backend
from armlite.backends.ref import RefBackend
from armlite.backends.workload import Subgraph, Workload
from armlite.errors import ArmliteError
from armlite.graph import Graph, Layer
from armlite.layers.control import ControlFlow, Runner
from armlite.optimizer.assignment import PINNED, Bars, assign
from armlite.runtime.frame import Frame
from armlite.runtime.pins import pinned_backend
from armlite.runtime.plan import Plan, check_sizes
from armlite.runtime.state import StateStore
from armlite.tensor import Array


@dataclass(frozen=True)
class Planner:
    backends: Sequence[Backend]
    """In order of preference."""
    pins: Mapping[str, str] = field(default_factory=dict)
    pinned_only: Sequence[Backend] = ()
    """Further backends, which get no layer that is not pinned to them."""

    def plan(self, graph: Graph, bars: Bars | None = None) -> Plan:
        check_sizes(graph)
        bodies: dict[Graph, Plan] = {}

        def compile_body(body: Graph) -> Runner:
            if body not in bodies:
                bodies[body] = self.plan(body)
            return _BodyRunner(bodies[body])

        def compile_on(backend: Backend, subgraph: Subgraph) -> Workload:
            if isinstance(backend, RefBackend):
                return backend.compile(subgraph, compile_body)
            return backend.compile(subgraph)

        if self.pins:
            bars = {layer: self._bars(layer, bars or {}) for layer in graph.layers}
        stages, placement = assign(graph, [*self.backends, *self.pinned_only], compile_on, bars)
        inner = {
            layer: [bodies[body] for body in layer.descriptor.bodies if body in bodies]
            for layer in graph.layers
            if isinstance(layer.descriptor, ControlFlow)
        }
        return Plan(graph, stages, placement, inner)

    def _bars(self, layer: Layer, given: Bars) -> Mapping[str, str]:
        if home := pinned_backend(self.pins, layer):
            return {b.name: f"{PINNED} {home}" for b in (*self.backends, *self.pinned_only) if b.name != home}
        return {**given.get(layer, {}), **{b.name: "it serves only pinned layers" for b in self.pinned_only}}


class _BodyRunner:
    """A body is planned once. Its layers whose shapes change from turn to turn stay on `ref`; the rest are compiled."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._no_state = plan, StateStore(())

    def __call__(self, *arrays: Array) -> list[Array]:
        plan = self._plan
        try:
            frame = plan.idle.pop()
        except IndexError:
            frame = Frame(plan, self._no_state)
        try:
            if (results := frame.try_run(arrays)) is None:
                for tensor, array in zip(plan.graph.sources, arrays, strict=True):
                    if not tensor.info.admits(array.shape):
                        raise ArmliteError(f"a body takes {tensor.info}, but got the shape {array.shape}")
                frame.fill(arrays)
                frame.execute()
                results = frame.results()
            return list(results.values())
        finally:
            plan.idle.append(frame)
