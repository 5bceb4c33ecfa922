"""Holding a backend to the reference on one graph, through the plugin contract alone.

No pass runs here, so the backend meets exactly the layers that it is given. Each of its subgraphs is fed the
reference's values, so that an error is blamed where it arises.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

from armlite.backends.contract import Backend, Rejected
from armlite.backends.leeway import leeways
from armlite.backends.ref import RefBackend
from armlite.backends.workload import Subgraph, Workload, check_housing
from armlite.decompositions import decompose
from armlite.errors import ArmliteError
from armlite.execution.memory import HostMemory, Memory, Slot
from armlite.graph import Graph, Layer
from armlite.native import NativeCode
from armlite.planning.assignment import blamed, in_parts
from armlite.planning.partition import partition
from armlite.sizes import Misfit, RunSizes, Symbol, symbols_in
from armlite.tensor import Array, Tensor
from armlite.testing.agreement import FLOAT_TOLERANCE, allowed_steps, disagreement
from armlite.testing.buffers import Buffers, Guard, HostBuffers
from armlite.testing.saving import read_back, written

_POISONS = (0xFF, 0x7B)  # as floats, NaN and a huge number
_CHILD_SECONDS = 300
_LEANINGS = (1, -1, *[0] * 30)


class Nonconformance(AssertionError):
    """The backend broke the contract."""


class Expectation:
    """The reference value of every tensor for one set of inputs, up to any layer that must refuse them."""

    def __init__(self, label: str, graph: Graph, inputs: Mapping[str, Array]) -> None:
        self.label = label
        self.values: dict[Tensor, Array] = {tensor: inputs[name] for name, tensor in graph.inputs.items()}
        self.values.update({state.tensor: state.initial for state in graph.states})
        self.failing: Layer | None = None
        self.misfits = False
        """Whether the sizes break a guard, from the start or once the failing layer has found its own."""
        self.sizes: dict[Symbol, int] = {}
        try:
            run = graph.sizes_for(inputs[name].shape for name in graph.inputs) if graph.tracer else RunSizes()
            self.sizes = run.values
            with run.checked():
                self._evaluate(graph)
        except Misfit:
            self.misfits = True

    def _evaluate(self, graph: Graph) -> None:
        for layer in graph.layers:
            self.failing = layer
            arrays = [self.values[tensor] if tensor.value is None else tensor.value for tensor in layer.inputs]
            try:
                results = layer.evaluate(*arrays)
            except Misfit:
                raise
            except ArmliteError:
                return
            if layer.finds:
                layer.settle(results)
            self.values.update(zip(layer.outputs, results))
        self.failing = None

    def covers(self, subgraph: Subgraph, checks_guards: bool) -> bool:
        if self.misfits:  # only a workload that checks for itself is ever run on such sizes
            return checks_guards and self.failing in (None, *subgraph.layers) and self._has(subgraph, subgraph.inputs)
        return self._has(subgraph, subgraph.inputs + (() if self.failing in subgraph.layers else subgraph.outputs))

    def _has(self, subgraph: Subgraph, tensors: Iterable[Tensor]) -> bool:
        return all(tensor in self.values for tensor in tensors) and self.sizes.keys() >= subgraph.given


@dataclass(frozen=True)
class Trial:
    backend: Backend
    guarded: bool = False
    tolerance: float = FLOAT_TOLERANCE
    other: Callable[[], Backend] | None = None
    """Gives a second instance of the backend, which restores what the first saves."""

    def hold(self, graph: Graph, inputs: Iterable[tuple[str, Mapping[str, Array]]]) -> dict[Layer, str]:
        """Check every layer that the backend takes on each labelled set of inputs, and give its reasons for the rest.

        The inputs are drawn only when the graph is compiled, and so has all its guards.
        """
        with graph.guarding():
            compiled, refusals = self._compile(graph)
        expectations = [Expectation(label, graph, arrays) for label, arrays in inputs] if compiled else []
        for subgraph, workload in compiled:
            checks_guards = workload.checks_guards and len(subgraph.layers) == len(graph.layers)
            covering = [each for each in expectations if each.covers(subgraph, checks_guards)]
            check = partial(self._check_both, subgraph, workload, self._restored(subgraph, workload), covering)
            if self.guarded and isinstance(self.backend.memory, HostMemory):
                _in_child(partial(check, "after", "before"))
            else:
                check(None)
        return refusals

    def open_layers_taken(self, graph: Graph) -> int:
        with graph.guarding():
            return sum(layer.is_open and bool(decompose(layer, self.backend.refusal)) for layer in graph.layers)

    def _compile(self, graph: Graph) -> tuple[list[tuple[Subgraph, Workload]], dict[Layer, str]]:
        backend, elsewhere = self.backend, RefBackend(None, 1)
        parts = {layer: decompose(layer, backend.refusal) or () for layer in graph.layers}
        refusals = {layer: backend.refusal(layer) or "" for layer in graph.layers if not parts[layer]}
        while True:
            if not all(isinstance(reason, str) and reason for reason in refusals.values()):
                raise Nonconformance("a refusal must be a reason in words; None takes the layer")
            compiled = []
            homes = {layer: elsewhere if layer in refusals else backend for layer in graph.layers}
            for subgraph in (subgraph for home, subgraph in partition(graph, homes) if home is backend):
                try:
                    compiled.append((subgraph, backend.compile(in_parts(subgraph, parts))))
                except Rejected as rejection:
                    if not (handed_back := blamed(rejection, subgraph, parts)):
                        raise Nonconformance("a rejection must name layers of the subgraph") from rejection
                    refusals |= handed_back
                    break
            else:
                return compiled, refusals

    def _restored(self, subgraph: Subgraph, workload: Workload) -> tuple[Workload, Memory] | None:
        """Native code is left out, as the backend has no part in restoring it."""
        try:
            if self.other is None or (saved := workload.save()) is None or isinstance(saved, NativeCode):
                return None
            if written(saved) != written(workload.save()):
                raise Nonconformance("it gave other bytes the second time")
            restored = self.other().restore(read_back(saved), subgraph.inputs, subgraph.outputs)
            if not isinstance(restored, Workload):
                raise Nonconformance(f"restore gave a {type(restored).__name__}, not a Workload")
        except Exception as error:
            raise Nonconformance(f"in saving and restoring, {describe(error)}") from error
        return restored, self.other().memory

    def _check_both(
        self,
        subgraph: Subgraph,
        workload: Workload,
        restored: tuple[Workload, Memory] | None,
        expected: Sequence[Expectation],
        *guards: Guard,
    ) -> None:
        answers = self._check(subgraph, workload, self.backend.memory, expected, guards)
        if restored:
            is_asked = [restored[0].checks_guards or not each.misfits for each in expected]
            try:
                again = self._check(subgraph, *restored, list(compress(expected, is_asked)), guards)
            except Exception as error:
                raise Nonconformance(f"once it was saved and restored, {describe(error)}") from error
            if again != list(compress(answers, is_asked)):
                raise Nonconformance("once it was saved and restored, it gave other bytes")

    def _check(
        self,
        subgraph: Subgraph,
        workload: Workload,
        memory: Memory,
        expected: Sequence[Expectation],
        guards: Sequence[Guard],
    ) -> list[list[bytes]]:
        """Gives the bytes of each output, for each set of inputs."""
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
            if any(array.tobytes() != given for answer in answers for array, given in answer):
                raise Nonconformance("a later run wrote to an output that it had given away")
            if expected:
                profiled = partial(_profile, task.profile, len(workload.groups) or 1) if task.profile else task.run
                again = self._run(subgraph, buffers, profiled, expected[0], _POISONS[1])
                if [given for _, given in again] != [given for _, given in answers[0]]:
                    raise Nonconformance("a second run on the same inputs gave other bytes")
        return [[given for _, given in answer] for answer in answers]

    def _run(
        self, subgraph: Subgraph, buffers: Buffers, run: Callable[[], object], expected: Expectation, poison: int
    ) -> list[tuple[Array, bytes]]:
        """Gives each output, and its bytes as they are now."""
        tensors = subgraph.inputs + subgraph.outputs
        count = len(subgraph.inputs)
        inputs = [expected.values[tensor] for tensor in subgraph.inputs]
        buffers.poison(poison)
        for slot in (buffer for buffer in buffers.tensors if isinstance(buffer, Slot)):
            slot.clear()
        for index, array in enumerate(inputs):
            buffers.write(index, array)
        before = [buffers.read(index).tobytes() for index in range(count)]
        must_fail = expected.misfits or expected.failing in subgraph.layers
        sizes = RunSizes([subgraph.guards], {symbol: expected.sizes[symbol] for symbol in subgraph.given})
        try:
            with sizes:
                run()
            after = [buffers.read(index) for index in range(len(tensors))]
        except ArmliteError as error:
            if not must_fail or expected.misfits != isinstance(error, Misfit):
                raise Nonconformance(f"on {expected.label}, {describe(error)}") from error
            after = []
        if (hit := buffers.overrun()) is not None:
            victim = f"the buffer of {tensors[hit].name!r}" if hit < len(tensors) else "its scratch memory"
            raise Nonconformance(f"on {expected.label}, it wrote outside {victim}")
        if must_fail and after:
            wanted = "the sizes break a guard" if expected.misfits else "the reference raises an ArmliteError"
            raise Nonconformance(f"on {expected.label}, it gave a result where {wanted}")
        for index, (tensor, old, new) in enumerate(zip(subgraph.inputs, before, after)):
            if old != new.tobytes() and index not in buffers.housed:
                raise Nonconformance(f"on {expected.label}, it changed its input {tensor.name!r}")
        if problem := self._disagreement(subgraph, dict(zip(subgraph.outputs, after[count:])), expected.values):
            raise Nonconformance(f"on {expected.label}, {problem}")
        for tensor, array in zip(subgraph.outputs, after[count:]):
            if not array.flags.c_contiguous:
                raise Nonconformance(f"on {expected.label}, it gave {tensor.name!r} as an array that is not dense")
            for symbol in symbols_in(tensor.shape).union(symbol for _, symbol in tensor.finds):
                if sizes.values.get(symbol) != expected.sizes[symbol]:
                    raise Nonconformance(f"on {expected.label}, it did not tell the run the size {symbol.name}")
        return [(array, array.tobytes()) for array in after[count:]]

    def _disagreement(
        self, subgraph: Subgraph, answers: Mapping[Tensor, Array], values: Mapping[Tensor, Array]
    ) -> str | None:
        inputs = [values[tensor] for tensor in subgraph.inputs]
        steps = allowed_steps(subgraph, self.backend.within_one_step)

        def beyond(leeway: Mapping[Tensor, float]) -> str | None:
            for tensor, actual in answers.items():
                allowance = steps[tensor], self.tolerance, leeway.get(tensor, 0.0)
                if problem := disagreement(actual, values[tensor], inputs, *allowance):
                    return f"{tensor.name!r} {problem}"
            return None

        problem = beyond({})
        if problem and self.backend.within_one_step and len(subgraph.layers) > 1:
            # A step that one layer is off can grow in the next.
            for leeway in leeways(subgraph.layers, values, answers, _LEANINGS, within_one_step=True, rounding=0):
                if not (problem := beyond(leeway)):
                    break
        return problem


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
