"""8-bit layers whose meaning has a logarithm or a long float sum, and which must still give the reference's bytes."""

import numpy as np
import pytest

import armlite
from armlite import Quantization, TensorInfo, layers
from armlite.layers import numerics
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import Net


@pytest.mark.parametrize(("shape", "scale"), [((40, 3), 0.02), ((9, 300), 0.1), ((2, 5000), 0.001)])
def test_log_softmax(shape, scale):
    net, output = Net("int8"), TensorInfo(shape, np.int8, Quantization(1 / 16, 127))
    x = net.input("x", shape, np.int8, Quantization(scale, -7))
    net.output(net.apply(layers.Softmax(log=True), x, output=output), "y")
    stored = net.rng.integers(-128, 128, shape, np.int8)
    assert_matches_reference(net, "cpu", {"x": stored}, guarded=True)
    real = stored * scale
    exact = (real - np.log(np.exp(real).sum(-1, keepdims=True))) * 16 + 127
    found = armlite.optimize(net, ["cpu"], fallback=False).run(stored)["y"]
    np.testing.assert_allclose(found, exact.clip(-128, 127), rtol=0, atol=0.501)


def test_the_squares_of_a_normalisation_sum_to_the_same_in_any_order():
    info, random = TensorInfo((4000,), np.int8, Quantization(0.0123, -128)), np.random.default_rng(0)
    real = numerics.to_real(random.integers(-128, 128, info.sizes, np.int8), info).astype(np.float64)
    rounder = layers.Normalize(op="rms").rounder(info, info)

    def sums(squares):
        return {random.permutation(squares).cumsum()[-1] for _ in range(20)}

    assert len(sums(real * real)) > 1
    (total,) = sums(real * real + rounder - rounder)
    assert total == pytest.approx(real @ real, rel=1e-12)
