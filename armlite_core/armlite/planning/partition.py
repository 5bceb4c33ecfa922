"""Cutting an assigned graph into subgraphs that can run one after another."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping

from armlite.backends.contract import Backend
from armlite.backends.workload import Subgraph
from armlite.execution.memory import HOST
from armlite.graph import Graph, Layer
from armlite.sizes import Symbol
from armlite.tensor import Tensor


def partition(
    graph: Graph, homes: Mapping[Layer, Backend], outer: Iterable[Symbol] = ()
) -> list[tuple[Backend, Subgraph]]:
    """`outer` has the symbols that are known where the graph is a body."""
    runs = _schedule(graph, homes)
    needed_later, parts = set(graph.results), []
    given = frozenset(graph.finds).union(outer)
    for layers in reversed(runs):
        made = [tensor for layer in layers for tensor in layer.outputs]
        inside = set(made)
        read = dict.fromkeys(t for layer in layers for t in layer.inputs if t.value is None and t not in inside)
        outputs = tuple(tensor for tensor in made if tensor in needed_later)
        home = homes[layers[0]]
        private = _private(graph, [*read, *outputs]) if len(runs) == 1 and home.memory is HOST else frozenset()
        given = given.difference(symbol for layer in layers for symbol in layer.finds)
        parts.append((home, Subgraph(tuple(layers), tuple(read), outputs, private, guards=graph.guards, given=given)))
        needed_later.update(read)
    return parts[::-1]


def _private(graph: Graph, ports: Iterable[Tensor]) -> frozenset[Tensor]:
    """Of the ports of a graph's only subgraph, those that neither carry state nor pass straight through."""
    lasting = {tensor for state in graph.states for tensor in (state.tensor, state.update)}
    lasting |= set(graph.sources) & set(graph.results)
    return frozenset(tensor for tensor in ports if tensor.info.is_fixed and tensor not in lasting)


def _schedule(graph: Graph, homes: Mapping[Layer, Backend]) -> list[list[Layer]]:
    """Stay with one backend for as long as any of its layers is ready. Runs in a valid order cannot form a cycle."""
    readers: defaultdict[Tensor, list[int]] = defaultdict(list)
    ready: defaultdict[Backend, list[int]] = defaultdict(list)
    waiting = []
    finders = {symbol: tensor for layer in graph.layers for tensor in layer.outputs for _, symbol in tensor.finds}
    for index, layer in enumerate(graph.layers):
        awaited = {tensor for tensor in layer.inputs if graph.producer(tensor)}
        if finders:
            awaited |= {finders[symbol] for symbol in layer.symbols & finders.keys()}.difference(layer.outputs)
        waiting.append(len(awaited))
        for tensor in awaited:
            readers[tensor].append(index)
        if not awaited:
            ready[homes[layer]].append(index)
    runs: list[list[Layer]] = []
    while queues := [queue for queue in ready.values() if queue]:
        queue = min(queues, key=lambda queue: queue[0])
        runs.append([])
        while queue:
            layer = graph.layers[heapq.heappop(queue)]
            runs[-1].append(layer)
            for index in (index for tensor in layer.outputs for index in readers[tensor]):
                waiting[index] -= 1
                if not waiting[index]:
                    heapq.heappush(ready[homes[graph.layers[index]]], index)
    return runs
