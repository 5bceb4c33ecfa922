"""`optimize`, and the `Model` that it returns."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from armlite._locks import fork_safe
from armlite.descriptor import Descriptor
from armlite.errors import NotYetKnown, needs_memory, require
from armlite.graph import Graph
from armlite.optimizer.passes import tidy
from armlite.planning.assignment import Placement
from armlite.planning.compiler_lock import CompilerLock
from armlite.planning.pins import require_known
from armlite.planning.plan import Plan
from armlite.planning.planner import Planner
from armlite.planning.samples import sample_inputs
from armlite.planning.starts import TriedStarts
from armlite.runtime.carry import Carry, apply_carry
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.intermediates import tensors_by_name, with_outputs
from armlite.runtime.plans import Compiler, CompilingExecutor
from armlite.runtime.pool import FramePool
from armlite.runtime.running import Running
from armlite.runtime.settings import Choice, Settings
from armlite.runtime.state import StateStore
from armlite.tensor import Array

if TYPE_CHECKING:
    from armlite.runtime.reports.explanation import Explanation
    from armlite.runtime.reports.profiling import Profile

MAX_TAPS = 4
"""For how many different `tensors=` lists a model keeps compiled code."""


def optimize(
    network: Graph,
    backends: Choice | Sequence[Choice] | None = None,
    threads: int | None = None,
    fallback: bool = True,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    pins: Mapping[str, str] | Mapping[type[Descriptor], str] | Mapping[str | type[Descriptor], str] | None = None,
    carry: Mapping[str, str] | None = None,
) -> Model:
    """Tidy a network, give each layer to the first of `backends` that takes it, and compile.

    `backends` defaults to the installed CPU backends, best first; "auto" measures all that are installed, or those
    named beside it. `threads` defaults to the cores that the process may use. `fallback=False` makes a layer that only
    `ref` would take an error. `options` holds each backend's own, by its name. `pins` maps the name or the type of a
    layer to the backend that must run it. `carry` maps an output to the input that it feeds in the next run.
    """
    require(isinstance(network, Graph), "optimize takes a Network; get one from armlite.load(path)")
    require(network.outputs, "the network has no outputs; mark one with network.output(tensor)")
    return Model(network, Settings.checked(backends, threads, fallback, options, pins, carry))


class Model(Running[CompilingExecutor]):
    """A network that is ready to run, as `optimize` returns it. Any number of threads may call it at once."""

    _opener = "optimize"

    def __init__(self, network: Graph, settings: Settings) -> None:
        super().__init__()
        try:
            with needs_memory("compile the model"):
                self._start(network, settings)
        except BaseException:
            self.close()
            raise

    def _start(self, network: Graph, settings: Settings) -> None:
        self._network = network.with_layers(network.layers)  # the caller may go on building theirs
        graph = network.with_layers(network.layers)
        carried = apply_carry(graph, settings.carry)
        self.inputs = {n: t.info for n, t in network.inputs.items() if n not in carried}
        self.outputs = {n: t.info for n, t in network.outputs.items() if n not in settings.carry}
        self.metadata, self._optional = dict(network.metadata), network.optional_inputs
        backends, pinned_only = settings.start_backends(self._lease)
        graph = tidy(graph)
        require_known(settings.pins, network, graph)
        lasting = None if settings.auto else graph
        planner = Planner(backends, FramePool, settings.pins, pinned_only, CompilerLock(self._lease), lasting)
        compiler = Compiler(_plan_maker(planner, settings.auto), planner.takes_open_sizes, CompilerLock(self._lease))
        executor = CompilingExecutor(graph, compiler, StateStore(graph.states))
        self._settings = settings
        self._taps: dict[tuple[tuple[str, ...], ...], CompilingExecutor] = {}
        self._taps_lock = fork_safe(threading.Lock())
        self._open(executor, Carry(carried, graph, TriedStarts(graph, compiler.lock)) if carried else None)
        if executor.is_static:
            executor.current_plan()
        elif settings.pins or not settings.fallback:
            with contextlib.suppress(NotYetKnown):  # the first run then makes the same checks
                self._current_plan()

    @needs_memory("compile the model")
    def _compile_open(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Compile now for all sizes, given typical shapes of the inputs and the carried ones. For `armlite.text`."""
        with self._lease:
            executor = self._live()
            executor.plans.compile_open(tuple(shapes[name] for name in executor.inputs))

    def _state_buffers(self) -> Sequence[Array]:
        """The memory of each state, in the network's order. For `armlite.litert`, which resets only some."""
        return self._live().state.changed()

    @property
    def placement(self) -> list[Placement]:
        """Where each layer runs, for the latest input shapes or, before any run, for likely ones."""
        return [record for _, record in self._current_plan().records()]

    @property
    def explanation(self) -> Explanation:
        """What `explain` says, as data."""
        from armlite.runtime.reports.explanation import explain

        plan, executor = self._current_plan(), self._live()
        return explain(plan, executor.latest_shapes or (), None if executor.is_static else executor.plans.obstacle)

    def explain(self) -> str:
        """Placement, reasons, fusions, copies and memory, for people."""
        return str(self.explanation)

    @needs_memory("make inputs")
    def sample_inputs(self, seed: int = 0) -> dict[str, Array]:
        """Seeded random inputs, of the shapes that `placement` is for."""
        return dict(zip(self.inputs, self._samples(seed)))

    def _samples(self, seed: int = 0) -> list[Array]:
        return sample_inputs(self._current_plan().graph, seed, self._live().latest_shapes)

    @needs_memory("profile the model")
    def profile(self, *inputs: Any, runs: int = 20) -> Profile:
        """Time each layer or fused group, on these inputs or on random ones. The state is left as it is."""
        from armlite.runtime.reports.profiling import profile

        require(isinstance(runs, int) and runs >= 1, f"runs must be a whole number from 1 up, not {runs!r}")
        with self._lease:
            carry, executor = self._carry, self._live()
            if inputs and carry:
                with self._state_lock or contextlib.nullcontext():
                    arrays, _ = carry.completed(executor, inputs)
            else:
                arrays = checked_inputs(inputs, self.inputs) if inputs else self._samples()
            return executor.on_a_plan(arrays, lambda pool: profile(pool.plan, arrays, runs))

    def close(self) -> None:
        self._executor, self._network, self._taps, self._optional = None, Graph(), {}, None
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code suits one machine, so a pickle holds the network, the settings and the state."""
        return Model, (self._network, self._settings), self._saved_state()

    def _current_plan(self) -> Plan:
        with self._lease:  # it may have to be compiled
            carry, executor = self._carry, self._live()
            return executor.current_plan(partial(carry.started, executor) if carry else tuple)

    def _tap(self, tensors: str | Sequence[str], given: tuple[str, ...]) -> CompilingExecutor:
        """It shares this model's backends and state."""
        names = tuple(tensors) if isinstance(tensors, Sequence) and not isinstance(tensors, str) else (tensors,)
        require(all(isinstance(name, str) for name in names), f"tensors must be a list of names, not {tensors!r:.80}")
        network, taps, carry, main = self._network, self._taps, self._settings.carry, self._live()
        if not (names or given):
            return main
        with self._taps_lock:
            tap = taps.pop((names, given), None) or _variant(main, network, carry, names, given)
            taps[names, given] = tap
            if len(taps) > MAX_TAPS:
                del taps[next(iter(taps))]
            return tap


def _variant(
    main: CompilingExecutor, network: Graph, carry: Mapping[str, str], names: tuple[str, ...], given: tuple[str, ...]
) -> CompilingExecutor:
    if given and network.optional_inputs:
        loaded = network.optional_inputs.graph_taking(given)
        unchanged = [*loaded.inputs, *loaded.outputs] == [*network.inputs, *given, *network.outputs]
        require(unchanged, f"{given[0]!r} must keep its default, as the network was changed after it was loaded")
        network = loaded
    graph = network.with_layers(network.layers)
    apply_carry(graph, carry)
    graph = tidy(with_outputs(graph, names, tensors_by_name(network)))
    state = main.state if len(graph.states) == len(main.graph.states) else StateStore(graph.states)
    return CompilingExecutor(graph, main.compiler, state)


def _plan_maker(planner: Planner, auto: bool) -> Callable[[Graph], Plan]:
    if not auto:
        return planner.plan
    from armlite.planning.auto import fastest_plan
    from armlite.runtime.reports.profiling import Stopwatch

    return partial(fastest_plan, planner, Stopwatch)
