"""A backend that refuses a layer is offered its parts, and the model still speaks of the whole layer."""

import numpy as np
import pytest

from armlite import ArmliteError, Network, layers, limits, optimize
from armlite.backends import decomposes
from armlite.testing import assert_matches_reference
from support.toys import SHAPE, PlanarMemory, assert_right, homes, sine, toy


class Wave(layers.Descriptor):
    """`sin(x) + cos(x)`."""

    def infer(self, inputs):
        return inputs

    def evaluate(self, arrays, inputs, outputs):
        return [np.sin(arrays[0]) + np.cos(arrays[0])]


@decomposes(Wave)
def wave_as_sum(layer, graph, x):
    terms = [graph.apply(layers.Unary(op=op), x) for op in ("sin", "cos")]
    return graph.apply(layers.Elementwise(op="add"), *terms)


PARTS = ("Unary(sin)", "Unary(cos)", "Elementwise(add)")


def of(*types):
    return lambda layer, *_: layer.type in types


def basic(name="basic", **attributes):
    return toy(name, of("Unary", "Elementwise"), **attributes)


def waves(kind=Wave, dtype="float32"):
    network = Network()
    x = sine(network, network.input("x", SHAPE, dtype), "before")
    network.output(sine(network, network.apply(kind(), x, name="wave"), "after"), "y")
    return network


def declared(rule):
    kind = type("Odd", (Wave,), {"__module__": __name__})
    decomposes(kind)(rule)
    return kind


def test_a_layer_stays_on_the_backend_that_takes_all_its_parts():
    backend, network = basic(memory=PlanarMemory("own")), waves()
    model = optimize(network, [backend, toy("whole")], fallback=False)
    assert [(r.layer, r.type, r.backend, r.refusals, r.parts) for r in model.placement] == [
        ("before", "Unary", "basic", {}, ()),
        ("wave", "Wave", "basic", {}, PARTS),
        ("after", "Unary", "basic", {}, ()),
    ]
    (subgraph,) = backend.compiled
    assert [layer.name for layer in subgraph.layers] == ["before", "wave", "wave", "wave", "after"]
    assert_right(model, network)
    assert " + ".join(PARTS) in model.explain()
    assert [entry.group for entry in model.explanation.layers] == [1, 1, 1]
    event = model.profile(runs=1).events[1]
    assert " + ".join(PARTS) in event.type
    assert event.layers == ("before", "wave", "after")


def test_a_backend_that_takes_the_layer_gets_it_whole():
    assert optimize(waves(), [toy("whole")]).placement[1].parts == ()


def test_one_refused_part_leaves_the_layer_whole_for_the_next_backend():
    record = optimize(waves(), [toy("unary", of("Unary"))]).placement[1]
    assert (record.backend, record.refusals, record.parts) == ("ref", {"unary": "unary does not like it"}, ())


def test_a_rejected_part_hands_back_the_whole_layer():
    network = waves()
    model = optimize(network, [basic("first", rejects=of("Elementwise")), basic("second")])
    assert homes(model) == {"before": "first", "wave": "second", "after": "first"}
    assert model.placement[1].refusals == {"first": "its part Elementwise: first changed its mind"}
    assert_right(model, network)


def test_pins_speak_of_whole_layers():
    assert homes(optimize(waves(), [basic()], pins={"wave": "ref"}))["wave"] == "ref"
    assert homes(optimize(waves(), [toy("whole"), basic()], pins={Wave: "basic"}))["wave"] == "basic"
    assert homes(optimize(waves(), [basic()], pins={"Unary": "ref"}))["wave"] == "basic"


def test_auto_weighs_layers_that_run_in_parts():
    network = waves()
    model = optimize(network, ["auto", basic("one"), basic("two", memory=PlanarMemory("own"))], fallback=False)
    assert model.placement[1].parts == PARTS
    assert_right(model, network)


def test_parts_are_decomposed_in_their_turn():
    kind = declared(lambda layer, graph, x: graph.apply(Wave(), x))
    assert optimize(waves(kind), [basic()]).placement[1].parts == PARTS


def test_the_way_with_the_fewest_parts_wins():
    kind = declared(lambda layer, graph, x: graph.apply(layers.Unary(op="abs"), wave_as_sum(layer, graph, x)))
    decomposes(kind)(wave_as_sum)
    assert optimize(waves(kind), [basic()]).placement[1].parts == PARTS


def test_a_decomposition_is_not_used_on_its_own_parts():
    kind = declared(lambda layer, graph, x: graph.apply(layer.descriptor, x))
    assert homes(optimize(waves(kind), [basic()]))["wave"] == "ref"


def test_parts_over_a_limit_are_not_offered(monkeypatch):
    def wasteful(layer, graph, x):
        wide = graph.apply(layers.Broadcast(shape=(1000, *SHAPE)), x)
        return wave_as_sum(layer, graph, graph.apply(layers.Reduce(op="max", axes=(0,)), wide))

    network, backend = waves(declared(wasteful)), toy("most", lambda layer: layer.type != "Odd")
    assert homes(optimize(network, [backend]))["wave"] == "most"
    monkeypatch.setattr(limits, "tensor_bytes", 10_000)
    assert homes(optimize(network, [backend]))["wave"] == "ref"


def test_an_output_that_is_an_input_is_still_written():
    kind = declared(lambda layer, graph, x: x)
    model = optimize(waves(kind), [toy("most", of("Unary", "Reshape"))])
    x = np.ones(SHAPE, np.float32)
    assert model.placement[1].parts == ("Reshape",)
    np.testing.assert_allclose(model.run(x)["y"], np.sin(np.sin(x)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda layer, graph, x: 1 / 0, "failed with ZeroDivisionError"),
        (lambda layer, graph, x: graph.apply(layers.Reshape(shape=(-1,)), x), r"gives .*\[30\].* in place of"),
    ],
)
def test_a_faulty_decomposition_is_named(rule, message):
    with pytest.raises(ArmliteError, match=f"decomposition '<lambda>' of layer 'wave'.*{message}"):
        optimize(waves(declared(rule)), [basic()])


def test_the_kit_holds_parts_to_the_layer_s_own_answer():
    assert_matches_reference(waves(), basic())
    with pytest.raises(AssertionError, match="differs from the reference"):
        assert_matches_reference(waves(declared(lambda layer, graph, x: sine(graph, x, None))), basic())


def test_only_built_in_layers_are_widened_from_float16():
    backend = toy("single", lambda layer: layer.type == "Cast" or layer.inputs[0].dtype == np.float32)
    model = optimize(waves(declared(lambda *_: None), "float16"), [backend])
    assert homes(model) == {"before": "single", "wave": "ref", "after": "single"}
    assert model.placement[0].parts == ("Cast", "Unary(sin)", "Cast")


@pytest.mark.parametrize(("backend", "home"), [("cpu", "cpu"), (basic(), "ref")])
def test_layers_in_a_body_are_decomposed_too(backend, home):
    network = Network()
    flag, x = network.input("flag", (), bool), network.input("x", SHAPE)
    network.output(network.apply(layers.If(then_body=waves(), else_body=waves()), flag, x, name="if"), "y")
    model = optimize(network, [backend])
    assert homes(model)["if"] == home
    assert all(record.backend != "ref" for record in model.placement if record.within)
    assert [record.parts for record in model.placement if record.layer == "wave"] == [PARTS, PARTS]
    arrays = np.array(True), np.ones(SHAPE, np.float32)
    np.testing.assert_allclose(model.run(*arrays)["y"], network.evaluate(*arrays)[0], rtol=1e-5)
