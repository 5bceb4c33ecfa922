"""The cut before the last token's logits changes nothing but the work."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.text.last_token import for_last_token
from support.onnx.models import reals

MIXERS = {
    "nothing": lambda network, x: x,
    "sum": lambda network, x: network.add(x, network.mean(x, 1, keep_dims=True)),
    "normalise": lambda network, x: network.apply(layers.Normalize(op="layer", axes=(1, 2)), x),
    "softmax": lambda network, x: network.softmax(x, 1),
    "product": lambda network, x: network.apply(
        layers.MatMul(), network.apply(layers.MatMul(transpose_b=True), x, x), x
    ),
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_rows_are_dropped_only_after_the_last_layer_that_mixes_them(mixer):
    network = armlite.Network()
    x = network.tanh(network.input("x", (1, None, 4)))
    network.output(x, "present")
    x = network.add(x, network.fully_connected(MIXERS[mixer](network, x), reals(4, 4), name="inner"))
    network.softmax(x, 1)  # which nothing reads
    x = network.mul(x, network.mean(x, -1, keep_dims=True))
    network.output(network.add(network.fully_connected(x, reals(9, 4)), reals(9)), "logits")
    cut, given = for_last_token(network, "logits"), reals(1, 5, 4)
    (present, logits), (all_present, all_logits) = cut.evaluate(given), network.evaluate(given)
    np.testing.assert_array_equal(present, all_present)
    np.testing.assert_allclose(logits, all_logits[:, -1:], atol=1e-5)
    assert [layer.outputs[0].shape for layer in cut.layers if layer.name == "inner"] == [(1, 1, 4)]
