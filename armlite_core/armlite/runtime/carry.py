"""Outputs that feed the next run.

One whose input has a fixed shape becomes a state of the graph. Any other stays an input and an output, and its array
is handed from run to run. A cache among those may be the `Front` of a buffer that it grows in: see `rooms`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from armlite._limits import limits
from armlite.errors import ArmliteError, LimitError, TimedOut, did_you_mean, require
from armlite.execution.edges import CARRIED, Edges, Shapes, State
from armlite.execution.starts import Starts
from armlite.runtime.executor import Executor
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.rooms import Front, as_array, cut
from armlite.tensor import Array, TensorInfo

CANNOT_REWIND = (
    "only a model whose state is all caches, which have grown in every run, can be rewound; "
    "call reset_state(), and run the tokens again"
)
_SHAPE = attrgetter("shape")


class Carry:
    """The caller must see to it that only one thread at a time runs it or resets it."""

    def __init__(self, infos: Mapping[str, TensorInfo], graph: Edges, starts: Starts) -> None:
        """`infos` has the inputs that are fed, and `graph` has been through `apply_carry`."""
        self.infos = infos
        self._open = {name: info for name, info in self.infos.items() if not info.is_static}
        self._keys = [CARRIED + name for name in self._open]
        firsts: dict[TensorInfo, str] = {}
        self._alike = [firsts.setdefault(info, name) for name, info in self._open.items()]
        """For each open one, the first that is declared as it is."""
        fixed = [name for name in self.infos if name not in self._open]
        self._places = {name: place for place, name in enumerate(fixed, len(graph.states) - len(fixed))}
        self._starts = starts
        self.held: list[Any] | None = None
        """What the open ones were left at by the latest run: arrays and fronts."""
        self.has_grown = True
        """Whether each run has made each of them longer, so that none can have dropped or overwritten tokens."""

    def takes_part(self, inputs: Sequence[Any]) -> bool:
        """Whether a run needs more than the graph's own state does."""
        return bool(self._open) or bool(self._seeded(inputs))

    def run(self, executor: Executor[Any], inputs: Sequence[Any], out: Any, floats: bool) -> dict[str, Array]:
        arrays, seeds = self.completed(executor, inputs, floats, in_place=True)
        state = executor.state.changed()
        saved = [buffer.copy() for buffer in state]
        try:
            for name, place in self._places.items():
                if name in seeds:
                    state[place][...] = seeds[name]
            results = executor.run_arrays(arrays, out, floats)
            following: list[Any] = list(map(results.pop, self._keys))
            shapes = set(zip(self._alike, map(_SHAPE, following), map(_SHAPE, arrays[-len(following) :])))
            for name, shape, _ in shapes:
                if not (info := self._open[name]).admits(shape):
                    raise ArmliteError(f"input {name!r}, or one like it, wants {info} but is carried {list(shape)}")
            is_cut = executor.has_cut_caches or any(each.has_dropped for each in following if type(each) is Front)
            self.has_grown &= not is_cut and all(_is_longer(present, past) for _, present, past in shapes)
            self.held = following
        except BaseException as error:
            for buffer, value in zip(executor.state.changed(), saved):
                buffer[...] = value
            if self.held and isinstance(error, ArmliteError) and not isinstance(error, TimedOut | LimitError):
                self._starts.require_same_batch(executor.graph, arrays, seeds)
            raise
        return results

    def reset(self) -> None:
        self.held, self.has_grown = None, True

    def rewind(self, length: int) -> None:
        require(self._open and self.has_grown, CANNOT_REWIND)
        held = min((cache.shape[-2] for cache in self.held or ()), default=0)
        fits = isinstance(length, int | np.integer) and 0 <= length <= held
        require(fits, f"length must be a whole number up to the {held} tokens that are carried, not {length!r:.40}")
        self.held = self.held and [cut(cache, length) for cache in self.held]

    def arrays(self) -> list[Array] | None:
        """What is held, as arrays on the host."""
        return self.held and list(map(as_array, self._open, self.held))

    def completed(
        self, executor: Executor[Any], inputs: Sequence[Any], floats: bool = False, in_place: bool = False
    ) -> tuple[list[Array], dict[str, Array]]:
        """An array for each input of the executor, and those that the caller has given for carried ones.

        With `in_place` there may be fronts among them, which only a holder of the model's lock may append to.
        """
        seeds: dict[str, Array] = {}
        if names := self._seeded(inputs):
            given = checked_inputs([{n: inputs[0][n] for n in names}], {n: self.infos[n] for n in names}, floats)
            seeds = dict(zip(names, given))
            inputs = [{name: value for name, value in inputs[0].items() if name not in seeds}]
        arrays = checked_inputs(inputs, executor.callers_inputs, floats)
        if (held := self.held) is not None:
            if not in_place or (seeds and any(n in seeds and isinstance(c, Front) for n, c in zip(self._open, held))):
                held = self.arrays() or []
            return arrays + (list(map(seeds.get, self._open, held)) if seeds else held), seeds
        known = dict(zip(executor.callers_inputs, arrays)) | {n: seeds[n] for n in seeds if n in self._open}
        shapes = self._starts.shapes(executor.graph, {n: a.shape for n, a in known.items()})
        for name, info in self._open.items():
            arrays.append(seeds[name] if name in seeds else _zeros(name, info.with_shape(shapes[name])))
        return arrays, seeds

    def started(self, executor: Executor[Any], shapes: Shapes) -> Shapes:
        """Guessed input shapes, with the carried ones as a first run would have them."""
        known = dict(zip(executor.callers_inputs, shapes))
        return (*known.values(), *self._starts.shapes(executor.graph, known).values())

    def _seeded(self, inputs: Sequence[Any]) -> list[str]:
        if len(inputs) != 1 or type(inputs[0]) is np.ndarray or not isinstance(inputs[0], Mapping):
            return []
        return [name for name in inputs[0] if name in self.infos]


def apply_carry(graph: Edges, pairs: Mapping[str, str]) -> dict[str, TensorInfo]:
    """Change a graph into the one to run, and give the inputs that are fed. The open ones come after the others."""
    _require_suited(graph, pairs)
    infos = {name: graph.inputs[name].info for name in pairs.values()}
    for output, name in pairs.items():
        tensor, update = graph.inputs.pop(name), graph.outputs.pop(output)
        if tensor.info.is_static:
            graph.states.append(State(tensor, _zeros(name, tensor.info), update))
        else:
            graph.inputs[name], graph.outputs[CARRIED + name] = tensor, update
    return infos


def _is_longer(present: Sequence[int], past: Sequence[int]) -> bool:
    return len(past) == len(present) > 1 and present[-2] > past[-2]


def _zeros(name: str, info: TensorInfo) -> Array:
    limits.check("tensor_bytes", info.extent, f"tensor {name!r}, {info},")
    return np.broadcast_to(np.array(info.zero_point, info.dtype), info.sizes)


def _require_suited(network: Edges, pairs: Mapping[str, str]) -> None:
    fed: dict[str, str] = {}
    for output, name in pairs.items():
        if output in network.inputs and name in network.outputs and output not in network.outputs:
            raise ArmliteError(f"carry goes from an output to an input; write {{{name!r}: {output!r}}}")
        for port, ports, kind in ((output, network.outputs, "output"), (name, network.inputs, "input")):
            if port not in ports:
                known = f"{', '.join(map(repr, ports)):.200}" or "none"
                raise ArmliteError(f"carry names no {kind}: {port!r}{did_you_mean(port, ports)}; there are {known}")
        require(fed.setdefault(name, output) == output, f"both {fed[name]!r} and {output!r} are carried to {name!r}")
        given, wanted = network.outputs[output].info, network.inputs[name].info
        same = (given.dtype, given.quantization) == (wanted.dtype, wanted.quantization)
        if not same or (given.ranked and not wanted.admits(given.shape)):
            raise ArmliteError(f"output {output!r} is {given}, so it cannot be carried to {name!r}, which is {wanted}")
