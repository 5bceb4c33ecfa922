"""`compare` must blame the layer in which a fault is planted, and no other."""

import numpy as np
import pytest

from armlite import layers, load
from armlite.backends import Task, hookimpl, register_plugin, unregister_plugin
from armlite.tools.comparison import compare
from tests.contract.toys import Interpreted, chain, named, random_graph, toy
from tests.runtime.nets import counter, doubler, floats


def planted(spoil, when):
    """A backend that spoils the result of a layer, when `when(layer, subgraph)` says so."""

    class Faulty(Interpreted):
        def bind(self, inputs, outputs, scratch):
            def run():
                values = dict(zip(self.subgraph.inputs, inputs))
                for layer in self.subgraph.layers:
                    results = layer.evaluate(*(values.get(tensor, tensor.value) for tensor in layer.inputs))
                    values.update(zip(layer.outputs, map(spoil, results) if when(layer, self.subgraph) else results))
                for tensor, buffer in zip(self.subgraph.outputs, outputs):
                    buffer[...] = values[tensor]

            return Task(run)

    return toy("faulty", compile=lambda self, subgraph: Faulty(subgraph, self.memory))


def one_step_off(array):
    spoilt = array.copy()
    spoilt.flat[0] ^= 1
    return spoilt


def crash(_):
    raise RuntimeError("device lost")


@pytest.mark.parametrize("spoil", [lambda x: x * 1.001, lambda x: np.where(x == x.max(), np.nan, x), crash])
def test_only_the_faulty_layer_of_the_faulty_backend_is_blamed(spoil):
    comparison = compare(chain("a", "b", "c", "d"), [toy("sound"), planted(spoil, named("b"))])
    assert [(fault.backend, fault.names) for fault in comparison.faults] == [("faulty", ("b",))]
    assert "sound agrees with ref on 4 layers and 1 fused group" in str(comparison)


def test_an_error_within_the_tolerance_is_measured_but_not_blamed():
    comparison = compare(
        chain(*"abcdefgh"), planted(lambda x: x * np.float32(1.00005), lambda _, s: len(s.layers) == 1)
    )
    assert not comparison.faults
    assert all(check.error > 1e-5 for check in comparison.checks if len(check.names) == 1)


def test_a_fault_that_needs_a_fusion_is_found():
    (fault,) = compare(
        chain("a", "b"), planted(np.negative, lambda layer, s: len(s.layers) > 1 and layer.name == "b")
    ).faults
    assert fault.names == ("a", "b")


@pytest.mark.parametrize("network", [random_graph(1), counter(), doubler()])
def test_a_sound_backend_agrees_on_the_layers_that_it_takes(network):
    comparison = compare(network, toy("sound", lambda layer: not isinstance(layer.descriptor, layers.Concat)))
    assert comparison.checks and not comparison.faults
    assert not any("Concat" in check.type for check in comparison.checks)


def test_given_inputs_are_used():
    backend = planted(lambda x: np.minimum(x, 100), named("add"))
    assert not compare(doubler(), backend).faults
    assert compare(doubler(), backend, {"x": floats(30, 3)}).faults


def test_the_command_finds_one_wrong_bit_in_a_quantised_model(armlite):
    backend = planted(one_step_off, lambda layer, _: layer.outputs[0].name == "conv2")
    plugin = type("Plugin", (), {"armlite_backends": hookimpl(lambda self, register: register(backend))})()
    register_plugin(plugin)
    try:
        faults = armlite.json("compare", "model.tflite", "picture.png", "--backends", "faulty,cpu", status=1)["faults"]
        text = armlite("compare", "model.tflite", "--backends", "faulty,cpu", status=1).stdout
    finally:
        unregister_plugin(plugin)
    culprit = next(layer.name for layer in load("model.tflite").layers if layer.outputs[0].name == "conv2")
    assert [(fault["backend"], fault["names"], fault["error"]) for fault in faults] == [("faulty", [culprit], 1)]
    assert f"faulty is at fault, first in the layer {culprit!r} (Conv2d)" in text and "cpu agrees with ref" in text
