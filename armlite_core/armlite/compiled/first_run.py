"""What a file must know of a first run, in which the carried inputs start afresh."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator

from armlite.compiled.executor import Rule
from armlite.errors import ArmliteError
from armlite.execution.edges import CARRIED, Shapes
from armlite.execution.starts import Named, Starts, open_axes
from armlite.graph import Graph
from armlite.planning.samples import shaped

Axis = tuple[str, int]


def first_shapes(graph: Graph, starts: Starts, typical: Shapes) -> Named:
    """For the caller's inputs. They are the typical ones, if a first run can have those."""
    callers = _callers(graph, typical)
    if len(callers) == len(typical):
        return callers
    return next((known for known, _ in _possible(graph, starts, _plain_trials(graph, callers))), callers)


def start_rules(graph: Graph, starts: Starts, typical: Shapes) -> dict[str, dict[int, Rule]]:
    """A start follows the caller's axis that has its size, so the graph is tried on sizes that differ all they can."""
    callers = _callers(graph, typical)
    if len(callers) == len(typical):
        return {}
    labels = _labels(graph, callers)
    kinds: list[Callable[[Axis], Hashable]] = [labels.__getitem__, lambda axis: axis[1], lambda axis: axis[1] > 0]
    trials = [_resized(callers, _apart(labels, kind)) for kind in kinds]
    for known, carried in _possible(graph, starts, [*trials, *_plain_trials(graph, callers)]):
        sources: dict[int, Rule] = {known[name][axis]: (name, axis) for name, axis in reversed(labels)}
        return {
            name: {axis: sources.get(shape[axis], shape[axis]) for axis in open_axes(graph.inputs[name])}
            for name, shape in carried.items()
        }
    return {}


def _callers(graph: Graph, shapes: Shapes) -> Named:
    return {name: shape for name, shape in zip(graph.inputs, shapes) if CARRIED + name not in graph.outputs}


def _labels(graph: Graph, callers: Named) -> dict[Axis, Hashable]:
    return {(name, axis): label for name in callers for axis, label in open_axes(graph.inputs[name]).items()}


def _apart(axes: Iterable[Axis], kind: Callable[[Axis], Hashable]) -> dict[Axis, int]:
    """A size for each kind of axis: a small one for a batch, and otherwise a multiple of 32, as pyramids need."""
    sizes: dict[Hashable, int] = {}
    return {a: sizes.setdefault(kind(a), 32 * (len(sizes) + 2) if a[1] else 2 * len(sizes) + 3) for a in axes}


def _plain_trials(graph: Graph, callers: Named) -> list[Named]:
    """A mask that covers the past is only as long as the input when that is empty."""
    lengths = [axis for axis in _labels(graph, callers) if axis[1]]
    shortest = min((callers[name][axis] for name, axis in lengths), default=1)
    return [_resized(callers, dict.fromkeys(lengths, shortest)), callers]


def _resized(shapes: Named, sizes: dict[Axis, int]) -> Named:
    return {name: tuple(sizes.get((name, axis), n) for axis, n in enumerate(shape)) for name, shape in shapes.items()}


def _possible(graph: Graph, starts: Starts, trials: Iterable[Named]) -> Iterator[tuple[Named, Named]]:
    """The trials that a first run can have, each with the shapes that the carried inputs then start with."""
    for known in trials:
        with contextlib.suppress(ArmliteError):
            every = {**known, **(carried := starts.shapes(graph, known))}
            shaped(graph, tuple(every[name] for name in graph.inputs))
            yield known, carried
