"""What random layers do not meet: look-alikes that must not share work, and very long sums."""

import numpy as np
import pytest

import armlite
from armlite import Network, Quantization
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import NATIVE, backend_for, kernels


def test_tables_that_differ_only_in_the_side_of_their_constant_are_not_shared():
    net, quantization = Network(), Quantization(0.05)
    x, number = net.input("x", (64,), "int8", quantization), net.constant(np.int8(9), quantization)
    net.output(net.tanh(net.sub(x, number)))
    net.output(net.tanh(net.sub(number, x)))
    assert kernels(net, backend_for(NATIVE[0])) == ["table", "table"]
    assert_matches_reference(net, "cpu")


@pytest.mark.parametrize(("signs", "backend"), [((1, 1), "ref"), ((-1, -1), "ref"), ((1, -1), "cpu")])
def test_dynamic_range_sums_stay_on_the_cpu_only_while_they_fit_32_bits(signs, backend):
    net, weights = Network(), np.tile(127 * np.array(signs, np.int8), (2, 35_000))
    net.output(net.fully_connected(net.input("x", (1, 70_000)), net.constant(weights, Quantization(0.01))), "y")
    model, x = armlite.optimize(net, ["cpu"]), (weights[:1] * signs[0] > 0).astype(np.float32)
    assert [record.backend for record in model.placement] == [backend]
    np.testing.assert_allclose(model.run(x)["y"], 0.01 * x @ weights.T.astype(float), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strides": (40, 7), "padding": "same", "clamp": (0, 0.15)},
        {"strides": (9, 30), "padding": ((3, 20), (11, 0)), "ceil_mode": True, "count_padding": True},
    ],
)
def test_a_large_average_keeps_its_precision(options):
    net = Network()
    net.output(net.average_pool(net.input("x", (1, 90, 80, 2)), (90, 70), **options))
    x = np.broadcast_to(np.array([0.1, 0.2], np.float32), (1, 90, 80, 2))
    assert_matches_reference(net, "cpu", {"x": x}, tolerance=2e-6)
