"""`compare` must blame the layer in which a fault is planted, and no other."""

from dataclasses import replace

import numpy as np
import pytest

from armlite import Network, Quantization, layers, load
from armlite.backends import Group, Task, hookimpl, register_plugin, unregister_plugin
from armlite.optimizer import passes
from armlite.tools.comparison import compare
from support.nets import convolutions, counter, doubler, floats
from support.toys import SHAPE, Interpreted, chain, named, random_graph, sine, spoiling, toy


def one_step_off(array):
    spoilt = array.copy()
    spoilt.flat[0] ^= 1
    return spoilt


def crash(_):
    raise RuntimeError("device lost")


@pytest.mark.parametrize("spoil", [lambda x: x * 1.001, lambda x: np.where(x == x.max(), np.nan, x), crash])
def test_only_the_faulty_layer_of_the_faulty_backend_is_blamed(spoil):
    comparison = compare(chain("a", "b", "c", "d"), [toy("sound"), spoiling(spoil, named("b"))])
    assert [(fault.backend, fault.names) for fault in comparison.faults] == [("faulty", ("b",))]
    assert "sound agrees with ref on 4 layers and 1 fused group" in str(comparison)


def test_an_error_within_the_tolerance_is_measured_but_not_blamed():
    comparison = compare(
        chain(*"abcdefgh"), spoiling(lambda x: x * np.float32(1.00005), lambda _, s: len(s.layers) == 1)
    )
    assert not comparison.faults
    assert all(check.error > 1e-5 for check in comparison.checks if len(check.names) == 1)


def test_a_fault_that_needs_a_fusion_is_found():
    (fault,) = compare(
        chain("a", "b"), spoiling(np.negative, lambda layer, s: len(s.layers) > 1 and layer.name == "b")
    ).faults
    assert fault.names == ("a", "b")


@pytest.mark.parametrize("network", [random_graph(1), counter(), doubler()])
def test_a_sound_backend_agrees_on_the_layers_that_it_takes(network):
    comparison = compare(network, toy("sound", lambda layer: not isinstance(layer.descriptor, layers.Concat)))
    assert comparison.checks and not comparison.faults
    assert not any("Concat" in check.type for check in comparison.checks)


def test_given_inputs_are_used():
    backend = spoiling(lambda x: np.minimum(x, 100), named("add"))
    assert not compare(doubler(), backend).faults
    assert compare(doubler(), backend, {"x": floats(30, 3)}).faults


class FreesEarly(Interpreted):
    """Runs each layer by itself, and gives a tensor's memory to the next result after its first reader."""

    def bind(self, inputs, outputs, scratch):
        def run():
            values, free = {tensor: array.copy() for tensor, array in zip(self.subgraph.inputs, inputs)}, []
            kept = {*self.subgraph.inputs, *self.subgraph.outputs}
            for layer in self.subgraph.layers:
                (result,) = layer.evaluate(*(values.get(tensor, tensor.value) for tensor in layer.inputs))
                values[layer.outputs[0]] = buffer = free.pop() if free else np.empty_like(result)
                buffer[...] = result
                free += [values[tensor] for tensor in layer.inputs if tensor in values and tensor not in kept]
                kept.update(layer.inputs)
            for tensor, buffer in zip(self.subgraph.outputs, outputs):
                buffer[...] = values[tensor]

        return Task(run)

    @property
    def groups(self):
        return [Group((layer,)) for layer in self.subgraph.layers]


def skipping(dtype):
    """A chain in which the result of "n5" is read again by "join", after "n7"."""
    network = Network()
    x = network.input("x", SHAPE, dtype, Quantization(0.01) if dtype == "int8" else None)
    for index in range(14):
        x = network.apply(layers.Unary(op="cos" if index == 6 else "sin"), x, name=f"n{index}")
        if index == 5:
            skipped = x
        elif index == 7:
            x = network.sub(x, skipped, name="join")
    network.output(x, "y")
    return network


@pytest.mark.parametrize(("dtype", "within_one_step"), [("float32", False), ("int8", False), ("int8", True)])
def test_a_buffer_that_is_freed_early_is_found_and_narrowed_down(dtype, within_one_step):
    hasty = toy("hasty", compile=lambda self, subgraph: FreesEarly(subgraph, None), within_one_step=within_one_step)
    comparison = compare(skipping(dtype), hasty)
    assert [(fault.kind, fault.names) for fault in comparison.faults] == [("subgraph", ("n5", "n6", "n7", "join"))]
    assert "hasty is at fault, first in the run of 'n5', 'n6', 'n7', 'join'" in str(comparison)


def test_the_leeway_of_a_long_subgraph_does_not_hide_it():
    network = skipping("int8")
    x = network.outputs.pop("y")
    for _ in range(5):  # each turn magnifies a step up to sixfold
        x = network.mul(x, network.constant(np.int8(6), Quantization(1.0)), output=Quantization(0.06))
        x = network.apply(layers.Unary(op="cos"), x, output=Quantization(0.01))
    network.output(x)
    hasty = toy("hasty", compile=lambda self, subgraph: FreesEarly(subgraph, None), within_one_step=True)
    assert [fault.names for fault in compare(network, hasty).faults] == [("n5", "n6", "n7", "join")]


def test_a_subgraph_that_spoils_the_input_of_another_is_found():
    class Scribbling(Interpreted):
        def bind(self, inputs, outputs, scratch):
            run = super().bind(inputs, outputs, scratch).run
            return Task(lambda: (run(), inputs[0].fill(0)))

    network = Network()
    x = network.input("x", SHAPE)
    network.output(network.sub(sine(network, x, "a"), x), "y")
    (fault,) = compare(network, toy("rude", named("a"), compile=lambda self, part: Scribbling(part, None))).faults
    assert fault.kind == "model"


def test_rounding_that_a_later_layer_magnifies_is_no_fault():
    network = Network()
    x = sine(network, network.input("x", (4000,)), "a")
    network.output(network.apply(layers.Unary(op="floor"), network.mul(x, 1000)), "y")
    comparison = compare(
        network,
        spoiling(lambda x: x * np.float32(1.000004), lambda layer, part: layer.name == "a" and len(part.layers) > 1),
    )
    assert comparison.outputs[0].error > 1e-4 and not comparison.faults


def test_a_pass_that_changes_the_answer_is_named(monkeypatch):
    def merge_repeated_layers(graph):
        wrong = [replace(layer, descriptor=layer.descriptor.replace(clamp=(0, 0.1))) for layer in graph.layers[:1]]
        return graph.with_layers(wrong + graph.layers[1:])

    assert compare(convolutions(), toy("sound")).optimizer.agrees
    monkeypatch.setattr(passes, "merge_repeated_layers", merge_repeated_layers)
    comparison = compare(convolutions(), toy("sound"))
    assert [(fault.kind, fault.names) for fault in comparison.faults] == [("optimizer", ("merge_repeated_layers",))]
    assert "right without the pass 'merge_repeated_layers'" in str(comparison) and "sound agrees" in str(comparison)


def test_a_pass_that_regroups_what_feeds_a_floor_is_named(monkeypatch):
    def twelfths(*factors):
        net = Network()
        x = net.input("x", (200,))
        for op, factor in factors:
            x = net.apply(layers.Elementwise(op=op), x, net.constant(np.float32(factor)))
        net.output(net.apply(layers.Unary(op="floor"), x), "y")
        return net

    def merge_repeated_layers(graph):
        return twelfths(("mul", 7 / 12))

    model, counts = twelfths(("mul", 7), ("div", 12)), np.arange(200, dtype=np.float32)
    assert compare(model, "cpu", [counts]).optimizer.agrees
    monkeypatch.setattr(passes, "merge_repeated_layers", merge_repeated_layers)
    assert [fault.names for fault in compare(model, "cpu", [counts]).faults] == [("merge_repeated_layers",)]


def test_the_command_finds_one_wrong_bit_in_a_quantised_model(armlite):
    backend = spoiling(one_step_off, lambda layer, _: layer.outputs[0].name == "conv2")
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
