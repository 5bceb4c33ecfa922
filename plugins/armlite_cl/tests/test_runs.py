"""Copies, threads, forks, profiles, and the life of device memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import armlite
from armlite import ArmliteError, Network, TensorInfo, layers
from armlite_cl import memory
from armlite_cl.running import enqueue, launcher
from plugins.armlite_cl.tests.support import assert_right, dense, in_python, normal, on_cl


@pytest.fixture
def allocations(monkeypatch):
    """Every buffer that is made during the test and still alive."""
    alive, construct = weakref.WeakSet(), memory.Allocation.__init__

    def watched(self, *arguments):
        construct(self, *arguments)
        alive.add(self)

    gc.collect()  # or weights could be shared with a model that an earlier test left behind
    monkeypatch.setattr(memory.Allocation, "__init__", watched)
    return alive


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64", "complex128"])
def test_any_rank_and_type_makes_the_round_trip(monkeypatch, device, mapped, dtype):
    monkeypatch.setattr(device, "shares_memory", mapped)
    domain = memory.DeviceMemory(device)
    arena = domain.allocate(domain.alignment + 4096)
    for shape in [(), (0, 3), (5,), (2, 1, 3, 1, 2, 1, 1, 3)]:
        info, sent = TensorInfo(shape, dtype), np.asarray(normal(*shape) * 9).astype(dtype)
        view, received = domain.view(arena, domain.alignment, info), np.zeros(shape, dtype)
        domain.write(view, info, sent)
        domain.read(view, info, received)
        np.testing.assert_array_equal(received, sent, strict=True)


def test_what_cl_refuses_goes_to_the_next_backend_through_visible_copies():
    network = Network()
    sums = network.apply(layers.LocalResponseNorm(before=1, after=1), network.tanh(network.input("x", (2, 8))))
    network.output(network.tanh(sums))
    model = armlite.optimize(network, ["cl", "ref"])
    assert [record.backend for record in model.placement] == ["cl", "ref", "cl"]
    assert model.placement[1].refusals == {"cl": "no kernel for LocalResponseNorm"}
    assert len(model.explanation.copies) == 4
    assert_right(model, network, normal(2, 8))


def test_8000_calls_from_four_threads_are_all_right():
    model, inputs = on_cl(dense()), [normal(3, 128, seed=seed) for seed in range(16)]
    expected = [model.run(x)["y"] for x in inputs]

    def wrong_answers(thread):
        turns = [(5 * thread + call) % len(inputs) for call in range(2000)]
        return sum(not np.array_equal(model.run(inputs[turn])["y"], expected[turn]) for turn in turns)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(wrong_answers, range(4))) == [0] * 4


def test_kernels_can_be_enqueued_through_pyopencl_alone(monkeypatch):
    monkeypatch.setattr(enqueue, "_entry_point", lambda: None)
    assert_right(on_cl(dense()), dense(), normal(3, 128))


def test_a_launch_that_the_driver_turns_down_is_tried_again_or_reported(monkeypatch):
    monkeypatch.setattr(enqueue, "_entry_point", lambda: lambda *arguments: -5)
    model = on_cl(dense())
    assert_right(model, dense(), normal(3, 128))
    launch = enqueue.cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        enqueue.cl, "enqueue_nd_range_kernel", lambda queue, kernel, *_: launch(queue, kernel, (3,), (2,))
    )
    with pytest.raises(ArmliteError, match="backend 'cl' failed to run its kernels"):
        model.run(normal(3, 128))


def test_a_profile_has_a_device_time_for_each_group():
    events = [event for event in on_cl(dense()).profile(runs=2).events if event.macs]
    assert [len(event.layers) for event in events] == [2, 1]
    assert all(event.seconds > 0 and event.kernel.startswith("fully connected") for event in events)


def test_a_bad_index_is_an_error_and_spoils_no_later_run():
    network = Network()
    indices = network.input("ids", (3,), "int64")
    network.output(network.apply(layers.Gather(), network.constant(normal(5, 4)), indices, name="embed"))
    model = on_cl(network)
    for bad in (5, -6, 1 << 32, -(1 << 63)):
        with pytest.raises(ArmliteError, match="'embed': an index is out of range for a size of 5"):
            model.run(np.array([0, bad, 1]))
        assert_right(model, network, np.array([4, -5, -1]))


def test_a_run_that_times_out_stops_between_kernels_and_spoils_no_later_run(monkeypatch):
    network = Network()
    network.output(network.apply(layers.Gather(axis=0), network.input("x", (4,)), network.input("at", (1,), "int32")))
    model, x = on_cl(network), np.float32([5, 6, 7, 8])

    def time_is_up():
        raise ArmliteError("timed out")

    with monkeypatch.context() as patch, pytest.raises(ArmliteError, match="timed out"):
        patch.setattr(launcher, "check_deadline", time_is_up)
        model.run(x, [9], timeout=60)
    assert [next(iter(model.run(x, [2], timeout=timeout).values())) for timeout in (None, 60)] == [7, 7]


def test_plans_for_different_shapes_share_their_weights(allocations):
    network = dense(None)
    model, counts = on_cl(network), []
    for rows in (3, 5):
        assert_right(model, network, normal(rows, 128))
        counts.append(sum(allocation.buffer.flags & cl.mem_flags.COPY_HOST_PTR > 0 for allocation in allocations))
    assert counts == [3, 3]


@pytest.mark.parametrize("closed", [True, False])
def test_device_memory_is_freed_at_once(allocations, closed):
    model = on_cl(dense())
    for _ in range(20):
        model.run(normal(3, 128))
    assert len(allocations) == 4  # two matrices, a bias and one arena, however many runs
    gc.disable()
    try:
        if closed:
            model.close()
        else:
            del model
        assert not allocations
    finally:
        gc.enable()


def test_an_arena_beyond_the_limit_of_the_device_is_a_clear_error(device):
    with pytest.raises(ArmliteError, match=r"bytes in one piece, and .* allows"):
        memory.DeviceMemory(device).allocate(device.target.allocation_bytes + 1)


def test_a_forked_child_gets_a_clear_error_and_exits_cleanly():
    printed = in_python("""
        import os, signal, sys, warnings
        import armlite
        from plugins.armlite_cl.tests.support import assert_right, dense, normal, on_cl

        model, x = on_cl(dense()), normal(3, 128)
        model.run(x)
        if not os.fork():
            signal.alarm(120)
            try:
                model.run(x)
            except armlite.ArmliteError as error:
                print(error)
            del model
            with warnings.catch_warnings(record=True) as caught:
                assert_right(armlite.optimize(dense(), ["cl", "ref"]), dense(), x)
            print(caught[0].message)
            sys.exit(0)
        assert os.wait()[1] == 0
        assert_right(model, dense(), x)
    """).splitlines()
    assert len(printed) == 2
    assert all("does not survive a fork" in line and "spawn" in line for line in printed)
