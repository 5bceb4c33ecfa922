"""Building a graph from a subgraph of the file.

Variables become plain values: a builder tracks what each holds at every point, and hands them to the bodies of IF
and WHILE as further inputs and outputs. The outermost graph keeps them as its states.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import ArmliteError, printable, require
from armlite.graph import Graph
from armlite.importers.tflite.file import ABSENT, StoredOperator, Subgraph
from armlite.importers.tflite.flatbuffer import damaged
from armlite.importers.tflite.idioms import condensed
from armlite.importers.tflite.lowering import Node, conform
from armlite.importers.tflite.survey import STRUCTURAL, Survey, bodies
from armlite.importers.tflite.tensors import StoredTensor
from armlite.layers.deferred import lower_or_defer
from armlite.tensor import Tensor, TensorInfo


@dataclass(frozen=True)
class Variable:
    """A resource variable, or a tensor that is marked as variable."""

    name: str
    identity: Hashable
    is_tensor: bool = False
    """Operators update such a one in place, without ASSIGN_VARIABLE."""


Value = Tensor | Variable


class Builder:
    def __init__(self, subgraph: Subgraph, graph: Graph, survey: Survey, parent: Builder | None = None) -> None:
        self.subgraph, self.graph, self.survey, self.parent = subgraph, graph, survey, parent
        self.values: dict[int, Value] = {}
        self.initial: dict[Variable, Tensor] = {}
        """The constants that variables start from, mostly assigned by CALL_ONCE."""
        self.on_entry: dict[Variable, Tensor] = {}
        self.current: dict[Variable, Tensor] = {}
        self.trusts_shapes = False
        """Whether the inputs have the shapes that the file's other shapes follow from."""

    def build(self) -> list[Value]:
        """Add every operator, and return the outputs. The inputs must be in `values`."""
        for operator in condensed(self.subgraph):
            names = [self.subgraph.tensor(index).name for index in operator.outputs[:1]]
            name = self.graph.scope = names[0] if names else operator.kind.lower()
            try:
                structural = not operator.is_custom and operator.kind in STRUCTURAL
                self._define(operator, (_STRUCTURAL[operator.kind] if structural else Builder._lower)(self, operator))
            except ArmliteError as error:
                if str(error).startswith("layer "):
                    raise
                raise type(error)(f"layer {name!r} ({operator.kind}): {error}") from None
        self.graph.scope = None
        return [self.value(index) for index in self.subgraph.outputs]

    def value(self, index: int) -> Value:
        if index in self.values:
            return self.values[index]
        stored = self.subgraph.tensor(index)
        if stored.is_variable:
            return self.read(self._variable(stored), lambda: _saved_info(stored))
        if stored.contents is None:
            raise damaged(f"tensor {stored.name!r} is read before anything gives it a value")
        tensor = self.values[index] = self.graph.constant(stored.contents, stored.info.quantization, stored.name)
        tensor.index = None if self.parent else index
        return tensor

    def tensor(self, index: int) -> Tensor:
        return as_tensor(self.value(index))

    def read(self, variable: Variable, info: Callable[[], TensorInfo]) -> Tensor:
        """What the variable holds here. `info` describes one that nothing has assigned, which holds zeros."""
        if variable not in self.current:
            self.current[variable] = self.entry_value(variable, info)
        return self.current[variable]

    def entry_value(self, variable: Variable, info: Callable[[], TensorInfo]) -> Tensor:
        """What the variable holds when the graph starts."""
        if variable in self.on_entry:
            return self.on_entry[variable]
        if self.parent:
            outer = self.parent.read(variable, info)
            if outer.value is not None and not self.survey.assigns:
                return outer
            tensor = self.graph.input(f"variable {len(self.on_entry)}", _any_size(outer.info))
        elif variable in self.initial and not (self.survey.assigns or variable.is_tensor):
            return self.initial[variable]  # weights that only another signature changes
        else:
            start = self.initial.get(variable) or self._zeros(info(), variable.name)
            tensor = self.graph.state(variable.name, start.contents, start.info.quantization)
        self.on_entry[variable] = tensor
        return tensor

    def close_states(self) -> None:
        for variable, state in self.on_entry.items():
            self.graph.update(state, conform(self.graph, self.current.get(variable, state), state.info))

    def _zeros(self, info: TensorInfo, name: str) -> Tensor:
        require(info.is_static, f"variable {name!r} is read before it is assigned, and its shape is not known")
        limits.check("tensor_bytes", info.nbytes, f"variable {name!r}")
        return self.graph.constant(np.full(info.sizes, info.zero_point, info.dtype), info.quantization)

    def _variable(self, stored: StoredTensor) -> Variable:
        return Variable(stored.name, (self.subgraph.index, stored.index), is_tensor=True)

    def _define(self, operator: StoredOperator, results: Sequence[Value]) -> None:
        require(len(results) == len(operator.outputs), f"it gives {len(results)} outputs, not {len(operator.outputs)}")
        for index, result in zip(operator.outputs, results):
            stored = self.subgraph.tensor(index)
            if index in self.values:
                raise damaged(f"tensor {stored.name!r} is given a value twice")
            if stored.is_variable and isinstance(result, Tensor) and result.value is not None:
                # With float16 weights, an LSTM's first state is dequantised. That happens once, not in each run.
                self._root().initial[self._variable(stored)] = result
                continue
            self.values[index] = result
            if isinstance(result, Variable):
                continue
            # Converters declare an output that they know nothing of, such as a custom operator's, as a scalar.
            checked = self.trusts_shapes and stored.has_rank and result.info.rank == len(stored.shape)
            if checked and not stored.info.admits(result.shape):
                raise ArmliteError(f"it gives {result.info}, but the file declares {stored.info}")
            if result.index is None and (result.value is not None or self.graph.producer(result)):
                result.name = stored.name
                result.index = None if self.parent else index
                if None in stored.signature and min(stored.shape) >= 0:
                    result.stored_shape = stored.shape

    def _lower(self, operator: StoredOperator) -> Sequence[Value]:
        rule, tensor = self.survey.rule(operator), self.subgraph.tensor
        assert rule is not None
        inputs = [self.tensor(index) for index in operator.inputs if index != ABSENT]
        written = [operator.inputs[place] for place in rule.updates if place < len(operator.inputs)]
        outputs = [tensor(index) for index in operator.outputs + written]
        require(operator.outputs, "it has no outputs")
        node = Node(
            operator.kind,
            rule,
            operator.options(rule.options),
            tuple(index != ABSENT for index in operator.inputs),
            tuple(stored.info.replace(ranked=False) for stored in outputs),
            tuple(tensor(index).info.quantization for index in operator.intermediates),
            operator.custom_options,
        )
        results = lower_or_defer(self.graph, node, inputs, lambda: [self._expected(stored) for stored in outputs])
        count = len(operator.outputs)
        for stored, update in zip(outputs[count:], results[count:]):
            if stored.is_variable:
                self.current[self._variable(stored)] = update
        return results[:count]

    def _expected(self, stored: StoredTensor) -> TensorInfo:
        """What is certain of the output of an operator that has to wait."""
        if not stored.shape and not stored.has_rank:
            return stored.info.replace(ranked=False)
        return stored.info if self.trusts_shapes and None in stored.signature else _any_size(stored.info)

    def _handle(self, operator: StoredOperator) -> Sequence[Value]:
        options = operator.options("VarHandle")
        return [Variable(printable(options["shared_name"]), (options["container"], options["shared_name"]))]

    def _resource(self, operator: StoredOperator, inputs: int, outputs: int) -> Variable:
        fits = (len(operator.inputs), len(operator.outputs)) == (inputs, outputs)
        require(fits, f"it takes {inputs} inputs and gives {outputs} outputs")
        stored = self.subgraph.tensor(operator.inputs[0])
        if stored.index not in self.values and stored.type == "int32" and stored.contents is not None:
            return Variable(stored.name, stored.contents.tobytes())  # early converters numbered the variables
        variable = self.value(stored.index)
        if not isinstance(variable, Variable):
            raise ArmliteError("its first input must come from VAR_HANDLE")
        return variable

    def _read(self, operator: StoredOperator) -> Sequence[Value]:
        variable = self._resource(operator, 1, 1)
        output = self.subgraph.tensor(operator.outputs[0])
        return [conform(self.graph, self.read(variable, lambda: _saved_info(output)), output.info)]

    def _assign(self, operator: StoredOperator) -> Sequence[Value]:
        variable = self._resource(operator, 2, 0)
        self.current[variable] = self.tensor(operator.inputs[1])
        return []

    def _call_once(self, operator: StoredOperator) -> Sequence[Value]:
        """Initialisation takes no inputs, so it is computed now."""
        subgraph = self.subgraph.file.subgraph(bodies(operator)[0])
        initialiser = Builder(subgraph, Graph(folding="all"), self.survey)
        initialiser.build()
        require(not initialiser.on_entry, "the initialisation reads a variable that it has not assigned")
        self._root().initial |= initialiser.current
        return []

    def _root(self) -> Builder:
        return self.parent._root() if self.parent else self

    def _if(self, operator: StoredOperator) -> Sequence[Value]:
        require(operator.inputs, "it has no condition")
        flag = self.tensor(operator.inputs[0])
        operands = [self.value(index) for index in operator.inputs[1:]]
        branches, results = zip(*(self._body(index, operands) for index in bodies(operator)))
        variables = self._share_variables(branches)
        for branch, outputs in zip(branches, results):
            require(len(outputs) == len(operator.outputs), f"a branch gives {len(outputs)} outputs")
            declared = [self.subgraph.tensor(index).info for index in operator.outputs]
            for output, info in zip(outputs, declared):
                branch._give(as_tensor(output), info)
            for variable in variables:
                branch._give(branch.current[variable], self.current[variable].info)
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        descriptor = layers.If(then_body=branches[0].graph, else_body=branches[1].graph)
        given = self.graph.apply_all(descriptor, flag, *tensors, *(self.current[variable] for variable in variables))
        self.current.update(zip(variables, given[len(operator.outputs) :]))
        return given[: len(operator.outputs)]

    def _while(self, operator: StoredOperator) -> Sequence[Value]:
        values = [self.value(index) for index in operator.inputs]
        (condition, flags), (body, updates) = (self._body(index, values) for index in bodies(operator))
        require(len(flags) == 1 and len(updates) == len(values), "its subgraphs give the wrong number of outputs")
        unchanged = all(condition.on_entry.get(variable, now) is now for variable, now in condition.current.items())
        require(unchanged, "a condition that assigns to a variable is not supported")
        variables = self._share_variables([condition, body])
        places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        same_handles = all(value == update for value, update in zip(values, updates) if isinstance(value, Variable))
        require(same_handles, "a loop that swaps its variables is not supported")
        starts = [*(as_tensor(values[place]) for place in places), *(self.current[v] for v in variables)]
        ends = [*(as_tensor(updates[place]) for place in places), *(body.current[v] for v in variables)]
        # What the body passes on untouched goes last, where a constant stays one.
        is_fixed = [end is source for end, source in zip(ends, body.graph.sources)]
        order = sorted(range(len(starts)), key=is_fixed.__getitem__)
        for inner in (condition.graph, body.graph):
            ports = list(inner.inputs.items())
            inner.inputs = dict(ports[place] for place in order)
        condition.graph.output(as_tensor(flags[0]))
        for place in order[: is_fixed.count(False)]:
            body._give(ends[place], starts[place].info)
        descriptor = layers.While(condition=condition.graph, body=body.graph)
        for place, final in zip(order, self.graph.apply_all(descriptor, *(starts[place] for place in order))):
            starts[place] = final
        self.current.update(zip(variables, starts[len(places) :]))
        finals = dict(zip(places, starts))
        return [finals.get(place, value) for place, value in enumerate(values)]

    def _body(self, index: int, operands: Sequence[Value]) -> tuple[Builder, list[Value]]:
        """Build a body for operands of any size. The layer that holds it fits it to the actual ones."""
        body = Builder(self.subgraph.file.subgraph(index), Graph(self.graph.folding), self.survey, self)
        count = len(body.subgraph.inputs)
        require(count == len(operands), f"subgraph {index} takes {count} inputs, not {len(operands)}")
        for place, (inner, operand) in enumerate(zip(body.subgraph.inputs, operands)):
            if isinstance(operand, Tensor):
                stored = body.subgraph.tensor(inner)
                port = body.graph.input(f"input {place}", _any_size(operand.info))
                port.name = stored.name
                operand = conform(body.graph, port, stored.info)
            body.values[inner] = operand
        return body, body.build()

    def _share_variables(self, bodies: Sequence[Builder]) -> list[Variable]:
        """Give each body an input for every variable that any of them uses, in one order."""
        used = {variable: now for body in bodies for variable, now in body.current.items()}
        for body in bodies:
            for variable, now in used.items():
                start = body.entry_value(variable, now.info.replace)
                body.current.setdefault(variable, start)
        variables = [variable for variable in used if variable in bodies[0].on_entry]
        for body in bodies:
            ports = {name: port for name, port in body.graph.inputs.items() if name.startswith("input")}
            body.graph.inputs = ports | {f"variable {place}": body.on_entry[v] for place, v in enumerate(variables)}
        return variables

    def _give(self, tensor: Tensor, declared: TensorInfo) -> None:
        self.graph.output(conform(self.graph, tensor, declared), f"output {len(self.graph.outputs)}")


_STRUCTURAL: dict[str, Callable[[Builder, StoredOperator], Sequence[Value]]] = {
    "IF": Builder._if,
    "WHILE": Builder._while,
    "CALL_ONCE": Builder._call_once,
    "VAR_HANDLE": Builder._handle,
    "READ_VARIABLE": Builder._read,
    "ASSIGN_VARIABLE": Builder._assign,
}


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Variable):
        raise ArmliteError(f"the handle of variable {value.name!r} is used where a tensor is needed")
    return value


def _saved_info(stored: StoredTensor) -> TensorInfo:
    return stored.info.with_shape([None if size < 0 else size for size in stored.shape])


def _any_size(info: TensorInfo) -> TensorInfo:
    return info.with_shape((None,) * info.rank) if info.ranked else info
