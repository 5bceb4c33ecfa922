"""Pins, and `backends="auto"`."""

import time

import pytest

from armlite import ArmliteError, layers, optimize
from armlite.backends import Task
from support.nets import convolutions, doubler, two_ports
from support.toys import Interpreted, PlanarMemory, assert_right, chain, homes, named, toy


def test_a_layer_is_pinned_by_name():
    network = chain("a", "b", "c")
    model = optimize(network, [toy("first"), toy("second")], pins={"b": "second"})
    assert homes(model) == {"a": "first", "b": "second", "c": "first"}
    assert model.placement[1].refusals == {"first": "the layer is pinned to second"}
    assert_right(model, network)


@pytest.mark.parametrize("key", ["Elementwise", layers.Elementwise, "Elementwise(mul)"])
def test_a_type_is_pinned_and_a_name_outranks_it(key):
    assert homes(optimize(two_ports(), toy("toy"), pins={key: "ref", "add": "toy"})) == {"add": "toy", "mul": "ref"}


def test_a_backend_that_is_only_pinned_to_gets_nothing_else():
    assert homes(optimize(chain("a", "b"), toy("toy"), fallback=False, pins={"b": "ref"})) == {"a": "toy", "b": "ref"}
    with pytest.raises(ArmliteError, match="no backend takes 'a'"):
        optimize(chain("a", "b"), toy("toy", named()), fallback=False, pins={"b": "ref"})


def test_a_pin_follows_its_layer_into_a_fusion():
    assert list(homes(optimize(convolutions(), toy("toy"), pins={"relu1": "ref"})).values()) == ["toy", "ref"]
    with pytest.raises(ArmliteError, match="pinned apart"):
        optimize(convolutions(), toy("toy"), pins={"relu1": "ref", "conv1": "toy"})


@pytest.mark.parametrize("shape", [(2, 3), (None, 3)])
@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"add": "picky"}, "picky does not like it.*change the pin"),
        ({"add": "fickle"}, "fickle changed its mind.*change the pin"),
        ({"add": "nowhere"}, "pinned to the backend 'nowhere', but it is not installed"),
        ({"addd": "ref"}, "did you mean 'add'"),
        ({"Sofmax": "ref"}, "did you mean 'Softmax'"),
        ({"Activation": "ref"}, "neither a layer of this model nor a type"),
        ({"Descriptor": "ref"}, "neither a layer of this model nor a type"),
    ],
)
def test_a_pin_that_cannot_be_honoured_is_an_error(shape, pins, message):
    with pytest.raises(ArmliteError, match=message):
        optimize(doubler(shape), [toy("picky", named()), toy("fickle", rejects=named("add"))], pins=pins)


class Clock:
    """Moves only when a backend says that it has worked, so that no test depends on the machine's speed."""

    now = spinning_until = 0.0

    def backend(self, name, per_layer, takes=lambda layer: True, per_copy=None, spin=0.0):
        """A host's threads `spin` for so long after its run, in which a device takes three times as long."""
        clock = self

        class Memory(PlanarMemory):
            def write(self, *arguments):
                clock.now += per_copy
                super().write(*arguments)

            def read(self, *arguments):
                clock.now += per_copy
                super().read(*arguments)

        class Timed(Interpreted):
            def bind(self, *buffers):
                task = super().bind(*buffers)

                def run():
                    task.run()
                    is_slowed = per_copy is not None and clock.now < clock.spinning_until
                    clock.now += per_layer * len(self.subgraph.layers) * (3 if is_slowed else 1)
                    clock.spinning_until = max(clock.spinning_until, clock.now + spin)

                return Task(run)

        device = {"rank": 1} if per_copy is None else {"memory": Memory(name)}
        return toy(name, takes, compile=lambda self, subgraph: Timed(subgraph, self.memory), **device)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    return clock


@pytest.mark.parametrize(("per_copy", "winner", "loser"), [(0.001, "gpu", "host"), (0.02, "host", "gpu")])
def test_auto_counts_the_copies(clock, per_copy, winner, loser):
    network, backends = (
        chain("a", "b", "c"),
        [clock.backend("host", 0.01), clock.backend("gpu", 0.001, per_copy=per_copy)],
    )
    model = optimize(network, ["auto", *backends])
    assert set(homes(model).values()) == {winner}
    assert model.placement[0].refusals[loser].startswith("measured: ")
    assert_right(model, network)


@pytest.mark.parametrize("order", [1, -1])
def test_auto_drops_an_island_that_costs_more_than_it_saves(clock, order):
    network = chain("lone", "gap", *"abcdef")
    gpu = clock.backend("gpu", 0.001, lambda layer: layer.name != "gap", per_copy=0.01)
    model = optimize(network, ["auto", *[clock.backend("host", 0.01), gpu][::order]])
    assert homes(model) == {"lone": "host", "gap": "host", **dict.fromkeys("abcdef", "gpu")}
    assert "island" in model.placement[0].refusals["gpu"]
    assert_right(model, network)


def test_auto_times_a_backend_once_its_rivals_threads_have_stopped(clock):
    backends = clock.backend("host", 2e-4, spin=0.002), clock.backend("gpu", 1e-4, per_copy=1e-5)
    assert set(homes(optimize(chain("a", "b"), ["auto", *backends])).values()) == {"gpu"}


def test_auto_remembers_for_the_same_graph_and_threads_only(clock):
    backends = ["auto", clock.backend("host", 0.01), clock.backend("gpu", 0.001, per_copy=0.001)]

    def measures(network, threads):
        before = clock.now
        assert set(homes(optimize(network, backends, threads)).values()) == {"gpu"}
        return clock.now > before

    calls = [(chain("a", "b"), 1), (chain("a", "b"), 1), (chain("a", "b"), 2), (chain("a", "b", "c"), 1)]
    assert [measures(*call) for call in calls] == [True, False, True, True]


def test_auto_keeps_pins_and_passes_over_a_broken_backend(clock):
    broken = toy("broken", compile=lambda *_: 1 / 0)
    backends = ["auto", clock.backend("host", 0.01), broken, clock.backend("gpu", 0.001, per_copy=0.001)]
    assert homes(optimize(chain("a", "b"), backends, pins={"b": "host"})) == {"a": "gpu", "b": "host"}


def test_auto_alone_chooses_among_the_installed_backends():
    network = convolutions(6, 4, depth=1)
    model = optimize(network, "auto")
    assert "ref" not in homes(model).values()
    assert_right(model, network)
