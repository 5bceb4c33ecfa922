"""Threads, forks, signals and long runs, on the real backends."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from armlite import ArmliteError, available_backends, optimize
from support.nets import convolutions, counter, doubler, floats
from support.toys import Interpreted, toy

linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")


@pytest.fixture(params=["cpu", "cl"])
def backend(request, missing):
    if not any(status.name == request.param and status.available for status in available_backends()):
        missing(f"the {request.param} backend cannot run here")
    return request.param


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_four_threads(work):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))


def program(module, *arguments, **environment):
    process = subprocess.run(
        [sys.executable, "-m", f"tests.runtime.{module}", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout[-200:] + process.stderr
    return process.stdout


def scenario(name, backend, **environment):
    program("scenarios", name, backend, **environment)


@pytest.mark.usefixtures("eager_switching")
def test_8000_calls_from_four_threads_and_none_wrong(backend):
    network = convolutions(20, 16) if backend == "cpu" else convolutions(6, 4)
    model = optimize(network, backend, threads=2, fallback=False)
    inputs = [model.sample_inputs(seed)["x"] for seed in range(12)]
    expected = [model.run(x)["y"] for x in inputs]
    np.testing.assert_allclose(expected[5], network.evaluate(inputs[5])[0], rtol=1e-3, atol=1e-4)

    def right_calls(thread):
        picks = (thread * 3 + turn % 3 for turn in range(2000))
        return sum(np.array_equal(model.run(inputs[pick])["y"], expected[pick]) for pick in picks)

    assert in_four_threads(right_calls) == [2000] * 4


@pytest.mark.usefixtures("eager_switching")
def test_threads_with_different_shapes_share_a_model(backend):
    model = optimize(doubler(), backend, fallback=False)

    def right_calls(thread):
        arrays = (floats(1 + (thread + turn) % 3, 3, start=turn) for turn in range(300))
        return sum(np.array_equal(model.run(x)["y"], 2 * x) for x in arrays)

    assert in_four_threads(right_calls) == [300] * 4


@pytest.mark.usefixtures("eager_switching")
def test_a_stateful_model_takes_its_calls_one_at_a_time(backend):
    model, one = optimize(counter(), backend, fallback=False), np.ones(4, np.float32)
    sums = in_four_threads(lambda thread: [model.run(one, floats=thread == 0)["sum"][3] for _ in range(500)])
    assert sorted(np.concatenate(sums)) == list(range(1, 2001))


def test_a_run_that_is_under_way_outlives_close():
    started, closed = threading.Event(), threading.Event()

    class Waiting(Interpreted):
        def bind(self, *buffers):
            task = super().bind(*buffers)
            return type(task)(lambda: (started.set(), closed.wait(60), task.run()))

    model = optimize(doubler((3,)), toy("slow", compile=lambda self, subgraph: Waiting(subgraph, self.memory)))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.run, floats(3))
        assert started.wait(60)
        model.close()
        closed.set()
    assert running.result()["y"].tolist() == [0, 2, 4]
    with pytest.raises(ArmliteError, match="closed"):
        model.run(floats(3))


@linux
def test_a_forked_child_works_or_is_told_why_not(backend):
    scenario("fork" if backend == "cpu" else "fork_is_refused", backend)


@linux
@pytest.mark.parametrize("name", ["pools", "ctrl_c", "many_runs", "many_loads"])
def test_scenario(backend, name):
    scenario(name, backend)


def test_the_interpreter_exits_cleanly_while_daemon_threads_run(backend):
    assert program("scenarios", "exit_with_daemons", backend) == "answered\n"


@linux
def test_ctrl_c_at_any_place_leaves_no_pointer_lock_or_state_behind(tmp_path):
    places = program("interrupts", "cpu", ARMLITE_CACHE_DIR=str(tmp_path))
    assert {"linker.py", "mapping.py", "executor.py", "state.py"} <= set(re.findall(r"\w+\.py", places))


def test_ctrl_c_within_the_linker_of_macos_and_windows_leaves_nothing_behind():
    places = program("interrupts", "cpu", "llvmlite", "llvm.py", LINKER="llvm")
    assert {"ffi.py", "orcjit.py"} <= set(re.findall(r"\w+\.py", places))


@linux
def test_models_share_workers_that_use_no_cpu_when_idle():
    scenario("shared_idle_workers", "cpu", OPENBLAS_NUM_THREADS="1")


@linux
def test_a_cache_that_is_contended_corrupt_or_unusable_costs_only_a_recompile(tmp_path):
    scenario("eight_at_once", "cpu", ARMLITE_CACHE_DIR=str(tmp_path))
    entries = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert entries
    for path, content in entries.items():
        path.write_bytes(content[:100] + bytes(len(content) - 100))
    scenario("right_answer", "cpu", ARMLITE_CACHE_DIR=str(tmp_path))
    for path, content in entries.items():  # a plan need not pickle to the same bytes twice
        assert any(path.read_bytes()[100:]) if path.parent.name == "plans" else path.read_bytes() == content
    scenario("right_answer", "cpu", ARMLITE_CACHE_DIR=str(next(iter(entries)) / "under a file"))
