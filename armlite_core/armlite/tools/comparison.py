"""Finding the layer at which a backend parts from the reference.

Each layer, and then each fused group, is run alone on the reference's inputs. Rounding therefore cannot build up
and lay the blame on a later layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from armlite import _text
from armlite.backends.contract import Backend
from armlite.backends.ref import RefBackend
from armlite.errors import printable, require
from armlite.graph import Graph, Layer
from armlite.optimizer.assignment import Stage
from armlite.optimizer.passes import tidy
from armlite.runtime.frame import Frame
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.plan import Plan
from armlite.runtime.planner import Planner
from armlite.runtime.samples import likely_graph, sample_inputs, shaped
from armlite.runtime.settings import Choice, Settings
from armlite.runtime.state import StateStore
from armlite.tensor import Array, Tensor

TOLERANCE = 1e-4
Progress = Callable[[Sequence[Any], str], Iterable[Any]]
"""Wraps a list of work, given a title for it, as `tqdm` does."""


@dataclass(frozen=True)
class Check:
    """How far one layer, one fused group or one output of the whole model is from the reference."""

    backend: str
    names: tuple[str, ...]
    type: str
    error: float
    """For integers the largest difference in steps; for floats, that as a share of the largest reference value."""
    allowed: float
    problem: str | None = None
    """What went wrong, if it did not even run."""

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True, repr=False)
class Comparison:
    backends: tuple[str, ...]
    checks: tuple[Check, ...]
    outputs: tuple[Check, ...]
    """The whole model's, where rounding has built up. They lay no blame."""

    @property
    def faults(self) -> list[Check]:
        return [check for check in self.checks if not check.agrees]

    def to_dict(self) -> dict[str, Any]:
        lists = {"faults": self.faults, "checks": self.checks, "outputs": self.outputs}
        return {key: [asdict(check) | {"agrees": check.agrees} for check in checks] for key, checks in lists.items()}

    def table(self, everything: bool = False) -> str:
        rows = [
            (c.backend, _text.short(c.names[0]), c.type, f"{c.error:.3g}", f"{c.allowed:.3g}", _verdict(c))
            for c in (self.checks if everything else self.faults)
        ]
        outputs = [(c.backend, _text.short(c.names[0]), c.problem or f"{c.error:.3g} {c.type}") for c in self.outputs]
        sections = [
            _text.table(("backend", "layer", "type", ">error", ">allowed", ""), rows),
            _text.table(("backend", "output", "error of the whole model"), outputs),
            "\n".join(printable(self._conclusion(backend)) for backend in self.backends),
        ]
        return "\n\n".join(filter(None, sections))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Comparison: {'; '.join(map(self._conclusion, self.backends))}>"

    def _conclusion(self, backend: str) -> str:
        checks = [check for check in self.checks if check.backend == backend]
        if fault := next((check for check in checks if not check.agrees), None):
            what = "layer" if len(fault.names) == 1 else "fusion of"
            names = ", ".join(repr(_text.short(name)) for name in fault.names)
            return f"{backend} is at fault, first in the {what} {names} ({fault.type})"
        if not checks:
            return f"{backend} takes none of the layers"
        layers = sum(len(check.names) == 1 for check in checks)
        counts = f"{_text.plural(layers, 'layer')} and {_text.plural(len(checks) - layers, 'fused group')}"
        return f"{backend} agrees with ref on {counts}"


def compare(
    network: Graph,
    backends: Choice | Sequence[Choice] | None = None,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    threads: int | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    tolerance: float = TOLERANCE,
    progress: Progress = lambda work, _: work,
) -> Comparison:
    """Hold each backend against `ref`, on these inputs or on random ones. `tolerance` is for floats."""
    require(tolerance >= 0, f"tolerance must be 0 or more, not {tolerance}")
    started, _ = Settings.checked(backends, threads, True, options, None).start_backends()
    suspects = [backend for backend in started if backend.name != "ref"]
    require(suspects, "there is no backend to compare with ref; install or name one")
    graph = tidy(network)
    if inputs is None:
        graph = likely_graph(graph)
        arrays = sample_inputs(graph)
    else:
        given = [inputs] if isinstance(inputs, Mapping | np.ndarray) else inputs
        arrays = checked_inputs(given, {name: tensor.info for name, tensor in graph.inputs.items()})
        graph = shaped(graph, tuple(array.shape for array in arrays))
    judge = _Judge(tidy(graph), arrays, tolerance, progress)
    checks, outputs = [], []
    for backend in suspects:
        planner = Planner([backend, RefBackend(None, 1)])
        singles = judge.check_each(planner, [(layer,) for layer in judge.graph.layers], "layers")
        faulty = {name for check in singles if not check.agrees for name in check.names}
        groups, results = judge.whole_model(planner)
        unblamed = [group for group in groups if faulty.isdisjoint(layer.name for layer in group)]
        checks += singles + judge.check_each(planner, unblamed, "fused groups")
        outputs += results
        if not faulty and (failure := next((check for check in results if check.problem), None)):
            checks.append(failure)
    return Comparison(tuple(backend.name for backend in suspects), tuple(checks), tuple(outputs))


class _Judge:
    """The reference value of every tensor, and ways to hold parts of the graph against them."""

    def __init__(self, graph: Graph, arrays: Sequence[Array], tolerance: float, progress: Progress) -> None:
        self.graph, self._tolerance, self._progress = graph, tolerance, progress
        self._values = dict(zip(graph.sources, [*arrays, *(state.initial for state in graph.states)]))
        self._readers: dict[Tensor, set[Layer | None]] = {tensor: {None} for tensor in graph.results}
        for layer in progress(graph.layers, "ref"):
            self._values.update(zip(layer.outputs, layer.evaluate(*map(self._value, layer.inputs))))
            for tensor in layer.inputs:
                self._readers.setdefault(tensor, set()).add(layer)

    def check_each(self, planner: Planner, groups: Sequence[Sequence[Layer]], title: str) -> list[Check]:
        work = self._progress(groups, f"{planner.backends[0].name}: {title}") if groups else ()
        return [check for layers in work if (check := self._check(planner, layers))]

    def whole_model(self, planner: Planner) -> tuple[list[Sequence[Layer]], list[Check]]:
        """The groups that the backend fuses, and how far each output is off."""
        backend, groups = planner.backends[0], []
        try:
            plan = planner.plan(self.graph)
            groups = _fused_groups(plan, backend)
            results = self._run(plan)
        except Exception as error:  # any failure of a suspect is a finding
            return groups, [Check(backend.name, ("all",), "the whole model", math.inf, 0, str(error) or repr(error))]
        checks = []
        for name, tensor in self.graph.outputs.items():
            unit = "of its largest value" if tensor.dtype.kind in "fc" else "steps"
            checks.append(Check(backend.name, (name,), unit, _error(results[name], self._value(tensor)), math.inf))
        return groups, checks

    def _check(self, planner: Planner, layers: Sequence[Layer]) -> Check | None:
        name = planner.backends[0].name
        subject = name, tuple(layer.name for layer in layers), " + ".join(layer.descriptor.label for layer in layers)
        part = self._cut_out(layers)
        try:
            plan = planner.plan(part)
            if all(record.backend != name for _, record in plan.records()):
                return None
            results = self._run(plan)
        except Exception as error:
            return Check(*subject, math.inf, 0, str(error) or repr(error))
        pairs = [(_error(results[key], self._value(t)), self._allowed(t, layers)) for key, t in part.outputs.items()]
        return Check(*subject, *max(pairs, key=lambda pair: pair[0] - pair[1]))

    def _cut_out(self, layers: Sequence[Layer]) -> Graph:
        made = dict.fromkeys(tensor for layer in layers for tensor in layer.outputs)
        read = dict.fromkeys(t for layer in layers for t in layer.inputs if t.value is None and t not in made)
        needed = [tensor for tensor in made if self._readers.get(tensor, set()).difference(layers)]
        edges = Graph()
        edges.inputs, edges.outputs = ({str(n): tensor for n, tensor in enumerate(side)} for side in (read, needed))
        return edges.with_layers(layer for layer in self.graph.layers if layer in layers)

    def _allowed(self, output: Tensor, layers: Sequence[Layer]) -> float:
        tensors = [tensor for layer in layers for tensor in layer.inputs + layer.outputs]
        if output.dtype.kind in "fc":
            return max(self._tolerance, 4 * float(np.finfo(output.dtype).eps))
        # Only integer arithmetic from end to end is exact; after floats a value may round either way.
        through_floats = any(tensor.dtype.kind == "f" for tensor in tensors)
        return float(bool(output.info.quantization) and (through_floats or output.dtype.itemsize > 1))

    def _run(self, plan: Plan) -> dict[str, Array]:
        frame = Frame(plan, StateStore(plan.graph.states))
        frame.fill([self._values[tensor] for tensor in plan.graph.inputs.values()])
        frame.execute()
        return frame.results()

    def _value(self, tensor: Tensor) -> Array:
        return self._values[tensor] if tensor.value is None else tensor.value


def _fused_groups(plan: Plan, backend: Backend) -> list[Sequence[Layer]]:
    stages = [step for step in plan.steps if isinstance(step, Stage) and step.backend is backend]
    return [group.layers for stage in stages for group in stage.groups if len(group.layers) > 1]


def _error(got: Array, wanted: Array) -> float:
    if got.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind not in "fc":
        if np.array_equal(got, wanted):
            return 0.0
        return max(1.0, float(np.abs(got.astype(np.float64) - wanted).max()))
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    wide = wanted[finite].astype(np.result_type(wanted, np.float64))
    return float(np.abs(got[finite] - wide).max(initial=0) / max(np.abs(wide).max(initial=0), 1e-30))


def _verdict(check: Check) -> str:
    return "ok" if check.agrees else check.problem or "differs"
