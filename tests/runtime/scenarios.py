"""Programs that need a process of their own, as they fork, take signals or watch their memory.

python -m tests.runtime.scenarios NAME BACKEND
"""

import atexit
import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from armlite import ArmliteError, Network, layers, optimize
from support.nets import convolutions, counter, doubler, floats, two_ports


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def threaded_model(backend, threads=4):
    """A model with enough work to be shared between threads, an input, and a check of the answer."""
    network = convolutions(32, 32)
    model = optimize(network, backend, threads, fallback=False)
    x = model.sample_inputs()["x"]
    (expected,) = network.evaluate(x)
    return model, x, lambda results: np.testing.assert_allclose(results["y"], expected, rtol=1e-3, atol=1e-4)


def in_child(work):
    """Fork, and let the child leave through the interpreter's ordinary exit."""
    if not (pid := os.fork()):
        signal.alarm(100)
        work()
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def fork(backend):
    """Fork again and again while other threads run and compile, so that locks and workers are caught in use."""
    model, x, check = threaded_model(backend)
    stateful, dynamic, stop = optimize(counter(), backend), optimize(doubler(), backend), threading.Event()

    def keep(work):
        turn = 0
        while not stop.is_set():
            work(turn := turn + 1)

    def child():
        check(model.run(x))
        stateful.reset_state()
        assert stateful.run(floats(4))["sum"].tolist() == [0, 1, 2, 3]
        assert dynamic.run(floats(1000, 3))["y"][-1, -1] == 2 * 2999

    works = [lambda _: model.run(x), lambda _: stateful.run(floats(4)), lambda turn: dynamic.run(floats(turn % 999, 3))]
    threads = [threading.Thread(target=keep, args=[work], daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for _ in range(5):
        in_child(child)
    stop.set()
    for thread in threads:
        thread.join()
    check(model.run(x))


def fork_is_refused(backend):
    model, x, check = threaded_model(backend)
    check(model.run(x))

    def child():
        with pytest.raises(ArmliteError, match="fork"):
            model.run(x)

    in_child(child)
    check(model.run(x))


def pools(backend):
    model, x, check = threaded_model(backend, threads=2)
    check(model.run(x))
    for method in ("spawn", "fork") if backend == "cpu" else ("spawn",):
        with multiprocessing.get_context(method).Pool(2) as pool:
            for results in pool.map(model.run, [x, x]):
                check(results)


def endless_loop():
    def graph(result):
        inner = Network()
        inner.output(result(inner, inner.input("x", (1,))))
        return inner

    network = Network()
    loop = layers.While(
        condition=graph(lambda g, x: g.apply(layers.Elementwise(op="less"), x, g.constant(np.float32(2)))),
        body=graph(lambda g, x: g.tanh(x)),
    )
    network.output(network.apply(loop, network.input("x", (1,))), "y")
    return network


def interrupted(work, after):
    """Repeat `work` until a Ctrl-C, sent `after` so many seconds, comes out of it."""
    started, done = queue.SimpleQueue(), threading.Event()

    def press():
        started.get()
        for wait in (after, 20):  # Python drops one that lands in a finaliser, and a user then presses again
            if not done.wait(wait):
                os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        started.put(None)
        while True:
            work()
    done.set()


def ctrl_c(backend):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
    model, x, check = threaded_model(backend)
    dynamic, loop, rows = optimize(doubler(), backend), optimize(endless_loop(), backend), iter(range(1, 10**6))
    for after in (0.003, 0.011, 0.037):
        interrupted(lambda: model.run(x), after)
        check(model.run(x))
        interrupted(lambda: dynamic.run(floats(next(rows), 3)), after)
        assert dynamic.run(floats(2, 3))["y"][1, 2] == 10
        interrupted(lambda: optimize(convolutions(9, 3 + next(rows) % 50), ["auto", backend]), after)
        interrupted(lambda: loop.run(floats(1)), after)
        assert loop.run(floats(1, start=5))["y"] == 5


def many_runs(backend):
    model, x = optimize(two_ports(), backend, fallback=False), floats(2, 3)
    runs = 100_000 if backend == "cpu" else 20_000
    for turn in range(-2000, runs):
        if turn == 0:
            before = resident_bytes()
        results = model.run(x, x) if turn % 10 else model.run({"a": x, "b": x}, floats=True)
    assert results["product"][1, 2] == 25
    assert resident_bytes() - before < 1 << 20


def many_loads(backend):
    gc.disable()  # closing must be enough
    kept = []
    for turn in range(-20, 200 if backend == "cpu" else 30):
        if turn == 0:
            before = resident_bytes()
        with optimize(convolutions(8, 128, depth=1), backend, 2, fallback=False) as model:  # 0.6 MB of weights
            assert model.run(model.sample_inputs())["y"].any()
        kept.append(model)
    assert resident_bytes() - before < 8 << 20


def shared_idle_workers(backend):
    def threads():
        return set(os.listdir("/proc/self/task"))

    def switches_and_ticks(thread):
        status, stat = (Path("/proc/self/task", thread, name).read_text() for name in ("status", "stat"))
        return status.partition("voluntary_ctxt_switches")[2], stat.rpartition(")")[2].split()[11:13]

    first, x, check = threaded_model(backend)
    others = threads()
    check(first.run(x))
    after_one = threads()
    models = [threaded_model(backend)[0] for _ in range(3)]
    for model in models:
        check(model.run(x))
    assert threads() == after_one >= others and len(after_one) > 1
    workers, last = sorted(after_one - {str(os.getpid())}), None
    for _ in range(50):  # they may spin for a moment, and a busy machine may stretch it
        if last == (last := list(map(switches_and_ticks, workers))):
            return
        time.sleep(0.3)
    raise AssertionError("the workers never came to rest")


def right_answer(backend):
    model, x, check = threaded_model(backend, threads=1)
    check(model.run(x))


def eight_at_once(backend):
    processes = [multiprocessing.get_context("fork").Process(target=right_answer, args=[backend]) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def exit_with_daemons(backend):
    """Daemon threads run until the very end: an exit function that comes after armlite's own still gets answers."""
    answers = queue.SimpleQueue()

    def last_request():
        while not answers.empty():
            answers.get()
        for _ in range(6):
            answers.get(timeout=20)
        print("answered")

    def serve():
        while True:
            answers.put(model.run(x))

    atexit.register(last_request)
    model, x, check = threaded_model(backend, threads=2)
    for _ in range(3):
        threading.Thread(target=serve, daemon=True).start()
    check(answers.get(timeout=60))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
