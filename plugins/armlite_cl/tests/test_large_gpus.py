"""What only a large GPU is given, on any device: tensor cores are acted out in plain C where there are none."""

import numpy as np
import pytest

from armlite import Network, layers
from armlite.testing import assert_matches_reference
from armlite_cl.kernels.attention import on_tensor_cores
from armlite_cl.kernels.attention.heads import Crew
from armlite_cl.kernels.products import families, winograd
from armlite_cl.kernels.products.tile import Tiling
from armlite_cl.launches import Launch
from plugins.armlite_cl.tests.support import (
    add_attention,
    add_byte_products,
    add_convolution,
    assert_right,
    insist_on_features,
    kernels,
    limited,
    normal,
    on_cl,
)

HALF = {"options": {"precision": "fp16"}, "tolerance": 1e-2}


@pytest.fixture
def gpu(device, monkeypatch):
    insist_on_features(monkeypatch.setattr)
    return limited(large=True, compute_units=4, matrix_unit=device.target.matrix_unit or "plain")


def test_tensor_cores_multiply_halves(monkeypatch, gpu):
    """Several teams along each axis, and a depth that leaves whole rounds and a spare turn."""
    monkeypatch.setattr(families, "choices", lambda *_: [Tiling(4, 2, 16, 8, 2, 2, "tensor cores")])
    network = Network()
    network.output(add_convolution(network, network.input("x", (1, 9, 8, 30)), 70))
    assert_matches_reference(network, gpu, **HALF)


def test_tensor_cores_give_the_bytes_of_the_reference(monkeypatch, gpu):
    monkeypatch.setattr(families, "choices", lambda *_: [Tiling(2, 1, 8, 4, 2, 1, "tensor cores")])
    assert_matches_reference(add_byte_products(Network()), gpu)


@pytest.mark.parametrize(("precision", "used"), [("fp32", False), ("fp16", True)])
def test_float32_stays_off_the_tensor_cores(gpu, precision, used):
    network = Network()
    network.output(network.fully_connected(network.input("x", (16, 32)), normal(16, 32)))
    assert ("tensor cores" in kernels(on_cl(network, gpu, precision=precision))[0]) == used


def test_attention_on_tensor_cores(monkeypatch, gpu):
    monkeypatch.setattr(on_tensor_cores, "CREWS", [Crew(2, 16, 4, 2)])
    assert_matches_reference(add_attention(Network(), 41, 150, 36, window=(70, 9), align="end"), gpu, **HALF)


@pytest.mark.parametrize(("keys", "size", "options"), [(300, 64, {}), (140, 10, {"window": (70, 0), "align": "end"})])
def test_neighbours_share_the_keys_of_a_few_queries(gpu, keys, size, options):
    network = add_attention(Network(), 2, keys, size, **options)
    assert "by 8 in 32 slices" in kernels(on_cl(network, gpu))[0]
    assert_matches_reference(network, gpu)


def test_attention_stores_no_scores_and_guards_queries_that_see_nothing(gpu):
    network = add_attention(Network(), 19, 150, 10, guard="nan")
    query, key, value, mask = (normal(*tensor.shape, seed=seed) for seed, tensor in enumerate(network.sources))
    mask[0, 0, 3], mask[0, 0, 4, :100], mask[0, 0, 5, 70] = -np.inf, -np.inf, np.nan
    model = on_cl(network, gpu)
    assert [kernel.split()[:2] for kernel in kernels(model)] == [["attention,", "staged"]]
    assert_right(model, network, query, key, value, mask)


def test_a_few_long_rows_are_cut_into_parts():
    network = Network()
    x = network.input("x", (1, 2503, 2, 4))
    network.output(network.apply(layers.Normalize(op="layer", axes=(1, 3)), x))
    network.output(network.apply(layers.ArgReduce(op="max", axis=1), x))
    model = on_cl(network, limited(large=True, compute_units=1, group_size=16))
    assert ["in parts" in kernel for kernel in kernels(model)] == [True, True]
    assert_right(model, network, normal(1, 2503, 2, 4) + 100)


def test_winograds_convolution_keeps_an_infinity_to_the_outputs_that_see_it(monkeypatch):
    monkeypatch.setattr(winograd, "_LEAST_MACS_PER_UNIT", 0)
    network = Network()
    network.output(network.tanh(add_convolution(network, network.input("x", (2, 14, 15, 64)), 66)), "y")
    model, picture = on_cl(network, limited(large=True)), normal(2, 14, 15, 64) / 24
    assert "Winograd" in kernels(model)[0]
    assert_right(model, network, picture)
    picture[1, 5, 6, 7] = np.inf
    assert_right(model, network, picture)


def test_a_team_can_share_a_large_depthwise_kernel(monkeypatch, gpu):
    monkeypatch.setattr(Launch, "default", property(lambda launch: launch.variants["teams of 8 in 256"]()))
    network = Network()
    x = network.input("x", (2, 6, 7, 8))
    network.output(network.depthwise_conv2d(x, normal(1, 5, 7, 8), normal(8), padding="same", strides=(2, 1)))
    model = on_cl(network, gpu)
    assert kernels(model) == ["depthwise in teams"]
    assert_right(model, network, normal(2, 6, 7, 8))
