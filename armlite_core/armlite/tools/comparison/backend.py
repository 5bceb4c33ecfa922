"""Holding a backend against the reference: each layer, each fused group, each subgraph, and the whole model.

Each part runs alone on the reference's inputs, so that an error is blamed where it arises. A part that holds one
already blamed is left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from armlite.backends.contract import Backend
from armlite.backends.ref import RefBackend
from armlite.graph import Layer
from armlite.planning.assignment import Stage
from armlite.planning.plan import Plan
from armlite.planning.planner import Planner
from armlite.runtime.frame import Frame
from armlite.runtime.pool import FramePool
from armlite.runtime.state import StateStore
from armlite.tools.comparison.reference import Progress, Reference, Values, error
from armlite.tools.comparison.report import Check, Kind

Layers = tuple[Layer, ...]


class Suspect:
    def __init__(self, backend: Backend, reference: Reference, progress: Progress) -> None:
        self._backend, self._reference, self._progress = backend, reference, progress
        self._planner = Planner([backend, RefBackend(None, 1)], FramePool)
        self._checks: dict[Layers, Check] = {}
        self._blamed: set[Layer] = set()
        self._doubtful: set[Layers] = set()
        """Parts that are right only within a widened allowance."""

    def examine(self) -> tuple[list[Check], list[Check]]:
        """The checks, and how far each output of the whole model is off."""
        graph, name = self._reference.graph, self._backend.name
        self._check_each("layer", [(layer,) for layer in graph.layers])
        layers = tuple(graph.layers)
        subject = name, tuple(layer.name for layer in layers), "the whole model"
        try:
            plan = self._planner.plan(graph)
            stages = [step for step in plan.steps if isinstance(step, Stage) and step.backend is self._backend]
            self._check_each("fused group", [s.in_graph(group.layers) for s in stages for group in s.groups])
            self._check_each("subgraph", [stage.in_graph(stage.subgraph.layers) for stage in stages])
            got = _run(plan, self._reference.values)
        except Exception as failure:  # any failure of a suspect is a finding
            crash = partial(Check, error=math.inf, allowed=0, problem=str(failure) or repr(failure))
            verdict = [] if self._blamed else [crash("model", *subject)]
            return [*self._checks.values(), *verdict], [crash("output", name, ("all",), "the whole model")]
        checks = list(self._checks.values())
        if stages and not self._blamed and _is_repeatable(layers):
            checks.append(Check("model", *subject, *self._measure(layers, got)))
        outputs = []
        for key, tensor in graph.outputs.items():
            unit = "of its largest value" if tensor.dtype.kind in "fc" else "steps"
            distance = error(got[tensor], self._reference.values[tensor])
            outputs.append(Check("output", name, (key,), unit, distance, math.inf))
        return checks, outputs

    def _check_each(self, kind: Kind, parts: Iterable[Layers]) -> None:
        work = [part for part in parts if part not in self._checks and self._blamed.isdisjoint(part)]
        for layers in self._progress(work, f"{self._backend.name}: {kind}s") if work else ():
            if check := self._check(kind, layers):
                if check.agrees and layers in self._doubtful:
                    layers, check = self._fault_within(kind, layers) or (layers, check)
                if not check.agrees:
                    layers, check = self._narrowed(layers, check)
                    self._blamed.update(layers)
                self._checks[layers] = check

    def _fault_within(self, kind: Kind, layers: Layers) -> tuple[Layers, Check] | None:
        """The allowance for many layers can hide a fault, so doubtful stretches are tried in overlapping halves."""
        size, starts = 1 << (len(layers) - 1).bit_length(), {0}
        while size > 2 and starts:
            size //= 2
            halves = sorted({start + offset for start in starts for offset in (0, size // 2, size)})
            stretches = {start: layers[start : start + size] for start in halves if start < len(layers) - 1}
            for stretch in stretches.values():
                if (check := self._check(kind, stretch)) and not check.agrees:
                    return stretch, check
            starts = {start for start, stretch in stretches.items() if stretch in self._doubtful}
        return None

    def _narrowed(self, layers: Layers, fault: Check) -> tuple[Layers, Check]:
        """As short a stretch of the layers as halving finds that is still at fault: its end first, then its start."""
        cuts: list[Callable[[Layers, int], Layers]] = [lambda part, n: part[:n], lambda part, n: part[-n:]]
        for cut in cuts:
            right = 1  # each layer is right alone
            while len(layers) - right > 1:
                shorter = cut(layers, (right + len(layers)) // 2)
                if (check := self._check(fault.kind, shorter)) and not check.agrees:
                    layers, fault = shorter, check
                else:
                    right = len(shorter)
        return layers, fault

    def _check(self, kind: Kind, layers: Layers) -> Check | None:
        """`None` where there is nothing to judge: the backend takes none of the layers, or they draw random numbers."""
        if not _is_repeatable(layers):
            return None
        name, labels = self._backend.name, [layer.descriptor.label for layer in layers]
        labels[1:-1] = ["..."] if len(labels) > 4 else labels[1:-1]
        subject = kind, name, tuple(layer.name for layer in layers), " + ".join(labels)
        try:
            plan = self._planner.plan(self._reference.cut_out(layers))
            if all(record.backend != name for _, record in plan.records()):
                return None
            return Check(*subject, *self._measure(layers, _run(plan, self._reference.values)))
        except Exception as failure:
            return Check(*subject, math.inf, 0, str(failure) or repr(failure))

    def _measure(self, layers: Layers, got: Values) -> tuple[float, float]:
        def one_by_one() -> Values:
            values = dict(self._reference.values)
            for layer in layers:
                values.update(_run(self._planner.plan(self._reference.cut_out([layer])), values))
            return values

        measure = self._reference.measure(layers, got, self._backend.within_one_step, one_by_one)
        if measure.nudged:
            self._doubtful.add(layers)
        return measure.error, measure.allowed


def _run(plan: Plan, values: Values) -> Values:
    frame = Frame(plan, StateStore(plan.graph.states))
    results = frame.run([values[tensor] for tensor in plan.graph.inputs.values()], Frame.results)
    return dict(zip(plan.graph.outputs.values(), results.values()))


def _is_repeatable(layers: Sequence[Layer]) -> bool:
    return all(layer.descriptor.is_repeatable for layer in layers)
