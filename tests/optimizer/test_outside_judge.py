"""ONNX Runtime runs a network as it was built and as it is tidied, so no mistake of the reference can hide one."""

import os

import numpy as np
import pytest

from armlite import Network, layers
from armlite.optimizer.passes import tidy
from armlite.testing.cases import make_case
from support.onnx.saving import as_subgraph, assert_alike, in_onnxruntime, saved

CASES = int(os.environ.get("ARMLITE_TEST_SEEDS", "8"))
RANDOM = np.random.default_rng(0)


def assert_judged_equal(network, inputs):
    tidied = tidy(network)
    before, after = (in_onnxruntime(saved(as_subgraph(graph)))(*inputs) for graph in (network, tidied))
    assert_alike(network, after, before, inputs, steps=2)
    return [layer.type for layer in tidied.layers]


@pytest.mark.parametrize("kind", ["bottleneck", "chain", "classifier", "graph", "residual", "transformer", "views"])
def test_the_networks_of_the_kit(kind):
    for index in range(CASES):
        case = make_case(kind, index)
        assert_judged_equal(case.network, list(case.inputs.values()))


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def test_what_is_folded_into_a_convolution():
    network = Network()
    x = network.transpose(network.input("x", (2, 3, 7, 7)), (0, 2, 3, 1))
    y = network.conv2d(network.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]), floats(5, 3, 3, 3), strides=2)
    y = network.mul(network.sub(network.transpose(y, (0, 3, 1, 2)), floats(5, 1, 1)), floats(5, 1, 1))
    network.output(network.relu(y, 6))
    assert assert_judged_equal(network, [floats(2, 3, 7, 7)]) == ["Transpose", "Conv2d", "Transpose"]


def test_what_is_recognised_in_a_transformer():
    network = Network()
    x = network.input("x", (2, 5, 8))
    centred = network.sub(x, network.mean(x, -1, keep_dims=True))
    variance = network.add(network.mean(network.mul(centred, centred), -1, keep_dims=True), 1e-5)
    y = network.mul(network.mul(centred, network.apply(layers.Unary(op="rsqrt"), variance)), floats(8))
    query, key, value = (
        network.transpose(network.reshape(network.fully_connected(y, floats(8, 8)), (2, 5, 2, 4)), (0, 2, 1, 3))
        for _ in range(3)
    )
    scores = network.mul(network.apply(layers.MatMul(transpose_b=True), query, key), 0.5)
    y = network.apply(layers.MatMul(), network.softmax(network.add(scores, floats(2, 1, 1, 5))), value)
    y = network.reshape(network.transpose(y, (0, 2, 1, 3)), (2, 5, 8))
    network.output(network.mul(y, network.logistic(y)))
    assert {"Normalize", "Attention", "Unary"} <= set(assert_judged_equal(network, [floats(2, 5, 8)]))
