"""One program for all sizes, and decoders whose cache stays on the device."""

import gc
import pickle
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from onnx import TensorProto, ValueInfoProto, helper

import armlite
import armlite_cl
from armlite import ArmliteError, Network, Quantization, layers
from armlite.runtime import rooms
from armlite.testing import assert_matches_reference
from armlite_cl import building, memory, tuner, workload
from plugins.armlite_cl.tests.support import (
    assert_right,
    dense,
    kernels,
    limited,
    normal,
    on_cl,
    picture,
    pictures,
)
from support import packed
from support.onnx import decoders
from support.onnx.chat import Chat
from support.onnx.decoders import CARRY, step
from support.onnx.models import load


@pytest.fixture
def no_relay(monkeypatch):
    """It would be a second program, with a table of its own to send."""
    monkeypatch.setattr(workload, "build_relay", lambda *_: None)


@pytest.fixture
def builds(monkeypatch, no_relay):
    sources, build = [], building._build
    monkeypatch.setattr(building, "_build", lambda *given: sources.append(given[1]) or build(*given))
    return sources


@pytest.fixture
def host_bytes(monkeypatch, device, no_relay):
    """The size of each copy between the host and the device."""
    sizes, copy = [], cl.enqueue_copy

    def counted(queue, *sides, **options):
        sizes.extend(side.nbytes for side in sides if isinstance(side, np.ndarray))
        return copy(queue, *sides, **options)

    monkeypatch.setattr(device, "shares_memory", False)
    monkeypatch.setattr(cl, "enqueue_copy", counted)
    return sizes


def test_a_new_shape_builds_nothing(builds):
    network = pictures()
    model = on_cl(network)
    counts = []
    for shape in [(1, 9, 8), (2, 7, 12), (1, 1, 1), (3, 40, 33), (0, 3, 3), (1, 10, 12), (1, 2, 65)]:
        assert_right(model, network, picture(*shape))
        counts.append(len(builds))
    assert set(counts[1:]) == {counts[0] + 1}


def test_few_rows_and_many_have_kernels_of_their_own():
    network = dense(None)
    model = on_cl(network, limited(large=False))
    for rows in (2, 3, 4, 5, 70):
        assert_right(model, network, normal(rows, 128))
    assert all(" 1x" in few and few != many for few, many in (each.split(" + ") for each in kernels(model)))


def test_no_name_from_the_model_enters_a_program(builds):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 3])
    graph = helper.make_graph([helper.make_node("Tanh", ["x"], ["y"])], "named", [x], [ValueInfoProto(name="y")])
    network = load(helper.make_model(graph))
    model = on_cl(network)
    for rows in (2, 3):
        assert_right(model, network, normal(rows, 3))
    assert "rows" in str(model.explanation.shapes)
    assert "rows" not in builds[-1]


def test_a_sum_of_nothing_goes_to_the_next_backend_and_leaves_the_others_on_cl():
    network = Network()
    network.output(network.apply(layers.Reduce(op="sum", axes=(0,)), network.input("x", (None, 3))))
    model = armlite.optimize(network, ["cl", "cpu"])
    for rows, backend in [(2, "cl"), (3, "cl"), (0, "cpu"), (9, "cl")]:
        assert next(iter(model.run(np.ones((rows, 3), np.float32)).values())).tolist() == [rows] * 3
        assert {record.backend for record in model.placement} == {backend}


def test_empty_rows_launch_nothing():
    network = Network()
    network.output(network.softmax(network.input("x", (None, None))))
    model = on_cl(network)
    for shape in [(2, 3), (4, 5)]:
        assert_right(model, network, normal(*shape))
    assert [event.seconds for event in model.profile(normal(3, 0), runs=1).events if event.kernel] == [0]


def test_a_kernel_that_needs_a_number_is_compiled_for_each():
    network = Network()
    x = network.input("x", (None, 4), "int8", Quantization(0.5))
    network.output(network.apply(layers.Normalize(op="layer", axes=(0,)), x, output=Quantization(0.02)))
    model = on_cl(network)
    for rows in (3, 5, 6):
        assert_right(model, network, picture(rows))


def test_sizes_from_data_reach_cl():
    network = Network()
    found = network.apply(layers.NonZero(), network.input("x", (6,)))
    network.output(network.add(found, found))
    model = armlite.optimize(network, ["cl", "cpu"])
    for x in ([1, 0, 0, 2, 0, 3], [0] * 6, [1] * 6):
        assert_right(model, network, np.float32(x))
    assert [record.backend for record in model.placement] == ["cpu", "cl"]


def test_a_run_keeps_to_the_memory_limit(monkeypatch):
    model = on_cl(dense(None))
    monkeypatch.setattr(armlite.limits, "memory_bytes", 100_000)
    for rows in (2, 3):
        model.run(normal(rows, 128))
    with pytest.raises(ArmliteError, match="memory_bytes"):
        model.run(normal(1000, 128))
    assert_right(model, dense(None), normal(120, 128))  # which fits only with no room to spare


def test_arrays_of_open_size_stay_on_the_device(host_bytes):
    queue, model = armlite_cl.command_queue(), on_cl(dense(None))
    for rows in (3, 5, 40):
        x, y = cla.to_device(queue, normal(rows, 128)), cla.empty(queue, (rows, 8), np.float32)
        host_bytes.clear()
        assert model.run(x, out=y)["y"] is y
        assert not host_bytes
        np.testing.assert_allclose(y.get(), dense(None).evaluate(x.get())[0], atol=1e-4)


def test_open_sizes_are_tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    network = Network()
    network.output(network.tanh(network.input("x", (None, 3))))
    model = on_cl(network, tune=True)
    verdicts = []
    for rows in (2, 3, 9):
        assert_right(model, network, normal(rows, 3))
        verdicts.append(len(list(tmp_path.glob("cl-tuning/*"))))
    assert verdicts[1:] == [verdicts[0] + 1] * 2


def test_a_round_of_tuning_needs_no_other_kernel_and_none_whose_work_it_cannot_know(monkeypatch, tmp_path):
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    offered, time = [], tuner._Bench.time

    def one_kernel(bench, kernels):
        offered.extend(kernel.label for kernel in kernels.values())
        return time(bench, {n: kernel for n, kernel in kernels.items() if kernel.label == "append in place"})

    monkeypatch.setattr(tuner._Bench, "time", one_kernel)
    chat = Chat(decoders.group_query(), backends=["cl"], fallback=False, options={"cl": {"tune": True}})
    chat.say(5)
    assert [label.split(",")[0] for label in offered if "," in label] == ["fully connected"]


def test_a_file_takes_any_size(tmp_path):
    armlite.compile(pictures(), tmp_path / "model.armlite", ["cl"])
    model = armlite.load_compiled(tmp_path / "model.armlite")
    for shape in [(1, 9, 8), (2, 31, 3)]:
        assert_right(model, pictures(), picture(*shape))


@pytest.mark.parametrize(("form", "large"), [(decoders.group_query, True), (decoders.spelled_out, False)])
def test_a_token_moves_none_of_the_cache(form, large, builds, host_bytes):
    chat = Chat(form(), backends=[limited(large=large)], fallback=False)
    chat.say(30)
    host_bytes.clear()
    chat.say(1, 1, 1)
    assert max(host_bytes) <= 33 * 8  # the mask
    chat.rewind(20)
    chat.say(7, 1)
    assert len(builds) == 1


def test_a_cache_outgrows_its_buffer_is_seeded_and_is_pickled(monkeypatch):
    monkeypatch.setattr(rooms, "_FREE_BYTES", 0)
    monkeypatch.setattr(rooms, "_LEAST_SPARE", 2)
    chat = Chat(decoders.group_query(), backends=["cl"], fallback=False)
    chat.say(5, 1, 1, 1, 9)
    chat.past = {name: cache[:, :, :3] * 2 for name, cache in chat.past.items()}
    chat.length = 3
    chat.say(1, seeds=chat.past)
    chat.model.profile(step(1, 5), runs=1)
    chat.model = pickle.loads(pickle.dumps(chat.model))
    chat.say(1, 2)


def test_a_reset_frees_the_cache(monkeypatch):
    arenas, allocate = weakref.WeakSet(), memory.DeviceMemory.allocate

    def watched(self, nbytes):
        arenas.add(arena := allocate(self, nbytes))
        return arena

    monkeypatch.setattr(memory.DeviceMemory, "allocate", watched)
    chat = Chat(decoders.group_query(), backends=["cl"], fallback=False)
    blank = chat.past
    chat.say(5, 1)
    count = len(arenas)
    chat.model.reset_state()
    gc.collect()
    assert len(arenas) == count - 1
    chat.past, chat.length = blank, 0
    chat.say(3, 1)


def test_no_copy_of_a_cache_is_left_on_its_own_queue(device):
    """The kernels that use it are on another."""
    finishes = []

    class Queue(cl.CommandQueue):
        def finish(self):
            finishes.append(super().finish())

    domain, info = memory.DeviceMemory(device, Queue(device.context)), armlite.TensorInfo((4,))
    view = domain.view(domain.allocate(16), 0, info)
    domain.write(view, info, normal(4))
    domain.read(view, info, np.empty(4, np.float32))
    assert len(finishes) == 2


def test_a_sliding_window_moves_on_through_its_buffer(host_bytes):
    chat = Chat(decoders.sliced(), backends=["cl"], fallback=False)
    chat.say(2, 7, 1)
    host_bytes.clear()
    chat.say(*[1] * 8)
    assert max(host_bytes) == 4 * decoders.HEADS * decoders.SIZE  # one token


def test_a_cache_of_halves_is_read_as_it_is():
    network = load(decoders.halved(decoders.standard()))
    model, judge = (armlite.optimize(network, [name], fallback=name == "ref", carry=CARRY) for name in ("cl", "ref"))
    for tokens, total in [(5, 5), (1, 6), (1, 7)]:
        feed = step(tokens, total)
        feed["x"] = feed["x"].astype(np.float16)
        np.testing.assert_allclose(model.run(feed)["y"], judge.run(feed)["y"], atol=1e-2)
    events = model.profile(feed, runs=1).events
    assert {e.kernel for e in events if e.type == "Cast" and e.shape[1:2] == (decoders.KEY_HEADS,)} == {"view"}


def test_a_window_that_slides_by_half_a_vector_is_not_loaded_in_vectors(monkeypatch, builds):
    """A GPU would fault on such a load."""
    monkeypatch.setattr(decoders, "SIZE", 6)
    network = load(decoders.halved(decoders.sliced()))
    model = armlite.optimize(network, ["cl", "ref"], carry=CARRY, pins={"Attention": "ref"})
    feed = step(7, 7)
    model.run(feed | {"x": feed["x"].astype(np.float16)})
    assert "ushort4" not in builds[0].rpartition("__kernel")[2]


def test_a_cache_of_fixed_length_gets_its_token_at_a_position_that_cl_works_out():
    network = Network()
    past, at = network.input("past", (1, 1, 300, 32)), network.input("at", (1,), "int32")
    present = network.apply(layers.Append(length=300), past, network.input("new", (1, 1, 32)), network.add(at, at))
    network.output(present, "present")
    network.output(network.mean(present, (0, 1, 3)), "y")
    model = armlite.optimize(network, ["cl"], fallback=False, carry={"present": "past"})
    for position in (4, 1, 9):
        y = model.run({"at": np.int32([position]), "new": np.ones((1, 1, 32), np.float32)})["y"]
    assert np.flatnonzero(y).tolist() == [2, 8, 18]


def test_angles_keep_their_digits_in_fp16():
    network = Network()
    positions = network.apply(layers.Cast(dtype=np.dtype(np.float32)), network.input("positions", (1, 3), "int32"))
    angles = network.apply(layers.MatMul(), network.constant(np.float32([[1], [0.37]])), positions)
    network.output(network.apply(layers.Unary(op="sin"), network.concat([angles, angles], 0)))
    gpu = limited(large=True, matrix_unit="plain")
    assert_right(on_cl(network, gpu, precision="fp16"), network, np.int32([[5, 2049, 4099]]), tolerance=2e-3)


def test_a_failed_run_leaves_the_cache_as_it_was():
    chat = Chat(decoders.group_query(), backends=["cl"], fallback=False)
    chat.say(5, 1)
    with pytest.raises(ArmliteError):
        chat.model.run(step(1, 7), timeout=1e-9)
    with pytest.raises(ArmliteError, match="out of range"):
        chat.model.run(step(decoders.CONTEXT, decoders.CONTEXT + 6))
    chat.say(1, 2)


def test_a_cache_that_another_backend_reads_stays_on_the_host():
    chat = Chat(decoders.group_query(), backends=["cl", "cpu"], pins={"Attention": "cpu"})
    chat.say(5, 1, 1)
    assert {record.backend for record in chat.model.placement if record.type == "Append"} == {"cl"}


def test_a_decoder_runs_from_a_file(tmp_path, host_bytes):
    chat = Chat(written := decoders.standard())
    armlite.compile(load(written), tmp_path / "model.armlite", ["cl"], carry=CARRY)
    chat.model = armlite.load_compiled(tmp_path / "model.armlite")
    chat.say(30)
    host_bytes.clear()
    chat.say(1, 1)
    assert max(host_bytes) == 4 * decoders.HEADS * decoders.SIZE  # one token


@pytest.mark.parametrize("family", ["direct", "tiled"])
def test_keys_past_the_lengths_are_not_read(family):
    network = Network()
    q, k, v = (network.input(name, (2, tokens, 8)) for name, tokens in zip("qkv", (6, 11, 11)))
    op = layers.Attention(heads=2, scale=0.5, causal=True, align="end")
    network.output(network.apply(op, q, k, v, network.input("lengths", (2,), "int32")))
    keys = normal(2, 11, 8)
    keys[0, 7:] = np.nan
    arrays = {"q": normal(2, 6, 8), "k": keys, "v": keys, "lengths": np.int32([7, 99])}
    assert_matches_reference(network, "cl", arrays, options={"kernels": family})


def test_packed_weights_stay_packed_and_a_gather_shares_them(monkeypatch):
    uploads, construct = [], memory.Allocation.__init__

    def watched(self, device, nbytes, flags, contents=None):
        uploads.append(0 if contents is None else nbytes)
        construct(self, device, nbytes, flags, contents)

    monkeypatch.setattr(memory.Allocation, "__init__", watched)
    network = Network()
    fields, weights = packed.matrix(network, 200, 256)
    rows = network.apply(layers.PackedGather(**fields), *weights, network.input("ids", (3,), "int32"))
    network.output(network.apply(layers.PackedFullyConnected(**fields), rows, *weights))
    assert_right(on_cl(network), network, np.int32([0, -1, 77]))
    assert sum(uploads) <= 200 * 256 * 5 // 8 + 4
