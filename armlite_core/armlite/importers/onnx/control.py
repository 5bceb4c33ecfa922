"""If, Loop and Scan. What a body captures from outside becomes further inputs of its layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.graph import Graph
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.node import add_node
from armlite.importers.onnx.records import Body
from armlite.importers.onnx.registry import NEWEST_OPSET, Count, Ints, Lowering
from armlite.tensor import Tensor, TensorInfo

Values = Mapping[str, Tensor | None]
Fill = Callable[[Builder, Sequence[Tensor], Values], Sequence[Tensor]]


@dataclass
class Flow:
    """Where a control-flow operator stands."""

    graph: Graph
    opset: int
    captured: Values
    lower_body: Callable[[Graph, Body, Values], list[Tensor]]

    @property
    def passed(self) -> dict[str, Tensor]:
        """The captured values that are not constants."""
        return {name: tensor for name, tensor in self.captured.items() if tensor and tensor.value is None}

    def call(self, b: Builder, body: Body, inputs: Sequence[Tensor], captured: Values) -> list[Tensor]:
        require(len(body.inputs) == len(inputs), f"a body takes {len(body.inputs)} inputs, not {len(inputs)}")
        return self.lower_body(b.graph, body, {**captured, **dict(zip(body.inputs, inputs))})

    def subgraph(self, leading: Sequence[TensorInfo], fill: Fill) -> Graph:
        """A graph that takes inputs of the `leading` kinds, and then `passed`."""
        graph = Graph(self.graph.folding)
        graph.scope = self.graph.scope
        inputs = [graph.input(f"input {index}", info) for index, info in enumerate(leading)]
        inner = {name: graph.input(f"outer {name}", tensor.info) for name, tensor in self.passed.items()}
        for index, tensor in enumerate(fill(_builder(graph), inputs, {**self.captured, **inner})):
            graph.output(tensor, f"output {index}")
        graph.folding, graph.scope = "none", None
        return graph

    def repeat(self, carried: Sequence[Tensor], fixed: Sequence[Tensor], test: Fill, turn: Fill) -> Sequence[Tensor]:
        """A loop whose first carried value counts the turns. What `turn` gives after the carried values is stacked."""
        # Carried values may change shape from turn to turn. While finds out which of them do not.
        loose = [tensor.info.replace(ranked=False) for tensor in carried[1:]]
        leading = [carried[0].info, *loose, *(tensor.info for tensor in fixed)]
        body = self.subgraph(leading, turn)
        require(len(body.outputs) >= len(carried), "the body gives fewer values than the loop carries")
        loop = layers.While(condition=self.subgraph(leading, test), body=body, stacked=len(body.outputs) - len(carried))
        return self.graph.apply_all(loop, *carried, *fixed, *self.passed.values())


def branch(flow: Flow, *inputs: Tensor | None, then_branch: Body, else_branch: Body) -> Sequence[Tensor]:
    conditions = _present(inputs)
    require(len(conditions) == 1 and conditions[0].dtype == bool, "takes one input, of type bool")
    if (value := conditions[0].value) is not None and value.size == 1:
        return flow.call(_builder(flow.graph), then_branch if value.all() else else_branch, [], flow.captured)

    def side(body: Body) -> Graph:
        return flow.subgraph([], lambda b, _, captured: flow.call(b, body, [], captured))

    layer = layers.If.from_branches(lambda: side(then_branch), lambda: side(else_branch))
    return flow.graph.apply_all(layer, conditions[0], *flow.passed.values())


def loop(flow: Flow, *inputs: Tensor | None, body: Body) -> Sequence[Tensor]:
    outer = _builder(flow.graph)
    limit, proceed = [*inputs, None, None][:2]
    start = [outer.constant(0), _scalar(outer, proceed or outer.constant(True, bool)), *_present(inputs[2:])]
    stops_early: list[bool] = []

    def test(b: Builder, values: Sequence[Tensor], _: Values) -> Sequence[Tensor]:
        return [b.onnx("And", b.onnx("Less", values[0], values[-1]), values[1])]

    def turn(b: Builder, values: Sequence[Tensor], captured: Values) -> Sequence[Tensor]:
        count, going = values[:2]
        results = flow.call(b, body, [count, going, *values[2:-1]], captured)
        require(results, "the body has no outputs")
        stops_early.append(results[0] is not going and not _is_true(results[0]))
        return [b.add(count, 1), _scalar(b, results[0]), *results[1:]]

    most = _scalar(outer, limit or outer.constant(np.iinfo(np.int64).max))
    results = flow.repeat(start, [most], test, turn)
    stacks = results[len(start) :]
    if _is_true(start[1]) and not any(stops_early):
        stacks = _with_length(outer, stacks, outer.onnx("Max", most, outer.constant(0)))
    return [*results[2 : len(start)], *stacks]


def scan(
    flow: Flow,
    *inputs: Tensor | None,
    body: Body,
    num_scan_inputs: Count,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    directions: Ints = (),
) -> Sequence[Tensor]:
    outer = _builder(flow.graph)
    if flow.opset < 9:
        require(inputs[:1] == (None,), "armlite does not support Scan with sequence_lens; convert the model to opset 9")
        return _scan_batches(flow, _present(inputs[1:]), body, num_scan_inputs, directions)
    require(not directions, "directions is an attribute of Scan in opset 8 only")
    tensors = _present(inputs)
    require(num_scan_inputs <= len(tensors), f"has fewer than {num_scan_inputs} inputs")
    states, sequences = tensors[:-num_scan_inputs], tensors[-num_scan_inputs:]
    sequences = [
        outer.onnx("armlite.Orient", x, source=axis, target=0, reverse=reverse)
        for x, axis, reverse in _with_settings(sequences, scan_input_axes, scan_input_directions)
    ]
    results = _over_first_axis(flow, states, sequences, lambda b, values, known: flow.call(b, body, values, known))
    return [
        *results[: len(states)],
        *(
            outer.onnx("armlite.Orient", x, source=0, target=axis, reverse=reverse)
            for x, axis, reverse in _with_settings(results[len(states) :], scan_output_axes, scan_output_directions)
        ),
    ]


def _scan_batches(flow: Flow, tensors: Sequence[Tensor], body: Body, count: int, directions: Ints) -> Sequence[Tensor]:
    """In opset 8 every input has a batch axis, and each entry of the batch is scanned alone."""

    def one(b: Builder, values: Sequence[Tensor], captured: Values) -> Sequence[Tensor]:
        inner = Flow(b.graph, NEWEST_OPSET, captured, flow.lower_body)
        return scan(inner, *values, body=body, num_scan_inputs=count, scan_input_directions=directions)

    require(tensors, "has no inputs")
    return _over_first_axis(flow, [], tensors, one)


def _over_first_axis(flow: Flow, states: Sequence[Tensor], sequences: Sequence[Tensor], step: Fill) -> Sequence[Tensor]:
    outer, carried = _builder(flow.graph), 1 + len(states)

    def test(b: Builder, values: Sequence[Tensor], _: Values) -> Sequence[Tensor]:
        return [b.onnx("Less", values[0], values[-1])]

    def turn(b: Builder, values: Sequence[Tensor], captured: Values) -> Sequence[Tensor]:
        count = values[0]
        items = [b.onnx("Gather", sequence, count) for sequence in values[carried:-1]]
        return [b.add(count, 1), *step(b, [*values[1:carried], *items], captured)]

    length = outer.onnx("Gather", outer.onnx("Shape", sequences[0]), outer.constant(0))
    results = flow.repeat([outer.constant(0), *states], [*sequences, length], test, turn)
    return [*results[1:carried], *_with_length(outer, results[carried:], length)]


def _with_length(b: Builder, stacks: Sequence[Tensor], turns: Tensor) -> list[Tensor]:
    """While cannot tell how many turns it takes, and later layers are compiled only for known shapes."""
    return [b.onnx("armlite.WithLength", stack, turns) for stack in stacks]


def _is_true(flag: Tensor) -> bool:
    return flag.value is not None and bool(flag.value.all())


def _with_settings(tensors: Sequence[Tensor], axes: Ints, directions: Ints) -> list[tuple[Tensor, int, int]]:
    fits = {len(axes), len(directions)} <= {0, len(tensors)} and set(directions) <= {0, 1}
    require(fits, f"needs an axis and a direction, 0 or 1, for each of {len(tensors)} sequences")
    return list(zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors)))


def _builder(graph: Graph) -> Builder:
    return Builder(graph, "", NEWEST_OPSET, 1, add_node)


def _scalar(b: Builder, x: Tensor) -> Tensor:
    return b.onnx("armlite.Scalar", x)


def _present(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    require(all(inputs), "an input is missing")
    return list(filter(None, inputs))


CONTROL_FLOW = {"If": Lowering(branch), "Loop": Lowering(loop), "Scan": Lowering(scan)}
