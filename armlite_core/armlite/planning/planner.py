"""From a graph to a plan, on a model's backends. The bodies of branches and loops get plans of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from armlite.backends.contract import Backend
from armlite.backends.plan_cache import cached
from armlite.backends.workload import Subgraph, Workload
from armlite.execution.lease import Lease
from armlite.graph import Graph, Layer
from armlite.layers.control import ControlFlow, Runner
from armlite.planning.assignment import PINNED, Bars, Placement, Stage, assign
from armlite.planning.compiler_lock import CompilerLock
from armlite.planning.pins import pinned_backend
from armlite.planning.plan import Plan, check_sizes
from armlite.planning.specialising import Means, Specialiser
from armlite.sizes import Symbol
from armlite.storage import release_all


@dataclass(frozen=True)
class Planner:
    backends: Sequence[Backend]
    """In order of preference."""
    runner: Callable[[Plan], Runner]
    """Makes the function that runs the plan of a body."""
    pins: Mapping[str, str] = field(default_factory=dict)
    pinned_only: Sequence[Backend] = ()
    """Further backends, which get no layer that is not pinned to them."""
    lock: CompilerLock = field(default_factory=lambda: CompilerLock(Lease()))
    """For the subgraphs that are planned during a run."""
    lasting: Graph | None = None
    """The graph whose plan may be kept on disk. No other may need its packed weights, as other shapes would."""

    def plan(self, graph: Graph, bars: Bars | None = None, outer: frozenset[Symbol] = frozenset()) -> Plan:
        with graph.guarding():
            return self._plan(graph, bars, outer)

    @property
    def takes_open_sizes(self) -> bool:
        """Whether tracing can be of use. `ref` takes any size, but has no need to."""
        return any(backend.open_sizes for backend in (*self.backends, *self.pinned_only) if backend.name != "ref")

    def _plan(self, graph: Graph, bars: Bars | None, outer: frozenset[Symbol]) -> Plan:
        check_sizes(graph)
        bodies: dict[Graph, Plan] = {}
        reached: dict[Layer, Placement] = {}

        def compile_body(body: Graph) -> Runner:
            if body not in bodies:
                bodies[body] = self.plan(body, outer=outer | graph.finds)
            return self.runner(bodies[body])

        def compile_on(backend: Backend, subgraph: Subgraph) -> Workload:
            return backend.compile(replace(subgraph, runner=compile_body))

        def specialiser(backend: Backend) -> Backend:
            onwards = self.backends[self.backends.index(backend) :] if backend in self.backends else self.backends
            return Specialiser(backend, Means(replace(self, backends=onwards).plan, self.runner, self.lock, reached))

        if self.pins:
            bars = {layer: self._bars(layer, bars or {}) for layer in graph.layers}
        backends = [*self.backends, *self.pinned_only]
        work = partial(assign, graph, backends, compile_on, specialiser, bars, outer)
        may_keep = graph is self.lasting and not bars
        stages, placement = cached(graph, backends, work, _users) if may_keep else work()
        inner = {
            layer: [bodies[body] for body in layer.descriptor.bodies if body in bodies]
            for layer in graph.layers
            if isinstance(layer.descriptor, ControlFlow)
        }
        release_all()  # whatever passes and backends have read
        return Plan(graph, stages, placement, inner, reached, {backend.name: backend.device for backend in backends})

    def _bars(self, layer: Layer, given: Bars) -> Mapping[str, str]:
        if home := pinned_backend(self.pins, layer):
            return {b.name: f"{PINNED} {home}" for b in (*self.backends, *self.pinned_only) if b.name != home}
        return {**given.get(layer, {}), **{b.name: "it serves only pinned layers" for b in self.pinned_only}}


def _users(assigned: tuple[Sequence[Stage], object]) -> list[Backend]:
    return [stage.backend for stage in assigned[0]]
