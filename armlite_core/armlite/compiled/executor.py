"""Running on the plans that a file holds, where no other can be made."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

from armlite._limits import limits
from armlite.errors import ArmliteError, LimitError
from armlite.execution.edges import CARRIED, Edges, Shapes
from armlite.execution.routine import Routine, Step
from armlite.execution.starts import Axes, Named, Sizes, Starts
from armlite.runtime.executor import Executor, Observed
from armlite.runtime.pool import FramePool, trim
from armlite.runtime.state import StateStore
from armlite.sizes import Dim, Misfit, Symbol, evaluate, symbols_in
from armlite.tensor import Shape

Pool = FramePool[Routine[Step]]
Rule = int | Sequence[str | int]
"""The size that an axis starts with, or the input and the axis that it takes it from."""

_MOST_SHOWN = 6


class StoredExecutor(Executor[Routine[Step]]):
    def __init__(self, graph: Edges, routines: Sequence[Routine[Step]]) -> None:
        super().__init__(graph, StateStore(graph.states))
        min(routines, key=lambda routine: routine.frame_bytes).check_limits()
        self._memory_bytes = limits.memory_bytes
        """A plan that needs more is passed over, unless the limit has been raised since."""
        self._pools = [FramePool(routine, self.state) for routine in routines]
        self._general: list[Pool] = []
        self._by_shapes: dict[tuple[Shape, ...], list[Pool]] = {}
        for pool in self._pools:
            tensors = pool.plan.graph.inputs.values()
            is_general, shapes = any(tensor.finds for tensor in tensors), tuple(tensor.shape for tensor in tensors)
            (self._general if is_general else self._by_shapes.setdefault(shapes, [])).append(pool)
        self._orders = [self._general, self._general]
        """The one that served last comes first, as a misfit may show only at the end of a run. Runs with an empty input
        have an order of their own, so that a decoder's first run does not choose the plan for the rest."""

    def candidates(self, shapes: Shapes) -> Generator[Pool, Observed, None]:
        observed: Observed = {}
        too_large = None
        for pool in (*self._by_shapes.get(shapes, ()), *self._orders[_has_empty(shapes)]):
            if pool.plan.frame_bytes <= max(self._memory_bytes, limits.memory_bytes):
                observed = (yield pool) or observed
            else:
                too_large = too_large or pool.plan
        if too_large:
            too_large.check_limits()
        raise self._refusal(shapes, observed)

    def note_run(self, pool: Pool, shapes: Shapes, seconds: float) -> None:
        super().note_run(pool, shapes, seconds)
        if len(self._general) > 1 and pool in (order := self._orders[kind := _has_empty(shapes)])[1:]:
            self._orders[kind] = sorted(order, key=lambda each: (not each.plan.graph.has_room, each is not pool))

    def drop_spare_frames(self, kept: Pool) -> None:
        trim([pool for pool in reversed(self._pools) if pool is not kept])

    def _refusal(self, shapes: Shapes, observed: Observed) -> ArmliteError:
        given = ", ".join(f"{name!r} of shape {shape}" for name, shape in [*zip(self.inputs, shapes)][:_MOST_SHOWN])
        given += f" and {len(shapes) - _MOST_SHOWN} more" * (len(shapes) > _MOST_SHOWN)
        problem = f"the compiled model cannot take {given or 'this run'}"
        remedy = "if the original model takes them, name these sizes in shapes= (--shape) when you compile it"
        if not (pools := self._general or self._by_shapes.get(shapes)):
            return ArmliteError(f"{problem}, only {' or '.join(map(_listed, self._by_shapes))}; {remedy}")
        if broken := broken_condition(min(pools, key=self._pools.index).plan.graph, shapes, observed):
            remedy = (
                "that comes from data, so if the original model takes it, use optimize"
                if observed and any(name in broken for name in observed)
                else remedy
            )
            return ArmliteError(f"{problem}: it needs {broken:.300}; {remedy}")
        return LimitError(
            f"{problem}: the sizes do not suit a branch or a loop, or need over the {limits.memory_bytes:,} bytes "
            f"of armlite.limits.memory_bytes; {remedy}"
        )


class StoredStarts(Starts):
    def __init__(self, graph: Edges, rules: Mapping[str, Mapping[int, Rule]]) -> None:
        super().__init__(graph)
        self._rules = rules

    def completed(self, graph: Edges, known: Named, axes: Axes, settled: Sizes) -> Sizes:
        sizes = dict(settled)
        for name, labels in axes.items():
            for axis, label in labels.items():
                match self._rules.get(name, {}).get(axis):
                    case int(size):
                        sizes.setdefault(label, size)
                    case [str(source), int(its_axis)]:
                        sizes.setdefault(label, known[source][its_axis])
                    case _ if label not in sizes:
                        fed = ", ".join(repr(name) for name in axes if CARRIED + name in graph.outputs)
                        raise ArmliteError(
                            f"no starting shapes suit the carried inputs; pass {fed:.200} to the first run"
                        )
        return sizes


def broken_condition(graph: Edges, shapes: Shapes, observed: Observed) -> str | None:
    """The first thing that a traced graph asks of its sizes, and that does not hold for these."""
    try:
        values = graph.sizes_for(shapes).values
    except Misfit:
        return f"shapes of the form {_listed([tensor.shape for tensor in graph.inputs.values()])}"
    values |= {tensor.spare: 0 for tensor in graph.inputs.values() if tensor.spare}
    for size in graph.guards:
        symbols = sorted(symbols_in(size))
        known: dict[Symbol, int] = {s: observed[s.name] for s in symbols if s.name in observed} | values
        if known.keys() >= set(symbols) and evaluate(size, known.__getitem__) < 0:
            where = ", ".join(f"{symbol.name} is {known[symbol]}" for symbol in symbols)
            return f"{_inequality(size)}, but {where}"
    return None


def _has_empty(shapes: Shapes) -> bool:
    return not all(map(all, shapes))


def _inequality(size: int) -> str:
    """`size >= 0`, with no minus signs."""
    terms = size.terms if isinstance(size, Dim) else {(): size}
    sides = (Dim({atoms: sign * n for atoms, n in terms.items() if sign * n > 0}) for sign in (1, -1))
    return " >= ".join(map(str, sides))


def _listed(shapes: Sequence[Sequence[int | None]]) -> str:
    return ", ".join(f"({', '.join(map(str, shape))})" for shape in shapes[:_MOST_SHOWN])
