"""Building programs: the caches, the tuner, and drivers that refuse."""

import numpy as np
import pytest

import armlite
from armlite import Network, Quantization, layers
from armlite_cl import building, tuner
from armlite_cl.kernels import pointwise
from armlite_cl.kernels.products import units
from plugins.armlite_cl.tests.support import add_convolution, assert_right, dense, kernels, limited, normal, on_cl


@pytest.fixture
def sources(monkeypatch, tmp_path):
    """An empty cache, and a list of the programs that are built from source."""
    built, construct = [], building.cl.Program

    def watched(context, *arguments):
        built.extend(arguments if len(arguments) == 1 else ())
        return construct(context, *arguments)

    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(building.cl, "Program", watched)
    return built


def test_a_binary_is_cached_for_its_device_and_driver(monkeypatch, device, sources):
    for _ in range(2):
        assert_right(on_cl(dense()), dense(), normal(3, 128))
    assert len(sources) == 1
    monkeypatch.setattr(device, "identity", device.identity + " updated")
    on_cl(dense())
    assert len(sources) == 2


def test_a_binary_that_the_driver_disowns_is_built_again(monkeypatch, sources):
    monkeypatch.setattr(building.DiskCache, "get", lambda cache, key: b"a binary for another driver")
    assert_right(on_cl(dense()), dense(), normal(3, 128))
    assert len(sources) == 1


def test_only_the_layer_whose_kernel_does_not_build_is_handed_back(monkeypatch):
    monkeypatch.setitem(pointwise._FLOAT_UNARY, "sin", "no_such_function({x})")
    network = Network()
    x = network.input("x", (2, 8))
    network.output(network.tanh(x, name="sound"))
    network.output(network.apply(layers.Unary(op="sin"), x, name="broken"))
    model = armlite.optimize(network, ["cl"])
    homes = {record.layer: record for record in model.placement}
    assert (homes["sound"].backend, homes["broken"].backend) == ("cl", "ref")
    assert "could not build" in homes["broken"].refusals["cl"]
    assert_right(model, network, normal(2, 8))


def test_a_kernel_that_is_allowed_only_small_groups_gets_them(monkeypatch):
    launched = []

    def can_run(self, kernel):
        launched.append(kernel.group_size)
        return kernel.group_size <= 8

    monkeypatch.setattr(building.Program, "can_run", can_run)
    network = Network()
    network.output(network.tanh(network.input("x", (2, 8))))
    assert_right(on_cl(network), network, normal(2, 8))
    assert launched[0] > 8 >= launched[-1]
    monkeypatch.setattr(building.Program, "can_run", lambda self, kernel: False)
    assert "work group" in armlite.optimize(network, ["cl"]).placement[0].refusals["cl"]


def test_the_tuner_keeps_the_fastest_variant_and_remembers_it(monkeypatch, sources, capsys):
    rounds, time = [], tuner._Bench.time

    def second_round_wins(bench, trial):
        rounds.append([kernel.label for kernel in trial.values()])
        measured = time(bench, trial)
        assert min(measured.values()) > 0
        return dict.fromkeys(measured, 1.0 if len(rounds) == 2 else 2.0)

    monkeypatch.setattr(tuner, "ROUNDS", 3)
    monkeypatch.setattr(tuner._Bench, "time", second_round_wins)
    for _ in range(2):
        model = on_cl(dense(), tune=True)
        assert len(rounds) == 3
        assert kernels(model) == rounds[1] != rounds[0]
        assert_right(model, dense(), normal(3, 128))
    assert "tuning" in capsys.readouterr().err


def test_an_interrupted_tuner_remembers_nothing(monkeypatch, sources, tmp_path):
    def interrupt(bench, trial):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner._Bench, "time", interrupt)
    with pytest.raises(KeyboardInterrupt):
        on_cl(dense(), tune=True)
    assert not list(tmp_path.glob("cl-tuning/*"))


@pytest.mark.parametrize(
    ("traits", "reason"),
    [({"exact_division": False}, "does not round division"), ({"allocation_bytes": 63}, "in one piece")],
)
def test_a_layer_that_the_device_cannot_do_exactly_or_hold_is_refused(traits, reason):
    network = Network()
    network.output(network.quantize(network.input("x", (2, 8)), np.int8, Quantization(0.1)))
    assert reason in armlite.optimize(network, [limited(**traits)]).placement[0].refusals["cl"]


def test_a_feature_that_does_not_build_is_done_without(monkeypatch):
    monkeypatch.setitem(units._DOTS, "arm", "no_such_function({a})")
    network = Network()
    network.output(add_convolution(network, network.input("x", (1, 2, 2, 4), "int8", Quantization(0.5)), 4))
    model = on_cl(network, limited(dot_product="arm", matrix_unit=None))
    assert "dot product" not in kernels(model)[0]
    assert_right(model, network, np.ones((1, 2, 2, 4), np.int8))
