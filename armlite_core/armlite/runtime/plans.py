"""The plans that a model keeps, and when it makes another.

The first input shapes get a plan of their own, as most programs use no others. The second get one that leaves open
every axis that the file does. A run that breaks a guard of that one gets another, made for sizes like its own.
A large model then lets go of the first, if that has served only one run.
Shapes that stay the same for many seconds earn a plan of their own after all.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from armlite._deadline import time_left
from armlite._limits import limits
from armlite._locks import fork_safe
from armlite.errors import ArmliteError, ArmliteWarning, LimitError, needs_memory, require
from armlite.execution.edges import CARRIED, Shapes
from armlite.graph import Graph
from armlite.native.mapping import trim_heap
from armlite.optimizer.passes import tidy
from armlite.planning.caches import with_room
from armlite.planning.compiler_lock import CompilerLock
from armlite.planning.plan import Plan
from armlite.planning.samples import has_open_inputs, is_fixed, likely_graph, shaped
from armlite.planning.specialising import obstacle_in
from armlite.planning.tracing import Axis, require_sound, traced
from armlite.runtime.executor import Executor, Observed
from armlite.runtime.pool import FramePool, trim
from armlite.runtime.state import StateStore

MAX_PLANS = 32
_MOST_TRACES_A_RUN = 3
_MOST_FAILURES = 2
_MOST_FAILED = 4
"""Of plans that have only served to find a run's error. They must not crowd out the others."""
SETTLING_SECONDS = 5.0
"""Runs in a row on the same shapes must take this long in all before those get a plan of their own."""
SETTLING_COMPILES = 10
"""And this many times as long as compiling took, since such a plan saves about a tenth."""
_MOST_SETTLED = 4
_LARGE_PLAN_BYTES = 4 << 20

Pool = FramePool[Plan]


class Compiler(NamedTuple):
    make_plan: Callable[[Graph], Plan]
    takes_open_sizes: bool
    lock: CompilerLock


class _Serves(NamedTuple):
    shapes: Shapes | None
    """`None` stands for any that its guards admit."""
    is_traced: bool
    limits: tuple[int, ...]
    """Those that its guards hold a run to."""
    problem: str | None = None
    """Why no plan for all shapes could be made instead. The shapes may be at fault, until a run has gone well."""
    has_run: bool = False
    has_room: bool = False


class CompilingExecutor(Executor[Plan]):
    """It makes plans of a tidied graph as they are needed."""

    graph: Graph

    def __init__(self, graph: Graph, compiler: Compiler, state: StateStore) -> None:
        super().__init__(graph, state)
        self.compiler, self.plans = compiler, Plans(graph, compiler, state)
        self.is_static = not has_open_inputs(graph)

    def candidates(self, shapes: Shapes) -> Generator[Pool, Observed, None]:
        return self.plans.candidates(shapes)

    def drop_spare_frames(self, kept: Pool) -> None:
        if self._latest and not self.plans.keeps(self._latest[0]):
            self._latest, self._idle = None, []
            trim_heap()
        self.plans.drop_spare_frames(kept)

    def note_run(self, pool: Pool, shapes: Shapes, seconds: float) -> None:
        if not self._latest or self._latest[0] is not pool.plan:
            self.plans.touch(pool)
        super().note_run(pool, shapes, seconds)
        self.plans.note_run(pool, shapes, seconds)
        if self.plans.runs == 1 and not self.is_static:  # the next must be counted too, so it takes no shortcut
            self._idle = []

    def current_plan(self, amend: Callable[[Shapes], Shapes] = tuple) -> Plan:
        """The plan of the latest run or, before any, one for the likeliest shapes that the graph can follow."""
        if self._latest:
            return self._latest[0]
        shapes = tuple(tensor.info.sizes for tensor in likely_graph(self.graph, amend).inputs.values())
        self.note_run(pool := next(self.plans.candidates(shapes, is_guess=True)), shapes, 0.0)
        return pool.plan


class Plans:
    def __init__(self, graph: Graph, compiler: Compiler, state: StateStore) -> None:
        self._graph, self._compiler, self._state = graph, compiler, state
        self._pools: dict[Pool, _Serves] = {}
        """The least recently used comes first."""
        self._groups: dict[Axis, Hashable] = {}
        """Open axes that have had equal sizes in every run so far, and look related, share a group."""
        self._first_shapes: Shapes | None = None
        self._will_vary = False
        self._failures = 0 if compiler.takes_open_sizes else _MOST_FAILURES
        self.obstacle = None if compiler.takes_open_sizes else "none of its backends is compiled for open sizes"
        """Why each input shape gets a plan of its own, if it has come to that."""
        self._compile_seconds, self._settled, self.runs = 0.0, 0, 0
        self._streak: tuple[Shapes | None, float] = None, 0.0
        self._cache_lock = fork_safe(threading.Lock())  # a thread with a plan need not wait while another compiles

    def candidates(self, shapes: Shapes, is_guess: bool = False) -> Generator[Pool, Observed, None]:
        """Plans to try in turn. After a misfit, send the sizes that it found in data. The last has no guards."""
        if self._has_settled_on(shapes):
            self._compiler.lock.holding(partial(self._settle, shapes))
        tried: list[Pool] = []
        observed: Observed = {}
        traces = _MOST_TRACES_A_RUN if self._compiler.takes_open_sizes else 0
        while True:
            pool, is_new = self._known(shapes, tried), False
            if pool is None:
                work = partial(self._known_or_new, shapes, tuple(tried), observed, traces > 0, is_guess)
                pool, is_new = self._compiler.lock.holding(work)
            tried.append(pool)
            found = yield pool
            require(pool.plan.graph.tracer, "a backend raised Misfit where no size is open; report this to its authors")
            if is_new:
                traces -= 1
                if found == observed:  # it does not fit the very sizes that it was made for
                    traces = 0
                    with self._cache_lock:
                        self._pools.pop(pool, None)
            observed = found or observed

    def compile_open(self, shapes: Shapes) -> None:
        """For a caller who knows that its shapes will vary: no plan is made for the first ones alone."""
        self._will_vary = True
        if self._compiler.takes_open_sizes:
            next(self.candidates(shapes, is_guess=True))

    def touch(self, pool: Pool) -> None:
        with self._cache_lock:
            if serves := self._pools.pop(pool, None):
                self._pools[pool] = serves._replace(problem=None, has_run=True)
                if serves.problem:
                    self.obstacle, self._failures = serves.problem, self._failures + 1

    def note_run(self, pool: Pool, shapes: Shapes, seconds: float) -> None:
        """Count a run that went well towards a plan for its shapes alone. The next run on them makes that."""
        serves, (latest, so_far) = self._pools.get(pool), self._streak
        is_general = serves is not None and serves.shapes is None and not serves.has_room  # which they would lose
        self.runs += 1
        self._streak = shapes, so_far + seconds if is_general and shapes == latest else 0.0

    def _has_settled_on(self, shapes: Shapes) -> bool:
        latest, seconds = self._streak
        is_due = seconds >= SETTLING_SECONDS and seconds >= SETTLING_COMPILES * self._compile_seconds
        return is_due and shapes == latest and self._settled < _MOST_SETTLED and time_left() is None

    def _settle(self, shapes: Shapes) -> None:
        if not self._has_settled_on(shapes):  # another thread was first
            return
        self._streak, self._settled = (None, 0.0), self._settled + 1
        with suppress(MemoryError):  # the plan for all shapes still serves
            if plan := self._traced_plan(shapes, {}, {})[0]:
                self._keep(plan, _Serves(shapes, True, _limits()))

    def keeps(self, plan: Plan) -> bool:
        with self._cache_lock:
            return any(pool.plan is plan for pool in self._pools)

    def drop_spare_frames(self, kept: Pool) -> None:
        with self._cache_lock:
            others = [pool for pool in self._pools if pool is not kept]
        trim(others)

    def _known(self, shapes: Shapes, tried: Sequence[Pool]) -> Pool | None:
        """Best is a traced plan for these very shapes, and then one for all shapes."""
        now, best, best_rank = _limits(), None, (3, False)
        with self._cache_lock:
            for pool, serves in reversed(self._pools.items()):
                if serves.shapes in (None, shapes) and pool not in tried:
                    is_current = serves.limits == now or not pool.plan.is_open
                    rank = (0 if serves.shapes else 1) if serves.is_traced else 2, not serves.has_room
                    if is_current and rank < best_rank:
                        best, best_rank = pool, rank
        return best

    def _known_or_new(
        self, shapes: Shapes, tried: Sequence[Pool], observed: Observed, may_trace: bool, is_guess: bool
    ) -> tuple[Pool, bool]:
        known = self._known(shapes, tried)
        return known or self._compile(shapes, observed, may_trace, is_guess), known is None

    @needs_memory("compile the model")
    def _compile(self, shapes: Shapes, observed: Observed, may_trace: bool, is_guess: bool) -> Pool:
        is_first = not self._pools and self.obstacle is None and has_open_inputs(self._graph)
        self._will_vary |= any(
            0 in shape and CARRIED + n in self._graph.outputs for n, shape in zip(self._graph.inputs, shapes)
        )
        varies = self._will_vary or self._first_shapes not in (None, shapes)
        is_another = varies and self._failures < _MOST_FAILURES
        groups = self._regrouped(shapes) if is_another else {}
        plan, problem, start = None, None, time.perf_counter()
        if may_trace and groups:
            plan, problem = self._traced_plan(shapes, groups, observed)
            if plan and (problem := obstacle_in(plan)):
                plan, self.obstacle, self._failures = None, problem, _MOST_FAILURES
            self.obstacle = None if plan else self.obstacle
        serves = _Serves(None if plan else shapes, True, _limits())
        if plan is None and may_trace and not is_fixed(self._graph):
            plan, _ = self._traced_plan(shapes, {}, observed)
        if plan is None:
            graph = shaped(self._graph, shapes)
            plan = self._compiler.make_plan(with_room(graph if graph is self._graph else tidy(graph)))
            serves = serves._replace(is_traced=False)
        if problem and not observed:  # else sizes from data may be at fault
            serves = serves._replace(problem=problem)
        elif is_first and (problem := obstacle_in(plan)):
            self.obstacle, self._failures = problem, _MOST_FAILURES
        if not is_guess and self._first_shapes is None:
            self._first_shapes = shapes
        self._compile_seconds = max(self._compile_seconds, time.perf_counter() - start)
        return self._keep(plan, serves)

    def _keep(self, plan: Plan, serves: _Serves) -> Pool:
        pool = FramePool(plan, self._state)
        with self._cache_lock:
            if serves.shapes is None and self.runs == 1:  # the first shape is not special, and its plan is not small
                for other in [each for each, its in self._pools.items() if its.shapes and _is_large(each.plan)]:
                    del self._pools[other]
                    other.idle.clear()
            self._pools[pool] = serves._replace(has_room=plan.graph.has_room)
            failed = [each for each, its in self._pools.items() if not (its.is_traced or its.has_run)]
            if len(failed) > _MOST_FAILED:
                del self._pools[failed[0]]
            if len(self._pools) > MAX_PLANS:
                del self._pools[next(iter(self._pools))]
        return pool

    def _traced_plan(
        self, shapes: Shapes, groups: Mapping[Axis, Hashable], observed: Observed
    ) -> tuple[Plan | None, str | None]:
        """A plan, or else why there is none. Nothing is lost by that but speed."""
        try:
            graph = with_room(tidy(traced(self._graph, shapes, groups, observed)))
            plan = self._compiler.make_plan(graph)
            require_sound(graph)
        except LimitError:
            return None, None
        except ArmliteError as problem:
            return None, str(problem)
        except MemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"compiling for open sizes failed ({cause}); please report this", ArmliteWarning, 2)
            return None, cause
        return plan, None

    def _regrouped(self, shapes: Shapes) -> dict[Axis, Hashable]:
        groups: dict[Axis, Hashable] = {}
        for index, (tensor, shape) in enumerate(zip(self._graph.inputs.values(), shapes)):
            first = (self._first_shapes or shapes)[index]
            for axis, size in enumerate(shape):
                if not tensor.info.ranked or tensor.shape[axis] is None:
                    name = tensor.axis_names[axis] if axis < len(tensor.axis_names) else None
                    start = (name or axis, first[axis] if len(first) == len(shape) else None)
                    groups[index, axis] = self._groups.get((index, axis), start), size
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups.values()))}
        self._groups = {axis: numbers[group] for axis, group in groups.items()}
        return self._groups


def _is_large(plan: Plan) -> bool:
    """Weights may be packed in one way for a size and in another for all, and would then be held twice."""
    weights = {tensor for layer in plan.graph.layers for tensor in layer.inputs if tensor.value is not None}
    return sum(tensor.info.nbytes for tensor in weights) > _LARGE_PLAN_BYTES


def _limits() -> tuple[int, ...]:
    return limits.tensor_bytes, limits.memory_bytes, limits.operations
