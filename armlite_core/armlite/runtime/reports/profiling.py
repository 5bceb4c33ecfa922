"""Timing each fused group and each copy of a plan."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from armlite import _text
from armlite.errors import ArmliteError
from armlite.execution.routine import Copy
from armlite.planning.assignment import Stage
from armlite.planning.known_sizes import with_numbers
from armlite.planning.plan import Plan
from armlite.runtime.frame import Frame
from armlite.runtime.state import StateStore
from armlite.sizes import Dim, RunSizes, evaluate, symbols_in
from armlite.tensor import Array, Shape


@dataclass(frozen=True)
class Event:
    """One layer, one fused group or one copy between memories."""

    name: str
    type: str
    backend: str
    kernel: str
    layers: tuple[str, ...]
    shape: Shape
    """That of its last output."""
    macs: int
    seconds: float
    """The median over the runs."""
    fastest: float

    @property
    def gmacs_per_second(self) -> float:
        return self.macs / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    events: tuple[Event, ...]
    """In the order in which they run."""
    runs: int
    seconds: float
    """The median of whole runs with the timers off, inputs and outputs included."""

    def table(self, top: int | None = None) -> str:
        """Every event in order, or the `top` slowest; then the totals."""
        total = sum(event.seconds for event in self.events) or 1.0
        shown = self.events if top is None else sorted(self.events, key=lambda event: -event.seconds)[:top]
        rows = [
            (
                _text.short(event.name, 32),
                _text.short(event.type, 48),
                event.backend,
                _text.dimensions(event.shape),
                _text.duration(event.seconds),
                f"{event.seconds / total:.1%}",
                f"{event.gmacs_per_second:.1f}" if event.macs else "",
                event.kernel,
            )
            for event in shown
        ]
        shares: defaultdict[str, float] = defaultdict(float)
        for event in self.events:
            shares[event.backend] += event.seconds
        split = ", ".join(f"{backend} {seconds / total:.1%}" for backend, seconds in shares.items())
        headings = ("layer", "type", "backend", "output", ">time", ">share", ">GMAC/s", "kernel")
        return f"{_text.table(headings, rows)}\n\n{self._headline()}" + (f"; {split}" if split else "")

    def to_dict(self) -> dict[str, Any]:
        events = [asdict(event) | {"gmacs_per_second": event.gmacs_per_second} for event in self.events]
        return {"runs": self.runs, "seconds": self.seconds, "events": events}

    def trace(self) -> dict[str, Any]:
        """The median times end to end, with a track for each backend, in the JSON format that Perfetto opens."""
        tracks = {backend: index for index, backend in enumerate(dict.fromkeys(e.backend for e in self.events), 1)}
        records: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": backend}}
            for backend, track in tracks.items()
        ]
        clock = 0.0
        for event in self.events:
            details = {"layers": event.layers, "kernel": event.kernel, "GMAC/s": event.gmacs_per_second}
            where = {"pid": 1, "tid": tracks[event.backend], "ts": clock, "dur": event.seconds * 1e6}
            records.append({"ph": "X", "name": event.name, "cat": event.type, **where, "args": details})
            clock += event.seconds * 1e6
        return {"traceEvents": records, "displayTimeUnit": "ms"}

    def _headline(self) -> str:
        macs = sum(event.macs for event in self.events)
        rate = f", {macs / self.seconds / 1e9:.1f} GMAC/s" if macs else ""
        return f"{_text.duration(self.seconds)} a run (median of {self.runs}){rate}"

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Profile of {_text.plural(len(self.events), 'event')}: {self._headline()}>"


class Stopwatch:
    """Times a plan in a frame and with a state of its own, so that the model's runs are none the wiser."""

    def __init__(self, plan: Plan, arrays: Sequence[Array]) -> None:
        self.plan, self._arrays = plan, arrays
        self._frame = Frame(plan, StateStore(plan.graph.states))
        self.sizes = RunSizes()
        """Those that the latest `by_step` found."""
        self.whole()  # the first run pays for page faults, and on some devices for compiling

    def whole(self) -> float:
        start = time.perf_counter()
        self._frame.run(self._arrays, Frame.results)
        return time.perf_counter() - start

    def by_step(self) -> list[Sequence[float]]:
        """For each step of the plan, the seconds that each of its groups took."""
        times, self.sizes = self._frame.holding(
            self._arrays, lambda _: ([task.timed() for task in self._frame.tasks], RunSizes.current()), {}
        )
        for index, step in enumerate(self.plan.steps):
            if isinstance(step, Stage) and len(times[index]) != len(step.groups):
                if self._frame.tasks[index].profile:
                    raise ArmliteError(f"backend {step.backend.name!r} must give one time for each of its groups")
                times[index] = [times[index][0] / len(step.groups)] * len(step.groups)  # it only has a total
        return times


def profile(plan: Plan, arrays: Sequence[Array], runs: int) -> Profile:
    stopwatch = Stopwatch(plan, arrays)
    times = np.array([[seconds for step in stopwatch.by_step() for seconds in step] for _ in range(runs)])
    whole = float(np.median([stopwatch.whole() for _ in range(runs)]))
    figures = zip(np.median(times, axis=0).tolist(), times.min(axis=0).tolist())
    events = (event for step in plan.steps for event in _events(step, figures, stopwatch.sizes))
    return Profile(tuple(events), runs, whole)


def _events(step: Stage | Copy, figures: Iterator[tuple[float, float]], sizes: RunSizes) -> Iterator[Event]:
    if isinstance(step, Copy):
        yield Event(step.tensor.name, "Copy", "copy", step.route, (), step.tensor.shape, 0, *next(figures))
        return

    def number(size: Dim) -> int:
        """A size that a backend finds and keeps to itself counts as it was guessed."""
        return evaluate(size, lambda symbol: sizes.values.get(symbol, symbol.hint))

    for group in step.groups:
        layers = group.layers
        fixed = [with_numbers(layer, number) if layer.is_open else layer for layer in layers]
        last = layers[-1].outputs[0].shape if layers else ()
        yield Event(
            layers[0].name if layers else group.kernel,
            " + ".join(layer.descriptor.label for layer in layers),
            step.backend.name,
            group.kernel,
            tuple(layer.name for layer in step.in_graph(layers)),
            tuple(sizes.of(size) if symbols_in(size) <= sizes.values.keys() else None for size in last),
            sum(layer.macs for layer in fixed),
            *next(figures),
        )
