import math

import numpy as np
import pytest

from armlite import Quantization, layers
from tests.optimizer.support import Sketch

SPATIAL = [(0, 0), (1, 2), (0, 1), (0, 0)]
OUTPUT = Quantization(0.4, -20)


def quantised():
    return Sketch((2, 6, 5, 3), "int8", Quantization(0.1, 17))


@pytest.mark.parametrize("padding", ["valid", "same", ((1, 0), (2, 2))])
@pytest.mark.parametrize("kind", ["conv2d", "depthwise_conv2d"])
def test_padding_with_the_zero_point_folds_into_a_convolution(kind, padding):
    n = quantised()
    weights = n.bytes((4 if kind == "conv2d" else 1, 3, 2, 3))
    y = getattr(n, kind)(n.pad(n.x, SPATIAL), weights, strides=2, padding=padding, output=OUTPUT)
    assert len(n.becomes(y)) == 1


@pytest.mark.parametrize(
    "pad",
    [
        {"pads": SPATIAL, "value": 0},
        {"pads": SPATIAL, "mode": "reflect"},
        {"pads": [(1, 0), (1, 1), (1, 1), (0, 0)]},
        {"pads": [(0, 0), (1, 1), (1, 1), (0, 1)]},
    ],
)
def test_other_padding_stays(pad):
    n = quantised()
    padded = n.pad(n.x, **pad)
    assert n.becomes(n.conv2d(padded, n.bytes((4, 3, 3, padded.shape[3])), output=OUTPUT)) == ["Pad", "Conv2d"]


def test_same_padding_over_an_unknown_size_waits():
    n = Sketch((1, None, None, 3))
    assert n.becomes(n.conv2d(n.pad(n.x, SPATIAL), n.floats(2, 3, 3, 3), strides=2, padding="same"))[0] == "Pad"


@pytest.mark.parametrize(
    ("op", "fill", "fields", "folds"),
    [
        ("max", "lowest", {}, True),
        ("max", "lowest", {"padding": "same"}, True),
        ("max", "lowest", {"ceil_mode": True}, False),
        ("max", "zero", {}, False),
        ("average", "zero", {}, True),
        ("average", "zero", {"padding": ((1, 1), (1, 1)), "count_padding": True}, True),
        ("average", "zero", {"padding": ((1, 1), (1, 1))}, False),
        ("average", "zero", {"ceil_mode": True}, False),
        ("l2", "zero", {}, True),
    ],
)
@pytest.mark.parametrize("floats", [True, False])
def test_padding_folds_into_a_pool_only_where_it_is_exact(floats, op, fill, fields, folds):
    n = Sketch((2, 6, 5, 3)) if floats else quantised()
    value = None if fill == "zero" else -math.inf if floats else -128
    y = n.apply(layers.Pool2d(op=op, kernel=(3, 2), strides=(2, 2), **fields), n.pad(n.x, SPATIAL, value=value))
    assert len(n.becomes(y, exact=True)) == (1 if folds else 2)


PRODUCERS = {
    "conv": lambda n: n.conv2d(n.x, n.bytes((4, 3, 3, 3)), output=OUTPUT),
    "product": lambda n: n.fully_connected(n.x, n.bytes((4, 3)), output=OUTPUT),
    "pool": lambda n: n.average_pool(n.x, 2, output=OUTPUT),
    "add": lambda n: n.add(n.x, n.bytes(3), output=OUTPUT),
    "clamped mul": lambda n: n.mul(n.x, n.x, clamp=(1, 30), output=OUTPUT),
    "clamp": lambda n: n.relu(n.x, 4, output=OUTPUT),
}


@pytest.mark.parametrize("bounds", [(0, 6), (-1, 1), (0.2, math.inf), (-9, -5), (1e3, 1e4)])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_clamp_folds_without_changing_a_byte(producer, bounds):
    n = quantised()
    assert len(n.becomes(n.unary("clamp", PRODUCERS[producer](n), alpha=bounds[0], beta=bounds[1]))) == 1


def test_a_clamp_that_requantises_stays():
    n = quantised()
    assert len(n.becomes(n.relu(PRODUCERS["conv"](n), output=Quantization(0.15, -128)))) == 2


def test_a_clamp_of_a_shared_tensor_stays():
    n = quantised()
    y = PRODUCERS["conv"](n)
    assert len(n.becomes(n.relu(y), y)) == 2


def test_maximum_and_minimum_with_a_number_are_a_clamp():
    n = Sketch((2, 3))
    y = n.fully_connected(n.x, n.floats(4, 3))
    assert n.becomes(n.binary("minimum", 2, n.binary("maximum", y, 0))) == ["FullyConnected"]


WEIGHTED = {
    "Conv2d": lambda n, x, *bias: n.conv2d(x, n.floats(6, 3, 3, 3), *bias, padding="same"),
    "DepthwiseConv2d": lambda n, x, *bias: n.depthwise_conv2d(x, n.floats(1, 3, 3, 6), *bias, padding="same"),
    "TransposeConv2d": lambda n, x, *bias: n.apply(layers.TransposeConv2d(), x, n.floats(6, 1, 2, 3), *bias),
    "FullyConnected": lambda n, x, *bias: n.fully_connected(x, n.floats(6, 3), *bias),
}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("label", WEIGHTED)
def test_batch_norm_folds_into_the_weights(label, biased):
    n = Sketch((2, 6, 5, 3))
    y = WEIGHTED[label](n, n.x, *[n.floats(6)] * biased)
    y = n.binary("div", n.sub(y, n.floats(1, 1, 6)), n.floats(6))
    y = n.binary("sub", 3, n.add(n.mul(n.floats(6), y), n.floats(6)))
    assert n.becomes(n.relu(y)) == [label]


NOT_FOLDING = {
    "wrong axis": lambda n, y: [n.mul(y, n.floats(6, 1, 1))],
    "adds an axis": lambda n, y: [n.mul(y, n.floats(1, 1, 1, 1, 6))],
    "divides the constant": lambda n, y: [n.binary("div", n.floats(6), y)],
    "infinite": lambda n, y: [n.mul(y, math.inf)],
    "a mask": lambda n, y: [n.mul(y, -3e38)],
    "after a clamp": lambda n, y: [n.add(n.relu(y), n.floats(6))],
    "shared": lambda n, y: [n.mul(y, n.floats(6)), y],
    "not constant": lambda n, y: [n.mul(y, n.input("scale", (6,)))],
}


@pytest.mark.parametrize("case", NOT_FOLDING)
def test_scales_that_must_not_fold(case):
    n = Sketch((2, 6, 5, 3))
    left = n.becomes(*NOT_FOLDING[case](n, WEIGHTED["FullyConnected"](n, n.x)))
    assert len(left) == 2


def test_dynamic_range_weights_take_a_bias_but_no_scale():
    n = Sketch((2, 3))
    y = n.mul(n.add(n.fully_connected(n.x, n.bytes((6, 3))), n.floats(6)), n.floats(6))
    assert n.becomes(y) == ["FullyConnected", "Elementwise(mul)"]


def test_a_quantised_bias_add_keeps_its_own_rounding():
    n = quantised()
    assert len(n.becomes(n.add(PRODUCERS["product"](n), n.bytes(4)))) == 2


@pytest.mark.parametrize(("op", "groups", "count"), [("mul", 1, 1), ("add", 1, 2), ("mul", 2, 2)])
def test_a_scale_before_a_convolution_folds_and_an_offset_does_not(op, groups, count):
    n = Sketch((1, 4, 4, 4))
    x = n.binary(op, n.x, n.floats(4))
    assert len(n.becomes(n.conv2d(x, n.floats(2, 3, 3, 4 // groups), groups=groups, padding="same"))) == count


def test_scalar_factors_merge_unless_they_are_extreme():
    n = Sketch((9,))
    assert n.becomes(n.binary("div", n.mul(n.x, 4), 4)) == []
    n = Sketch((9,))
    assert len(n.becomes(n.mul(n.mul(n.x, 3e38), 1e-30))) == 2


@pytest.mark.parametrize("change", ["scaled", "reordered", "dequantised"])
def test_plans_share_one_copy_of_changed_weights(change):
    n = Sketch((1, 10, 10))
    rows = n.reshape(n.transpose(n.x, (0, 2, 1)) if change == "reordered" else n.x, (1, 100))
    y = n.fully_connected(rows, n.dequantize(n.bytes((99, 100))) if change == "dequantised" else n.floats(99, 100))
    graphs = n.tidied(n.mul(y, n.floats(99)) if change == "scaled" else y), n.tidied()
    assert np.shares_memory(*(graph.layers[-1].inputs[1].value for graph in graphs))


def test_batch_norm_with_nothing_to_fold_into_keeps_its_steps():
    n = Sketch((2, 5, 3))
    y = n.add(n.mul(n.binary("div", n.sub(n.x, n.floats(3)), n.floats(3)), n.floats(3)), n.floats(3))
    assert len(n.becomes(n.relu(y), exact=True)) == 4


def test_rounding_by_a_large_offset_is_kept():
    n = Sketch((20, 3))
    y = n.sub(n.add(n.fully_connected(n.x, n.floats(4, 3)), 1.5 * 2**23), 1.5 * 2**23)
    assert len(n.becomes(n.mul(y, 2), exact=True)) == 4
