"""ONNX's own operator tests, with their axes left open and at other sizes."""

import collections
import random

import armlite
from armlite.layers.control import inner_graphs
from support.onnx import node_cases, open_sizes

UNLIKE_FIXED = {"Concat"}
"""At fixed sizes, the other axes of an empty part are not checked."""
NEEDS_MORE_PLANS = {
    "CenterCropPad",  # it crops or pads
    "ConstantOfShape",  # the size of its input is a rank
    "Scan",  # only a run shows that a size does not suit its body
    "Unpack",  # its definition has a branch for empty inputs
}


def some_cases(chance):
    """One for each operator, which has an input with axes and is not large."""
    by_operator = collections.defaultdict(list)
    for case in node_cases.cases():
        inputs = node_cases.arrays(case.data_sets[0][0])
        if len(case.model.graph.node) == 1 and inputs and inputs[0].ndim and sum(x.size for x in inputs) < 5000:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return {kind: chance.choice(by_operator[kind]) for kind in sorted(by_operator.keys() - UNLIKE_FIXED)}


def opened(chance, variant):
    for kind, case in some_cases(chance).items():
        model, inputs, varies = open_sizes.opened_case(case, variant)
        try:
            yield kind, open_sizes.optimize(model), model, inputs, varies
        except armlite.ArmliteError as error:
            assert "does not support" in str(error), case.name


def test_any_sizes_give_what_a_fixed_model_gives():
    chance, ran = random.Random(0), 0
    for kind, compiled, model, inputs, varies in opened(chance, node_cases.as_given):
        for feed in (inputs, *(open_sizes.resized(inputs, varies, chance) for _ in range(2))):
            try:
                ran += open_sizes.assert_as_if_fixed(compiled, model, feed)
            except AssertionError as error:
                raise AssertionError(f"{kind}: {error}") from None
    assert ran > 300


def test_one_plan_serves_all_usual_sizes():
    """The first shapes get a plan of their own, so two are expected."""
    chance, needy = random.Random(1), set()
    for kind, compiled, _, inputs, varies in opened(chance, node_cases.with_constants):
        for _ in range(6):
            try:
                compiled.run(*open_sizes.resized(inputs, varies, chance, range(9, 15)))
            except armlite.ArmliteError:
                continue
        plans = open_sizes.plans(compiled)
        graphs = [graph for plan in plans for graph in (plan, *inner_graphs(plan))]
        if len(plans) > 2 or any(layer.type == "Deferred" for graph in graphs for layer in graph.layers):
            needy.add(kind)
    assert needy <= NEEDS_MORE_PLANS
