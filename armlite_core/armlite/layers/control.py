"""Layers that hold graphs of their own. What a body uses from outside is passed to it as an input."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Self

import numpy as np

from armlite._deadline import check_deadline
from armlite._limits import limits
from armlite._tally import counted_copy
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, LimitError, require
from armlite.frozen.fields import Size
from armlite.graph import Graph, Provisional
from armlite.layers.checks import product, require_alike
from armlite.sizes import RunSizes, Symbol, agree, hint, symbols_in
from armlite.tensor import Array, Tensor, TensorInfo

Runner = Callable[..., Arrays]

# Nested loops share one count, or each level would multiply the limit.
_turns: ContextVar[Iterator[int] | None] = ContextVar("turns", default=None)


class ControlFlow(Provisional):
    takes_unranked = True

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs that the layer holds, in the order of its fields."""
        return tuple(value for value in self.__dict__.values() if isinstance(value, Graph))

    @property
    def is_repeatable(self) -> bool:
        return all(layer.descriptor.is_repeatable for body in self.bodies for layer in body.layers)

    @property
    def symbols(self) -> set[Symbol]:
        found: set[Symbol] = set()
        for body in self.bodies:
            if body.tracer:
                edges = (*(tensor.shape for tensor in (*body.sources, *body.results)), *body.guards)
                found.update(symbols_in(edges), *(layer.symbols for layer in body.layers))
        return found

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Self:
        return self.replace(**{name: change(body) for name, body in self.__dict__.items() if isinstance(body, Graph)})

    def execute(self, runners: Sequence[Runner], arrays: Arrays) -> Arrays:
        """Run the layer, given a function from inputs to outputs for each of `bodies`."""
        raise NotImplementedError

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return self.execute([body.evaluate for body in self.bodies], arrays)


class Unsuited(Descriptor):
    """All that is left of a branch that does not suit the shapes at hand. It is an error only if it is taken."""

    arity = (0, 0)

    problem: str
    results: tuple[TensorInfo, ...]

    @property
    def is_repeatable(self) -> bool:
        return False  # or it would be folded

    @property
    def message(self) -> str:
        """The text of the error to raise."""
        return f"the branch that was taken does not suit the shapes of the inputs: {self.problem}"

    def infer(self, inputs: Infos) -> Infos:
        return self.results

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        raise ArmliteError(self.message)


class If(ControlFlow):
    """The first input is one bool. The others go to the branch that it picks."""

    arity = (1, None)

    then_body: Graph
    else_body: Graph

    @classmethod
    def from_branches(cls, make_then: Callable[[], Graph], make_else: Callable[[], Graph]) -> If:
        """Make both bodies. One may fail, as a branch that is never taken for these shapes need not suit them."""
        then_body, else_body = _attempt(make_then), _attempt(make_else)
        return cls(then_body=_or_unsuited(then_body, else_body), else_body=_or_unsuited(else_body, then_body))

    def infer(self, inputs: Infos) -> Infos:
        _require_flag(inputs[0])
        for body in self.bodies:
            _require_accepts(body, inputs[1:])
        a, b = (body.results for body in self.bodies)
        require(len(a) == len(b), f"the branches give {len(a)} and {len(b)} outputs")
        return list(map(_either, _seen_outside(self.then_body), _seen_outside(self.else_body)))

    def simplify(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor] | Descriptor:
        self.infer([tensor.info for tensor in inputs])
        flag, *operands = inputs
        if flag.value is not None:
            return graph.inline(self.then_body if flag.value.all() else self.else_body, operands)
        if (results := self._taken_branch(graph, flag, operands)) is not None:
            return results
        return self.from_branches(*(partial(_fit, operands, graph, body) for body in self.bodies))

    def _taken_branch(self, graph: Graph, flag: Tensor, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Where the caller picks the branch that a carried cache takes, each gets a plan, to grow it in place."""
        place = next((n for n, each in enumerate(operands) if each.is_carried), None)
        if place is None or not graph.tracer or flag not in graph.inputs.values() or not operands[place].info.is_open:
            return None
        is_read = any(self.then_body.sources[place] in layer.inputs for layer in self.then_body.layers)
        is_then = graph.tracer.decided(graph, flag, is_read == bool(hint(operands[place].info.size)))
        count = len(graph.layers)
        try:
            return graph.inline(self.then_body if is_then else self.else_body, operands)
        except LimitError:
            raise
        except ArmliteError:  # which is an error only in a run that does take it
            graph.truncate(count)
            return None

    def execute(self, runners: Sequence[Runner], arrays: Arrays) -> Arrays:
        require(arrays[0].size == 1, f"the condition must be one bool, not {arrays[0].size}")
        return runners[0 if arrays[0].all() else 1](*arrays[1:])


class While(ControlFlow):
    """Both graphs take all the inputs. `body` gives new values for the leading ones, which are also the outputs."""

    arity = (1, None)

    condition: Graph
    body: Graph
    stacked: Size = 0
    """How many further values the body gives. Those of all turns are stacked on a new first axis, as more outputs."""

    @property
    def carried(self) -> int:
        """How many of the inputs the body gives new values for."""
        return len(self.body.outputs) - self.stacked

    def infer(self, inputs: Infos) -> Infos:
        for body in self.bodies:
            _require_accepts(body, inputs)
        require(len(self.condition.outputs) == 1, "the condition must have one output")
        _require_flag(self.condition.results[0].info)
        require(self.carried >= 0, f"the body gives fewer than {self.stacked} values")
        results = _seen_outside(self.body)
        updates, items = results[: self.carried], results[self.carried :]
        require(len(updates) <= len(inputs), f"the body gives {len(updates)} values for {len(inputs)} inputs")
        for body in self.bodies:
            _require_accepts(body, [*updates, *inputs[len(updates) :]])
        stacks = [item.with_shape((None, *item.shape)) if item.ranked else item for item in items]
        return [*(_either(start, update) for start, update in zip(inputs, updates)), *stacks]

    def simplify(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor] | Descriptor:
        self.infer([tensor.info for tensor in inputs])
        count = self.carried
        carried = [tensor.info for tensor in inputs[:count]]
        # Assume that sizes hold from turn to turn, and give that up for each that proves otherwise.
        while True:
            known: list[TensorInfo | Tensor] = [*carried, *inputs[count:]]
            try:
                fitted = self.with_bodies(partial(_fit, known, graph))
            except ArmliteError:
                return self  # the body need not suit the starting values of a loop that never runs
            widened = list(map(_either, carried, _seen_outside(fitted.body)))
            if widened == carried:
                return fitted
            carried = widened

    def execute(self, runners: Sequence[Runner], arrays: Arrays) -> Arrays:
        condition, body = runners
        values, count = list(arrays), self.carried
        stacks = [_Stack(RunSizes.current().of(info)) for info in _seen_outside(self.body)[count:]]
        turns = _turns.get() or itertools.count(1)
        outer = _turns.set(turns)
        try:
            while condition(*values)[0].all():
                check_deadline()
                limits.check("loop_iterations", next(turns), "the loop")
                results = body(*values)
                values[:count] = results[:count]
                for stack, item in zip(stacks, results[count:]):
                    stack.push(item)
        finally:
            _turns.reset(outer)
        return [*values[:count], *(stack.whole() for stack in stacks)]


class _Stack:
    """What one output of a loop's body was in each turn."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self._items: list[Array] = []

    def push(self, item: Array) -> None:
        require(not self._items or item.shape == self._items[0].shape, "a stacked value changes shape between turns")
        limits.check("tensor_bytes", item.nbytes * (len(self._items) + 1), "a stacked output of the loop")
        self._items.append(counted_copy(item))

    def whole(self) -> Array:
        empty = (0, *(size or 0 for size in self._info.shape))
        return np.stack(self._items) if self._items else np.empty(empty, self._info.dtype)


def inner_graphs(graph: Graph) -> Iterator[Graph]:
    """The bodies of its layers, however deep."""
    for layer in graph.layers:
        for body in layer.descriptor.bodies if isinstance(layer.descriptor, ControlFlow) else ():
            yield body
            yield from inner_graphs(body)


def _fit(known: Sequence[TensorInfo | Tensor], outer: Graph, body: Graph) -> Graph:
    return body.specialise(dict(zip(body.inputs, known)), outer.folding, outer.tracer)


def _seen_outside(body: Graph) -> list[TensorInfo]:
    """The body's results, without the sizes that only the body knows."""
    own = body.finds if body.tracer else set()
    return [
        tensor.info.with_shape([size if own.isdisjoint(symbols_in(size)) else None for size in tensor.shape])
        if own and tensor.info.is_open
        else tensor.info
        for tensor in body.results
    ]


def _attempt(make: Callable[[], Graph]) -> Graph | ArmliteError:
    try:
        return make()
    except LimitError:
        raise
    except ArmliteError as problem:
        return problem


def _or_unsuited(body: Graph | ArmliteError, other: Graph | ArmliteError) -> Graph:
    if isinstance(body, Graph):
        return body
    if not isinstance(other, Graph):
        raise body
    graph = Graph()
    for name, tensor in other.inputs.items():
        graph.input(name, tensor.info)
    failure = Unsuited(problem=str(body), results=tuple(_seen_outside(other)))
    graph.tracer = other.tracer
    if any(tensor.info.is_open for tensor in other.sources):
        graph.guards.add(-1)  # it may suit other sizes, so a run that takes it needs another plan
    graph.outputs = dict(zip(other.outputs, graph.apply_all(failure, name="branch")))
    return graph


def _require_flag(info: TensorInfo) -> None:
    if info.dtype != bool or not ((count := product(info.shape)) is None or agree(count, 1)):
        raise ArmliteError(f"the condition must be one bool, not {info}")


def _require_accepts(body: Graph, inputs: Infos) -> None:
    require(not body.states, "a body cannot have state of its own; pass it in and out")
    require(len(body.inputs) == len(inputs), f"a body takes {len(body.inputs)} inputs, not {len(inputs)}")
    for tensor, given in zip(body.sources, inputs):
        require_alike(tensor.info, given)
        if given.ranked and not tensor.unfound.admits(given.shape):
            raise ArmliteError(f"a body takes {tensor.info}, not {given}")


def _either(a: TensorInfo, b: TensorInfo) -> TensorInfo:
    """What is known of a tensor that may be either."""
    require_alike(a, b)
    if a.rank != b.rank or not (a.ranked and b.ranked):
        return a.replace(ranked=False)
    return a.with_shape([one if one == other else None for one, other in zip(a.shape, b.shape)])
