"""A model that is past one of `armlite.limits` is refused soon, and before its memory is allocated."""

import cProfile

import numpy as np
import pytest

import armlite
from armlite import Network, layers, limits
from tests.fuzz import seeds
from tests.fuzz.outsized import ONE, OUTSIZED, from_data, loops, nested_subgraphs, pool
from tests.fuzz.processes import python

UNDER_CAPS = """
import json
from tests.fuzz.fuzzer import supervise
from tests.fuzz.outsized import OUTSIZED, refusals
names = list(OUTSIZED)
results = supervise(range(len(names)), lambda n: refusals(names[n]))
print(json.dumps({names[n]: [outcome, details] for n, outcome, details in results}))
"""


@pytest.fixture(scope="module")
def outcomes():
    return python("-c", UNDER_CAPS)


@pytest.mark.parametrize("name", OUTSIZED)
def test_an_outsized_model_is_refused_under_caps_on_memory_and_time(outcomes, name):
    messages, fault = outcomes[name]
    assert fault is None, messages
    assert [f"raise armlite.limits.{OUTSIZED[name][1]}" in message for message in messages] == [True, True], messages


def test_a_window_costs_no_more_than_the_part_of_it_that_covers_the_picture():
    assert armlite.load(pool((1 << 31) - 1)).evaluate(3 * ONE)[0].tolist() == (3 * ONE).tolist()


def test_every_limit_is_tested():
    assert {limit for _, limit, _ in OUTSIZED.values()} == set(limits.__slots__)


@pytest.mark.parametrize(
    ("limit", "data"),
    [
        ("tensor_bytes", pool(3)),
        ("memory_bytes", pool(3)),
        ("operations", pool(3)),
        ("layers", loops(3)),
        ("subgraph_depth", nested_subgraphs()),
        ("loop_iterations", loops(3, nested=True)),
        ("package_bytes", dict(seeds.composed_models())["nnpackage"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_can_be_changed(monkeypatch, limit, data):
    def run():
        model = armlite.optimize(armlite.load(data), ["ref"])
        return model.run(model.sample_inputs())

    with monkeypatch.context() as patch, pytest.raises(armlite.ArmliteError, match=limit):
        patch.setattr(limits, limit, 2)
        run()
    assert run()


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_each_run_counts_its_loops_afresh(monkeypatch, backend):
    monkeypatch.setattr(limits, "loop_iterations", 12)
    model = armlite.optimize(armlite.load(loops(3, nested=True)), [backend])
    for _ in range(3):
        assert model.run(np.float32([1, 2]))["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    "descriptor",
    [
        layers.TransposeConv2d(padding="same", output_padding=(1 << 62, 0)),
        layers.Conv2d(strides=(1 << 30,) * 2, padding=((0, 1 << 33),) * 2),
    ],
    ids=["uncropped output", "padded input"],
)
def test_an_empty_batch_does_not_hide_an_outsized_picture(descriptor):
    network = Network()
    network.output(network.apply(descriptor, network.input("x", (0, 1, 1, 1)), network.constant(ONE)))
    with pytest.raises(armlite.ArmliteError, match="tensor_bytes"):
        network.evaluate(ONE[:0])


def test_tensors_that_are_never_alive_together_do_not_add_up(monkeypatch):
    network = Network()
    x = network.input("x", (1000,))
    for _ in range(50):
        x = network.apply(layers.Unary(op="sin"), x)
    network.output(x)
    monkeypatch.setattr(limits, "memory_bytes", 10_000)
    assert len(armlite.optimize(network, ["ref"]).run(np.ones(1000, np.float32))) == 1


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_sizes_from_data_count_only_while_they_are_held_and_afresh_in_each_run(monkeypatch, backend):
    steps = " ".join(f"t{index + 1} = Sin(t{index})" for index in range(50))
    model = armlite.optimize(armlite.load(from_data(f"t0 = Sin(wide) {steps}", "t50", size=10_000)), [backend])
    monkeypatch.setattr(limits, "memory_bytes", 140_000)
    for _ in range(3):
        assert model.run(np.float32([0]))["t50"].tolist() == [0] * 10_000
    monkeypatch.setattr(limits, "memory_bytes", 30_000)
    with pytest.raises(armlite.ArmliteError, match="memory_bytes"):
        model.run(np.float32([0]))


SHORT_OF_MEMORY = """
import json, sys, numpy as np, armlite
from tests.fuzz.fuzzer import cap_memory

def network(outputs, weights):
    network = armlite.Network()
    x = network.input("x", (1, 4096))
    if weights:
        x = network.fully_connected(x, np.zeros((weights, 4096), np.float32))
    network.output(network.apply(armlite.layers.Tile(repeats=(outputs, 1)), x), "y")
    return network

with open(sys.argv[1], "wb") as file:
    file.write(b"    TFL3")
    file.truncate(64 << 20)
heavy, model = network(1, 4096), armlite.optimize(network(4096, 0), "cpu", 1)
x = np.ones((1, 4096), np.float32)
model.run(x)
cap_memory(32 << 20)
messages = []
for step in lambda: armlite.load(sys.argv[1]), lambda: armlite.optimize(heavy, "cpu", 1), lambda: model.run(x):
    try:
        step()
    except armlite.ArmliteError as error:
        messages.append(str(error) if isinstance(error, MemoryError) else f"not a MemoryError: {error}")
print(json.dumps(messages))
"""


def test_running_out_of_memory_is_explained(tmp_path):
    loading, compiling, running = python("-c", SHORT_OF_MEMORY, tmp_path / "large.tflite")
    assert loading.startswith("there is not enough memory to load the model")
    assert compiling.startswith(("there is not enough memory to compile the model", "cannot allocate"))
    assert running.startswith("there is not enough memory to run the model")


def test_the_work_of_compiling_a_concatenation_grows_with_its_width_and_no_faster():
    def calls(width):
        network = Network()
        x = network.input("x", (4, 8))
        parts = [network.fully_connected(x, np.full((4, 8), index, np.float32)) for index in range(width)]
        network.output(network.apply(layers.Concat(axis=1), *parts), "y")
        with cProfile.Profile() as profile:
            model = armlite.optimize(network, "cpu", 1)
        assert model.run(np.ones((4, 8), np.float32))["y"][3].tolist() == [n // 4 * 8 for n in range(4 * width)]
        return sum(entry.callcount for entry in profile.getstats())

    calls(3)  # which imports and compiles
    assert calls(400) < 10.5 * calls(40)
