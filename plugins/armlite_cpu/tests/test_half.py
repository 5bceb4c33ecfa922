"""What a target with half-precision arithmetic keeps in it, and what stays float32."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.tools.comparison import compare
from plugins.armlite_cpu.tests.support import HalfStandIn, Net, backend_for, kernels, workload
from support.branching import Branching

HALF = backend_for(HalfStandIn, 64 << 10)


def error(net, *inputs, model=None):
    """As a share of the largest value."""
    inputs = inputs or [net.rng.normal(size=tensor.shape).astype(np.float32) for tensor in net.inputs.values()]
    (got,) = (model or armlite.optimize(net, [HALF], 2, fallback=False)).run(*inputs).values()
    (wanted,) = armlite.optimize(net, ["ref"]).run(*inputs).values()
    return np.abs(got - wanted).max() / np.abs(wanted).max()


@pytest.mark.parametrize("seed", range(4))
def test_random_branches_are_close(seed):
    assert 1e-5 < error(Branching(seed, (2, 7, 9, 8))) < 0.02


def test_one_plan_serves_every_size():
    net = Branching(7, (None, None, None, 8), steps=5)
    model = armlite.optimize(net, [HALF], 2, fallback=False)
    for shape in [(1, 6, 5), (2, 1, 1), (1, 19, 22)]:
        assert error(net, net.rng.normal(size=(*shape, 8)).astype(np.float32), model=model) < 0.02


def test_tensors_between_products_take_half_the_room():
    net = Net()
    x = net.conv(net.picture(1, 32, 32, 1), 64)
    net.output(net.conv(net.apply(layers.Transpose(permutation=(0, 2, 1, 3)), net.concat([x, x], 1)), 1, 9, strides=8))
    assert workload(net, HALF).scratch_bytes < 0.6 * workload(net, backend_for(HalfStandIn.__base__)).scratch_bytes


@pytest.mark.parametrize("kind", ["fully connected", "convolution", "product"])
def test_long_sums_do_not_stall(kind):
    """In half precision, 2,048 plus 1 is 2,048."""
    net = Net()
    x = net.input("x", (1, 3, 12, 1000) if kind == "convolution" else (9, 9000))
    if kind == "product":
        net.output(net.apply(layers.MatMul(transpose_b=True), x, x))
    elif kind == "convolution":
        net.output(net.conv2d(x, np.ones((8, 3, 3, 1000), np.float32)))
    else:
        net.output(net.fully_connected(x, np.ones((8, 9000), np.float32)))
    assert error(net, np.ones(x.shape, np.float32)) == 0


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_beyond_its_range_stay_float32(scale):
    net = Net()
    net.output(net.fully_connected(net.input("x", (4, 20)), (net.rng.normal(size=(9, 20)) * scale).astype(np.float32)))
    assert error(net) < 1e-6


def test_coordinates_are_worked_out_in_float32():
    net = Net()
    bins = net.softmax(net.input("x", (50, 16)))
    reach = net.fully_connected(bins, np.arange(16, dtype=np.float32)[None] + 0.001)
    net.output(net.mul(net.add(reach, np.arange(50, dtype=np.float32)[:, None] * 100), np.float32(32)))
    assert error(net) < 1e-6


def test_squares_and_means_have_the_range_of_float32():
    net = Net()
    x = net.conv2d(net.picture(1, 40, 40, 8), np.eye(8, dtype=np.float32).reshape(8, 1, 1, 8) * 500)
    net.output(net.conv(net.mul(net.mean(net.apply(layers.Unary(op="square"), x), (1, 2), keep_dims=True), 1e-5), 8))
    assert error(net) < 0.005


@pytest.mark.parametrize("op", ["silu", "logistic", "hard_swish"])
def test_an_activation_is_right_for_every_half_float(op):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x, same = halves[np.isfinite(halves)].astype(np.float32).reshape(-1, 8), np.eye(8, dtype=np.float32)
    net = Net()
    net.output(
        net.fully_connected(net.apply(layers.Unary(op=op), net.fully_connected(net.input("x", x.shape), same)), same)
    )
    got, wanted = (next(iter(armlite.optimize(net, [each]).run(x).values())) for each in (HALF, "ref"))
    assert (got == got.astype(np.float16)).all()
    np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=1e-3 if op == "hard_swish" else 3e-4)


def attending(tokens, weights, **fields):
    """Three heads of 12, between products."""
    net = Net()
    x = net.input("x", (2, tokens, 36))
    parts = [net.fully_connected(x, each.astype(np.float32)) for each in weights]
    mixed = net.apply(layers.Attention(heads=3, scale=0.3, **fields), *parts)
    net.output(net.fully_connected(mixed, np.eye(36, dtype=np.float32)))
    return net


@pytest.mark.parametrize("fields", [{}, {"causal": True, "guard": "nan", "soft_cap": 3.0}])
def test_attention_between_products_is_in_half_for_any_number_of_tokens(fields):
    weights = np.random.default_rng(0).normal(size=(3, 36, 36)) / 6
    assert "attention fp16" in kernels(attending(20, weights, **fields), HALF)
    net = attending(None, weights, **fields)
    model = armlite.optimize(net, [HALF], 2, fallback=False)
    for tokens in (20, 1, 7, 33, 150):
        assert error(net, net.rng.normal(size=(2, tokens, 36)).astype(np.float32), model=model) < 0.01


def test_an_average_over_many_keys_neither_stalls_nor_overflows():
    net = attending(2100, [np.zeros((36, 36)), np.zeros((36, 36)), np.eye(36)])
    assert error(net, np.full((2, 2100, 36), 32768, np.float32)) < 1e-5


def test_compare_names_the_layer_that_overflows():
    net = Net()
    x = net.relu(net.conv(net.picture(1, 4, 4, 8), 8))
    x = net.conv2d(x, np.full((8, 1, 1, 8), 30000, np.float32), name="large")
    net.output(net.conv(net.relu(x), 8))
    inputs = [net.rng.normal(size=(1, 4, 4, 8)).astype(np.float32)]
    faults = [check for check in compare(net, [HALF], inputs, tolerance=0.02).checks if not check.agrees]
    assert (faults[0].names, faults[0].error) == (("large",), np.inf)
