"""Variables as plain values.

Each graph tracks what they hold at every point, and hands them to the bodies of IF and WHILE as further inputs and
outputs. The outermost graph keeps them as its states.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from msgspec import Struct

from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.graph import Graph
from armlite.importers.tflite.lowering import conform
from armlite.tensor import Tensor, TensorInfo


class Variable(Struct, frozen=True):
    name: str
    identity: Hashable
    is_resource: bool = True
    """Otherwise it is a variable tensor or a random generator, which its operator updates without ASSIGN_VARIABLE."""


Value = Tensor | Variable


class Variables:
    """What the variables hold in one graph. `assigns` says whether a run writes to any resource variable."""

    def __init__(self, graph: Graph, assigns: bool, outer: Variables | None = None) -> None:
        self._graph, self._assigns, self._outer = graph, assigns, outer
        self.initial: dict[Variable, Tensor] = outer.initial if outer else {}
        """The constants that variables start from, mostly assigned by CALL_ONCE."""
        self.on_entry: dict[Variable, Tensor] = {}
        self.current: dict[Variable, Tensor] = {}

    def read(self, variable: Variable, info: Callable[[], TensorInfo]) -> Tensor:
        """What the variable holds here. `info` describes one that nothing has assigned, which holds zeros."""
        if variable not in self.current:
            self.current[variable] = self._entry_value(variable, info)
        return self.current[variable]

    def close_states(self) -> None:
        for variable, state in self.on_entry.items():
            self._graph.update(state, conform(self._graph, self.current.get(variable, state), state.info))

    @staticmethod
    def share(bodies: Sequence[Variables]) -> list[Variable]:
        """Give each body an input for every variable that any of them uses, in one order."""
        used = {variable: now for body in bodies for variable, now in body.current.items()}
        for body in bodies:
            for variable, now in used.items():
                start = body._entry_value(variable, now.info.replace)
                body.current.setdefault(variable, start)
        variables = [variable for variable in used if variable in bodies[0].on_entry]
        for body in bodies:
            ports = {name: port for name, port in body._graph.inputs.items() if name.startswith("input")}
            body._graph.inputs = ports | {f"variable {place}": body.on_entry[v] for place, v in enumerate(variables)}
        return variables

    def _entry_value(self, variable: Variable, info: Callable[[], TensorInfo]) -> Tensor:
        """What the variable holds when the graph starts."""
        if variable in self.on_entry:
            return self.on_entry[variable]
        is_fixed = variable.is_resource and not self._assigns
        if self._outer:
            outer = self._outer.read(variable, info)
            if outer.value is not None and is_fixed:
                return outer
            tensor = self._graph.input(f"variable {len(self.on_entry)}", any_size(outer.info))
        elif variable in self.initial and (is_fixed or self._graph.folding == "all"):
            return self.initial[variable]  # weights that only another signature changes, or a graph that runs once
        else:
            start = self.initial.get(variable) or self._zeros(info(), variable.name)
            tensor = self._graph.state(variable.name, start.contents, start.info.quantization)
        self.on_entry[variable] = tensor
        return tensor

    def _zeros(self, info: TensorInfo, name: str) -> Tensor:
        require(info.is_static, f"variable {name!r} is read before it is assigned, and its shape is not known")
        limits.check("tensor_bytes", info.nbytes, f"variable {name!r}")
        return self._graph.constant(np.full(info.sizes, info.zero_point, info.dtype), info.quantization)


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Variable):
        raise ArmliteError(f"the handle of variable {value.name!r} is used where a tensor is needed")
    return value


def any_size(info: TensorInfo) -> TensorInfo:
    return info.with_shape((None,) * info.rank) if info.ranked else info
