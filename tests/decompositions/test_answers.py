"""Every decomposition gives its layer's own answer, and keeps a model on a backend that has few layers."""

import itertools
import os

import numpy as np
import pytest

import armlite
from armlite import Network, Quantization, layers
from armlite.backends import decomposes
from armlite.backends.workload import Subgraph
from armlite.decompositions.search import _RULES, ways
from armlite.planning.tracing import traced
from armlite.testing import check_decompositions, make_case
from armlite.testing.agreement import FLOAT_TOLERANCE, allowed_steps, disagreement
from armlite.testing.opening import Opening
from support.toys import toy

FORMATS = [("float32", None), ("float16", None), ("int8", Quantization(0.3, -7)), ("uint8", Quantization(0.02, 131))]


def pads_and_means(dtype, quantization):
    """The forms that convolutional networks have, which random cases seldom hit."""
    network = Network()
    x = network.input("x", (2, 5, 7, 3), dtype, quantization)
    for picture, channels in itertools.product([((0, 0), (0, 0)), ((1, 2), (3, 0))], [(0, 0), (1, 4)]):
        network.output(network.apply(layers.Pad(pads=((0, 0), *picture, channels)), x))
    for axes, keep_dims in itertools.product([(1, 2), (2,), (3,), (1, 3)], [False, True]):
        mean = layers.Reduce(op="mean", axes=axes, keep_dims=keep_dims)
        network.output(network.apply(mean, x, output=quantization and Quantization(0.011, 3)))
    return network


@pytest.mark.parametrize("name", sorted(layers.TYPES.keys() - {"Deferred", "ReadSizes", "SizeList"}))
def test_each_decomposition_agrees_with_its_layer(name):
    rules = {rule.__name__ for rule in _RULES.get(layers.TYPES[name], ())}
    checked = check_decompositions(pads_and_means(*FORMATS[2])) if name == "Pad" else set()
    least = 150 if name == "Unary" else 30 if rules else 8
    for index in range(400):
        if index >= least and rules <= checked:
            break
        case = make_case(name, index)
        checked |= check_decompositions(case.network, case.inputs, case.edge_inputs)
    assert rules <= checked


@pytest.mark.parametrize("op", [op for op in layers.unary.UnaryOp.__args__ if op not in ("not", "real", "imag")])
def test_activations_agree_at_the_extremes(op):
    network = Network()
    network.output(network.apply(layers.Unary(op=op, alpha=-0.5, beta=0.7), network.input("x", (14,))))
    x = np.float32([0, -0.0, 1e-30, 0.4, -0.4, 3, -3, 90, -110, 3e38, -3e38, np.inf, -np.inf, np.nan])
    assert bool(check_decompositions(network, {"x": x})) == (op in armlite.decompositions.activations._STEPS)


@pytest.mark.parametrize("op", ["layer", "rms", "l2"])
@pytest.mark.parametrize("epsilon", [0, 1e-5])
def test_norms_agree_at_the_extremes(op, epsilon):
    network = Network()
    network.output(network.apply(layers.Normalize(op=op, epsilon=epsilon), network.input("x", (6, 3))))
    x = np.float32([1, -2, 4]) * np.float32([[1], [0], [1e20], [5e37], [1e-30], [1]])
    x[-1, 0] = np.inf
    assert "normalize_in_steps" in check_decompositions(network, {"x": x})


def test_the_check_finds_a_decomposition_that_spreads_nan():
    class Same(layers.Descriptor):
        def infer(self, inputs):
            return inputs

        def evaluate(self, arrays, inputs, outputs):
            return arrays

    @decomposes(Same)
    def by_identity_matrix(layer, graph, x):
        return graph.apply(layers.FullyConnected(), x, graph.constant(np.eye(9, dtype=np.float32)))

    network = Network()
    network.output(network.apply(Same(), network.input("x", (4, 9))))
    assert check_decompositions(network, {"x": np.ones((4, 9), np.float32)}) == {"by_identity_matrix"}
    with pytest.raises(AssertionError, match=r"'by_identity_matrix'.*is nan in place of"):
        check_decompositions(network)


def npu(*types):
    return toy("npu", lambda layer: layer.type in types and getattr(layer.descriptor, "groups", 1) == 1)


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
@pytest.mark.parametrize("kernels", [("Conv2d", "Pool2d"), ("Pool2d",), ("DepthwiseConv2d", "Pool2d")], ids="+".join)
def test_pad_and_mean_stay_on_a_backend_with_convolution_or_pooling(kernels, dtype, quantization):
    network, backend = pads_and_means(dtype, quantization), npu(*kernels, "Reshape", "Transpose")
    model = armlite.optimize(network, [backend], fallback=False)
    assert len(backend.compiled) == 1
    (x,) = model.sample_inputs().values()
    if not quantization:
        x[0, 1, 2, 0], x[1, 4, 6, 2] = np.nan, np.inf
    for actual, expected in zip(model.run(x).values(), network.evaluate(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0 if quantization else 1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["blazeface_short_f16.tflite", "mobilenet_v2_224_int8.tflite"])
def test_a_public_model_is_one_subgraph_without_pad_or_mean(models, name):
    backend = npu("Conv2d", "DepthwiseConv2d", "Pool2d", "Elementwise", "Unary", "Reshape")
    model = armlite.optimize(armlite.load(models / name), [backend])
    assert {record.backend for record in model.placement if record.type in ("Pad", "Reduce")} == {"npu"}
    assert len(backend.compiled) == 1


@pytest.mark.parametrize("name", sorted(kind.__name__ for kind in _RULES if kind.__name__ in layers.TYPES))
def test_each_decomposition_holds_at_every_open_size(name):
    applied = 0
    for index in range(int(os.environ.get("ARMLITE_TEST_SEEDS", "8"))):
        case = make_case(name, index)
        opening = Opening(case.network, case.inputs, lambda graph: graph, f"{name} {index}")
        if graph := opening.widest(lambda graph: sum(len(offers) for _, offers in open_ways(graph))):
            offers = open_ways(graph)
            applied += sum(len(each) for _, each in offers)
            for _, arrays in opening.inputs(graph):
                check_at_sizes(graph, offers, list(arrays.values()))
    assert applied


def open_ways(graph):
    with graph.guarding():
        return [(layer, list(ways(layer))) for layer in graph.layers if layer.is_open]


def check_at_sizes(graph, offers, arrays):
    try:
        wanted = graph.evaluate(*arrays)
    except armlite.ArmliteError:
        return
    for layer, each in offers:
        for rule, parts in each:
            changed = graph.with_layers(new for old in graph.layers for new in (parts if old is layer else [old]))
            for tensor, found, answer in zip(graph.results, changed.evaluate(*arrays), wanted):
                steps = allowed_steps(Subgraph(tuple(graph.layers), (), ())).get(tensor, 0)
                assert not disagreement(found, answer, arrays, steps, FLOAT_TOLERANCE), (rule.__name__, answer.shape)


def test_a_decomposition_sees_open_sizes_only_if_it_asks_and_may_leave_no_guard():
    seen = []

    class Same(layers.Unary):
        pass

    Same.__module__ = layers.Unary.__module__  # or it would be shown numbers

    @decomposes(Same)
    def unaware(layer, graph, x):
        seen.append("unaware")

    @decomposes(Same, open_sizes=True)
    def only_when_long(layer, graph, x):
        seen.append("aware")
        return graph.apply(layers.Unary(op="abs"), x) if x.shape[0] > 2 else None

    network = Network()
    network.output(network.apply(Same(op="abs"), network.input("x", (None,))))
    graph = traced(network, ((5,),), {(0, 0): 0}, {})
    assert [each for _, each in open_ways(graph)] == [[]]
    assert seen == ["aware"] and not graph.guards.sizes
