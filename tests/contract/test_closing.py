"""Every backend that is started is closed once, and never under a run."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armlite
from armlite.backends import Backend, LayerRegistry
from armlite.testing import assert_matches_reference, check_backend
from armlite.tools.comparison import compare
from support.toys import SHAPE, chain, named, toy

X = np.ones(SHAPE, np.float32)


@pytest.fixture
def closed():
    return []


@pytest.fixture
def device(closed):
    return lambda name="device", **more: toy(name, close=lambda self: closed.append(name), **more)


def test_closing_a_model_closes_its_backends_once(device, closed):
    with pytest.raises(armlite.ArmliteError) as caught, armlite.optimize(chain("a"), [device()]) as model:
        model.run(X, tensors=["a"])
        assert not closed
        model.run(X[0])
    assert closed == ["device"], "a traceback that is still held must not keep the device"
    model.close()
    del model, caught
    gc.collect()
    assert closed == ["device"]


def test_so_does_dropping_it(device, closed):
    model = armlite.optimize(chain("a"), [device()])
    model.run(X)
    del model
    assert closed == ["device"]


@pytest.mark.parametrize("use", [lambda model: model.run(X), lambda model: model.profile(X, runs=1)])
def test_a_run_that_is_under_way_finishes_first(closed, use):
    entered, released = threading.Event(), threading.Event()

    class Slow(Backend):
        name, contract, layers = "slow", 1, LayerRegistry()

        def close(self):
            closed.append(self.name)

    def wait(x):
        entered.set()
        assert released.wait(30) and not closed
        return x

    Slow.layers.register(armlite.layers.Unary)(lambda layer: wait)
    model = armlite.optimize(chain("a"), [Slow])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(use, model)
        assert entered.wait(30)
        model.close()
        released.set()
        running.result()
    assert closed == ["slow"]


@pytest.mark.parametrize(
    "arguments", [{"fallback": False}, {"options": {"second": {"unknown": 1}}}, {"pins": {"a": "absent"}}]
)
def test_a_failed_optimize_closes_what_it_started(device, closed, arguments):
    with pytest.raises(armlite.ArmliteError) as _held:
        armlite.optimize(chain("a", "b"), [device(takes=named("a")), toy("second", named())], **arguments)
    assert closed == ["device"]


def test_one_that_fails_to_close_does_not_keep_the_others_open(device, closed):
    model = armlite.optimize(chain("a"), [device("first"), toy("stuck", close=lambda self: 1 / 0), device("last")])
    with pytest.warns(armlite.ArmliteWarning, match="'stuck' failed to close .ZeroDivisionError"):
        model.close()
    assert sorted(closed) == ["first", "last"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_the_device_to_its_parent(device, closed):
    model = armlite.optimize(chain("a"), [device()])
    if not (child := os.fork()):
        model.close()
        os._exit(len(closed))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "tool",
    [
        lambda backend: check_backend(backend, types=["Pad"], cases=1),
        lambda backend: assert_matches_reference(chain("a"), backend),
        lambda backend: compare(chain("a", "b"), backend),
    ],
)
def test_the_tools_close_it_too(device, closed, tool):
    tool(device())
    assert closed == ["device"]
