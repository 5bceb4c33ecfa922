"""Carried caches, which grow in place."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper

import armlite
from armlite import ArmliteError
from armlite.layers import Append, Attention, Slice
from armlite.runtime import rooms
from support.onnx import decoders
from support.onnx.chat import Chat
from support.onnx.decoders import CARRY, CONTEXT, blank, halved, sliced, step, windowed
from support.onnx.models import layer_types, load, reals, session


@pytest.fixture
def chat():
    chat = Chat(decoders.group_query())
    chat.say(5, 1, 1)
    return chat


@pytest.mark.parametrize("form", [decoders.group_query, decoders.standard, decoders.multi_head, decoders.spelled_out])
def test_a_token_costs_no_copy_of_the_cache(form, monkeypatch):
    monkeypatch.setattr(rooms, "_FREE_BYTES", 0)
    chat = Chat(form(), fallback=False, threads=2)
    chat.say(6)
    plan, address = chat.model._executor.current_plan(), chat.address
    chat.say(1, 1, 40, 1)
    assert chat.address == address
    chat.say(300, 1)
    assert chat.address != address and chat.model._executor.current_plan() is plan
    assert "Transpose" not in layer_types(chat.model)


@pytest.mark.parametrize(("form", "batch"), [(sliced, 1), (windowed, 1), (windowed, 2)])
def test_a_sliding_window_moves_on_through_its_buffer(form, batch, monkeypatch):
    monkeypatch.setattr(rooms, "_FREE_BYTES", 0)
    monkeypatch.setattr(rooms, "_LEAST_SPARE", 8)
    chat = Chat(form(), batch, fallback=False)
    if form is windowed:
        chat.past = blank(form(), 6, batch)
    chat.say(*[2] + [7] * (batch == 1), *[1] * 5)
    address = chat.address
    chat.say(1, 1)
    assert chat.address == address + 2 * 4 * decoders.SIZE
    with pytest.raises(ArmliteError):
        chat.model.run(step(3, chat.length + 3, batch), timeout=1e-9)
    chat.say(*[1] * 20, tensors="present_key")
    chat.say(*[1] * 20, *[4, 40] * (batch == 1), 1)


def test_a_window_that_its_prompt_overfilled_cannot_be_rewound():
    chat = Chat(sliced())
    chat.say(4)
    chat.rewind(2)
    chat.say(9)
    with pytest.raises(ArmliteError, match="can be rewound"):
        chat.model.rewind(3)


@pytest.mark.parametrize("form", [decoders.group_query, decoders.standard])
def test_a_cache_of_halves_grows_in_place(form):
    network = load(halved(form()))
    model, judge = (armlite.optimize(network, [name], fallback=name == "ref", carry=CARRY) for name in ("cpu", "ref"))
    addresses = set()
    for start, stop in itertools.pairwise([0, 5, 6, 46, 47]):
        feed = step(stop - start, stop)
        feed["x"] = feed["x"].astype(np.float16)
        np.testing.assert_allclose(model.run(feed)["y"], judge.run(feed)["y"], atol=1e-2)
        addresses.add(model._carry.arrays()[0].ctypes.data)
    assert len(addresses) == 1
    events = model.profile(feed | {"mask": np.ones((1, 48), np.int64)}, runs=1).events
    assert {e.kernel for e in events if e.type == "Cast" and e.shape[1:2] == (2,)} == {"view"}


def merged():
    """As optimum merges the decoder for a first run with the one for the others."""
    written, first = decoders.standard(), decoders.standard()
    first.graph.node[-1].input[4:] = ["", ""]
    branches = {}
    for side, graph in ("then_branch", written.graph), ("else_branch", first.graph):
        graph.node[-1].output[:] = names = [f"{side}{index}" for index in range(3)]
        branches[side] = helper.make_graph(graph.node, side, [], [ValueInfoProto(name=name) for name in names])
    del written.graph.node[:]
    written.graph.node.append(helper.make_node("If", ["has_past"], ["y", *CARRY], **branches))
    written.graph.input.append(helper.make_tensor_value_info("has_past", TensorProto.BOOL, [1]))
    return written


def test_a_cache_grows_in_place_in_the_branch_that_the_caller_picks():
    written = merged()
    model, judge, past = armlite.optimize(load(written), ["cpu"], carry=CARRY), session(written), blank(written)
    addresses = []
    for tokens, has_past in (5, False), (1, True), (2, True), (1, True), (3, False), (1, True):
        feed = step(tokens, 1) | {"has_past": np.array([has_past])}
        y, *presents = judge.run(None, feed | past)
        past = dict(zip(past, presents))
        np.testing.assert_allclose(model.run(feed)["y"], y, atol=2e-5)
        addresses.append(model._carry.arrays()[0].ctypes.data)
    assert len(set(addresses[1:4])) == 1


def test_a_head_size_that_the_file_leaves_open_is_found():
    written = decoders.group_query()
    for port in written.graph.input[1:3]:
        port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    Chat(written, backends=["ref"]).say(3, 1)


def test_rotated_halves_become_one_layer():
    chat = Chat(decoders.spelled_out(), batch=2)
    chat.say(3, 1)
    assert layer_types(chat.model).count("Rotary") == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"backends": ["ref"]},
        {"pins": {Append: "ref"}},
        {"pins": {Attention: "ref"}},
        {"backends": ["auto", "cpu", "ref"]},
    ],
    ids=str,
)
def test_backends_that_copy_give_the_same(settings):
    chat = Chat(decoders.group_query(), batch=2, **settings)
    chat.say(5, 1, 1, 1)
    chat.rewind(6)
    chat.say(1, 1)


def test_a_run_that_fails_leaves_the_cache_as_it_was(chat):
    with pytest.raises(ArmliteError, match="out of range"):
        chat.model.run(step(CONTEXT, chat.length + CONTEXT))
    chat.say(1)
    with pytest.raises(ArmliteError):
        chat.model.run(step(200, chat.length + 200), timeout=1e-9)
    with pytest.raises(ArmliteError, match="reset_state"):
        chat.model.run(step(1, chat.length + 1, batch=2))
    with pytest.raises(ArmliteError, match="out of range"):
        chat.model.run(step(1, CONTEXT + 1) | blank(decoders.group_query(), 3))
    chat.say(1, 3)


def looks_up(written):
    """With a last layer that fails if `place` is out of range."""
    written.graph.node.append(helper.make_node("Gather", ["y", "place"], ["picked"], axis=1))
    written.graph.input.append(helper.make_tensor_value_info("place", TensorProto.INT64, []))
    written.graph.output.append(ValueInfoProto(name="picked"))
    return written


@pytest.mark.parametrize("mask", [[1] * 3, [1] * 3 + [0] * 4], ids=["short", "padded"])
def test_a_failed_run_whose_mask_ends_early_leaves_the_cache_as_it_was(mask):
    written = looks_up(decoders.group_query())
    model, judge, past = armlite.optimize(load(written), ["cpu"], carry=CARRY), session(written), blank(written)

    def say(feed):
        feed = feed | {"place": np.array(0)}
        y, *presents = judge.run(["y", *CARRY], feed | past)
        np.testing.assert_allclose(model.run(feed)["y"], y, atol=2e-5)
        past.update(zip(past, presents))

    say(step(5, 5))
    say(step(1, 6))
    early = step(1, 0) | {"mask": np.array([mask])}
    with pytest.raises(ArmliteError, match="out of range"):
        model.run(early | {"place": np.array(9)})
    say(step(1, 7))
    address = model._carry.arrays()[0].ctypes.data
    say(step(1, 8))
    assert model._carry.arrays()[0].ctypes.data == address
    say(early | {"mask": np.array([mask + [0] * 2 * (0 in mask)])})
    say(step(1, 4))


def test_a_seed_is_never_written(chat):
    buffers = {name: reals(1, 2, 9, 16) for name in chat.past}
    before = copy.deepcopy(buffers)
    chat.past, chat.length = {name: buffer[:, :, :4] for name, buffer in buffers.items()}, 4
    chat.say(1, seeds=chat.past)
    chat.say(2)
    np.testing.assert_equal(buffers, before)


def test_a_cache_that_is_looked_at_is_the_callers_own(chat):
    seen = chat.say(1, tensors="present_key")["present_key"]
    wanted = chat.past["past_key"]
    chat.say(1)
    chat.rewind(2)
    chat.say(8)
    np.testing.assert_allclose(seen, wanted, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.copy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_cache_of_its_own(chat, clone):
    other = copy.copy(chat)
    other.model = clone(chat.model)
    chat.rewind(2)
    chat.say(6)
    other.say(1)


def test_a_profile_and_a_reset_leave_nothing_behind(chat):
    chat.model.profile(step(3, 4), runs=1)
    chat.model.profile(runs=1)
    chat.say(1, out={"y": np.empty((1, 1, 64), np.float32)})
    chat.model.reset_state()
    chat.past, chat.length = blank(decoders.group_query()), 0
    chat.say(2, 1)


def test_rewinding_goes_back_without_a_copy(chat):
    address = chat.address
    for length in (7, 3, 0):
        chat.rewind(length)
        chat.say(2, 1)
    assert chat.address == address
    for length in (4, -1, 1.5):
        with pytest.raises(ArmliteError, match="up to the 3 tokens"):
            chat.model.rewind(length)


def test_a_cache_that_may_have_dropped_tokens_is_not_rewound():
    written = decoders.group_query(local_window_size=4, sliding_window_cache=1)
    model = armlite.optimize(load(written), ["ref"], carry=CARRY)
    for start, stop in itertools.pairwise([0, 5, 6]):
        model.run(step(stop - start, stop))
    for unsuited in (model, armlite.optimize(load(written), ["ref"])):
        with pytest.raises(ArmliteError, match="call reset_state"):
            unsuited.rewind(2)


@pytest.mark.parametrize("way", ["ref", "cpu", "file"])
@pytest.mark.parametrize("is_cut_first", [False, True])
def test_a_copied_window_is_not_rewound_as_if_it_held_the_first_tokens(way, is_cut_first, tmp_path):
    network = armlite.Network()
    past, x = network.input("past", (1, None, 2)), network.input("x", (1, None, 2))
    window = Slice(slices=((None, None, 1), (-3, None, 1), (None, None, 1)))
    whole = network.concat([network.apply(window, past) if is_cut_first else past, x], 1)
    network.output(whole if is_cut_first else network.apply(window, whole), "present")
    network.output(network.mean(whole, (1,)), "y")
    if way == "file":
        armlite.compile(network, tmp_path / "window.armlite", carry={"present": "past"})
        model = armlite.load_compiled(tmp_path / "window.armlite")
    else:
        model = armlite.optimize(network, [way], carry={"present": "past"})
    for tokens in (5, 4) if is_cut_first else (5,):  # each leaves the cache longer than it was
        model.run(np.ones((1, tokens, 2), np.float32))
    with pytest.raises(ArmliteError, match="can be rewound"):
        model.rewind(2)
