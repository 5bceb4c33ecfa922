"""Building a graph from a subgraph of the file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from armlite import layers
from armlite.errors import ArmliteError, printable, require
from armlite.graph import Graph
from armlite.importers.tflite.file import ABSENT, StoredOperator, Subgraph
from armlite.importers.tflite.flatbuffer import damaged
from armlite.importers.tflite.idioms import condensed
from armlite.importers.tflite.lowering import Node, conform
from armlite.importers.tflite.survey import STRUCTURAL, Survey, bodies, combination
from armlite.importers.tflite.tensors import StoredTensor
from armlite.importers.tflite.variables import Value, Variable, Variables, any_size, as_tensor
from armlite.layers.deferred import lower_or_defer
from armlite.tensor import Tensor, TensorInfo

Branch = Callable[["Builder", list[Value]], Sequence[Value]]
"""Fills a body, given its builder and its inputs."""


class Builder:
    def __init__(self, subgraph: Subgraph, graph: Graph, survey: Survey, variables: Variables | None = None) -> None:
        self.subgraph, self.graph, self.survey = subgraph, graph, survey
        self.variables = variables or Variables(graph, survey.assigns)
        self.values: dict[int, Value] = {}
        self._is_outermost = variables is None
        self._prefix = f"{graph.scope}/" if graph.scope else ""
        """Tells apart the copies of a subgraph that is written out more than once."""
        self.trusts_shapes = False
        """Whether the inputs have the shapes that the file's other shapes follow from."""

    def build(self) -> list[Value]:
        """Add every operator, and return the outputs. The inputs must be in `values`."""
        for operator in condensed(self.subgraph):
            names = [self.subgraph.tensor(index).name for index in operator.outputs[:1]]
            name = self.graph.scope = self._prefix + (names[0] if names else operator.kind.lower())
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
            return self.variables.read(self._variable(stored), lambda: _saved_info(stored))
        if packed := stored.packed(self.graph):
            return packed  # not remembered, as an operator that has to wait takes its layers back
        if stored.contents is None:
            raise damaged(f"tensor {stored.name!r} is read before anything gives it a value")
        tensor = self.values[index] = self.graph.constant(stored.contents, stored.info.quantization, stored.name)
        tensor.index = index if self._is_outermost else None
        return tensor

    def tensor(self, index: int) -> Tensor:
        return as_tensor(self.value(index))

    def _variable(self, stored: StoredTensor) -> Variable:
        return Variable(stored.name, (self.subgraph.index, stored.index), is_resource=False)

    def _define(self, operator: StoredOperator, results: Sequence[Value]) -> None:
        require(len(results) == len(operator.outputs), f"it gives {len(results)} outputs, not {len(operator.outputs)}")
        for index, result in zip(operator.outputs, results):
            stored = self.subgraph.tensor(index)
            if index in self.values:
                raise damaged(f"tensor {stored.name!r} is given a value twice")
            if stored.is_variable and isinstance(result, Tensor) and result.value is not None:
                # With float16 weights, an LSTM's first state is dequantised. That happens once, not in each run.
                self.variables.initial[self._variable(stored)] = result
                continue
            self.values[index] = result
            if isinstance(result, Variable):
                continue
            # Converters declare an output that they know nothing of, such as a custom operator's, as a scalar.
            checked = self.trusts_shapes and stored.has_rank and result.info.rank == len(stored.shape)
            if checked and not stored.info.admits(result.shape):
                raise ArmliteError(f"it gives {result.info}, but the file declares {stored.info}")
            if result.index is None and (result.value is not None or self.graph.producer(result)):
                result.name = self._prefix + stored.name
                result.index = index if self._is_outermost else None
                if None in stored.signature and min(stored.shape) >= 0:
                    result.stored_shape = stored.shape

    def _lower(self, operator: StoredOperator) -> Sequence[Value]:
        rule, tensor = self.survey.rule(operator), self.subgraph.tensor
        assert rule is not None
        inputs = [self.tensor(index) for index in operator.inputs if index != ABSENT]
        written = [operator.inputs[place] for place in rule.updates if place < len(operator.inputs)]
        outputs = [tensor(index) for index in operator.outputs + written]
        require(operator.outputs, "it has no outputs")
        options = operator.options(rule.options)
        if rule.region:
            options = options | {"combination": combination(self.subgraph.file.subgraph(options[rule.region]))}
        if "asymmetric_quantize_inputs" in options and any(
            tensor(i).has_block_size for i in operator.inputs[1:2] if i != ABSENT
        ):
            options = options | {"asymmetric_quantize_inputs": True}  # LiteRT's kernel for these knows no other way
        present = [index != ABSENT for index in operator.inputs]
        declared = [stored.info.replace(ranked=False) for stored in outputs]
        updated = [
            self._variable(stored) if stored.is_variable else None for stored in outputs[len(operator.outputs) :]
        ]
        if (start := rule.state and rule.state(options)) is not None:
            own = self._variable(outputs[0])
            constant = self.variables.initial.setdefault(own, self.graph.constant(start))
            inputs.append(self.variables.read(own, constant.info.replace))
            present.append(True)
            declared.append(constant.info)
            updated.append(own)
        node = Node(
            operator.kind,
            rule,
            options,
            tuple(present),
            tuple(declared),
            tuple(tensor(index).info.quantization for index in operator.intermediates),
            operator.custom_options,
            tuple(tensor(index).known_shape for index in operator.inputs if index != ABSENT),
            tuple(stored.known_shape for stored in outputs),
        )
        results = lower_or_defer(
            self.graph, node, inputs, lambda: [*map(self._expected, outputs), *declared[len(outputs) :]]
        )
        count = len(operator.outputs)
        self.variables.current.update((variable, new) for variable, new in zip(updated, results[count:]) if variable)
        return results[:count]

    def _expected(self, stored: StoredTensor) -> TensorInfo:
        """What is certain of the output of an operator that has to wait."""
        if stored.known_shape is None:
            return stored.info.replace(ranked=False)
        return stored.info if self.trusts_shapes and None in stored.signature else any_size(stored.info)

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
        return [conform(self.graph, self.variables.read(variable, lambda: _saved_info(output)), output.info)]

    def _assign(self, operator: StoredOperator) -> Sequence[Value]:
        variable = self._resource(operator, 2, 0)
        self.variables.current[variable] = self.tensor(operator.inputs[1])
        return []

    def _call_once(self, operator: StoredOperator) -> Sequence[Value]:
        """Initialisation takes no inputs, so it is computed now."""
        subgraph = self.subgraph.file.subgraph(bodies(operator)[0])
        initialiser = Builder(subgraph, Graph(folding="all"), self.survey)
        initialiser.build()
        require(not initialiser.variables.on_entry, "the initialisation reads a variable that it has not assigned")
        self.variables.initial |= initialiser.variables.current
        return []

    def _composite(self, operator: StoredOperator) -> Sequence[Value]:
        """Whatever its name and attributes, it means what its decomposition computes."""
        results = self._inline(bodies(operator)[0], [self.value(index) for index in operator.inputs])
        require(len(results) == len(operator.outputs), f"its decomposition gives {len(results)} outputs")
        return [self._as_declared(result, index) for result, index in zip(results, operator.outputs)]

    def _inline(self, index: int, operands: Sequence[Value]) -> list[Value]:
        """Write out a subgraph in this graph."""
        scope = self.graph.scope
        inner = Builder(self.subgraph.file.subgraph(index), self.graph, self.survey, self.variables)
        count = len(inner.subgraph.inputs)
        require(count == len(operands), f"subgraph {index} takes {count} inputs, not {len(operands)}")
        for port, operand in zip(inner.subgraph.inputs, operands):
            if isinstance(operand, Tensor) and not scope:  # the input of a body
                operand.name = inner.subgraph.tensor(port).name
            inner.values[port] = inner._as_declared(operand, port)
        results = inner.build()
        self.graph.scope = scope
        return results

    def _as_declared(self, value: Value, index: int) -> Value:
        return conform(self.graph, value, self.subgraph.tensor(index).info) if isinstance(value, Tensor) else value

    def _if(self, operator: StoredOperator) -> Sequence[Value]:
        require(operator.inputs, "it has no condition")
        flag, *operands = map(self.value, operator.inputs)
        return self._choose(operator, as_tensor(flag), operands, [_running(index) for index in bodies(operator)])

    def _case(self, operator: StoredOperator) -> Sequence[Value]:
        require(operator.inputs and bodies(operator), "it needs an index and a branch")
        index, *operands = map(self.value, operator.inputs)
        require(as_tensor(index).dtype.kind == "i", "its index must be a signed integer")
        return self._among([*operands, index], operator, range(len(bodies(operator))))

    def _among(self, values: list[Value], operator: StoredOperator, cases: range) -> Sequence[Value]:
        """Halve the cases until one is left. The last value is the index; one that is out of range picks the last."""
        if len(cases) == 1:
            results = self._inline(bodies(operator)[cases[0]], values[:-1])
            require(len(results) == len(operator.outputs), f"a branch gives {len(results)} outputs")
            return [self._as_declared(result, index) for result, index in zip(results, operator.outputs)]
        halves, index = (cases[: len(cases) // 2], cases[len(cases) // 2 :]), as_tensor(values[-1])
        nearest = self.graph.apply(layers.Unary(op="clamp", alpha=0, beta=halves[0][-1]), index)
        flag = self.graph.apply(layers.Elementwise(op="equal"), index, nearest)
        branches = [partial(Builder._among, operator=operator, cases=half) for half in halves]
        return self._choose(operator, flag, values, branches)

    def _choose(
        self, operator: StoredOperator, flag: Tensor, operands: Sequence[Value], branches: Sequence[Branch]
    ) -> Sequence[Value]:
        builders, results = zip(*(self._body(branch, operands) for branch in branches))
        variables, current = Variables.share([builder.variables for builder in builders]), self.variables.current
        for builder, outputs in zip(builders, results):
            require(len(outputs) == len(operator.outputs), f"a branch gives {len(outputs)} outputs")
            for output, index in zip(outputs, operator.outputs):
                builder._give(as_tensor(output), self.subgraph.tensor(index).info)
            for variable in variables:
                builder._give(builder.variables.current[variable], current[variable].info)
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        descriptor = layers.If(then_body=builders[0].graph, else_body=builders[1].graph)
        given = self.graph.apply_all(descriptor, flag, *tensors, *(current[variable] for variable in variables))
        current.update(zip(variables, given[len(operator.outputs) :]))
        return given[: len(operator.outputs)]

    def _while(self, operator: StoredOperator) -> Sequence[Value]:
        values = [self.value(index) for index in operator.inputs]
        (condition, flags), (body, updates) = (self._body(_running(index), values) for index in bodies(operator))
        require(len(flags) == 1 and len(updates) == len(values), "its subgraphs give the wrong number of outputs")
        before, after = condition.variables.on_entry, condition.variables.current
        unchanged = all(before.get(variable, now) is now for variable, now in after.items())
        require(unchanged, "a condition that assigns to a variable is not supported")
        variables = Variables.share([condition.variables, body.variables])
        places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        same_handles = all(value == update for value, update in zip(values, updates) if isinstance(value, Variable))
        require(same_handles, "a loop that swaps its variables is not supported")
        starts = [*(as_tensor(values[place]) for place in places), *(self.variables.current[v] for v in variables)]
        ends = [*(as_tensor(updates[place]) for place in places), *(body.variables.current[v] for v in variables)]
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
        self.variables.current.update(zip(variables, starts[len(places) :]))
        finals = dict(zip(places, starts))
        return [finals.get(place, value) for place, value in enumerate(values)]

    def _body(self, fill: Branch, operands: Sequence[Value]) -> tuple[Builder, Sequence[Value]]:
        """Build a body for operands of any size. The layer that holds it fits it to the actual ones."""
        graph = Graph(self.graph.folding)
        body = Builder(self.subgraph, graph, self.survey, Variables(graph, self.survey.assigns, self.variables))
        ports = [
            graph.input(f"input {place}", any_size(operand.info)) if isinstance(operand, Tensor) else operand
            for place, operand in enumerate(operands)
        ]
        return body, fill(body, ports)

    def _give(self, tensor: Tensor, declared: TensorInfo) -> None:
        self.graph.output(conform(self.graph, tensor, declared), f"output {len(self.graph.outputs)}")


_STRUCTURAL: dict[str, Callable[[Builder, StoredOperator], Sequence[Value]]] = {
    "IF": Builder._if,
    "WHILE": Builder._while,
    "STABLEHLO_CASE": Builder._case,
    "STABLEHLO_COMPOSITE": Builder._composite,
    "CALL_ONCE": Builder._call_once,
    "VAR_HANDLE": Builder._handle,
    "READ_VARIABLE": Builder._read,
    "ASSIGN_VARIABLE": Builder._assign,
}


def _running(subgraph: int) -> Branch:
    return lambda body, ports: body._inline(subgraph, ports)


def _saved_info(stored: StoredTensor) -> TensorInfo:
    return stored.info.with_shape([None if size < 0 else size for size in stored.shape])
