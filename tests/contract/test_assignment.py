"""Each layer goes to the first backend that takes it, and every refusal has a reason."""

import random

import numpy as np
import pytest

from armlite import ArmliteError, Network, layers, limits, optimize
from armlite.backends import Backend, LayerRegistry, Rejected
from support.toys import SHAPE, PlanarMemory, assert_right, chain, homes, named, random_graph, sine, toy


def simple(factory, **support):
    class Simple(Backend):
        name, contract, layers = "simple", 1, LayerRegistry()

    Simple.layers.register(layers.Unary, **support)(factory)
    return Simple


def test_the_first_backend_that_takes_a_layer_gets_it():
    first, second, network = toy("first", named("a", "b")), toy("second", named("b", "c")), chain("a", "b", "c", "d")
    assert homes(optimize(network, [first, second])) == {"a": "first", "b": "first", "c": "second", "d": "ref"}
    assert homes(optimize(network, [second, first])) == {"a": "first", "b": "second", "c": "second", "d": "ref"}
    assert set(homes(optimize(network, ["ref", first])).values()) == {"ref"}


def test_the_reasons_of_preferred_backends_are_kept():
    model = optimize(chain("a", "b", "c"), [toy("first", named("a")), toy("second", named("b"))])
    assert [record.refusals for record in model.placement] == [
        {},
        {"first": "first does not like it"},
        {"first": "first does not like it", "second": "second does not like it"},
    ]
    assert "second does not like it" in model.explain()


def test_the_registry_refuses_by_type_number_type_and_check():
    network = Network()
    x = network.input("x", SHAPE)
    network.output(sine(network, x, "taken"))
    network.output(network.tanh(x, name="checked"))
    network.output(sine(network, network.input("half", SHAPE, "float16"), "half"))
    network.output(network.softmax(x, name="unknown"))
    only_sine = lambda layer: None if layer.descriptor.op == "sin" else "only sine"  # noqa: E731
    model = optimize(network, [simple(lambda layer: np.sin, dtypes=["float32"], check=only_sine)])
    assert {record.layer: record.refusals.get("simple") for record in model.placement} == {
        "taken": None,
        "checked": "only sine",
        "half": "no Unary kernel for float16",
        "unknown": "no kernel for Softmax",
    }


def test_without_fallback_the_error_lists_every_reason():
    backends = [toy("first", named("a")), toy("second", named("a"))]
    with pytest.raises(ArmliteError, match=r"'b'.*first does not like it.*second does not like it.*'c'"):
        optimize(chain("a", "b", "c"), backends, fallback=False)
    assert homes(optimize(chain("a"), backends, fallback=False)) == {"a": "first"}
    assert homes(optimize(chain("a", "b"), [*backends, "ref"], fallback=False))["b"] == "ref"


def test_rejected_layers_are_assigned_again():
    first, second = toy("first", rejects=named("b", "c")), toy("second", rejects=named("c"))
    network = chain("a", "b", "c", "d")
    model = optimize(network, [first, second])
    assert homes(model) == {"a": "first", "b": "second", "c": "ref", "d": "first"}
    assert model.placement[2].refusals == {"first": "first changed its mind", "second": "second changed its mind"}
    assert_right(model, network)
    with pytest.raises(ArmliteError, match="second changed its mind"):
        optimize(network, [first, second], fallback=False)


def test_a_subgraph_is_not_compiled_again_for_a_rejection_elsewhere():
    backend = toy("toy", named("a", "c", "d"), rejects=named("d"))
    optimize(chain("a", "b", "c", "d"), [backend])
    assert [[layer.name for layer in subgraph.layers] for subgraph in backend.compiled] == [["a"], ["c"]]


def test_a_rejection_that_names_no_layer_gives_up_the_whole_subgraph():
    def compile(self, subgraph):
        raise Rejected({})

    assert set(homes(optimize(chain("a", "b"), [toy("vague", compile=compile)])).values()) == {"ref"}


def test_neighbours_on_one_backend_share_a_subgraph_unless_that_makes_a_cycle():
    network = Network()
    start = sine(network, sine(network, network.input("x", SHAPE), "a"), "b")
    network.output(network.sub(sine(network, start, "detour"), start, name="join"))
    backend = toy("toy", named("a", "b", "join"))
    assert_right(optimize(network, [backend]), network)
    assert [[layer.name for layer in subgraph.layers] for subgraph in backend.compiled] == [["a", "b"], ["join"]]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_on_random_backends(seed):
    network, rng, shared = random_graph(seed), random.Random(seed), PlanarMemory("shared")
    memories = {"one": shared, "host": None, "two": PlanarMemory("own"), "three": shared}
    taken, rejected = (
        {name: {layer.name for layer in network.layers if rng.random() < chance} for name in memories}
        for chance in (0.4, 0.15)
    )
    model = optimize(network, [toy(n, named(*taken[n]), memory, named(*rejected[n])) for n, memory in memories.items()])
    order = [*memories, "ref"]
    assert len(set(homes(model).values())) >= 2
    for record in model.placement:
        assert record.backend == next((n for n in memories if record.layer in taken[n] - rejected[n]), "ref")
        assert list(record.refusals) == order[: order.index(record.backend)]
    for run in range(2):
        assert_right(model, network, run)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"refusal": lambda self, layer: 1 / 0}, r"'faulty' failed to check.*ZeroDivisionError"),
        ({"refusal": lambda self, layer: False}, "must give a reason or None"),
        ({"refusal": lambda self, layer: ""}, "must give a reason or None"),
        ({"refusal": lambda self, layer: limits.check("layers", 1 << 60, "it")}, "^it needs"),
        ({"compile": lambda self, subgraph: [][0]}, r"'faulty' failed to compile.*IndexError"),
        ({"compile": lambda self, subgraph: None}, r"'faulty'.*Workload"),
    ],
)
def test_a_faulty_backend_is_named(attributes, message):
    with pytest.raises(ArmliteError, match=message):
        optimize(chain("a"), [toy("faulty", **attributes)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(np.float64), "gave float64"),
        (lambda x: x[0], r"gave float32\[3, 5\]"),
        (lambda x: (x, x), "2 arrays for 1 outputs"),
        (lambda x: np.sin(x, out=x), "read-only"),
    ],
)
def test_a_faulty_layer_function_is_named(function, message):
    model = optimize(chain("a"), [simple(lambda layer: function)])
    with pytest.raises(ArmliteError, match=rf"backend 'simple', in layer 'a'.*{message}"):
        model.run(np.ones(SHAPE, np.float32))
