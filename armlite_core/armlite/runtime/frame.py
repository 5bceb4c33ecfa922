"""A frame: the memory for one run of a plan at a time, with every workload bound to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from itertools import takewhile
from types import MappingProxyType
from typing import Any, TypeVar

from numpy import may_share_memory, ndarray

from armlite._deadline import check_deadline
from armlite._tally import counting
from armlite.errors import require
from armlite.execution.crossings import Crossings, lend
from armlite.execution.edges import CARRIED, Edges
from armlite.execution.in_place import Movable, movables
from armlite.execution.memory import HOST, Memory, Slot, Stored, contents
from armlite.execution.routine import Copy, Routine, Step, Task, memory_of, slot_memories
from armlite.runtime.rooms import Front, Room, as_array
from armlite.runtime.state import StateStore
from armlite.sizes import Misfit, RunSizes
from armlite.tensor import Array, Tensor

Result = TypeVar("Result")
Steps = Sequence[tuple[Callable[[], object], Sequence[Slot]]]
"""What to call, each with the slots that nothing needs after it."""
Takers = Sequence[tuple[int, Callable[[Array], object]]]
"""What to give an input to, by its place."""
Work = Callable[[dict[str, Front]], Result]
"""It is given the outputs that are to be fronts."""
_NOTHING_TO_UNDO = nullcontext()


class Frame:
    def __init__(self, plan: Routine[Step], state: StateStore) -> None:
        graph, made = plan.graph, plan.made
        self._layout = plan.arenas
        self._arenas = {memory: memory.allocate(arena.size) for memory, arena in plan.arenas.items()}
        currents, followings = (
            [buffer.reshape(record.tensor.info.sizes) for record, buffer in zip(graph.states, buffers)]
            for buffers in (state.current, state.following)
        )
        self._buffers: dict[tuple[Tensor, Memory], Any] = {
            (record.tensor, HOST): buffer for record, buffer in zip(graph.states, currents)
        }
        spares = dict.fromkeys(tensor.spare for tensor in graph.inputs.values())
        self._slot_memories = slot_memories(plan)
        self._rooms = [Room(graph, spare, state, self._slot_memories) for spare in spares if spare]
        in_rooms = {name: slot for room in self._rooms for name, slot in room.slots.items()}
        for name, slot in in_rooms.items():
            self._buffers[graph.inputs[name], HOST] = self._buffers[graph.outputs[CARRIED + name], HOST] = slot
        kept = set(in_rooms.values())
        self.finish: list[Callable[[], object]] = []
        """What remains to do for the state after the last step, short of committing it."""
        for record, following in zip(graph.states, followings):
            update = record.update
            if update in made and update.info.is_fixed and (update, HOST) not in self._buffers:
                self._buffers[update, HOST] = following
            else:
                self.finish.append(partial(_carry, record.tensor.name, self._buffer(update), following))
        self.tasks = [self._bind(time, step) for time, step in enumerate(plan.steps)]
        self._crossings = Crossings(plan, self._buffer) if len(plan.arenas) > 1 else None
        stored = self._crossings.outputs if self._crossings else {}
        runs = [task.run for task in self.tasks[: len(self.tasks) - len(stored)]]
        moved = movables(plan, self.tasks, self._buffer)
        inputs = [moved.get(tensor) or self._buffer(tensor) for tensor in graph.inputs.values()]
        hidden = {CARRIED + name for name in in_rooms} | {record.patch[0] for record in graph.states if record.patch}
        self.outputs: dict[str, Array | Slot | Movable | Stored] = {
            name: stored.get(tensor) or moved.get(tensor) or self._buffer(tensor)
            for name, tensor in graph.outputs.items()
            if name not in hidden
        }
        self._aims = {name: moved[tensor].aim for name, tensor in graph.outputs.items() if tensor in moved}
        current = {id(buffer) for buffer in currents}
        for name, buffer in self.outputs.items():
            if isinstance(buffer, ndarray) and id(buffer) in current:  # the commit is about to overwrite it
                self.outputs[name] = saved = Slot()
                self.finish.append(partial(saved.__setitem__, ..., buffer))
        self._begin, self._commit = self._state_calls(graph, state, currents, followings)
        calls = [*runs, *self.finish]
        sent = {copy.tensor: _Upload(copy, self._buffer(copy.tensor, copy.destination)) for copy in _uploads(plan)}
        self._ports = [(sent.get(t, b), t.dtype, t.shape) for b, t in zip(inputs, graph.inputs.values())]
        self._calls_after_ports = [*self._aims.values(), *self._begin, *calls[len(sent) :]]
        self._sizes_for, self._planned_bytes = _size_reader(graph), plan.frame_bytes
        self._is_open = plan.is_open
        self._slots = [each for each in self._buffers.values() if isinstance(each, Slot) and each not in kept]
        names = {place: name for place, name in enumerate(graph.inputs) if name not in in_rooms}
        self._roomless = {place: name for place, name in names.items() if CARRIED + name in graph.outputs}
        loose = [(place, inputs[place]) for place in names]
        self._takers = [
            (n, partial(lend, names[n], b) if isinstance(b, Slot) else partial(b.__setitem__, ...)) for n, b in loose
        ]
        self._steps = [(run, [self._buffer(t) for t in spent]) for run, spent in zip(runs, _spent(plan))]
        direct = self._crossings.sent if self._crossings else ()
        self._takers_of_unsent = [(place, take) for place, take in self._takers if place not in direct]
        self._varies = plan.is_open or bool(self._slots) or not plan.is_static
        self._is_guarded = [not isinstance(step, Copy) and step.workload.checks_guards for step in plan.steps] == [True]
        self._readers = [(name, buffer.copy) for name, buffer in self.outputs.items()]

    @property
    def nbytes(self) -> int:
        return self._planned_bytes + sum(task.held_bytes() for task in self.tasks)

    def try_run(self, inputs: Sequence[Any]) -> dict[str, Array] | None:
        """A whole run, if the inputs are plain arrays of exactly the planned types and shapes.

        Tiny models feel every step here, so this spells out `run` with no call, `zip`,
        `enumerate` or comprehension.
        """
        ports = self._ports
        if len(inputs) != len(ports) or self._varies:
            return None
        index = 0
        for buffer, dtype, shape in ports:
            array = inputs[index]
            if type(array) is not ndarray or array.shape != shape or array.dtype != dtype:
                return None
            buffer[...] = array
            index += 1  # noqa: SIM113
        for call in self._calls_after_ports:
            call()
        results = {}
        for name, copy in self._readers:
            results[name] = copy()
        for call in self._commit:
            call()
        return results

    def run(
        self,
        arrays: Sequence[Any],
        collect: Callable[[Frame], dict[str, Array]],
        on_host: Mapping[str, Array] = MappingProxyType({}),
    ) -> dict[str, Array]:
        """A whole run on inputs that are already checked. It raises `Misfit` if their sizes need another plan.

        `on_host` has arrays that outputs may be written straight into. A carried cache may come and go as a `Front`.
        """
        if self._roomless:
            arrays = [as_array(self._roomless[n], a) if n in self._roomless else a for n, a in enumerate(arrays)]
        if self._crossings is None:
            results = self.holding(arrays, partial(self._run, self._steps, collect), on_host)
        else:
            shortcuts = self._crossings.shortcuts(arrays)
            steps = [(shortcuts.get(turn, run), spent) for turn, (run, spent) in enumerate(self._steps)]
            results = self.holding(arrays, partial(self._run, steps, collect), on_host, sends=True)
        for commit in self._commit:
            commit()
        return results

    def _run(
        self, steps: Steps, collect: Callable[[Frame], dict[str, Array]], fronts: dict[str, Any]
    ) -> dict[str, Array]:
        for run, spent in steps:
            check_deadline()
            run()
            for slot in spent:
                slot.clear()
        for call in self.finish:
            call()
        return collect(self) | fronts

    def holding(
        self, arrays: Sequence[Array], work: Work[Result], targets: Mapping[str, Array], sends: bool = False
    ) -> Result:
        """Do work that runs the tasks on these inputs. A run may reuse their memory, so each needs them anew.

        With `sends`, the work itself sees to those that `crossings` sends.
        """
        for name, aim in self._aims.items():
            target = targets.get(name)
            others = () if target is None else (*arrays, *(each for n, each in targets.items() if n != name))
            aim(
                None if any(isinstance(each, ndarray) and may_share_memory(each, target) for each in others) else target
            )
        for begin in self._begin:
            begin()
        takers = self._takers_of_unsent if sends else self._takers
        if self._varies:  # in a context of its own, so that no interrupt can leave its sizes behind
            return copy_context().run(self._holding_varied, arrays, work, takers)
        for place, take in takers:
            take(arrays[place])
        return work({})

    def _holding_varied(self, arrays: Sequence[Array], work: Work[Result], takers: Takers) -> Result:
        sizes = self._sizes_for([array.shape for array in arrays]) if self._is_open else RunSizes.current()
        fronts: dict[str, Front] = {}
        for room in self._rooms:
            fronts |= room.enter(arrays, sizes)
        if self._is_open and not self._is_guarded:
            sizes.check()
        try:
            for place, take in takers:
                take(arrays[place])
            with sizes if self._is_open else _NOTHING_TO_UNDO, counting(self._planned_bytes, "one run of the model"):
                return work(fronts)
        finally:
            for slot in self._slots:
                slot.clear()

    def results(self) -> dict[str, Array]:
        return {name: copy() for name, copy in self._readers}

    def _state_calls(
        self, graph: Edges, state: StateStore, currents: Sequence[Array], followings: Sequence[Array]
    ) -> tuple[list[Callable[[], object]], list[Callable[[], object]]]:
        """What a run starts with, and what commits it."""
        if not any(record.patch for record in graph.states):
            return ([state.changed], [state.commit]) if graph.states else ([], [])
        parts = [(self._buffer(graph.outputs[r.patch[0]]), r.patch[1]) if r.patch else (None, 0) for r in graph.states]
        patches = [(current, following, at, n) for current, following, (at, n) in zip(currents, followings, parts)]
        return [state.level], [partial(state.commit_patches, patches)]

    def _buffer(self, tensor: Tensor, memory: Memory = HOST) -> Any:
        if tensor.value is not None:
            return tensor.value
        if (tensor, memory) not in self._buffers:
            self._buffers[tensor, memory] = (
                memory.view(self._arenas[memory], self._layout[memory].offsets[tensor], tensor.info)
                if tensor.info.is_fixed
                else Slot(self._slot_memories.get(tensor))
            )
        return self._buffers[tensor, memory]

    def _bind(self, time: int, step: Step | Copy) -> Task:
        if isinstance(step, Copy):
            device = step.source if step.destination is HOST else step.destination
            move = device.read if step.destination is HOST else device.write
            return Task(partial(move, self._buffer(step.tensor, device), step.tensor.info, self._buffer(step.tensor)))
        memory = step.memory
        inputs, outputs = (
            [self._buffer(tensor, memory_of(tensor, step)) for tensor in tensors]
            for tensors in (step.inputs, step.outputs)
        )
        scratch = memory.scratch(self._arenas[memory], self._layout[memory].offsets[time], step.workload.scratch_bytes)
        return step.workload.bind(inputs, outputs, scratch)


def _spent(plan: Routine[Step]) -> list[list[Tensor]]:
    """For each step, the tensors in slots that nothing needs after it."""
    made = plan.made
    last = {
        tensor: time
        for time, step in enumerate(plan.steps)
        if not isinstance(step, Copy)
        for tensor in step.inputs
        if not tensor.info.is_fixed and tensor in made
    }
    spent: list[list[Tensor]] = [[] for _ in plan.steps]
    for tensor in last.keys() - set(plan.graph.results):
        spent[last[tensor]].append(tensor)
    return spent


def _size_reader(graph: Edges) -> Callable[[list[tuple[int, ...]]], RunSizes]:
    """`graph.sizes_for`, which looks at only one of the inputs that must have the same shape."""
    tensors, distinct = list(graph.inputs.values()), Edges()
    firsts: dict[Hashable, int] = {}
    alike = [firsts.setdefault((tensor.shape, tensor.finds), index) for index, tensor in enumerate(tensors)]
    distinct.inputs, distinct.guards = {str(index): tensors[index] for index in firsts.values()}, graph.guards

    def sizes_for(shapes: list[tuple[int, ...]]) -> RunSizes:
        if [shapes[index] for index in alike] != shapes:
            raise Misfit({})
        return distinct.sizes_for([shapes[index] for index in firsts.values()])

    return sizes_for


class _Upload:
    """Stands in for an input's host buffer, and sends the caller's array straight to the device."""

    def __init__(self, copy: Copy, buffer: Any) -> None:
        self._write = partial(copy.destination.write, buffer, copy.tensor.info)

    def __setitem__(self, _: object, array: Array) -> None:
        self._write(array if array.flags.c_contiguous else array.copy())


def _uploads(plan: Routine[Step]) -> list[Copy]:
    """The copies that open a run, for as long as each is of an input that nothing else reads on the host."""
    reads = Counter(plan.graph.results)
    for step in plan.steps:
        if isinstance(step, Copy):
            reads[step.tensor] += 1
        elif step.memory is HOST:
            reads.update(step.inputs)
    once = {tensor for tensor in plan.graph.inputs.values() if reads[tensor] == 1}
    opening = takewhile(lambda step: isinstance(step, Copy) and step.tensor in once, plan.steps)
    return [step for step in opening if isinstance(step, Copy)]


def _carry(name: str, source: Array | Slot, following: Array) -> None:
    value = contents(source)
    require(value.shape == following.shape, f"state {name!r} has the shape {following.shape}, not {value.shape}")
    following[...] = value
