"""Control flow, functions, custom operators and whatever else involves more than one node."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.backends import discovery
from support.onnx.models import assert_agrees, assert_close, layer_types, load, parsed, reals, session

BRANCH = """
g (bool flag, float[2, 3] x) => (float[2, ?] y) <float[3] w = {1, 2, 3}> {
    doubled = Add(x, x)
    y = If(flag) <
        then_branch = a () => (float[2, 3] out) { out = Mul(doubled, w) },
        else_branch = b () => (float[2, 6] out) { out = Concat<axis = 1>(x, doubled) }
    >
}"""

LOOP = """
g (int64 turns, float[3] x) => (float[3] total, float[?] grown, float[?, 3] each) <float limit = {20}, bool yes = {1}> {
    step = Abs(x)
    total, grown, each = Loop(turns, yes, x, x) <body = b (int64 i, bool go, float[3] sum, float[?] list)
        => (bool more, float[3] next, float[?] longer, float[3] item) {
        next = Add(sum, step)
        longer = Concat<axis = 0>(list, next)
        size = ReduceSum<keepdims = 0>(next)
        more = Less(size, limit)
        item = If(more) <
            then_branch = t () => (float[3] out) { n = Cast<to = 1>(i)  out = Mul(step, n) },
            else_branch = e () => (float[3] out) { out = Neg(x) }
        >
    }>
}"""

SCAN = """
g (float[2] start, float[2, 4] x, float[4, 2] z) => (float[2] last, float[2, 4] y) {
    last, sums = Scan(start, x, z) <
        num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[2] state, float[2] a, float[2] c) => (float[2] next, float[2] item) {
            product = Mul(a, c)
            next = Add(state, product)
            item = Tanh(next)
        }>
    y = Relu(sums)
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_branches_capture_values(flag):
    assert_agrees(parsed(BRANCH), {"flag": np.array(flag), "x": reals(2, 3)})


@pytest.mark.parametrize("turns", [0, 1, 3, 50])
def test_a_loop_carries_grows_stacks_and_stops_early(turns):
    assert_agrees(parsed(LOOP), {"turns": np.array(turns), "x": reals(3, low=0.5)})


def test_what_follows_a_scan_has_known_shapes():
    feeds = {"start": reals(2), "x": reals(2, 4), "z": reals(4, 2)}
    assert assert_agrees(parsed(SCAN), feeds).outputs["y"].shape == (2, 4)


def test_layers_in_bodies_are_compiled():
    feeds = {"start": reals(2), "x": reals(2, 4), "z": reals(4, 2)}
    model = armlite.optimize(load(parsed(SCAN)), ["cpu"])
    assert_close(model.run(feeds), session(parsed(SCAN)).run(None, feeds))
    assert {record.backend for record in model.placement if record.within and record.type == "Unary"} == {"cpu"}


def test_an_endless_loop_meets_the_limit(monkeypatch):
    monkeypatch.setattr(armlite.limits, "loop_iterations", 20)
    endless = """g (float x) => (float y) {
        y = Loop("", "", x) <body = b (int64 i, bool go, float a) => (bool go, float c) { c = Neg(a) }>
    }"""
    with pytest.raises(armlite.ArmliteError, match="loop_iterations"):
        armlite.optimize(load(parsed(endless)), ["ref"]).run(np.float32(1))


def test_a_branch_on_shapes_needs_only_suit_the_shapes_that_take_it():
    text = """g (float[?, 3] x) => (float y) <int64[1] one = {1}, int64[1] zero = {0}> {
        rows = Shape<end = 1>(x)
        single = Equal(rows, one)
        y = If(single) <
            then_branch = a () => (float[3] out) { out = Squeeze(x, zero) },
            else_branch = b () => (float[?, 3] out) { out = Identity(x) }
        >
    }"""
    model = armlite.optimize(load(parsed(text)), ["ref"])
    assert [model.run(reals(rows, 3))["y"].shape for rows in (1, 2)] == [(3,), (2, 3)]
    assert "If" not in layer_types(model)


def test_functions_of_the_model():
    text = """
    g (float[4] x) => (float[4] y, float[4] z) { y = my.Twice<slope = 0.5>(x)  z = my.Leaky(x) }
    <domain: "my", opset_import: ["": 17, "my": 1]>
    Twice<slope>(a) => (c) { b = my.Leaky<slope: float = @slope>(a)  c = my.Leaky<slope: float = @slope>(b) }
    <domain: "my", opset_import: ["": 17]>
    Leaky<slope: float = 0.25>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    results = armlite.optimize(load(parsed(text)), ["ref"]).run(np.array([-8, -4, 0, 4], np.float32))
    assert [result.tolist() for result in results.values()] == [[-2, -1, 0, 4], [-2, -1, 0, 4]]


def test_a_custom_operator_from_a_plugin(monkeypatch):
    def lower(graph, inputs, attributes, outputs):
        assert [info.shape for info in outputs] == [(2,)]
        return [graph.apply(layers.Elementwise(op="mul"), inputs[0], graph.constant(np.float32(attributes["by"])))]

    monkeypatch.setattr(discovery, "custom_operators", lambda kind: {"my.Scale": lower} if kind == "onnx" else {})
    network = load(parsed("g (float[2] x) => (float[2] y) { y = my.Scale<by = 3.0>(x) }"))
    assert armlite.optimize(network, ["ref"]).run(np.array([1, 2], np.float32))["y"].tolist() == [3, 6]


def test_nodes_may_be_out_of_order_and_unused_ones_unsupported():
    network = load(parsed("g (float[1] x) => (float[1] y) { y = Neg(a)  unused = my.Mystery(y)  a = Abs(x) }"))
    assert [layer.outputs[0].name for layer in network.layers] == ["a", "y"]


def test_sizes_that_are_known_pass_through_shape_arithmetic():
    text = """g (float[?, ?, 12] x) => (float y) <int64[1] heads = {3}, int64[1] last = {2}> {
        leading = Shape<end = 2>(x)
        whole = Shape(x)
        width = Gather(whole, last)
        each = Div(width, heads)
        shape = Concat<axis = 0>(leading, heads, each)
        y = Reshape(x, shape)
    }"""
    assert load(parsed(text)).outputs["y"].shape == (None, None, 3, 4)


def test_a_sequence_that_is_split_only_to_be_indexed():
    text = """g (float[2, 7] x) => (float[?, ?] a, float[?, ?] b, float[?] c)
    <int64 one = {1}, int64 last = {-1}, int64 three = {3}> {
        chunks = SplitToSequence<axis = 1>(x, three)
        a = SequenceAt(chunks, last)
        sizes = Constant<value_ints = [2, 4, 1]>()
        parts = SplitToSequence<axis = -1>(x, sizes)
        b = SequenceAt(parts, one)
        rows = SplitToSequence<keepdims = 0>(x)
        c = SequenceAt(rows, one)
    }"""
    assert_agrees(parsed(text), {"x": reals(2, 7)})


def test_half_precision_is_computed_in_float32():
    text = """g (float16[3] x) => (float16[3] y) { square = Mul(x, x)  y = Sqrt(square) }"""
    model, given = armlite.optimize(load(parsed(text)), ["ref"]), np.array([300, 1e-4, 2], np.float16)
    np.testing.assert_array_equal(model.run(given)["y"], given, strict=True)
    assert layer_types(model).count("Cast") == 2


def test_noise_is_new_in_each_run_and_each_node():
    text = """g (float[4000] x) => (float a, float b, float fixed, float seeded) {
        a = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
        b = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
        fixed = RandomUniform<shape = [4000], low = 1.0, high = 3.0>()
        seeded = RandomUniformLike<seed = 1.0>(x)
    }"""
    model = armlite.optimize(load(parsed(text)), ["ref"])
    first, second = (model.run(reals(4000)) for _ in range(2))
    assert [np.array_equal(first[name], second[name]) for name in first] == [False] * 4
    assert not np.array_equal(first["a"], first["b"])
    assert (first["a"].mean(), first["a"].std()) == pytest.approx((2, 3), abs=0.4)
    assert (first["fixed"].min(), first["fixed"].max()) == pytest.approx((1, 3), abs=0.05)
