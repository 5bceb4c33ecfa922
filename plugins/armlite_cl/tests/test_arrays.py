"""pyopencl's arrays as inputs and in out=, and the queues that they are on."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import armlite
import armlite_cl
from armlite import ArmliteError, Network
from armlite_cl.memory import DeviceMemory, copies
from armlite_cl.memory.arrays import ClArray
from plugins.armlite_cl.tests.support import dense, in_python, normal, on_cl

X = normal(3, 128)
(Y,) = dense().evaluate(X)


@pytest.fixture(scope="module")
def context(device):
    """A user's own. On Intel's driver a queue does not keep its context alive."""
    return cl.Context([device.handle])


@pytest.fixture(params=["asked for", "passed in", "same context", "out of order"])
def shared(request, device, context):
    """A queue for arrays, and the options of the models that take them."""
    if request.param == "asked for":
        return armlite_cl.command_queue(), {}
    queue = cl.CommandQueue(context)
    if request.param == "passed in":
        return queue, {"queue": queue}
    unordered = device.handle.queue_properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    return cl.CommandQueue(queue.context, None, unordered * (request.param == "out of order")), {"queue": queue}


@contextlib.contextmanager
def stalled(queue):
    """Nothing that is put on the queue runs until the block ends, so whatever waits for that in the block fails."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, [gate])
    rescue = threading.Timer(60, gate.set_status, [cl.command_execution_status.COMPLETE])
    rescue.start()
    try:
        yield gate
        assert gate.command_execution_status != cl.command_execution_status.COMPLETE, "it waited for the device"
    finally:
        rescue.cancel()
        with contextlib.suppress(cl.Error):
            gate.set_status(cl.command_execution_status.COMPLETE)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def through_the_host(*_):
    pytest.fail("an array went through the host")


def squash(*shape):
    network = Network()
    network.output(network.tanh(network.input("x", shape)), "y")
    return network


def test_two_models_chain_in_the_order_of_the_queue_without_the_host(monkeypatch, shared):
    queue, options = shared
    first, second = on_cl(dense(), **options), on_cl(squash(3, 8), **options)
    real, x, y, kept = (cla.to_device(queue, values) for values in (X, X * 0, Y * 0, Y * 0))
    with monkeypatch.context() as patch, stalled(queue):
        for kind in (DeviceMemory, ClArray):
            patch.setattr(kind, "read", through_the_host)
            patch.setattr(kind, "write", through_the_host)
        cl.enqueue_copy(queue, x.data, real.data)  # like a kernel that is launched by hand, it leaves no event
        assert first.run(x, out=y)["y"] is y
        cl.enqueue_fill_buffer(queue, x.data, np.float32(9), 0, x.nbytes)
        second.run({"x": y}, out={"y": y})
        cl.enqueue_copy(queue, kept.data, y.data)
    queue.finish()
    assert_close(kept.get(), np.tanh(Y))


def test_the_events_of_an_array_without_a_queue_are_honoured():
    queue, model = armlite_cl.command_queue(), on_cl(dense())
    real, x, y = (cla.to_device(queue, values) for values in (X, X * 0, Y * 0))
    x, y, other = x.with_queue(None), y.with_queue(None), cl.CommandQueue(queue.context)
    with stalled(other) as gate:
        x.events += [gate, cl.enqueue_copy(other, x.data, real.data)]
        model.run(x, out=y)
        assert y.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    assert_close(y.get(queue), Y)
    assert_close(armlite.optimize(dense(), ["ref"]).run(x)["y"], Y)


@pytest.mark.parametrize("backend", ["cl", "ref"])
def test_offsets_are_honoured(backend):
    queue, model = armlite_cl.command_queue(), armlite.optimize(dense(), [backend])
    inputs, outputs = cla.to_device(queue, np.append(np.float32(7), X)), cla.to_device(queue, np.full(28, 5, "f"))
    model.run(inputs[1:].reshape(3, 128), out=outputs[3:27].reshape(3, 8))
    assert_close(outputs.get(), [5, 5, 5, *Y.flat, 5])


def test_sizes_may_vary_and_be_empty():
    queue, model = armlite_cl.command_queue(), armlite.optimize(dense(None), ["cl", "cpu"])
    for rows in (3, 5, 0, 3):
        x, y = normal(rows, 128), cla.empty(queue, (rows, 8), np.float32)
        model.run(cla.to_device(queue, x), out=y)
        assert_close(y.get(), dense(None).evaluate(x)[0])


def test_what_cannot_be_used_is_refused_with_the_reason(context):
    queue, model = armlite_cl.command_queue(), on_cl(dense())
    foreign = cl.CommandQueue(context)
    small = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 16)
    for make, reason in [
        (lambda shape: cla.empty(foreign, shape, "f"), "another OpenCL context"),
        (lambda shape: cla.empty(queue, shape, "f", order="F"), "strides"),
        (lambda shape: cla.empty(queue, (6, shape[1]), "f")[::2], "strides"),
        (lambda shape: cla.empty(queue, shape, "f")[::-1], "strides"),
        (lambda shape: cla.empty(queue, shape, "i"), "int32"),
        (lambda shape: cla.empty(queue, (4, shape[1]), "f"), "4, "),
        (lambda shape: cla.Array(queue, shape, "f", data=small), "outside its buffer"),
        (lambda shape: cla.Array(queue, shape, "f", data=cl.SVM(np.zeros(shape, "f"))), "shared virtual memory"),
    ]:
        with pytest.raises(ArmliteError, match=f"'x'.*{reason}"):
            model.run(make(X.shape))
        with pytest.raises(ArmliteError, match=f"'y'.*{reason}"):
            model.run(X, out=make(Y.shape))
    with pytest.raises(ArmliteError, match=r"must be a pyopencl\.CommandQueue"):
        on_cl(dense(), queue=queue.context)
    with pytest.raises(ArmliteError, match="in order"):
        on_cl(dense(), queue=cl.CommandQueue(context, None, cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE))


@pytest.mark.parametrize("passed", [False, True])
def test_an_upload_does_not_wait_for_the_work_before_it(monkeypatch, passed):
    monkeypatch.setattr(copies, "LARGE_BYTES", X.nbytes)
    queue = armlite_cl.command_queue()
    model = on_cl(dense(), queue=queue if passed else None)
    x, results = X.copy(), [cla.empty(queue, Y.shape, "f") for _ in range(3)]
    doubled = cla.to_device(queue, 2 * X)
    with stalled(queue):
        if not passed:
            model.run(doubled, out=results[0])
        model.run(x, out=results[1])
        x[...] = -X
    model.run(x, out=results[2])
    assert_close(results[1].get(), Y)
    assert_close(results[2].get(), dense().evaluate(-X)[0])
    assert passed or np.allclose(results[0].get(), dense().evaluate(2 * X)[0], atol=1e-4)


def test_threads_that_share_a_queue_get_their_own_answers(shared):
    queue, options = shared
    model = on_cl(dense(), **options)

    def work(seed):
        inputs = [normal(3, 128, seed=seed * 100 + turn) for turn in range(30)]
        results = [cla.empty(queue, Y.shape, "f") for _ in inputs]
        for turn, (x, y) in enumerate(zip(inputs, results)):
            model.run(cla.to_device(queue, x) if turn % 3 else x, out=y)
        assert_close([y.get() for y in results], dense(90).evaluate(np.concatenate(inputs))[0].reshape(30, 3, 8))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_a_compiled_file_takes_a_queue_and_arrays(context, tmp_path):
    path, options = (
        tmp_path / "model.armlite",
        {"cl": {"queue": (queue := cl.CommandQueue(context))}},
    )
    with pytest.raises(ArmliteError, match="give that option to load_compiled"):
        armlite.compile(dense(), path, ["cl"], options=options)
    armlite.compile(dense(), path, ["cl"])
    model = armlite.load_compiled(path, options=options)
    assert_close(model.run(cla.to_device(queue, X), out=cla.empty(queue, Y.shape, "f"))["y"].get(), Y)


def test_a_process_may_end_while_a_closed_model_is_still_at_work():
    assert "ended" in in_python("""
        import armlite_cl
        from plugins.armlite_cl.tests.support import dense, normal, on_cl

        queue = armlite_cl.command_queue()
        import pyopencl.array as cla

        with on_cl(dense()) as model:
            x = cla.to_device(queue, normal(3, 128))
            for _ in range(200):
                model.run(x, out=cla.empty(queue, (3, 8), "f"))
        print("ended")
    """)
