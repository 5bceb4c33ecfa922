"""Products that converters write in a slow form."""

import itertools

import numpy as np
import pytest

from armlite import Quantization, layers
from tests.optimizer.support import Sketch


@pytest.mark.parametrize(
    ("groups", "made", "kind"), [(6, 6, "DepthwiseConv2d"), (6, 12, "DepthwiseConv2d"), (3, 6, "Conv2d")]
)
@pytest.mark.parametrize("format", ["float", "dynamic range", "int8"])
def test_a_group_for_each_channel_is_a_depthwise_convolution(groups, made, kind, format):
    scaled = Quantization(0.05, 3) if format == "int8" else None
    n, shape = Sketch((2, 7, 6, 6), "int8" if scaled else "float32", scaled), (made, 3, 2, 6 // groups)
    weights = n.floats(*shape) if format == "float" else n.bytes(shape, np.linspace(0.001, 0.004, made), 0)
    bias = np.arange(made, dtype=np.int32 if scaled else np.float32)
    y = n.conv2d(n.x, weights, bias, groups=groups, strides=(2, 1), padding="same", clamp=(0, 6), output=scaled)
    assert n.becomes(y) == [kind]


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([False, True], repeat=2)))
def test_a_transposed_product_is_the_product_the_other_way_round(transpose_a, transpose_b):
    n = Sketch((2, 4, 4))
    other = n.transpose(n.tanh(n.x), (0, 2, 1))
    product = n.matmul(n.x, other, transpose_a=transpose_a, transpose_b=transpose_b)
    assert "Transpose" not in n.becomes(n.transpose(product, (0, 2, 1)))


def test_attention_whose_scores_are_keys_times_queries():
    n = Sketch((1, 5, 6))
    query, key, value = (n.reshape(n.fully_connected(n.x, n.floats(6, 6)), (1, 5, 2, 3)) for _ in range(3))
    scores = n.matmul(n.transpose(key, (0, 2, 1, 3)), n.transpose(query, (0, 2, 3, 1)))
    weights = n.apply(layers.Softmax(beta=0.1), n.transpose(scores, (0, 1, 3, 2)))
    mixed = n.transpose(n.matmul(weights, n.transpose(value, (0, 2, 1, 3))), (0, 2, 1, 3))
    assert n.becomes(n.reshape(mixed, (1, 5, 6))) == ["FullyConnected"] * 3 + ["Attention"]
