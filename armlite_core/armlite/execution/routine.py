"""A routine: compiled steps in order, with the copies between them and the layout of their memory."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from armlite._limits import limits
from armlite.execution.arena import Block, plan_arena
from armlite.execution.edges import Edges
from armlite.execution.memory import HOST, Memory
from armlite.tensor import Tensor

Mover = Callable[[int], object]
"""Has later runs find a tensor at this address, which is aligned only to its type. An input there is only read."""


class Task(NamedTuple):
    """A workload with its buffers bound. Only one thread uses a task at a time."""

    run: Callable[[], object]
    profile: Callable[[], Sequence[float]] | None = None
    """Runs once, as `run` does, and gives the seconds that each of the workload's `groups` took."""
    held_bytes: Callable[[], int] = int
    """The memory that it has taken for open sizes, and keeps between runs."""
    mover: Callable[[int], Mover] | None = None
    """For the place of a tensor of fixed shape among the inputs and then the outputs, on the host."""

    def timed(self) -> Sequence[float]:
        if self.profile:
            return self.profile()
        start = time.perf_counter()
        self.run()
        return [time.perf_counter() - start]


class Runnable(ABC):
    """What a run needs of a workload."""

    scratch_bytes: int = 0
    """How much of the backend's memory a run needs for itself. The contents do not last between runs."""
    housed: Mapping[Tensor, int] = MappingProxyType({})
    """Offsets in scratch for any of the subgraph's `private` tensors, so that their bytes serve others meanwhile."""
    checks_guards: bool = False
    """Whether a run raises `Misfit` by itself, before it does anything that a broken guard would make wrong."""
    keeps_slots: bool = False
    """Whether it can take and give tensors of open size in the backend's memory, where a `Slot` allows that."""

    @abstractmethod
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Task:
        """Fix the buffers, which come from the backend's `Memory.view`. Inputs are left untouched, unless `housed`."""


class Step(Protocol):
    @property
    def workload(self) -> Runnable: ...

    @property
    def memory(self) -> Memory: ...

    @property
    def inputs(self) -> tuple[Tensor, ...]: ...

    @property
    def outputs(self) -> tuple[Tensor, ...]: ...


Kind = TypeVar("Kind", bound=Step, covariant=True)


class Copy(NamedTuple):
    """A layer that moves a tensor between the host and a backend's own memory."""

    tensor: Tensor
    source: Memory
    destination: Memory

    @property
    def route(self) -> str:
        return f"{self.source.name} -> {self.destination.name}"


class Arena(NamedTuple):
    """The offset of each tensor in one memory, and of each stage's scratch by the stage's place among the steps."""

    offsets: Mapping[Tensor | int, int]
    size: int


class Routine(Generic[Kind]):
    def __init__(self, graph: Edges, stages: Sequence[Kind], is_open: bool, is_static: bool) -> None:
        self.graph = graph
        self.is_open = is_open
        """Whether a run has sizes to find and guards to check."""
        self.is_static = is_static
        """Whether every size inside it is a number or an expression."""
        self.steps: Sequence[Kind | Copy] = _insert_copies(graph, stages)
        self.arenas = _plan_memory(graph, self.steps)
        self.frame_bytes = sum(arena.size for arena in self.arenas.values())

    @property
    def made(self) -> set[Tensor]:
        """The tensors that its workloads give."""
        return {tensor for step in self.steps if not isinstance(step, Copy) for tensor in step.outputs}

    def check_limits(self) -> None:
        limits.check("memory_bytes", self.frame_bytes, "one run of the model")


def memory_of(tensor: Tensor, step: Step) -> Memory:
    """Where a step gets a tensor. One whose shape is not fixed is in a `Slot`, on the host."""
    return step.memory if tensor.info.is_fixed else HOST


def slot_memories(routine: Routine[Step]) -> dict[Tensor, Memory]:
    """The tensors of open size that can stay on a device, as all the steps that touch them let them."""
    wishes: defaultdict[Tensor, set[Memory]] = defaultdict(set)
    for tensor in set(routine.graph.sources).intersection(routine.graph.results):
        wishes[tensor].add(HOST)
    for step in routine.steps:
        if not isinstance(step, Copy):
            for tensor in step.inputs + step.outputs:
                wishes[tensor].add(step.memory if step.workload.keeps_slots else HOST)
    return {tensor: each.pop() for tensor, each in wishes.items() if len(each) == 1 and not tensor.info.is_fixed}


def _insert_copies(graph: Edges, stages: Sequence[Kind]) -> list[Kind | Copy]:
    steps: list[Kind | Copy] = []
    places: dict[Tensor, list[Memory]] = {tensor: [HOST] for tensor in graph.sources}

    def bring(tensor: Tensor, memory: Memory) -> None:
        # The dense host layout is the only one that two devices have in common.
        for destination in (HOST, memory) if memory not in places[tensor] else ():
            if destination not in places[tensor]:
                steps.append(Copy(tensor, places[tensor][0] if destination is HOST else HOST, destination))
                places[tensor].append(destination)

    for stage in stages:
        for tensor in stage.inputs:
            bring(tensor, memory_of(tensor, stage))
        steps.append(stage)
        places.update({tensor: [memory_of(tensor, stage)] for tensor in stage.outputs})
    for tensor in (*(state.update for state in graph.states), *graph.outputs.values()):
        if tensor.value is None:
            bring(tensor, HOST)
    return steps


def _plan_memory(graph: Edges, steps: Sequence[Step | Copy]) -> dict[Memory, Arena]:
    blocks: defaultdict[Memory, dict[Tensor | int, Block]] = defaultdict(dict, {HOST: {}})
    housed = {
        tensor: (turn, offset)
        for turn, step in enumerate(steps)
        if not isinstance(step, Copy)
        for tensor, offset in step.workload.housed.items()
    }
    placed = {state.tensor for state in graph.states} | housed.keys()

    def touch(tensor: Tensor, memory: Memory, turn: int) -> None:
        if tensor.value is None and tensor.info.is_fixed and not (memory is HOST and tensor in placed):
            known = blocks[memory].get(tensor) or Block(memory.size(tensor.info), turn, turn)
            blocks[memory][tensor] = known._replace(last=turn)

    for tensor in graph.inputs.values():
        touch(tensor, HOST, 0)
    for turn, step in enumerate(steps):
        if isinstance(step, Copy):
            touch(step.tensor, step.source, turn)
            touch(step.tensor, step.destination, turn)
        else:
            blocks[step.memory][turn] = Block(step.workload.scratch_bytes, turn, turn)
            for tensor in step.inputs + step.outputs:
                touch(tensor, step.memory, turn)
    for tensor in graph.results:
        touch(tensor, HOST, len(steps))
    layouts = {memory: plan_arena(needs, memory.alignment) for memory, needs in blocks.items()}
    on_host, _ = layouts[HOST]
    on_host.update({tensor: on_host[turn] + offset for tensor, (turn, offset) in housed.items()})
    return {memory: Arena(*layout) for memory, layout in layouts.items()}
