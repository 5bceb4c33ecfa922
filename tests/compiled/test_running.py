"""A model from a file does what it does from `optimize`."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armlite
from armlite import ArmliteError, ArmliteWarning, Network, layers
from support import nets
from support.onnx import decoders
from support.onnx.models import load, parsed, reals, session


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.parametrize(
    "name",
    ["kws_dscnn_int8.tflite", "lstm_mnist_f32.tflite", "dtln_stage1_hybrid.tflite", "blazeface_short_f16.tflite"],
)
def test_a_public_model_gives_the_same_bytes(models, compiled, name):
    network = armlite.load(models / name)
    stored, fresh = compiled(network, 1), armlite.optimize(network, threads=1)
    assert (stored.inputs, stored.outputs, stored.metadata) == (fresh.inputs, fresh.outputs, network.metadata)
    for seed in range(2):
        assert_same(stored.run(stored.sample_inputs(seed)), fresh.run(fresh.sample_inputs(seed)))


@pytest.mark.parametrize("shape", [(1, 48, 48, 16), (None, None, None, 16)])
def test_threads_are_chosen_at_load(write, shape):
    network = nets.convolutions(48).specialise({"x": armlite.TensorInfo(shape)})
    path, x = write(network, threads=2), reals(1, 48, 48, 16)
    wanted = armlite.optimize(network, "ref").run(x)["y"]
    assert armlite.load_compiled(path).threads == 2
    for threads in (1, 2, 3, 6):
        model = armlite.load_compiled(path, threads)
        assert model._executor._pools[0].plan.steps[0].workload.threads == threads
        with ThreadPoolExecutor(3) as callers:
            for results in callers.map(model.run, [x] * 6):
                np.testing.assert_allclose(results["y"], wanted, atol=1e-4)


def test_state_starts_afresh_and_survives_a_pickle(write):
    path = write(nets.counter((2,)))
    model = armlite.load_compiled(path)
    assert [model.run([1, 2])["sum"].tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    pickled = pickle.dumps(model)
    model.reset_state()
    assert model.run([1, 2])["sum"].tolist() == [1, 2]
    assert pickle.loads(pickled).run([1, 2])["sum"].tolist() == [3, 6]
    armlite.compile(nets.counter((3,)), path)
    with pytest.raises(ArmliteError, match="has changed"):
        pickle.loads(pickled)


def test_out_and_floats(compiled):
    model, out = compiled(nets.quantised_relu()), np.empty(4, np.float32)
    assert model.run(np.float32([-1, 0, 1.5, 4]), floats=True, out=out)["y"] is out
    assert out.tolist() == [0, 0, 1.5, 4]
    with pytest.raises(ArmliteError, match="out= gives it"):
        compiled(nets.doubler()).run(nets.floats(2, 3), out=np.empty((3, 3), np.float32))
    with pytest.raises(ArmliteError, match="only its outputs"):
        model.run(model.sample_inputs(), tensors=["relu"])


@pytest.mark.parametrize("form", [decoders.group_query, decoders.spelled_out])
def test_a_cache_is_carried_in_place(compiled, form):
    written = form()
    model, judge = compiled(load(written), carry=decoders.CARRY), session(written)
    model.run(model.sample_inputs())
    for batch in (1, 2):
        model.reset_state()
        past, total, addresses = decoders.blank(written, batch=batch), 0, set()
        for tokens in (5, 1, 1) if batch > 1 else (1, 5, 1):
            feed = decoders.step(tokens, total := total + tokens, batch)
            y, *presents = judge.run(None, feed | past)
            past = dict(zip(past, presents))
            np.testing.assert_allclose(model.run(feed)["y"], y, atol=2e-5)
            addresses.add(model._carry.arrays()[0].ctypes.data)
        assert len(addresses) == 1


def test_a_window_is_carried_in_place_from_a_first_run_on(compiled):
    written = decoders.group_query(local_window_size=6, sliding_window_cache=1)
    model, judge, past = compiled(load(written), carry=decoders.CARRY), session(written), decoders.blank(written, 6)
    total, addresses = 0, []
    for tokens in (4, 5, 1, 1, 3):
        feed = decoders.step(tokens, total := total + tokens)
        y, *presents = judge.run(None, feed | past)
        past = dict(zip(past, presents))
        np.testing.assert_allclose(model.run(feed)["y"], y, atol=2e-5)
        addresses.append(model._carry.arrays()[0].ctypes.data)
    assert addresses[-1] - addresses[-3] == 4 * 4 * decoders.SIZE


def test_a_mask_that_ends_within_the_cache_finds_a_plan(compiled):
    written = decoders.group_query()
    model, judge, past = compiled(load(written), carry=decoders.CARRY), session(written), decoders.blank(written)
    for tokens, mask in (5, [1] * 5), (1, [1] * 4 + [0] * 2), (1, [1] * 3):
        feed = decoders.step(tokens, 0) | {"mask": np.array([mask])}
        y, *presents = judge.run(None, feed | past)
        past = dict(zip(past, presents))
        np.testing.assert_allclose(model.run(feed)["y"], y, atol=2e-5)


GROWING = """g (int64 turns, float[N] x) => (y) <bool go = {1}> {
    y = Loop(turns, go, x) <body = b (int64 i, bool c, float[M] v) => (bool d, float[K] w) {
        d = Identity(c)
        w = Neg(v)
    }>
}"""


def test_a_loop_ends_at_a_timeout_and_the_model_goes_on(compiled, monkeypatch):
    monkeypatch.setattr(armlite.limits, "loop_iterations", 2**60)
    model = compiled(load(parsed(GROWING)))
    with pytest.raises(ArmliteError, match="timed out"):
        model.run(np.int64(2**59), [1, 2], timeout=0.05)
    assert model.run(np.int64(3), [1, 2, 3])["y"].tolist() == [-1, -2, -3]


def two_inputs(combine):
    network = Network()
    network.output(combine(network, network.input("a", (None, 2)), network.input("b", (None, 2))), "y")
    return network


@pytest.mark.parametrize(
    ("combine", "judge"),
    [(Network.add, np.add), (lambda n, a, b: n.concat([a, b], 0), lambda a, b: np.concatenate([a, b]))],
    ids=["broadcast", "unrelated"],
)
def test_every_pair_of_sizes_gives_the_result_or_an_error(compiled, combine, judge):
    model = compiled(two_inputs(combine))
    for a, b in ((nets.floats(m, 2), nets.floats(n, 2, start=5)) for m in (0, 1, 2, 70) for n in (0, 1, 2, 70)):
        try:
            wanted = judge(a, b)
        except ValueError:
            with pytest.raises(ArmliteError, match=r"cannot take 'a' of shape .* it needs .* >= .*, but "):
                model.run(a, b)
        else:
            assert_same(model.run(a, b), {"y": wanted})


def test_a_branch_that_suits_only_one_size_is_there_for_it(compiled):
    text = """g (bool c, float[N] x) => (y) <int64[2] shape = {2, 3}> {
        y = If(c) <then_branch = a () => (r) { r = Reshape(x, shape) }, else_branch = b () => (s) { s = Flatten(x) }>
    }"""
    model = compiled(load(parsed(text)))
    assert [model.run(np.array(c), nets.floats(n))["y"].shape for c, n in ((True, 6), (False, 5))] == [(2, 3), (5, 1)]
    with pytest.raises(ArmliteError, match="branch"):
        model.run(np.array(True), nets.floats(5))


def test_sizes_that_no_guess_suits_are_worked_out(compiled):
    text = """g (float[A] a, float[B] b, float[C, D] c) => (y) <float[7, 1] w = {1, 1, 1, 1, 1, 1, 1}> {
        both = Concat<axis = 0>(a, b)
        sums = Einsum<equation = "cd,de->c">(c, w)
        y = MatMul(both, sums)
    }"""
    model = compiled(load(parsed(text)))
    assert model.run([1, 2], [3], np.ones((3, 7), np.float32))["y"] == 42


def test_sizes_from_data_may_be_empty(compiled):
    text = """g (float[N] x) => (y) <float zero = {0}> {
        keep = Greater(x, zero)
        kept = Compress(x, keep)
        y = ReduceSum(kept)
    }"""
    model = compiled(load(parsed(text)))
    assert [model.run(x)["y"].item() for x in ([1, -1, 2], [-1, -2], [5])] == [3, 0, 5]


@pytest.mark.parametrize(
    ("constant", "given"), [((3,), (3,)), ((1, 197, 8), (2, 197, 8)), ((1, 3, 1, 1), (2, 3, 5, 4))]
)
def test_an_open_axis_takes_the_size_of_the_constant_that_it_meets(compiled, constant, given):
    network, offsets, x = Network(), nets.floats(*constant), nets.floats(*given)
    network.output(network.add(network.input("x", [None] * len(given)), offsets), "y")
    assert_same(compiled(network).run(x), {"y": x + offsets})


def test_bounds_from_data_may_be_negative(compiled):
    model = compiled(load(parsed("g (float[5] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b) }")))
    for a, b in ((1, 3), (-2, 5), (1, -1), (-4, -2)):
        assert model.run(nets.floats(5), [a], [b])["y"].tolist() == list(range(5))[a:b]


@pytest.mark.filterwarnings("ignore:.*more ways than")  # any of its axes may broadcast
def test_a_carried_picture_starts_at_the_sizes_of_the_frame(compiled):
    text = "g (float[1, 2, H, W] x, float[1, 2, P, Q] past) => (y, present) { present = Add(x, past) y = Neg(present) }"
    model, x = compiled(load(parsed(text)), carry={"present": "past"}), nets.floats(1, 2, 4, 6)
    assert [model.run(x)["y"].sum() for _ in range(2)] == [-x.sum(), -2 * x.sum()]


def test_options_that_would_change_nothing_are_refused(write):
    with pytest.raises(ArmliteError, match="'cpu' takes no options"):
        armlite.load_compiled(write(nets.doubler((2, 3))), options={"cpu": {"target": "portable"}})


class Doubling(layers.Descriptor):
    """No backend has it."""

    def infer(self, inputs):
        return inputs

    def evaluate(self, arrays, inputs, outputs):
        return [arrays[0] * 2]


@pytest.mark.parametrize("shape", [(4,), (None,)])
def test_a_layer_on_ref_is_named_and_the_old_file_stays(tmp_path, shape):
    network, path = Network(), tmp_path / "model.armlite"
    network.output(network.apply(Doubling(), network.relu(network.input("x", shape)), name="mine"), "y")
    path.write_bytes(b"old")
    with pytest.raises(ArmliteError, match=r"'mine' \(Doubling\) \[it is left to ref"):
        armlite.compile(network, path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.armlite"], b"old")


def test_a_file_for_some_sizes_only_says_which(write):
    backend = type("Closed", (armlite.backends.discovery.backend_class("cpu"),), {"open_sizes": False})
    with pytest.warns(ArmliteWarning, match="takes only"):
        model = armlite.load_compiled(write(nets.doubler(), [backend], shapes=[{"x": (2, 3)}, {"x": (5, 3)}]))
    assert [model.run(nets.floats(n, 3))["y"].sum() for n in (2, 5)] == [30, 210]
    with pytest.raises(ArmliteError, match=r"only \(2, 3\) or \(5, 3\)"):
        model.run(nets.floats(3, 3))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_it_too(compiled):
    model, x = compiled(nets.convolutions(48), 2), reals(1, 48, 48, 16)
    wanted = model.run(x)["y"]
    if not (child := os.fork()):
        try:
            os._exit(int(not np.array_equal(model.run(x)["y"], wanted)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_closing_frees_the_file(write):
    path = write(nets.convolutions())

    def is_held():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    with armlite.load_compiled(path, 1) as model:
        model.run(model.sample_inputs())
        assert is_held()
    assert not is_held()
    with pytest.raises(ArmliteError, match=r"closed.*load_compiled"):
        model.run({})


def test_axes_of_one_name_get_a_plan_for_being_equal_and_may_still_differ(compiled):
    """What a branch asks of its sizes does not make them one, so its attention would stay in parts."""
    text = """g (bool c, float[n, 2, s, 8] q, float[n, 2, 8, t] k, float[n, 2, t, 8] v) => (float[n, 2, s, 8] y) {
        y = If(c) <
            then_branch = a () => (float[n, 2, s, 8] z) { p = MatMul(q, k)  w = Softmax(p)  z = MatMul(w, v) },
            else_branch = b () => (float[n, 2, s, 8] u) { u = Neg(q) }
        >
    }"""
    model, plans = compiled(load(parsed(text)), 1), []
    for attends, n, m, t in (True, 2, 2, 5), (False, 2, 3, 0), (True, 3, 3, 6):
        q, k, v = reals(n, 2, 4, 8), reals(m, 2, 8, t), reals(m, 2, t, 8)
        wanted = np.exp(q @ k) / np.exp(q @ k).sum(-1, keepdims=True) @ v if attends else -q
        np.testing.assert_allclose(model.run(np.array(attends), q, k, v)["y"], wanted, atol=1e-5)
        plans.append(model._executor._latest[0])
    assert plans[0] is plans[2] is not plans[1]
    assert len({plans[0].graph.inputs[name].shape[0] for name in "qkv"}) == 1
