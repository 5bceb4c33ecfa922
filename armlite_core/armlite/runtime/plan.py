"""A plan: a graph compiled for known input shapes, with its copies and the layout of its memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from armlite._limits import limits
from armlite.backends.arena import Block, plan_arena
from armlite.backends.memory import HOST, Memory
from armlite.graph import Graph, Layer
from armlite.optimizer.assignment import Placement, Stage
from armlite.tensor import Tensor

if TYPE_CHECKING:
    from armlite.runtime.frame import Frame


@dataclass(frozen=True)
class Copy:
    """A layer that moves a tensor between the host and a backend's own memory."""

    tensor: Tensor
    source: Memory
    destination: Memory

    @property
    def route(self) -> str:
        return f"{self.source.name} -> {self.destination.name}"


@dataclass(frozen=True)
class Arena:
    """The offset of each tensor in one memory, and of each stage's scratch by the stage's place among the steps."""

    offsets: Mapping[Tensor | int, int]
    size: int


class Plan:
    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        placement: Mapping[Layer, Placement],
        bodies: Mapping[Layer, Sequence[Plan]],
    ) -> None:
        self.graph, self.placement, self.bodies = graph, placement, bodies
        self.steps = _insert_copies(graph, stages)
        self.arenas = _plan_memory(graph, self.steps)
        self.frame_bytes = sum(arena.size for arena in self.arenas.values())
        limits.check("memory_bytes", self.frame_bytes, "one run of the model")
        self.idle: list[Frame] = []
        """Frames that no run is using."""

    def records(self, within: tuple[str, ...] = ()) -> Iterator[tuple[Layer, Placement]]:
        """Every layer, with its placement. Those inside an If or a While follow it."""
        for layer, record in self.placement.items():
            yield layer, replace(record, refusals=dict(record.refusals), within=within)
            for body in self.bodies.get(layer, ()):
                yield from body.records((*within, layer.name))


def check_sizes(graph: Graph) -> None:
    """Refuse outsized tensors and layers before any backend allocates for them."""
    for tensor in (*graph.sources, *(tensor for layer in graph.layers for tensor in layer.outputs)):
        if tensor.info.extent > limits.tensor_bytes:
            limits.check("tensor_bytes", tensor.info.extent, f"tensor {tensor.name!r}, {tensor.info},")
    # What a backend keeps within a subgraph is in no arena, so the arenas alone do not bound a run.
    alive = set(graph.results)
    held = peak = sum(tensor.info.extent for tensor in alive)
    for layer in reversed(graph.layers):
        layer.check_limits()
        fresh = {tensor for tensor in layer.inputs + layer.outputs if tensor.value is None} - alive
        held += sum(tensor.info.extent for tensor in fresh)
        peak = max(peak, held)
        held = held - sum(tensor.info.extent for tensor in layer.outputs)
        alive |= fresh
    limits.check("memory_bytes", peak, "one run of the model")


def _insert_copies(graph: Graph, stages: Sequence[Stage]) -> list[Stage | Copy]:
    steps: list[Stage | Copy] = []
    places: dict[Tensor, list[Memory]] = {tensor: [HOST] for tensor in graph.sources}

    def bring(tensor: Tensor, memory: Memory) -> None:
        # The dense host layout is the only one that two devices have in common.
        for destination in (HOST, memory) if memory not in places[tensor] else ():
            if destination not in places[tensor]:
                steps.append(Copy(tensor, places[tensor][0] if destination is HOST else HOST, destination))
                places[tensor].append(destination)

    for stage in stages:
        for tensor in stage.subgraph.inputs:
            bring(tensor, stage.backend.memory)
        steps.append(stage)
        places.update({tensor: [stage.backend.memory] for tensor in stage.subgraph.outputs})
    for tensor in graph.results:
        if tensor.value is None:
            bring(tensor, HOST)
    return steps


def _plan_memory(graph: Graph, steps: Sequence[Stage | Copy]) -> dict[Memory, Arena]:
    blocks: defaultdict[Memory, dict[Tensor | int, Block]] = defaultdict(dict, {HOST: {}})
    housed = {
        tensor: (time, offset)
        for time, step in enumerate(steps)
        if isinstance(step, Stage)
        for tensor, offset in step.workload.housed.items()
    }
    placed = {state.tensor for state in graph.states} | housed.keys()

    def touch(tensor: Tensor, memory: Memory, time: int) -> None:
        if tensor.value is None and tensor.info.is_static and not (memory is HOST and tensor in placed):
            known = blocks[memory].get(tensor) or Block(memory.size(tensor.info), time, time)
            blocks[memory][tensor] = known._replace(last=time)

    for tensor in graph.inputs.values():
        touch(tensor, HOST, 0)
    for time, step in enumerate(steps):
        if isinstance(step, Copy):
            touch(step.tensor, step.source, time)
            touch(step.tensor, step.destination, time)
        else:
            blocks[step.backend.memory][time] = Block(step.workload.scratch_bytes, time, time)
            for tensor in step.subgraph.inputs + step.subgraph.outputs:
                touch(tensor, step.backend.memory, time)
    for tensor in graph.results:
        touch(tensor, HOST, len(steps))
    layouts = {memory: plan_arena(needs, memory.alignment) for memory, needs in blocks.items()}
    on_host, _ = layouts[HOST]
    on_host.update({tensor: on_host[time] + offset for tensor, (time, offset) in housed.items()})
    return {memory: Arena(*layout) for memory, layout in layouts.items()}
