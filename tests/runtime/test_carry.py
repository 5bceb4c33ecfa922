"""Outputs that feed the next run."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from armlite import ArmliteError, Network, Quantization, layers, optimize
from armlite.runtime.frame import Frame
from support.nets import floats
from support.toys import open_toy

CARRY = {"next": "past"}
ONES = np.ones((1, 2), np.float32)


def summing(x=(1, 2), past=(1, 2)):
    """y is twice the sum so far."""
    network = Network()
    total = network.add(network.input("past", past), network.input("x", x))
    network.output(total, "next")
    network.output(network.add(total, total), "y")
    return network


def caching(names=()):
    """Appends along axis 1, and gives the sum over it, and the entry at `index`."""
    network = Network()
    x, past = network.input("x", (None, None, 2)), network.input("past", (None, None, 2))
    if names:
        x.axis_names, past.axis_names = ("batch", "new", None), ("batch", "old", None)
    whole = network.concat([past, x], 1)
    network.output(whole, "next")
    network.output(network.apply(layers.Reduce(op="sum", axes=(1,)), whole), "y")
    network.output(network.apply(layers.Gather(axis=1), whole, network.input("index", (), "int32")), "entry")
    return network


def step(model, batch=1, new=1, index=0, **more):
    return model.run({"x": np.ones((batch, new, 2), np.float32), "index": index} | more)["y"][0, 0]


def test_a_fixed_shape_is_state_and_keeps_the_fast_path(monkeypatch):
    model = optimize(summing(), carry=CARRY)
    assert (list(model.inputs), list(model.outputs), list(model.carried)) == (["x"], ["y"], ["past"])
    assert list(model.run(ONES)) == ["y"]
    monkeypatch.delattr(Frame, "run")
    assert [model.run(feed)["y"][0, 0] for feed in (ONES, {"x": ONES})] == [4, 6]
    model.reset_state()
    assert model.run(ONES)["y"][0, 0] == 2


@pytest.mark.parametrize("names", [False, True])
def test_a_cache_starts_empty_with_the_batch_of_the_inputs(names):
    backend = open_toy()
    model = optimize(caching(names), backend, carry=CARRY)
    assert [step(model, 3, new) for new in (4, 1, 1, 2, 1)] == [4, 5, 6, 8, 9]
    with pytest.raises(ArmliteError, match=r"batch is 2 here, but 3 .* reset_state" if names else "cannot take"):
        step(model, 2)
    compiled = len(backend.compiled)
    model.reset_state()
    assert [step(model, 2) for _ in range(40)] == list(range(1, 41))
    assert len(backend.compiled) == compiled


@pytest.mark.parametrize("batch", [1, 3])
def test_an_open_axis_that_does_not_grow_follows_the_inputs(batch):
    model = optimize(summing((None, 2), (None, 2)), "ref", carry=CARRY)
    model.run(floats(batch, 2))
    assert_array_equal(model.run(floats(batch, 2))["y"], 4 * floats(batch, 2))


def test_the_previous_input_does_not_start_empty():
    network = Network()
    x = network.input("x", (None, 2))
    network.output(network.sub(x, network.input("past", (None, 2))), "change")
    network.output(x, "next")
    model, x = optimize(network, open_toy(), carry=CARRY), floats(1, 2, start=1)
    assert_array_equal(model.run(x)["change"], [[1, 2]])
    for _ in range(3):
        x += 5  # what is carried is no view of the caller's array
        assert_array_equal(model.run(x)["change"], [[5, 5]])


@pytest.mark.parametrize("past", [(1, 2), (None, 2)])
def test_a_carried_input_can_be_given(past):
    model, seed = optimize(summing(past=past), "ref", carry=CARRY), 10 * ONES
    assert model.run({"x": ONES, "past": seed})["y"][0, 0] == 22
    assert model.run(ONES)["y"][0, 0] == 24
    assert model.run({"x": ONES, "past": seed})["y"][0, 0] == 22
    assert_array_equal(seed, 10 * ONES)
    with pytest.raises(ArmliteError, match=r"input 'past' wants float32"):
        model.run({"x": ONES, "past": floats(7)})


def test_a_failed_run_changes_nothing():
    model = optimize(caching(), open_toy(), carry=CARRY)
    assert [step(model), step(model)] == [1, 2]
    for more in ({}, {"past": floats(1, 5, 2)}):
        with pytest.raises(ArmliteError, match="Gather"):
            step(model, index=50, **more)
    with pytest.raises(ArmliteError, match="timed out"):
        model.run(floats(1, 1, 2), 0, timeout=0)
    assert step(model) == 3
    fixed = optimize(summing(), "ref", carry=CARRY)
    with pytest.raises(ArmliteError, match="out="):
        fixed.run({"x": ONES, "past": ONES}, out=floats(3))
    assert fixed.run(ONES)["y"][0, 0] == 2


@pytest.mark.parametrize("past", [(1, 2), (None, 2)])
def test_the_options_of_a_run_share_what_is_carried(past):
    model = optimize(summing(past=past), open_toy(), carry=CARRY)
    model.run(ONES)
    results = model.run(ONES, tensors=["next", "past"])
    assert [(name, value[0, 0]) for name, value in results.items()] == [("y", 4), ("next", 2), ("past", 1)]
    results["next"][...] = 99
    assert model.run(ONES, out=(target := floats(1, 2)))["y"] is target and target[0, 0] == 6
    assert model.profile(ONES, runs=1).events and model.profile(runs=1).events
    assert list(model.sample_inputs()) == ["x"]
    assert model.run(ONES, timeout=60)["y"][0, 0] == 8


@pytest.mark.parametrize("past", [(2,), (None,)])
def test_a_quantised_value_starts_at_its_zero_point_and_stays_quantised(past):
    network, steps = Network(), Quantization(0.5, 10)
    total = network.add(network.input("past", past, "int8", steps), network.input("x", (2,), "int8", steps))
    network.output(total, "next")
    network.output(total, "y")
    model = optimize(network, "ref", carry=CARRY)
    assert [model.run(ONES[0], floats=True)["y"][0] for _ in range(3)] == [1, 2, 3]


def test_a_pickle_goes_on_from_where_it_was():
    model = optimize(caching(), "ref", carry=CARRY)
    step(model, new=3)
    assert step(pickle.loads(pickle.dumps(model))) == step(model) == 4


def test_threads_take_turns():
    model = optimize(caching(), open_toy(), carry=CARRY)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: step(model), range(60))) == list(range(1, 61))


def test_placement_needs_no_run():
    model = optimize(caching(), open_toy(), fallback=False, carry=CARRY)
    assert dict(zip(model._executor.inputs, model._executor.latest_shapes))["past"][1] == 0
    assert model.run(model.sample_inputs())


def test_every_output_may_be_carried():
    network = summing()
    del network.outputs["y"]
    model = optimize(network, "ref", carry=CARRY)
    assert model.run(ONES) == model.run(ONES) == {}
    assert model.run(ONES, tensors="next")["next"][0, 0] == 3


def test_an_output_that_turns_out_not_to_fit_is_refused():
    network = Network()
    x = network.input("x", (None, None))
    network.output(network.apply(layers.Reduce(op="sum", axes=(0, 1)), network.input("past", (None, 2))), "y")
    network.output(x, "next")
    model = optimize(network, "ref", carry=CARRY)
    model.run(ONES)
    with pytest.raises(ArmliteError, match=r"'past'.* wants .* is carried \[1, 3\]"):
        model.run(floats(1, 3))
    assert model.run(ONES)["y"] == 2


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        (["next"], "carry maps the name of an output"),
        ({"nxt": "past"}, r"no output: 'nxt' \(did you mean 'next'"),
        ({"next": "pas"}, r"no input: 'pas' \(did you mean 'past'"),
        ({"past": "next"}, "write {'next': 'past'}"),
        ({"next": "past", "y": "past"}, "both 'next' and 'y'"),
        ({"next": "x"}, r"is float32\[1, 2\], so it cannot be carried to 'x', which is float32\[2\]"),
    ],
)
def test_a_wrong_carry_is_explained(carry, message):
    with pytest.raises(ArmliteError, match=message):
        optimize(summing(x=(2,)), "ref", carry=carry)
