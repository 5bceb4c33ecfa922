"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite._limits import limits
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, integer
from armlite.importers.onnx.control.flow import Fill, Flow, Values, builder_for
from armlite.importers.onnx.control.sequences import MOST_LISTED, Items, Listed, Value, as_tensor, insert
from armlite.importers.onnx.records import Body
from armlite.importers.onnx.registry import NEWEST_OPSET, Count, Ints, Lowering
from armlite.tensor import Tensor

_MOST_UNROLLED = 1000
"""The nodes that a loop may become."""


def branch(flow: Flow, *inputs: Value | None, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    conditions = _present(inputs)
    require(len(conditions) == 1 and conditions[0].dtype == bool, "takes one input, of type bool")
    if (value := conditions[0].value) is not None and value.size == 1:
        return flow.call(builder_for(flow.graph), then_branch if value.all() else else_branch, [], flow.captured)
    return flow.choose(conditions[0], then_branch, else_branch)


def loop(flow: Flow, *inputs: Value | None, body: Body) -> Sequence[Value]:
    outer = builder_for(flow.graph)
    limit, proceed = [*inputs, None, None][:2]
    going = _scalar(outer, proceed or outer.constant(True, bool))
    require(all(inputs[2:]), "an input is missing")
    start: list[Value] = [outer.constant(0), going, *filter(None, inputs[2:])]
    most = _scalar(outer, limit or outer.constant(np.iinfo(np.int64).max))
    if _is_true(going) and (unrolled := _unrolled(flow, body, most, start[2:])):
        return unrolled
    stops_early: list[bool] = []

    def test(b: Builder, values: Sequence[Value], captured: Values) -> Sequence[Value]:
        return [b.onnx("And", *_counting(b, values, captured), as_tensor(values[1]))]

    def turn(b: Builder, values: Sequence[Value], captured: Values) -> Sequence[Value]:
        results = flow.call(b, body, values[:-1], captured)
        require(results, "the body has no outputs")
        stops_early.append(results[0] is not values[1] and not _is_true(as_tensor(results[0])))
        return [b.add(as_tensor(values[0]), 1), _scalar(b, results[0]), *results[1:]]

    results = flow.repeat(start, [most], test, turn)
    stacks = results[len(start) :]
    if _is_true(going) and not any(stops_early):
        if most.value is not None:
            limits.check("loop_iterations", integer(most), "the loop")
        stacks = _with_length(outer, stacks, outer.onnx("Max", most, outer.constant(0)))
    return [*results[2 : len(start)], *stacks]


def _unrolled(flow: Flow, body: Body, most: Tensor, carried: Sequence[Value]) -> list[Value] | None:
    """A short loop that carries a sequence, written out. The length then stays known, and so do the shapes after it."""
    if most.value is None or not any(isinstance(value, Items) for value in carried):
        return None
    turns = integer(most)
    if not 0 < turns * len(body.records) <= _MOST_UNROLLED or any(r.kind in CONTROL_FLOW for r in body.records):
        return None
    b, count, stacked = builder_for(flow.graph), len(flow.graph.layers), []
    for index in range(turns):
        results = flow.call(b, body, [b.constant(index), b.constant(True, bool), *carried], flow.captured)
        if len(results) <= len(carried) or not _is_true(as_tensor(results[0])):
            flow.graph.truncate(count)
            return None
        carried = results[1 : 1 + len(carried)]
        stacked.append([b.unsqueeze(item, 0) for item in _present(results[1 + len(carried) :])])
    return [*carried, *(b.onnx("Concat", *items, axis=0) for items in zip(*stacked))]


def map_sequences(flow: Flow, *inputs: Value | None, body: Body) -> Sequence[Value]:
    """The body gets an item of each sequence, and each tensor whole."""
    outer, given = builder_for(flow.graph), list(filter(None, inputs))
    require(given and all(inputs) and isinstance(given[0], Items), "takes a sequence, and then sequences or tensors")
    count = outer.onnx("armlite.SameLength", *(value.length(outer) for value in given if isinstance(value, Items)))

    def one(b: Builder, values: Sequence[Value], captured: Values) -> list[Tensor]:
        position = as_tensor(values[0])
        items = [value.at(b, position) if isinstance(value, Items) else value for value in values[1:]]
        return _present(flow.call(b, body, items, captured))

    if count.value is not None and 0 < integer(count) <= MOST_LISTED:
        turns = [one(outer, [outer.constant(index), *given], flow.captured) for index in range(integer(count))]
        return [Listed(items[0].dtype, items) for items in zip(*turns)]
    # The types of the results are needed before the loop, so the body is first lowered on trial.
    trial = flow.subgraph([outer.constant(0)], given, one, [])
    lists = [Listed(tensor.dtype, ()) for tensor in trial.results]

    def turn(b: Builder, values: Sequence[Value], captured: Values) -> Sequence[Value]:
        items = one(b, [values[0], *values[1 + len(lists) : -1]], captured)
        grown = [insert(b, old, item) for old, item in zip(values[1:], items) if isinstance(old, Items)]
        return [b.add(as_tensor(values[0]), 1), *grown]

    return flow.repeat([outer.constant(0), *lists], [*given, count], _counting, turn)[1:]


def scan(
    flow: Flow,
    *inputs: Value | None,
    body: Body,
    num_scan_inputs: Count,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    directions: Ints = (),
) -> Sequence[Value]:
    outer = builder_for(flow.graph)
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


def _scan_batches(flow: Flow, tensors: Sequence[Tensor], body: Body, count: int, directions: Ints) -> Sequence[Value]:
    """In opset 8 every input has a batch axis, and each entry of the batch is scanned alone."""

    def one(b: Builder, values: Sequence[Value], captured: Values) -> Sequence[Value]:
        inner = Flow(b.graph, NEWEST_OPSET, captured, flow.lower_body)
        return scan(inner, *values, body=body, num_scan_inputs=count, scan_input_directions=directions)

    require(tensors, "has no inputs")
    return _over_first_axis(flow, [], tensors, one)


def _over_first_axis(flow: Flow, states: Sequence[Tensor], sequences: Sequence[Tensor], step: Fill) -> Sequence[Tensor]:
    outer, carried = builder_for(flow.graph), 1 + len(states)

    def turn(b: Builder, values: Sequence[Value], captured: Values) -> Sequence[Value]:
        count = as_tensor(values[0])
        items = [b.onnx("Gather", sequence, count) for sequence in _present(values[carried:-1])]
        return [b.add(count, 1), *step(b, [*values[1:carried], *items], captured)]

    length, *others = (outer.onnx("Gather", outer.onnx("Shape", x), outer.constant(0)) for x in sequences)
    if others:
        length = outer.onnx("armlite.SameLength", length, *others)
    results = flow.repeat([outer.constant(0), *states], [*sequences, length], _counting, turn)
    return [*_present(results[1:carried]), *_with_length(outer, results[carried:], length)]


def _counting(b: Builder, values: Sequence[Value], _: Values) -> list[Tensor]:
    """The test of a loop whose first value counts up to its last."""
    return [b.onnx("Less", as_tensor(values[0]), as_tensor(values[-1]))]


def _with_length(b: Builder, stacks: Sequence[Value], turns: Tensor) -> list[Tensor]:
    """While cannot tell how many turns it takes, and later layers are compiled only for known shapes."""
    return [b.onnx("armlite.WithLength", stack, turns) for stack in _present(stacks)]


def _is_true(flag: Tensor) -> bool:
    return flag.value is not None and bool(flag.value.all())


def _with_settings(tensors: Sequence[Tensor], axes: Ints, directions: Ints) -> list[tuple[Tensor, int, int]]:
    fits = {len(axes), len(directions)} <= {0, len(tensors)} and set(directions) <= {0, 1}
    require(fits, f"needs an axis and a direction, 0 or 1, for each of {len(tensors)} sequences")
    return list(zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors)))


def _scalar(b: Builder, x: Value) -> Tensor:
    return b.onnx("armlite.Scalar", as_tensor(x))


def _present(inputs: Sequence[Value | None]) -> list[Tensor]:
    return list(map(as_tensor, inputs))


CONTROL_FLOW = {
    "If": Lowering(branch),
    "Loop": Lowering(loop),
    "Scan": Lowering(scan),
    "SequenceMap": Lowering(map_sequences),
}
