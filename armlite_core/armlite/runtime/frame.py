"""A frame: the memory for one run of a plan at a time, with every workload bound to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from numpy import ndarray

from armlite.backends.memory import HOST, Memory, Slot, contents
from armlite.backends.workload import Task
from armlite.errors import require
from armlite.optimizer.assignment import Stage
from armlite.runtime.plan import Copy, Plan
from armlite.runtime.state import StateStore
from armlite.tensor import Array, Tensor


class Frame:
    def __init__(self, plan: Plan, state: StateStore) -> None:
        graph = plan.graph
        # No reference to the plan itself: it lists its idle frames, and a cycle would keep their memory.
        self._layout, self._steps = plan.arenas, plan.steps
        self._arenas = {memory: memory.allocate(arena.size) for memory, arena in plan.arenas.items()}
        self._buffers: dict[tuple[Tensor, Memory], Any] = {
            (record.tensor, HOST): buffer for record, buffer in zip(graph.states, state.current)
        }
        self.inputs: list[Array] = [self._buffer(tensor) for tensor in graph.inputs.values()]
        self.finish: list[Callable[[], object]] = []
        """What remains to do for the state after the last step."""
        for record, following in zip(graph.states, state.following):
            update = record.update
            if graph.producer(update) and update.info.is_static and (update, HOST) not in self._buffers:
                self._buffers[update, HOST] = following
            else:
                self.finish.append(partial(_carry, record.tensor.name, self._buffer(update), following))
        self.tasks = [self._bind(time, step) for time, step in enumerate(plan.steps)]
        self.outputs: dict[str, Array | Slot] = {name: self._buffer(tensor) for name, tensor in graph.outputs.items()}
        current = {id(buffer) for buffer in state.current}
        for name, buffer in self.outputs.items():
            if id(buffer) in current:  # the commit is about to overwrite it
                self.outputs[name] = kept = Slot()
                self.finish.append(partial(kept.__setitem__, ..., contents(buffer)))
        if graph.states:
            self.finish.append(state.commit)
        self._calls = [*(task.run for task in self.tasks), *self.finish]
        sent = {copy.tensor: _Upload(copy, self._buffer(copy.tensor, copy.destination)) for copy in _uploads(plan)}
        self._ports = [(sent.get(t, b), t.dtype, t.shape) for b, t in zip(self.inputs, graph.inputs.values())]
        self._calls_after_ports = self._calls[len(sent) :]
        self._readers = [(name, buffer.copy) for name, buffer in self.outputs.items()]

    def try_run(self, inputs: Sequence[Any]) -> dict[str, Array] | None:
        """A whole run, if the inputs are plain arrays of exactly the planned types and shapes.

        Tiny models feel every step here, so this spells out `fill`, `execute` and `results` with no call, `zip`,
        `enumerate` or comprehension.
        """
        ports = self._ports
        if len(inputs) != len(ports):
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
        return results

    def fill(self, arrays: Sequence[Array]) -> None:
        """Take inputs that are already checked. A run may reuse their memory, so each run needs this anew."""
        for buffer, array in zip(self.inputs, arrays):
            buffer[...] = array

    def execute(self) -> None:
        for call in self._calls:
            call()

    def results(self) -> dict[str, Array]:
        return {name: copy() for name, copy in self._readers}

    def _buffer(self, tensor: Tensor, memory: Memory = HOST) -> Any:
        if tensor.value is not None:
            return tensor.value
        if (tensor, memory) not in self._buffers:
            self._buffers[tensor, memory] = (
                memory.view(self._arenas[memory], self._layout[memory].offsets[tensor], tensor.info)
                if tensor.info.is_static
                else Slot()
            )
        return self._buffers[tensor, memory]

    def _bind(self, time: int, step: Stage | Copy) -> Task:
        if isinstance(step, Copy):
            device = step.source if step.destination is HOST else step.destination
            move = device.read if step.destination is HOST else device.write
            return Task(partial(move, self._buffer(step.tensor, device), step.tensor.info, self._buffer(step.tensor)))
        memory = step.backend.memory
        inputs, outputs = (
            [self._buffer(tensor, memory) for tensor in tensors]
            for tensors in (step.subgraph.inputs, step.subgraph.outputs)
        )
        scratch = memory.scratch(self._arenas[memory], self._layout[memory].offsets[time], step.workload.scratch_bytes)
        return step.workload.bind(inputs, outputs, scratch)


class _Upload:
    """Stands in for an input's host buffer, and sends the caller's array straight to the device."""

    def __init__(self, copy: Copy, buffer: Any) -> None:
        self._write = partial(copy.destination.write, buffer, copy.tensor.info)

    def __setitem__(self, _: object, array: Array) -> None:
        self._write(array if array.flags.c_contiguous else array.copy())


def _uploads(plan: Plan) -> list[Copy]:
    """The copies that open a run, for as long as each is of an input that nothing else reads on the host."""
    reads = Counter(plan.graph.results)
    for step in plan.steps:
        if isinstance(step, Copy):
            reads[step.tensor] += 1
        elif step.backend.memory is HOST:
            reads.update(step.subgraph.inputs)
    once = {tensor for tensor in plan.graph.inputs.values() if reads[tensor] == 1}
    opening = takewhile(lambda step: isinstance(step, Copy) and step.tensor in once, plan.steps)
    return [step for step in opening if isinstance(step, Copy)]


def _carry(name: str, source: Array | Slot, following: Array) -> None:
    value = contents(source)
    require(value.shape == following.shape, f"state {name!r} has the shape {following.shape}, not {value.shape}")
    following[...] = value
