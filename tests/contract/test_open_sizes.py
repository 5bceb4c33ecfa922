"""Backends that opt in to open sizes, those that do not, and both in one model."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from armlite import ArmliteError, Network, layers, limits, optimize
from armlite.backends import Task, Workload
from armlite.planning import specialising
from armlite.sizes import Misfit
from armlite.tools.page import render
from support.nets import doubler, floats
from support.toys import PlanarMemory, homes, layerwise, named, open_toy, sine, toy

WEIGHTS = floats(16, 4) / 50


def mixed():
    """Nearly all the work is in `dense`."""
    network = Network()
    x = network.input("x", (None, 4))
    x.axis_names = ("rows", None)
    x = network.fully_connected(network.concat([x, x], 0, name="twice"), WEIGHTS, name="dense")
    network.output(network.tanh(sine(network, x, "sine"), name="last"), "y")
    return network


def run(model, *sizes):
    for rows in sizes:
        x = floats(rows, 4) / 40
        assert_allclose(model.run(x)["y"], np.tanh(np.sin(np.concatenate([x, x]) @ WEIGHTS.T)), atol=1e-4)


def test_nothing_is_compiled_after_the_second_shape():
    backend = open_toy()
    model = optimize(mixed(), backend)
    run(model, 3, 5, *range(40))
    assert [subgraph.is_open for subgraph in backend.compiled][:2] == [False, True] and len(backend.compiled) <= 3
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: run(model, rows), range(60)))


@pytest.mark.parametrize("memory", [None, PlanarMemory("planar")])
def test_a_backend_that_does_not_opt_in_gets_its_layers_at_each_size(memory):
    plain, backend = toy("plain", named("sine"), memory), open_toy()
    model = optimize(mixed(), [plain, backend])
    run(model, 3, 5)
    compiled = len(backend.compiled)
    run(model, 7, 5, 7, 1)
    assert [subgraph.inputs[0].shape for subgraph in plain.compiled] == [(6, 16), (10, 16), (14, 16), (2, 16)]
    assert len(backend.compiled) == compiled
    assert homes(model) == {"twice": "open", "dense": "open", "sine": "plain", "last": "open"}
    assert "compiled for each size" in model.explain() and not model.explanation.each_shape_because
    assert ("No copies" in model.explain()) == (memory is None)
    assert [event.backend for event in model.profile(runs=1).events] == ["open", "open", "plain", "open"]


def test_a_backend_opts_in_layer_by_layer(monkeypatch):
    monkeypatch.setattr(specialising, "MAX_PLANS", 2)
    backend = open_toy(opens=lambda layer: layer.name != "sine")
    model = optimize(mixed(), backend, fallback=False)
    run(model, 3, 5, 6, 5, 7, 5, 6)
    alone = [each.inputs[0].shape[0] for each in backend.compiled if each.layers[0].name == "sine"]
    assert alone == [10, 12, 14, 12]


def test_a_rejection_at_one_size_falls_back_at_that_size():
    plain = toy("plain", named("sine"), rejects=lambda layer, _: layer.inputs[0].shape[0] == 14)
    model = optimize(mixed(), [plain, open_toy(takes=lambda layer: layer.name != "sine")])
    run(model, 3, 5, 7)
    assert homes(model)["sine"] == "ref" and "plain changed its mind" in model.explain()
    run(model, 8)
    assert homes(model)["sine"] == "plain"


@pytest.mark.parametrize(
    "first", [lambda: toy("first", named("dense", "sine")), lambda: open_toy("first", opens=named())]
)
def test_a_backend_with_most_of_the_work_keeps_a_plan_for_each_shape(first):
    model = optimize(mixed(), [first(), open_toy()])
    run(model, 3, 5, 7)
    assert model.explanation.shapes == {"x": (7, 4)}
    assert "Each input shape is compiled on its own: most of the work is on first" in model.explain()


def test_sizes_from_data_never_reach_a_backend_that_does_not_opt_in():
    network = Network()
    found = network.apply(layers.NonZero(), network.input("x", (None,)))
    network.output(sine(network, network.apply(layers.Cast(dtype=np.dtype("float32")), found), "sine"), "y")
    plain = toy("plain", named("sine"))
    model = optimize(network, [plain, open_toy()])
    for x in ([1, 0, 1], [0, 0], [0, 1, 1, 1], []):
        assert_allclose(model.run(np.float32(x))["y"].ravel(), np.sin(np.flatnonzero(x)), atol=1e-6)
    assert not plain.compiled and homes(model)["sine"] == "open"
    assert model.placement[-1].refusals == {"plain": "its shapes depend on data"}


def test_open_tensors_stay_on_the_host_for_a_backend_with_its_own_memory():
    class Doubling(Workload):
        def bind(self, inputs, outputs, scratch):
            return Task(lambda: outputs[0].give(2 * inputs[0].array))

    def compile(self, subgraph):
        return Doubling() if subgraph.is_open else toy("toy").compile(self, subgraph)

    model = optimize(doubler(), toy("device", memory=PlanarMemory("planar"), open_sizes=True, compile=compile))
    for rows in (2, 3, 4):
        assert_allclose(model.run(floats(rows, 3))["y"], 2 * floats(rows, 3))
    assert not model.explanation.copies


def test_the_reports_show_open_sizes_by_name():
    model = optimize(mixed(), open_toy())
    run(model, 3, 5, 9)
    assert "float32 [2*rows, 16]" in model.explain() and "'x' [rows, 4]" in model.explain()
    record = json.loads(json.dumps(model.explanation.to_dict()))
    assert record["shapes"] == {"x": ["rows", 4]} and record["layers"][1]["macs"] == 18 * 4 * 16
    assert model.sample_inputs()["x"].shape == (9, 4)
    profile = model.profile(floats(6, 4), runs=1)
    assert json.loads(json.dumps(profile.to_dict()))["events"][1]["shape"] == [12, 16]
    assert "2*rows" in render(model.explanation, "title", profile)


def test_a_tensor_between_subgraphs_is_let_go_after_its_last_use(monkeypatch):
    network = Network()
    x = network.input("x", (None,))
    for name in "abcdefghijkl":
        x = sine(network, x, name)
    network.output(x, "y")
    model = optimize(network, [open_toy("one", named(*"acegik")), open_toy("other")])
    monkeypatch.setattr(limits, "memory_bytes", 5 * floats(1000).nbytes)
    for size in (2, 3, 1000):
        assert model.run(floats(size))["y"].shape == (size,)
    assert model.explanation.is_open
    with pytest.raises(ArmliteError, match="memory_bytes"):
        model.run(floats(3000))


def test_a_misfit_without_open_sizes_ends_the_run():
    def misfit(layer, *arrays):
        raise Misfit({})

    with pytest.raises(ArmliteError, match="raised Misfit where no size is open"):
        optimize(doubler(), layerwise(layers.Elementwise, misfit, open_sizes=True)).run(floats(2, 3))


def test_pins_hold_in_an_open_plan():
    model = optimize(mixed(), [open_toy(), toy("plain")], pins={"sine": "plain", "last": "ref"})
    run(model, 3, 5, 7)
    assert model.explanation.is_open
    assert homes(model) == {"twice": "open", "dense": "open", "sine": "plain", "last": "ref"}


def test_auto_places_an_open_plan():
    model = optimize(mixed(), ["auto", open_toy("one"), open_toy("other")])
    run(model, 3, 5, 7)
    assert model.explanation.is_open


@pytest.mark.parametrize(("limit", "value"), [("tensor_bytes", 10_000), ("operations", 10_000)])
@pytest.mark.parametrize("set_first", [False, True])
def test_a_size_past_a_limit_gives_the_error_of_a_fixed_model(monkeypatch, limit, value, set_first):
    model = optimize(mixed(), open_toy())
    run(model, *(() if set_first else (3, 5)))
    monkeypatch.setattr(limits, limit, value)
    run(model, 3, 5)
    with pytest.raises(ArmliteError, match=limit) as fixed:
        optimize(mixed(), "ref").run(floats(500, 4))
    with pytest.raises(ArmliteError) as opened:
        run(model, 500)
    assert str(opened.value) == str(fixed.value)
    run(model, 6)
    assert model.explanation.is_open


def test_a_callers_array_is_neither_kept_nor_given_back():
    network = doubler()
    network.output(network.inputs["x"], "same")
    network.output(network.reshape(network.inputs["x"], (-1,)), "flat")
    model = optimize(network, open_toy())
    for rows in (2, 3, 4):
        x = floats(rows, 3).copy()
        results, gone = model.run(x), weakref.ref(x)
        assert not any(np.shares_memory(x, result) for result in results.values())
        assert_allclose(model.run(x, out={"y": x})["same"], floats(rows, 3))
        del x
        assert gone() is None
