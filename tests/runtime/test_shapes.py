"""Models whose input sizes vary, and layers that hold graphs."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from armlite import ArmliteError, Network, layers, optimize
from armlite.runtime import plans
from support.nets import doubler, floats
from support.onnx.open_sizes import Tracing
from support.onnx.open_sizes import plans as graphs_of
from support.toys import homes, named, sine, toy


def test_each_shape_is_compiled_once():
    backend = toy("toy")
    model = optimize(doubler(), backend)
    assert not backend.compiled
    for rows in (1, 2, 1, 0, 2, 2):
        assert_array_equal(model.run(floats(rows, 3))["y"], 2 * floats(rows, 3))
    assert len(backend.compiled) == 3
    assert model.explanation.shapes == {"x": (2, 3)}


def test_the_least_recently_used_plan_goes_first(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    backend = toy("toy")
    model = optimize(doubler(), backend)
    for rows in (1, 2, 1, 3, 1, 2):
        model.run(floats(rows, 3))
    assert [subgraph.inputs[0].shape[0] for subgraph in backend.compiled] == [1, 2, 3, 2]


def test_working_memory_is_bounded_over_many_shapes(monkeypatch):
    monkeypatch.setattr("armlite.runtime.pool.SPARE_FRAME_BYTES", 3 << 20)
    model, x = optimize(doubler((None,)), "ref"), floats(1 << 17)  # a frame takes 1 MiB
    tracemalloc.start()
    try:
        for cut in range(1, 21):
            model.run(x[cut:])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 3 << 20 < held < 5 << 20


def test_shapes_that_stay_the_same_earn_a_plan_of_their_own(monkeypatch):
    model = optimize(doubler(), Tracing)

    def are_open_after(*stream):
        for rows in stream:
            assert_array_equal(model.run(floats(rows, 3))["y"], 2 * floats(rows, 3))
        return [graph.inputs["x"].info.is_open for graph in graphs_of(model)]

    assert are_open_after(1, 2, 2, 2, 2) == [False, True]
    monkeypatch.setattr(plans, "SETTLING_SECONDS", 1e-9)
    monkeypatch.setattr(plans, "SETTLING_COMPILES", 0)
    assert are_open_after(3, 4, 3, 4) == [False, True]
    assert are_open_after(5, 5, 5, 5, 5) == [False, True, False]  # the latest comes last
    assert sorted(are_open_after(*np.repeat(range(6, 16), 4))) == [False] * 5 + [True]


def needs_multiple(divisor):
    network = Network()
    network.output(network.reshape(network.input("x", (None, None)), (divisor, -1), name="fold"))
    return network


@pytest.mark.parametrize(("divisor", "shape"), [(2, (1, 128)), (7, (1, 224)), (49, (224, 224))])
def test_placement_needs_no_run(divisor, shape):
    model = optimize(needs_multiple(divisor), toy("toy"))
    assert homes(model) == {"fold": "toy"}
    assert model.sample_inputs()["x"].shape == shape


def test_the_stored_shape_is_tried_first():
    network = needs_multiple(11)
    network.inputs["x"].stored_shape = (2, 11)
    assert optimize(network, "ref").explanation.shapes == {"x": (2, 11)}


def test_sizes_that_cannot_be_guessed_are_asked_for():
    model = optimize(needs_multiple(11), toy("toy"), fallback=False)
    with pytest.raises(ArmliteError, match=r"cannot be guessed.*layer 'fold'.*shapes="):
        model.explain()
    model.run(floats(1, 22))
    assert homes(model) == {"fold": "toy"}


def test_without_fallback_a_dynamic_model_fails_at_once():
    with pytest.raises(ArmliteError, match="no backend takes 'add'"):
        optimize(doubler(), toy("toy", named()), fallback=False)


def test_a_shape_that_the_graph_cannot_follow_names_the_layer():
    model = optimize(needs_multiple(2), "ref")
    with pytest.raises(ArmliteError, match=r"cannot take 'x' of shape \(1, 3\): layer 'fold' \(Reshape\)"):
        model.run(floats(1, 3))
    assert_array_equal(model.run(floats(1, 4))["fold"], floats(2, 2))


def body(build, **shapes):
    graph = Network()
    for index, tensor in enumerate(build(graph, *(graph.input(name, shape) for name, shape in shapes.items()))):
        graph.output(tensor, str(index))
    return graph


def branching():
    network = Network()
    choice = layers.If(
        then_body=body(lambda g, x: [sine(g, x, "then")], x=(3,)),
        else_body=body(lambda g, x: [g.tanh(x, name="else")], x=(3,)),
    )
    network.output(network.apply(choice, network.input("flag", (), bool), network.input("x", (3,)), name="if"))
    return network


def test_layers_in_branches_are_shown_where_the_backend_compiles_them_itself():
    model = optimize(branching(), "cpu")
    inside = [("then", "cpu", ("if",)), ("else", "cpu", ("if",))]
    assert [(r.layer, r.backend, r.within) for r in model.placement] == [("if", "cpu", ()), *inside]
    assert "  else" in model.explain()


def test_layers_in_branches_are_compiled_and_shown():
    model, x = optimize(branching(), toy("toy", named("then"))), floats(3)
    assert [(r.layer, r.backend, r.within) for r in model.placement] == [
        ("if", "ref", ()),
        ("then", "toy", ("if",)),
        ("else", "ref", ("if",)),
    ]
    assert "  then" in model.explain()
    np.testing.assert_allclose(model.run(np.array(True), x)["if"], np.sin(x), 1e-6)
    np.testing.assert_allclose(model.run(np.array(False), x)["if"], np.tanh(x), 1e-6)


def test_a_pin_reaches_into_a_branch():
    model = optimize(branching(), toy("toy", named("then", "else")), pins={"else": "ref"})
    assert homes(model) == {"if": "ref", "then": "toy", "else": "ref"}


def test_a_loop_with_a_growing_value_still_has_its_other_layers_compiled():
    shapes = {"count": (1,), "seen": (None,)}
    loop = layers.While(
        condition=body(
            lambda g, n, _: [g.apply(layers.Elementwise(op="less"), n, g.constant(np.float32(4)))], **shapes
        ),
        body=body(lambda g, n, seen: [g.add(n, 1, name="step"), g.concat([seen, n], 0, name="append")], **shapes),
    )
    network = Network()
    start = network.input("start", (1,))
    network.output(network.apply_all(loop, start, start, name="loop")[1], "seen")
    backend = toy("toy", lambda layer: layer.is_static and layer.type != "While")
    model = optimize(network, backend)
    assert (homes(model)["step"], homes(model)["append"]) == ("toy", "ref")
    compiled = len(backend.compiled)
    assert model.run(np.float32([1]))["seen"].tolist() == [1, 1, 2, 3]
    assert model.run(np.float32([9]))["seen"].tolist() == [9]
    assert len(backend.compiled) == compiled


@pytest.mark.parametrize(("runs", "kept"), [(1, 1), (2, 2)])
def test_a_large_model_lets_go_of_a_first_shape_that_did_not_recur(runs, kept):
    network, weights = Network(), np.ones((1100, 1000), np.float32)
    network.output(network.fully_connected(network.input("x", (None, 1000)), weights), "y")
    model = optimize(network, "cpu")
    for rows in (*[2] * runs, 3, 2):
        assert np.array_equal(model.run(np.ones((rows, 1000), np.float32))["y"], np.full((rows, 1100), 1000))
    assert len(model._executor.plans._pools) == kept
