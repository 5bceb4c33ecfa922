"""`run(timeout=)`. Whatever is slow here waits for an event, so no test depends on the machine's speed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from armlite import ArmliteError, Network, layers, limits, optimize
from armlite.backends import check_deadline
from support.nets import counter, doubler, floats
from support.toys import Interpreted, chain, layerwise, named, toy


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_timeout_is_a_number_of_seconds(timeout):
    with pytest.raises(ArmliteError, match="timeout must be"):
        optimize(doubler(), "ref").run(floats(1, 3), timeout=timeout)


@pytest.mark.parametrize("timeout", [60, np.float32(60), float("inf"), 10**400])
def test_a_run_in_time_gives_its_answer(timeout):
    assert optimize(counter((2,)), "ref").run(floats(2), timeout=timeout)["sum"].tolist() == [0, 1]


def test_a_backend_can_stop_within_a_layer_and_the_state_stays():
    def add(layer, a, b):
        while b[0]:
            check_deadline()
        return a + b

    model = optimize(counter((2,)), layerwise(layers.Elementwise, add))
    model.run(floats(2))
    with pytest.raises(ArmliteError, match=r"timed out after 0.01 s"):
        model.run(floats(2, start=1), timeout=0.01)
    assert model.run(floats(2))["sum"].tolist() == [0, 2]


@pytest.mark.parametrize("others", ["planted", "toy"])
def test_no_layer_starts_once_the_time_is_up(others):
    started = []

    def outlast(layer, x):
        started.append(layer.name)
        with pytest.raises(ArmliteError):
            while True:
                check_deadline()
        return x

    model = optimize(chain("a", "b"), [toy("toy", named("b" * (others == "toy"))), layerwise(layers.Unary, outlast)])
    with pytest.raises(ArmliteError, match="timed out"):
        model.run(floats(2, 3, 5), timeout=0.2)
    assert started == ["a"]


def test_a_loop_stops(monkeypatch):
    monkeypatch.setattr(limits, "loop_iterations", 1 << 60)
    body, network = Network(), Network()
    body.output(body.input("going", (), bool))
    network.output(network.apply(layers.While(condition=body, body=body), network.input("going", (), bool)), "y")
    model = optimize(network, "ref")
    with pytest.raises(ArmliteError, match="timed out"):
        model.run(np.array(True), timeout=0.01)
    assert not model.run(np.array(False))["y"]


def test_waiting_for_another_run_counts():
    entered, release = threading.Event(), threading.Event()
    model = optimize(
        counter((2,)), layerwise(layers.Elementwise, lambda _, a, b: (entered.set(), release.wait(), a + b)[2])
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.run, floats(2))
        try:
            assert entered.wait(30)
            with pytest.raises(ArmliteError, match="timed out"):
                model.run(floats(2), timeout=0.01)
        finally:
            release.set()
    assert model.run(floats(2), timeout=60)["sum"].tolist() == [0, 2]


@pytest.mark.parametrize("closes", [False, True])
def test_compiling_goes_on_after_a_timeout(closes):
    entered, release, closed, compiled = threading.Event(), threading.Event(), threading.Event(), []

    def compile(self, subgraph):
        entered.set()
        release.wait()
        compiled.append(closed.is_set())
        return Interpreted(subgraph, self.memory)

    model = optimize(doubler(), toy("slow", compile=compile, close=lambda self: closed.set()))
    try:
        while not entered.is_set():
            with pytest.raises(ArmliteError, match="timed out"):
                model.run(floats(1, 3), timeout=0.02)
        with pytest.raises(ArmliteError, match="timed out"):
            model.run(floats(2, 3), timeout=0.01)
        if closes:
            model.close()
    finally:
        release.set()
    assert closed.wait(30) if closes else model.run(floats(1, 3), timeout=60)["y"].tolist() == [[0, 2, 4]]
    assert compiled == [False]


def test_an_error_in_compiling_reaches_the_caller():
    network = Network()
    network.output(network.reshape(network.input("x", (None,)), (2, -1)))
    with pytest.raises(ArmliteError, match="cannot take 'x'"):
        optimize(network, "ref").run(floats(3), timeout=60)
