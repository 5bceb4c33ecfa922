"""The steps of a decoder, as litert-torch spells them."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.optimizer.passes import tidy


def types_after_tidying(network, y):
    """The tidied graph must give what the layers give as they are written."""
    network.output(y, "y")
    rng, tidied = np.random.default_rng(0), tidy(network)
    arrays = [rng.standard_normal(tensor.shape, np.float32) for tensor in network.inputs.values()]
    np.testing.assert_allclose(tidied.evaluate(*arrays)[0], network.evaluate(*arrays)[0], atol=1e-5)
    return [layer.type for layer in tidied.layers if layer.type != "Reshape"]


def binary(network, op, a, b):
    return network.apply(layers.Elementwise(op=op), a, network.constant(np.float32(b)) if type(b) is float else b)


def reshaped(network, x, *shape):
    return network.apply(layers.Reshape(shape=shape), x)


@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize("queries", [1, 5])
def test_attention_with_its_batch_dropped_reads_the_cache_as_it_lies(queries, mask_heads):
    n = armlite.Network()

    def repeated(name):
        single = n.apply(
            layers.Transpose(permutation=(0, 3, 1, 2, 4)), reshaped(n, n.input(name, (1, 7, 2, 4)), 1, 1, 7, 2, 4)
        )
        return reshaped(n, n.apply(layers.Broadcast(shape=(1, 2, 3, 7, 4)), single), 1, 6, 7, 4)

    query = n.apply(layers.Transpose(permutation=(0, 2, 1, 3)), binary(n, "mul", n.input("q", (1, queries, 6, 4)), 0.7))
    key = reshaped(n, binary(n, "mul", repeated("k"), 0.7), 6, 7, 4)
    scores = n.apply(layers.MatMul(transpose_b=True), reshaped(n, query, 6, queries, 4), key)
    scores = binary(n, "add", reshaped(n, scores, 1, 6, queries, 7), n.input("mask", (1, mask_heads, queries, 7)))
    weights = reshaped(n, n.apply(layers.Softmax(), scores), 6, queries, 7)
    y = reshaped(n, n.apply(layers.MatMul(), weights, reshaped(n, repeated("v"), 6, 7, 4)), 1, 6, queries, 4)
    assert types_after_tidying(n, n.apply(layers.Transpose(permutation=(0, 2, 1, 3)), y)) == ["Attention"]


@pytest.mark.parametrize("is_rotation", [True, False])
def test_rotated_halves(is_rotation):
    n = armlite.Network()
    first, second = n.apply_all(layers.Split(axis=3, parts=2), n.input("x", (1, 3, 2, 8)))
    cos, sin = n.input("cos", (3, 1, 4)), n.input("sin", (3, 1, 4))
    left = binary(n, "sub", binary(n, "mul", first, cos), binary(n, "mul", second, sin))
    right = binary(n, "add", binary(n, "mul", second, cos), binary(n, "mul", sin if is_rotation else cos, first))
    assert ("Rotary" in types_after_tidying(n, n.apply(layers.Concat(axis=3), left, right))) == is_rotation


@pytest.mark.parametrize(("shape", "is_norm"), [((1, 4, 1), True), ((1, 1, 4), False)])
def test_a_norm_that_puts_its_axis_back_last(shape, is_norm):
    n = armlite.Network()
    x = n.input("x", (1, 4, 4))
    power = n.apply(layers.Reduce(op="mean", axes=(2,), keep_dims=False), binary(n, "mul", x, x))
    factor = n.apply(layers.Unary(op="rsqrt"), reshaped(n, binary(n, "add", power, 1e-5), *shape))
    assert (types_after_tidying(n, binary(n, "mul", x, factor)) == ["Normalize"]) == is_norm


@pytest.mark.parametrize(("second", "count"), [(np.s_[:, :], 1), (np.s_[::-1], 2), ("T", 2)])
def test_layers_that_look_up_the_same_table_share_the_work(second, count):
    n, table = armlite.Network(), np.arange(36, dtype=np.float32).reshape(6, 6).copy()
    table.flags.writeable = False
    places = n.apply(layers.Cast(dtype=np.dtype(np.int32)), n.input("x", (9,)))
    rows = [
        n.apply(layers.Gather(), n.constant(t), places) for t in (table, table.T if second == "T" else table[second])
    ]
    assert types_after_tidying(n, binary(n, "mul", *rows)).count("Gather") == count
