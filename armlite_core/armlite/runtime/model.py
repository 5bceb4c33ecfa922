"""`optimize`, and the `Model` that it returns."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from armlite._locks import fork_safe
from armlite.descriptor import Descriptor
from armlite.errors import ArmliteError, NotYetKnown, require
from armlite.graph import Graph
from armlite.optimizer.assignment import Placement
from armlite.optimizer.passes import tidy
from armlite.runtime.executor import Executor
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.intermediates import with_outputs
from armlite.runtime.pins import require_known
from armlite.runtime.plan import Plan
from armlite.runtime.planner import Planner
from armlite.runtime.samples import sample_inputs
from armlite.runtime.settings import Choice, Settings
from armlite.runtime.state import StateStore
from armlite.tensor import Array, TensorInfo

if TYPE_CHECKING:
    from armlite.runtime.explanation import Explanation
    from armlite.runtime.profiling import Profile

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
) -> Model:
    """Tidy a network, give each layer to the first of `backends` that takes it, and compile.

    `backends` defaults to the installed CPU backends, best first; "auto" measures all that are installed, or those
    named beside it. `threads` defaults to the cores that the process may use. `fallback=False` makes a layer that only
    `ref` would take an error. `options` holds each backend's own, by its name. `pins` maps the name or the type of a
    layer to the backend that must run it.
    """
    require(isinstance(network, Graph), "optimize takes a Network; get one from armlite.load(path)")
    require(network.outputs, "the network has no outputs; mark one with network.output(tensor)")
    return Model(network, Settings.checked(backends, threads, fallback, options, pins))


class Model:
    """A network that is ready to run, as `optimize` returns it. Any number of threads may call it at once."""

    def __init__(self, network: Graph, settings: Settings) -> None:
        self.inputs: dict[str, TensorInfo] = {name: tensor.info for name, tensor in network.inputs.items()}
        self.outputs: dict[str, TensorInfo] = {name: tensor.info for name, tensor in network.outputs.items()}
        backends, pinned_only = settings.start_backends()
        graph = tidy(network)
        require_known(settings.pins, network, graph)
        make_plan = _plan_maker(Planner(backends, settings.pins, pinned_only), settings.auto)
        executor = Executor(graph, make_plan, StateStore(graph.states))
        self._settings = settings
        self._executor: Executor | None = executor
        self._network = network.with_layers(network.layers)  # the caller may go on building theirs
        self._taps: dict[tuple[str, ...], Executor] = {}
        self._taps_lock = fork_safe(threading.Lock())
        self._state_lock = fork_safe(threading.Lock()) if network.states else None
        if executor.is_static:
            executor.current_plan()
        elif settings.pins or not settings.fallback:
            with contextlib.suppress(NotYetKnown):  # the first run then makes the same checks
                executor.current_plan()

    def run(
        self, *inputs: Any, out: Any = None, tensors: str | Sequence[str] | None = None, floats: bool = False
    ) -> dict[str, Array]:
        """Run on arrays in input order, or on one dict by name, and give the outputs by name.

        `out` takes arrays to write the outputs into: one for each, or a dict of some. `tensors` names tensors from
        inside the network to give as well. `floats=True` takes and gives real numbers where the model is quantised.
        """
        executor, lock = self._executor, self._state_lock
        if executor is None or out is not None or tensors is not None or floats:
            executor = self._live() if tensors is None else self._tap(tensors)
            with lock or contextlib.nullcontext():
                return executor.run_checked(inputs, out, floats)
        if lock is None:
            return executor.run(inputs)
        with lock:
            return executor.run(inputs)

    def reset_state(self) -> None:
        """Put recurrent state back to its initial values."""
        with self._state_lock or contextlib.nullcontext():
            self._live().state.reset()

    @property
    def placement(self) -> list[Placement]:
        """Where each layer runs, for the latest input shapes or, before any run, for likely ones."""
        return [record for _, record in self._live().current_plan().records()]

    @property
    def explanation(self) -> Explanation:
        """What `explain` says, as data."""
        from armlite.runtime.explanation import explain

        return explain(self._live().current_plan())

    def explain(self) -> str:
        """Placement, reasons, fusions, copies and memory, for people."""
        return str(self.explanation)

    def sample_inputs(self, seed: int = 0) -> dict[str, Array]:
        """Seeded random inputs, of the shapes that `placement` is for."""
        return dict(zip(self.inputs, sample_inputs(self._live().current_plan().graph, seed)))

    def profile(self, *inputs: Any, runs: int = 20) -> Profile:
        """Time each layer or fused group, on these inputs or on random ones. The state is left as it is."""
        from armlite.runtime.profiling import profile

        require(isinstance(runs, int) and runs >= 1, f"runs must be a whole number from 1 up, not {runs!r}")
        arrays = checked_inputs(inputs or [self.sample_inputs()], self.inputs)
        return profile(self._live().plan(tuple(array.shape for array in arrays)), arrays, runs)

    def close(self) -> None:
        """Free code, weights and memory now. A run that is under way finishes first; a later one is an error."""
        self._executor, self._network, self._taps = None, Graph(), {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code suits one machine, so a pickle holds the network, the settings and the state."""
        with self._state_lock or contextlib.nullcontext():
            state = [buffer.copy() for buffer in self._live().state.current]
        return Model, (self._network, self._settings), state

    def __setstate__(self, state: Sequence[Array]) -> None:
        for buffer, value in zip(self._live().state.current, state, strict=True):
            buffer[...] = value

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {info}" for name, info in ports.items()) for ports in (self.inputs, self.outputs)
        )
        return f"<{'Model' if self._executor else 'closed Model'} {inputs} -> {outputs}>"

    def _live(self) -> Executor:
        if (executor := self._executor) is None:
            raise ArmliteError("the model is closed; make another with armlite.optimize")
        return executor

    def _tap(self, tensors: str | Sequence[str]) -> Executor:
        """An executor that shares this model's backends and state, and has these tensors as further outputs."""
        names = tuple(tensors) if isinstance(tensors, Sequence) and not isinstance(tensors, str) else (tensors,)
        require(all(isinstance(name, str) for name in names), f"tensors must be a list of names, not {tensors!r:.80}")
        network, taps, main = self._network, self._taps, self._live()
        if not names:
            return main
        with self._taps_lock:
            tap = taps.pop(names, None) or Executor(tidy(with_outputs(network, names)), main.make_plan, main.state)
            taps[names] = tap
            if len(taps) > MAX_TAPS:
                del taps[next(iter(taps))]
            return tap


def _plan_maker(planner: Planner, auto: bool) -> Callable[[Graph], Plan]:
    if not auto:
        return planner.plan
    from armlite.runtime.tuning import fastest_plan

    return partial(fastest_plan, planner)
