"""Tracing ahead of time, for all the sizes that runs may bring.

A model that is run here gets another plan whenever a run breaks a guard. A compiled file cannot, so its guards are
probed instead: one size at a time is moved until a guard breaks, and if the model still takes those sizes, they get a
plan too.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from armlite.errors import ArmliteError, ArmliteWarning, LimitError, NotYetKnown
from armlite.execution.edges import CARRIED, TOKENS, Shapes
from armlite.execution.starts import open_axes
from armlite.graph import Graph
from armlite.layers.control import Unsuited, inner_graphs
from armlite.optimizer.passes import tidy
from armlite.planning.caches import with_room
from armlite.planning.samples import likely_graph, likely_shapes, shaped
from armlite.planning.tracing import Axis, traced
from armlite.sizes import Atom, Dim, Misfit, Symbol, evaluate, hint, symbols_in
from armlite.tensor import Tensor

MOST_PLANS = 12
_MOST_PROBES = 96
_MOST_REFUSED_LAYERS = 1000
"""Sizes that break the same guards are tried until the model takes one, or until this many layers have been."""
_MOST_APART = 4
"""Where more inputs than this are declared alike, as the caches of a decoder are, their sizes are taken to be equal."""
_MOST_GUESSES = 3
_SUM = re.compile(r"^total|\+")
_SMALL = 33
"""Every size up to this is tried, since windows and strides make special cases of them."""
_LARGE, _VAST = 1 << 12, 1 << 15

Broken = frozenset[tuple[int, int]]
"""Guards that do not hold, each with the number of its body. The graph itself is number 0."""


class Probe(NamedTuple):
    shapes: Shapes
    observed: Mapping[str, int]
    """Sizes from data."""
    moved: Symbol | None = None
    value: int = 0


def typical_shapes(graph: Graph) -> Shapes:
    """Input shapes that the graph takes. Where no usual ones do, tracing shows how its sizes depend on each other."""
    with contextlib.suppress(NotYetKnown):
        return tuple(tensor.info.sizes for tensor in likely_graph(graph, partial(_with_sums, graph)).inputs.values())
    try:
        return tuple(tensor.info.sizes for tensor in likely_graph(graph).inputs.values())
    except NotYetKnown:
        if (shapes := _solved(graph)) is None:
            raise
        return shapes


def _solved(graph: Graph) -> Shapes | None:
    for guess in likely_shapes(graph)[:_MOST_GUESSES]:
        with contextlib.suppress(ArmliteError):
            solved = traced(graph, guess, _groups(graph, guess), {}, is_guess=True)
            shapes = tuple(tuple(map(hint, tensor.info.sizes)) for tensor in solved.inputs.values())
            shaped(graph, shapes)
            return shapes
    return None


def _with_sums(graph: Graph, shapes: Shapes) -> Shapes:
    """An axis whose name makes it a sum, as that of a decoder's mask does, is as long as two of the others."""
    sums = [{axis for axis, label in open_axes(t).items() if _SUM.search(str(label))} for t in graph.inputs.values()]
    return tuple(tuple(n * (1 + (axis in own)) for axis, n in enumerate(shape)) for own, shape in zip(sums, shapes))


def foresee(graph: Graph, shapes: Shapes, is_general: bool, add_plan: Callable[[Graph], None]) -> None:
    """Hand on traced graphs that between them serve these shapes or, if `is_general`, all that can be foreseen.

    `add_plan` may add guards. Its error is passed on for the first graph; any later one is only left out.
    """
    groups = _groups(graph, shapes) if is_general else {}
    first = with_room(tidy(traced(graph, shapes, groups, {})))
    with contextlib.suppress(ArmliteError):
        if groups and (usual := _as_named(graph, shapes, groups, first)):
            add_plan(usual)  # ahead of the others, so that runs try it first
    add_plan(first)
    plans, waiting = [first], deque(_probes(first, Probe(shapes, {})))
    if groups and _unsuited(first):
        with contextlib.suppress(ArmliteError):  # a guess suits every branch, under guards that say when it does
            if _unsuited(other := with_room(tidy(traced(graph, shapes, groups, {}, is_guess=True)))) < _unsuited(first):
                add_plan(other)
                plans.append(other)
    # An axis that meets a constant may have been guessed as 1, which broadcasts, where its real size is the constant's.
    is_narrowed = any(tensor.shape[axis] == 1 for tensor in first.inputs.values() for axis, _ in tensor.finds)
    if is_narrowed and (solved := _solved(graph)):
        waiting.appendleft(Probe(solved, {}))
    if groups and first.has_room:
        waiting.append(Probe(_of_a_first_run(first, shapes), {}))
    seen: set[Hashable] = set()
    refused: Counter[Hashable] = Counter()
    pinned: dict[str, None] = {}
    while waiting and len(seen) < _MOST_PROBES:
        probe = waiting.popleft()
        broken = tuple(_broken(plan, probe) for plan in plans)
        name, kind = probe.moved.name if probe.moved else "", (min(probe.value, 2), probe.moved is None, broken)
        is_known = kind in seen or refused[kind] * len(graph.layers) >= _MOST_REFUSED_LAYERS or name in pinned
        if not all(broken) or is_known or any(map(_is_over_a_limit, broken)):
            continue
        try:
            shaped(graph, probe.shapes)
            other = traced(graph, probe.shapes, groups, probe.observed)
        except ArmliteError:  # the model does not take these sizes
            refused[kind] += 1
            continue
        seen.add(kind)
        if _is_pinned(other, probe):
            pinned[name] = None
        elif _badness(_broken(other, probe)) < min(map(_badness, broken)):
            if len(plans) == MOST_PLANS:
                _warn(f"the model's sizes combine in more ways than {MOST_PLANS} plans serve, so some will be refused")
                break
            if added := _added(other, probe, add_plan):
                plans.append(added)
                waiting += _probes(added, probe)
    for name in pinned:
        _warn(f"the model's code depends on the size {name}, so the file takes only those that it is compiled for")
    for (name, tensor), shape in zip(graph.inputs.items(), shapes):
        if groups and not tensor.info.ranked:
            _warn(f"the rank of {name!r} is not known, so its sizes stay open only at rank {len(shape)}")


def _as_named(graph: Graph, shapes: Shapes, groups: Mapping[Axis, Hashable], general: Graph) -> Graph | None:
    """A plan for runs whose axes of one name have one size, if that lets more of a branch's layers merge."""
    names = [dict(enumerate(tensor.axis_names)) for tensor in graph.inputs.values()]
    named = {(n, axis): (names[n].get(axis) or group, shapes[n][axis]) for (n, axis), group in groups.items()}
    sizes = [tensor.shape for tensor in general.inputs.values()]
    if len({(group, sizes[n][axis]) for (n, axis), group in named.items()}) == len(set(named.values())):
        return None  # they are equal in the general plan too
    usual = with_room(tidy(traced(graph, shapes, dict(named), {})))
    return usual if _layer_count(usual) < _layer_count(general) else None


def _layer_count(plan: Graph) -> int:
    return sum(len(each.layers) for each in (plan, *inner_graphs(plan)))


def _of_a_first_run(plan: Graph, shapes: Shapes) -> Shapes:
    """A short prompt and empty caches, which no change of a single size leads to."""
    started = []
    for tensor, shape in zip(plan.inputs.values(), shapes):
        axis, size = (TOKENS, 0) if tensor.spare else (1, 2)
        started.append((*shape[:axis], size, *shape[axis + 1 :]) if axis in dict(tensor.finds) else shape)
    return tuple(started)


def _warn(problem: str) -> None:
    warnings.warn(f"{problem}; name the sizes that you need in shapes= (--shape)", ArmliteWarning, stacklevel=6)


def _unsuited(plan: Graph) -> int:
    """How many branches it leaves out, as they do not suit the sizes that it was traced for."""
    return sum(isinstance(layer.descriptor, Unsuited) for body in inner_graphs(plan) for layer in body.layers)


def _added(graph: Graph, probe: Probe, add_plan: Callable[[Graph], None]) -> Graph | None:
    try:
        add_plan(graph := with_room(tidy(graph)))
    except ArmliteError as problem:
        if probe.moved and (probe.value or probe.moved.from_data) and not isinstance(problem, LimitError):
            sizes = f"{probe.moved.name} is {probe.value}"
            warnings.warn(f"the file will refuse a run in which {sizes}, as {problem}", ArmliteWarning, stacklevel=6)
        return None
    return graph


def _groups(graph: Graph, shapes: Shapes) -> dict[Axis, Hashable]:
    """A symbol for each open axis. Tracing finds out which of them must be equal."""
    inputs = graph.inputs.items()
    alike = Counter((tensor.shape, tensor.axis_names) for _, tensor in inputs)
    groups: dict[Axis, Hashable] = {}
    for index, ((name, tensor), shape) in enumerate(zip(inputs, shapes)):
        declared = tensor.shape, tensor.axis_names
        is_cache = alike[declared] > _MOST_APART or CARRIED + name in graph.outputs
        for axis, size in enumerate(shape):
            if not tensor.info.ranked or tensor.shape[axis] is None:
                groups[index, axis] = declared if is_cache else index, axis, size
    return groups


def _probes(plan: Graph, at: Probe) -> Iterator[Probe]:
    """Sizes like those that the plan was traced for, but for one. Those that matter most come first."""
    guards = [size for each in (plan, *inner_graphs(plan)) for size in each.guards if isinstance(size, Dim)]
    for size in guards:
        found = sorted(symbol for symbol in size.symbols if symbol.from_data)
        for symbol, value in ((each, value) for each in found for value in _values(each)):
            if _with(size, {symbol: value}) < 0:
                observed = {**at.observed, **{each.name: each.hint for each in found}, symbol.name: value}
                yield Probe(at.shapes, observed, symbol, value)
    tensors = plan.inputs.values()
    symbols = sorted({symbol for tensor in tensors for _, symbol in tensor.finds if symbol is not tensor.spare})
    for turn in zip(*map(_values, symbols)):
        for symbol, value in zip(symbols, turn):
            for shapes in dict.fromkeys(_moved(plan, at.shapes, symbol, value)):
                if all(size >= 0 for shape in shapes for size in shape):
                    yield Probe(shapes, at.observed, symbol, value)


def _values(symbol: Symbol) -> list[int]:
    near = 2 * symbol.hint, symbol.hint + 1, max(symbol.hint - 1, 0)
    negative = (-1, -2) if symbol.from_data else ()  # as a slice's bounds and a reshape's sizes may be
    return [1, *near, 0, *negative, *(1 << bits for bits in range(15, 5, -1)), *range(_SMALL, 1, -1)]


def _with(size: int, values: Mapping[Symbol, int]) -> int:
    return evaluate(size, lambda symbol: values.get(symbol, symbol.hint))


def _labels(tensor: Tensor) -> dict[int, Hashable]:
    names = dict(enumerate(tensor.axis_names))
    return {axis: names.get(axis) or (tensor, axis) for axis, _ in tensor.finds}


def _moved(plan: Graph, shapes: Shapes, symbol: Symbol, value: int) -> Iterator[Shapes]:
    """The shapes with a new value for a symbol: with the sizes that follow from it, and then without them.

    Axes that the file gives one name move together. At first so do those whose name makes them a sum.
    """
    inputs = list(zip(plan.inputs.values(), shapes))
    labels = [{axis: (label, shape[axis]) for axis, label in _labels(tensor).items()} for tensor, shape in inputs]
    finds = [
        (labels[n][axis], each) for n, (t, _) in enumerate(inputs) for axis, each in t.finds if each is not t.spare
    ]
    named = {label for label, each in finds if each is symbol}
    values = {each: value for label, each in finds if label in named}
    sums = {label: label[1] + value - symbol.hint for label, _ in finds if _SUM.search(str(label[0]))}
    for follows, others in [(False, sums)] * bool(sums) + [(True, {}), (False, {})]:
        moved, changed = [], others | dict.fromkeys(named, value)
        for (tensor, shape), own in zip(inputs, labels):
            sizes = [_with(size, values) for size in tensor.info.sizes] if follows else list(shape)
            if tensor.spare:  # its own size counts the room as well
                sizes[TOKENS] = shape[TOKENS]
            moved.append(
                tuple(changed.get(own[axis], size) if axis in own else size for axis, size in enumerate(sizes))
            )
        yield tuple(moved)


def _broken(plan: Graph, probe: Probe) -> Broken:
    """Guards on sizes from data that the probe says nothing of are taken to hold."""
    try:
        values = plan.sizes_for(probe.shapes).values
    except Misfit:
        return frozenset({(0, -1)})
    values |= {tensor.spare: 0 for tensor in plan.inputs.values() if tensor.spare}
    known: dict[Atom, int] = {}
    broken = set()
    for number, body in enumerate((plan, *inner_graphs(plan))):
        for size in body.guards:
            symbols = symbols_in(size)
            values |= {each: probe.observed[each.name] for each in symbols if each.name in probe.observed}
            if values.keys() >= symbols and evaluate(size, values.__getitem__, known) < 0:
                broken.add((number, size))
    return frozenset(broken)


def _badness(broken: Broken) -> tuple[bool, int]:
    """A body's guards matter only to the runs that enter it."""
    bodies = {number for number, _ in broken}
    return 0 in bodies, 0 if 0 in bodies else len(bodies)


def _is_over_a_limit(broken: Broken) -> bool:
    """`armlite.limits` leave guards that hold a size under a vast number, or a product of sizes under a large one."""
    terms = [size.terms for _, size in broken if isinstance(size, Dim)]
    return any(each.get((), 0) >= (_LARGE if max(map(len, each)) > 1 else _VAST) for each in terms)


def _is_pinned(plan: Graph, probe: Probe) -> bool:
    """Whether the moved size is a number in its own plan too, so that every value of it would need another."""
    if not probe.moved or probe.value <= _SMALL:
        return False
    own = (t.shape[axis] for t in plan.inputs.values() for axis, symbol in t.finds if symbol.name == probe.moved.name)
    return any(not isinstance(size, Dim) for size in own)
