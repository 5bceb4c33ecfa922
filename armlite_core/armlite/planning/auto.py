"""`backends="auto"`: time each way to place a graph, keep the fastest, and remember it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Protocol

from armlite import _text
from armlite.backends import discovery
from armlite.backends.cache import DiskCache
from armlite.backends.contract import Backend
from armlite.errors import ArmliteError
from armlite.execution.memory import HOST
from armlite.execution.routine import Copy
from armlite.graph import Graph, Layer
from armlite.planning.assignment import Stage
from armlite.planning.plan import Plan
from armlite.planning.planner import Planner
from armlite.planning.samples import sample_inputs
from armlite.tensor import Array, Tensor

_RACE_SECONDS = 0.3
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
_SETTLING_SECONDS = 0.003
"""For so long after a rival's run, its data may fill the caches and its threads may spin."""
_TURN_SECONDS, _MOST_RUNS = 0.002, 100
_HOPELESS = 4
"""A candidate that takes this many times as long as the leader is not timed further."""
_MARGIN = 0.98
"""A later candidate must take less than this share of an earlier one's time, or its lead may be noise."""


class Stopwatch(Protocol):
    """Times one plan on one set of inputs."""

    plan: Plan

    def whole(self) -> float: ...

    def by_step(self) -> list[Sequence[float]]: ...


Timing = Callable[[Plan, Sequence[Array]], Stopwatch]


@dataclass(frozen=True)
class Choice:
    """One way to place a graph."""

    first: str
    """The backend that is asked first. The others follow in their own order."""
    dropped: list[int] = field(default_factory=list)
    """The indices of the layers that it is not given."""
    slower: dict[str, str] = field(default_factory=dict)
    """Why each other backend is not first."""

    def plan(self, planner: Planner, graph: Graph) -> Plan:
        backends = sorted(planner.backends, key=lambda backend: backend.name != self.first)
        reason = {self.first: "measured: its island costs more, with copies, than it saves"}
        plan = replace(planner, backends=backends).plan(graph, {graph.layers[index]: reason for index in self.dropped})
        return self.annotated(plan)

    def annotated(self, plan: Plan) -> Plan:
        """The plan, with the measured reasons among its refusals."""
        for record in plan.placement.values():
            for name in self.slower.keys() - {record.backend, *record.refusals}:
                record.refusals[name] = self.slower[name]
        return plan


def fastest_plan(planner: Planner, timing: Timing, graph: Graph) -> Plan:
    hosts_first = sorted(planner.backends, key=lambda backend: backend.rank is None)
    names = [backend.name for backend in hosts_first if backend.name != "ref"]
    if len(names) < len(planner.backends) and all(backend.rank is None for backend in planner.backends):
        names.insert(0, "ref")  # with no CPU backend it is the one to beat
    if len(names) < 2:
        return planner.plan(graph)
    cache, key = DiskCache("placement"), _key(planner, graph)
    if stored := cache.get(key):
        return Choice(**json.loads(stored)).plan(planner, graph)
    if not (entrants := _entrants(planner, timing, graph, names)):
        return planner.plan(graph)  # noise does not suit this model, so there is nothing to measure with
    seconds = _race([stopwatch for _, stopwatch in entrants])
    best = 0
    for index in range(len(entrants)):
        best = index if seconds[index] < seconds[best] * _MARGIN else best
    winner, stopwatch = entrants[best]
    slower = {
        choice.first: f"measured: {_text.duration(taken)} a run with it first, against {_text.duration(seconds[best])}"
        for (choice, _), taken in zip(entrants, seconds)
        if choice.first != winner.first and not choice.dropped
    }
    winner = replace(winner, slower=slower)
    cache.put(key, json.dumps(vars(winner)).encode())
    return winner.annotated(stopwatch.plan)


def _entrants(planner: Planner, timing: Timing, graph: Graph, names: Sequence[str]) -> list[tuple[Choice, Stopwatch]]:
    """Each backend in first place; then each again, without the islands that the first of them runs faster."""
    arrays = sample_inputs(graph)

    def enter(choice: Choice) -> list[tuple[Choice, Stopwatch]]:
        try:
            plan = choice.plan(planner, graph)
            takes_part = any(record.backend == choice.first for _, record in plan.records())
            return [(choice, timing(plan, arrays))] if takes_part else []
        except ArmliteError:
            return []  # nobody asked for this placement, so its failure is not the model's

    entrants = [entrant for name in names for entrant in enter(Choice(name))]
    if len(entrants) > 1:
        elsewhere = _layer_seconds(entrants[0][1])
        for choice, stopwatch in entrants[1:]:
            if dropped := _losing_layers(choice.first, stopwatch, elsewhere):
                indices = [index for index, layer in enumerate(graph.layers) if layer in dropped]
                entrants += enter(Choice(choice.first, indices))
    return entrants


def _step_seconds(stopwatch: Stopwatch) -> list[tuple[Stage | Copy, list[float]]]:
    rounds = [stopwatch.by_step() for _ in range(_LEAST_ROUNDS)]
    return [(step, list(map(min, *times))) for step, times in zip(stopwatch.plan.steps, zip(*rounds))]


def _layer_seconds(stopwatch: Stopwatch) -> dict[Layer, float]:
    shares: dict[Layer, float] = {}
    for step, times in _step_seconds(stopwatch):
        if isinstance(step, Stage):
            for group, seconds in zip(step.groups, times):
                layers = step.in_graph(group.layers)
                shares |= {layer: shares.get(layer, 0) + seconds / len(layers) for layer in layers}
    return shares


def _losing_layers(name: str, stopwatch: Stopwatch, elsewhere: dict[Layer, float]) -> set[Layer]:
    """The layers of the backend's islands that take longer, with their copies, than they do elsewhere."""
    steps = _step_seconds(stopwatch)
    copies: dict[Tensor, float] = {}
    for step, times in steps:
        if isinstance(step, Copy):
            copies[step.tensor] = copies.get(step.tensor, 0) + times[0]
    losing: set[Layer] = set()
    for step, times in steps:
        if isinstance(step, Stage) and step.backend.name == name:
            edges = () if step.backend.memory is HOST else step.subgraph.inputs + step.subgraph.outputs
            cost = sum(times) + sum(copies.get(tensor, 0) for tensor in edges)
            layers = step.in_graph(step.subgraph.layers)
            if cost > sum(elsewhere.get(layer, 0) for layer in layers):
                losing.update(layers)
    return losing


def _race(stopwatches: Sequence[Stopwatch]) -> list[float]:
    """The median time of each. They take turns, so that a busy spell of the machine slows them all alike."""
    times: list[list[float]] = [[] for _ in stopwatches]
    deadline = time.perf_counter() + _RACE_SECONDS
    for round_ in range(_MOST_ROUNDS):
        leader = min(map(min, times)) if round_ >= _LEAST_ROUNDS else None
        contenders = [pair for pair in zip(stopwatches, times) if not leader or min(pair[1]) < leader * _HOPELESS]
        if leader and (len(contenders) == 1 or time.perf_counter() > deadline):
            break
        for stopwatch, record in contenders:
            _runs(stopwatch, _SETTLING_SECONDS)
            record.append(median(_runs(stopwatch, _TURN_SECONDS)))
    return [median(record) for record in times]


def _runs(stopwatch: Stopwatch, seconds: float) -> list[float]:
    times = [stopwatch.whole()]
    while sum(times) < seconds and len(times) < _MOST_RUNS:
        times.append(stopwatch.whole())
    return times


def _key(planner: Planner, graph: Graph) -> str:
    """All that the times depend on. The values of the weights are not among it."""
    numbers = {tensor: index for index, layer in enumerate(graph.layers) for tensor in layer.outputs}
    layers = [
        (layer.name, _parameters(layer), [(str(t.info), numbers.get(t), t.value is None) for t in layer.inputs])
        for layer in graph.layers
    ]
    backends = [_identity(backend) for backend in (*planner.backends, *planner.pinned_only)]
    return repr((backends, sorted(planner.pins.items()), layers, [numbers.get(t) for t in graph.results]))


def _parameters(layer: Layer) -> str:
    return layer.descriptor.label if layer.type == "Deferred" else repr(layer.descriptor)


def _identity(backend: Backend) -> tuple[object, ...]:
    return backend.name, backend.device, backend.options, backend.threads, discovery.version(backend.name)
