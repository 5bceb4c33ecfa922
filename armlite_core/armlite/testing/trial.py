"""Holding a backend to the reference on one graph, through the plugin contract alone.

No pass runs here, so the backend meets exactly the layers that it is given. Each of its subgraphs is fed the
reference's values, so that an error is blamed where it arises.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from armlite.backends.contract import Backend, Rejected
from armlite.backends.memory import HostMemory
from armlite.backends.ref import RefBackend
from armlite.backends.workload import Subgraph, Workload, check_housing
from armlite.errors import ArmliteError
from armlite.graph import Graph, Layer
from armlite.optimizer.partition import partition
from armlite.tensor import Array, Tensor
from armlite.testing.agreement import FLOAT_TOLERANCE, allowed_steps, disagreement
from armlite.testing.buffers import Buffers, Guard, HostBuffers

_POISONS = (0xFF, 0x7B)  # as floats, NaN and a huge number
_CHILD_SECONDS = 300


class Nonconformance(AssertionError):
    """The backend broke the contract."""


class Expectation:
    """The reference value of every tensor for one set of inputs, up to any layer that must refuse them."""

    def __init__(self, label: str, graph: Graph, inputs: Mapping[str, Array]) -> None:
        self.label = label
        self.values: dict[Tensor, Array] = {tensor: inputs[name] for name, tensor in graph.inputs.items()}
        self.values.update({state.tensor: state.initial for state in graph.states})
        self.failing: Layer | None = None
        for layer in graph.layers:
            arrays = [self.values[tensor] if tensor.value is None else tensor.value for tensor in layer.inputs]
            try:
                self.values.update(zip(layer.outputs, layer.evaluate(*arrays)))
            except ArmliteError:
                self.failing = layer
                break

    def covers(self, subgraph: Subgraph) -> bool:
        needed = subgraph.inputs if self.failing in subgraph.layers else subgraph.inputs + subgraph.outputs
        return all(tensor in self.values for tensor in needed)


@dataclass(frozen=True)
class Trial:
    backend: Backend
    guarded: bool = False
    tolerance: float = FLOAT_TOLERANCE

    def hold(self, graph: Graph, inputs: Mapping[str, Mapping[str, Array]]) -> dict[Layer, str]:
        """Check every layer that the backend takes on each named set of inputs, and give its reasons for the rest."""
        compiled, refusals = self._compile(graph)
        expectations = [Expectation(label, graph, arrays) for label, arrays in inputs.items()] if compiled else []
        for subgraph, workload in compiled:
            check = partial(self._check, subgraph, workload, [e for e in expectations if e.covers(subgraph)])
            if self.guarded and isinstance(self.backend.memory, HostMemory):
                _in_child(partial(check, "after", "before"))
            else:
                check(None)
        return refusals

    def _compile(self, graph: Graph) -> tuple[list[tuple[Subgraph, Workload]], dict[Layer, str]]:
        backend, elsewhere = self.backend, RefBackend(None, 1)
        refusals = {layer: reason for layer in graph.layers if (reason := backend.refusal(layer)) is not None}
        while True:
            if not all(isinstance(reason, str) and reason for reason in refusals.values()):
                raise Nonconformance("a refusal must be a reason in words; None takes the layer")
            compiled = []
            homes = {layer: elsewhere if layer in refusals else backend for layer in graph.layers}
            for subgraph in (subgraph for home, subgraph in partition(graph, homes) if home is backend):
                try:
                    compiled.append((subgraph, backend.compile(subgraph)))
                except Rejected as rejection:
                    if rejection.reasons.keys().isdisjoint(subgraph.layers):
                        raise Nonconformance("a rejection must name layers of the subgraph") from rejection
                    refusals |= rejection.reasons
                    break
            else:
                return compiled, refusals

    def _check(self, subgraph: Subgraph, workload: Workload, expected: Sequence[Expectation], *guards: Guard) -> None:
        memory = self.backend.memory
        tensors = subgraph.inputs + subgraph.outputs
        check_housing(self.backend.name, subgraph, workload)
        # Apart, each tensor's edges can be watched; housed, they lie as in a model.
        layouts: list[tuple[Guard, Mapping[Tensor, int]]] = [(guard, {}) for guard in guards]
        if workload.housed:
            layouts.append((guards[0], workload.housed))
        for guard, housed in layouts:
            kind = HostBuffers if isinstance(memory, HostMemory) else Buffers
            buffers = kind(memory, [tensor.info for tensor in tensors], workload.scratch_bytes, guard)
            for tensor, offset in housed.items():
                buffers.house(tensors.index(tensor), offset)
            count = len(subgraph.inputs)
            task = workload.bind(buffers.tensors[:count], buffers.tensors[count:], buffers.scratch)
            answers = [self._run(subgraph, buffers, task.run, one, _POISONS[0]) for one in expected]
            if expected:
                profiled = partial(_profile, task.profile, len(workload.groups) or 1) if task.profile else task.run
                if self._run(subgraph, buffers, profiled, expected[0], _POISONS[1]) != answers[0]:
                    raise Nonconformance("a second run on the same inputs gave other bytes")

    def _run(
        self, subgraph: Subgraph, buffers: Buffers, run: Callable[[], object], expected: Expectation, poison: int
    ) -> list[bytes]:
        tensors = subgraph.inputs + subgraph.outputs
        count = len(subgraph.inputs)
        inputs = [expected.values[tensor] for tensor in subgraph.inputs]
        buffers.poison(poison)
        for index, array in enumerate(inputs):
            buffers.write(index, array)
        before = [buffers.read(index).tobytes() for index in range(count)]
        must_fail = expected.failing in subgraph.layers
        try:
            run()
            after = [buffers.read(index) for index in range(len(tensors))]
        except ArmliteError:
            if not must_fail:
                raise
            after = []
        if (hit := buffers.overrun()) is not None:
            victim = f"the buffer of {tensors[hit].name!r}" if hit < len(tensors) else "its scratch memory"
            raise Nonconformance(f"on {expected.label}, it wrote outside {victim}")
        if must_fail and after:
            raise Nonconformance(f"on {expected.label}, it gave a result where the reference raises an ArmliteError")
        for index, (tensor, old, new) in enumerate(zip(subgraph.inputs, before, after)):
            if old != new.tobytes() and index not in buffers.housed:
                raise Nonconformance(f"on {expected.label}, it changed its input {tensor.name!r}")
        steps = allowed_steps(subgraph)
        for tensor, actual in zip(subgraph.outputs, after[count:]):
            if problem := disagreement(actual, expected.values[tensor], inputs, steps[tensor], self.tolerance):
                raise Nonconformance(f"on {expected.label}, {tensor.name!r} {problem}")
        return [array.tobytes() for array in after[count:]]


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Nonconformance) else f"it raised {type(error).__name__}: {error}"


def _profile(profile: Callable[[], Sequence[float]], groups: int) -> None:
    if len(times := profile()) != groups:
        raise Nonconformance(f"profiling gave {len(times)} times for {groups} groups")


def _in_child(check: Callable[[], None]) -> None:
    """Run a check in a forked process, so that touching a guard page is a finding and not the end."""
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_CHILD_SECONDS)
            check()
        except Exception as error:
            os.write(writer, describe(error).encode(errors="replace"))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        problem = pipe.read().decode(errors="replace")
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        raise Nonconformance("it touched memory outside its buffers")
    if status or problem:
        raise Nonconformance(problem or f"its process ended with status {status}")
