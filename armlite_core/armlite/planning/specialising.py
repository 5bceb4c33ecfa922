"""Layers of open sizes on a backend that takes only numbers: each subgraph is planned when a run reaches it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from armlite._locks import fork_safe
from armlite._tally import count_arrays
from armlite.backends.contract import Backend
from armlite.backends.workload import Group, Subgraph, Workload
from armlite.errors import ArmliteError
from armlite.execution.memory import HOST, Slot, contents
from armlite.execution.routine import Task
from armlite.graph import Graph, Layer
from armlite.layer import infer_outputs
from armlite.layers.control import ControlFlow, Runner
from armlite.planning.assignment import Placement, Stage
from armlite.planning.compiler_lock import CompilerLock
from armlite.planning.known_sizes import with_numbers
from armlite.planning.pins import all_layers
from armlite.planning.plan import Plan
from armlite.sizes import RunSizes
from armlite.tensor import Array, Tensor

MAX_PLANS = 32
"""For how many different sizes a subgraph keeps its plans."""
_MAX_RUNNERS = 4
"""For how many of them a frame keeps working memory."""
_LABEL = "compiled for each size"
LABEL_WITH_COPIES = f"{_LABEL}, copied in and out"


class Means(NamedTuple):
    """What it takes to plan a subgraph during a run."""

    plan: Callable[[Graph], Plan]
    runner: Callable[[Plan], Runner]
    lock: CompilerLock
    reached: dict[Layer, Placement]
    """Where to note how the latest of these plans has placed each layer."""


class Specialiser(Backend):
    """Stands for a backend, in the plan of a graph with open sizes. Its tensors come and go through the host."""

    open_sizes = False

    def __init__(self, backend: Backend, means: Means) -> None:
        super().__init__(backend.options, backend.threads)
        vars(self).update(name=backend.name, device=backend.device, within_one_step=backend.within_one_step)
        self._means, self._label = means, _LABEL if backend.memory is HOST else LABEL_WITH_COPIES

    def compile(self, subgraph: Subgraph) -> Workload:
        return _Specialised(subgraph, self._means, self._label)


class _Specialised(Workload):
    def __init__(self, subgraph: Subgraph, means: Means, label: str) -> None:
        self.groups = [Group(subgraph.layers, label)]
        self._subgraph, self._means = subgraph, means
        self._symbols = sorted({symbol for layer in subgraph.layers for symbol in layer.symbols})
        self._plans: dict[tuple[int, ...], Plan] = {}
        """The least recently used comes first."""
        self._cache_lock = fork_safe(threading.Lock())

    def bind(self, inputs: Sequence[Array | Slot], outputs: Sequence[Array | Slot], scratch: Any) -> Task:
        runner = lru_cache(_MAX_RUNNERS)(self._means.runner)

        def run() -> None:
            values = RunSizes.current().values
            sizes = tuple(values[symbol] for symbol in self._symbols)
            plan = self._known(sizes) or self._means.lock.holding(partial(self._compile, sizes))
            results = runner(plan)(*map(contents, inputs))
            count_arrays(results)
            for buffer, result in zip(outputs, results):
                if isinstance(buffer, Slot):
                    buffer.give(result)
                else:
                    buffer[...] = result

        return Task(run)

    def _known(self, sizes: tuple[int, ...]) -> Plan | None:
        with self._cache_lock:
            if plan := self._plans.pop(sizes, None):
                self._plans[sizes] = plan
            return plan

    def _compile(self, sizes: tuple[int, ...]) -> Plan:
        if plan := self._known(sizes):
            return plan
        graph = _graph_at(self._subgraph, RunSizes(values=dict(zip(self._symbols, sizes))))
        plan = self._means.plan(graph)
        self._means.reached.update(zip(self._subgraph.layers, (plan.placement[layer] for layer in graph.layers)))
        with self._cache_lock:
            self._plans[sizes] = plan
            if len(self._plans) > MAX_PLANS:
                del self._plans[next(iter(self._plans))]
        return plan


def _graph_at(subgraph: Subgraph, sizes: RunSizes) -> Graph:
    graph = Graph()
    copies: dict[Tensor, Tensor] = {}
    for index, tensor in enumerate(subgraph.inputs):
        copies[tensor] = graph.input(str(index), sizes.of(tensor.info))
        copies[tensor].name = tensor.name
    for layer in subgraph.layers:
        fixed = with_numbers(layer, sizes.of, copies)
        infer_outputs(fixed.descriptor, fixed.input_infos, fixed.output_infos)  # no backend gets an unchecked layer
        graph.append(fixed)
    graph.outputs = {str(index): copies[tensor] for index, tensor in enumerate(subgraph.outputs)}
    return graph


def obstacle_in(plan: Plan) -> str | None:
    """Why a whole plan for each shape is better than one for all, if it is: then all of the work gets fused."""
    work = list(_work(plan))
    closed = [(backend.name, amount) for backend, amount in work if not backend.open_sizes]
    if 2 * sum(amount for _, amount in closed) <= sum(amount for _, amount in work):
        return None
    return f"most of the work is on {' and '.join(dict(closed))}, in layers that are compiled only for known sizes"


def _work(plan: Plan) -> Iterator[tuple[Backend, int]]:
    for stage in (step for step in plan.steps if isinstance(step, Stage)):
        for layer in stage.in_graph(stage.subgraph.layers):
            yield stage.backend, _cost(layer)
            for body in plan.bodies.get(layer, ()):
                yield from _work(body)
            if isinstance(layer.descriptor, ControlFlow) and not plan.bodies.get(layer):
                inner = (each for body in layer.descriptor.bodies for each in all_layers(body))
                yield stage.backend, sum(map(_cost, inner))


def _cost(layer: Layer) -> int:
    """Roughly, at the sizes at hand. To write a byte counts as a multiply-accumulate."""
    try:
        fixed = with_numbers(layer) if layer.is_open else layer
        return fixed.macs + sum(info.extent for info in fixed.output_infos)
    except ArmliteError:  # the guesses for sizes from data need not suit it
        return 0
