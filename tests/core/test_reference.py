"""The reference answers, against values worked out from each layer's definition."""

import itertools
import math

import numpy as np
import pytest

from armlite import ArmliteError, Network, Quantization, TensorInfo
from armlite import layers as L
from armlite.layers import numerics


def run(descriptor, *operands, output=None):
    """Each operand is an array, or an array and its quantisation."""
    n, pairs = Network(), [each if isinstance(each, tuple) else (each, None) for each in operands]
    inputs = [n.input(f"x{index}", array.shape, array.dtype, q) for index, (array, q) in enumerate(pairs)]
    n.output(n.apply(descriptor, *inputs, output=output))
    return n.evaluate(*(array for array, _ in pairs))[0]


def f(*values):
    return np.array(values, np.float32)


def i(*values):
    return np.array(values, np.int32)


def q(values, scale, zero_point=0):
    return np.array(values, np.int8), Quantization(scale, zero_point)


def row(values):
    return values.reshape(1, 1, -1, 1)


GRID = i([0, 1, 2], [3, 4, 5])
PADDED_PAIRS = {"kernel": (1, 2), "padding": ((0, 0), (1, 0))}

KNOWN = [
    (L.Elementwise(op="div"), [i(7, -7, 1), i(2, 2, 0)], [3, -3, 0]),
    (L.Elementwise(op="floor_div"), [i(7, -7), i(2, 2)], [3, -4]),
    (L.Elementwise(op="floor_mod"), [i(7, -7), i(-2, 2)], [-1, 1]),
    (L.Elementwise(op="pow"), [i(2, -1, 2), i(3, -3, -1)], [8, -1, 0]),
    (L.Elementwise(op="prelu"), [f(-2, 2), f(0.25)], [-0.5, 2]),
    (L.Elementwise(op="add", clamp=(0, 6)), [f(-2, 9, np.nan), f(1)], [0, 6, np.nan]),
    (L.Select(), [np.array([True, False]), i(1), i(2, 3)], [1, 3]),
    (L.Unary(op="round"), [f(0.5, 1.5, -2.5)], [0, 2, -2]),
    (L.Unary(op="hard_swish"), [f(-4, 1, 4)], [0, 2 / 3, 4]),
    (L.Unary(op="gelu"), [f(1, -1)], [0.8413447, -0.1586553]),
    (L.Unary(op="softplus"), [f(0, 200)], [math.log(2), 200]),
    (L.Cast(dtype="int8"), [f(-1.9, 300, -300, np.nan)], [-1, 127, -128, 0]),
    (L.Softmax(), [f(1000, 1000 + math.log(3))], [0.25, 0.75]),
    (L.Softmax(log=True, beta=2), [f(0, math.log(3) / 2)], [math.log(0.25), math.log(0.75)]),
    (L.Normalize(op="layer", epsilon=0), [f(1, 5), f(2, 3), f(10)], [8, 13]),
    (L.Normalize(op="rms", epsilon=0), [f(1, 7)], [0.2, 1.4]),
    (L.Normalize(op="l2"), [f(3, 4)], [0.6, 0.8]),
    (L.Reduce(op="mean", axes=(0,)), [i(-3, -4)], -3),
    (L.Reduce(op="prod", axes=(-1,), keep_dims=True), [GRID], [[0], [60]]),
    (L.Reduce(op="max", axes=(0,)), [f()], -np.inf),
    (L.ArgReduce(op="max", axis=0, last=True), [i(5, 1, 5, 2)], 2),
    (L.Pool2d(op="max", **PADDED_PAIRS), [row(f(-3, -5))], row(f(-3, -3))),
    (L.Pool2d(op="average", **PADDED_PAIRS), [row(f(2, 4))], row(f(2, 3))),
    (L.Pool2d(op="average", count_padding=True, **PADDED_PAIRS), [row(f(2, 4))], row(f(1, 3))),
    (L.Pool2d(op="average", kernel=(1, 2), strides=(1, 2), ceil_mode=True), [row(f(2, 4, 9))], row(f(3, 9))),
    (L.TransposeConv2d(strides=(1, 2)), [row(f(1, 10)), row(f(1, 2, 3))], row(f(1, 2, 13, 20, 30))),
    (L.DepthwiseConv2d(), [f([[[1, 10]]]), f([[[1, 2, 3, 4]]])], [[[[1, 2, 30, 40]]]]),
    (L.MatMul(transpose_a=True), [GRID, i([1], [10])], [[30], [41], [52]]),
    (L.Attention(heads=2, scale=1), [f([[0, 1]]), f([[5, 0], [7, math.log(3)]]), f([[2, 4], [4, 8]])], [[[3, 7]]]),
    (L.Pad(pads=((2, 1),), mode="reflect"), [i(1, 2, 3)], [3, 2, 1, 2, 3, 2]),
    (L.Pad(pads=((2, 1),), mode="symmetric"), [i(1, 2, 3)], [2, 1, 1, 2, 3, 3]),
    (L.Pad(pads=((1, 0),)), [q([1], 0.5, -7)], [-7, 1]),
    (L.Slice(slices=((-1, None, 1), (None, None, -2))), [GRID], [[5, 3]]),
    (L.Gather(axis=1), [GRID, i(-1, 0)], [[2, 0], [5, 3]]),
    (L.Gather(axis=1, batch_dims=1), [GRID, i(2, 0)], [2, 3]),
    (L.GatherNd(), [GRID, i([1, 2], [0, 1])], [5, 1]),
    (L.Quantize(dtype="int8", quantization=Quantization(2, 1)), [f(1, 3, 999, -np.inf)], [1, 3, 127, -128]),
    (L.Quantize(dtype="uint8", quantization=Quantization(1, 128)), [q([-128, 127], 1)], [0, 255]),
    (L.Dequantize(), [(np.int8([[2, 2]]), Quantization([1, 3], [0, 1], 1))], [[2, 3]]),
]


@pytest.mark.parametrize(("descriptor", "operands", "wanted"), KNOWN, ids=[case[0].label for case in KNOWN])
def test_known_answers(descriptor, operands, wanted):
    got = run(descriptor, *operands)
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=1e-4 if descriptor.label == "Softmax" else 1e-6)


def convolved(x, weights, strides, dilations, pads, groups):
    x = np.pad(x, [(0, 0), *pads, (0, 0)])
    made, *kernel, each = weights.shape
    sizes = [(x.shape[1 + a] - (kernel[a] - 1) * dilations[a] - 1) // strides[a] + 1 for a in range(2)]
    y = np.zeros((len(x), *sizes, made))
    for top, left, channel, down, across in itertools.product(*map(range, (*sizes, made, *kernel))):
        first = channel // (made // groups) * each
        pixel = x[:, top * strides[0] + down * dilations[0], left * strides[1] + across * dilations[1]]
        y[:, top, left, channel] += pixel[:, first : first + each] @ weights[channel, down, across]
    return y


@pytest.mark.parametrize(
    ("strides", "dilations", "padding", "pads", "groups"),
    [
        ((1, 1), (1, 1), "valid", ((0, 0), (0, 0)), 1),
        ((2, 4), (1, 1), "same", ((0, 1), (0, 1)), 2),
        ((2, 4), (1, 1), "same_lower", ((1, 0), (1, 0)), 1),
        ((1, 2), (2, 3), ((2, 0), (1, 3)), ((2, 0), (1, 3)), 2),
    ],
)
def test_convolutions_agree_with_plain_loops(strides, dilations, padding, pads, groups):
    random = np.random.default_rng(0)
    x, weights = (random.integers(-128, 128, shape, np.int8) for shape in ((2, 6, 5, 4), (2, 3, 2, 4 // groups)))
    conv = L.Conv2d(strides=strides, dilations=dilations, padding=padding, groups=groups)
    sums = convolved(x - 9.0, weights.astype(float), strides, dilations, pads, groups)
    np.testing.assert_array_equal(run(conv, np.float32(x - 9.0), np.float32(weights)), sums)

    operands = (x, Quantization(0.5, 9)), (weights, Quantization([0.25, 0.125], 0, 0)), i(100, -100)
    wanted = np.clip(np.rint((sums + i(100, -100)) * f(0.125, 0.0625) / 32) - 3, -128, 127)
    np.testing.assert_array_equal(run(conv, *operands, output=Quantization(32, -3)), wanted)


def test_requantising_takes_ties_to_even_and_survives_any_scale():
    assert numerics.requantize(i(1, 3, -5), 0.5, TensorInfo((3,), "int8", Quantization(1, 1))).tolist() == [1, 3, -1]
    sums = run(L.FullyConnected(), q([[1], [0], [-1]], 1e30), q([[1]], 1), output=Quantization(1e-35, 5))
    assert sums.ravel().tolist() == [127, 5, -128]


EVERY_BYTE = q(np.arange(-128, 128).reshape(1, 16, 16, 1), 0.03, 11)
OTHER = q(np.arange(16).reshape(16, 1) * 9 - 70, 0.02, -4)


@pytest.mark.parametrize(
    ("descriptor", "operands", "scale"),
    [
        (L.Elementwise(op="add"), [EVERY_BYTE, OTHER], 0.04),
        (L.Elementwise(op="sub", clamp=(0, 2)), [EVERY_BYTE, OTHER], 0.04),
        (L.Elementwise(op="mul"), [EVERY_BYTE, OTHER], 0.04),
        (L.Unary(op="tanh"), [EVERY_BYTE], 1 / 128),
        (L.Softmax(axis=1, beta=1.5), [EVERY_BYTE], 1 / 256),
        (L.Pool2d(op="average", kernel=(3, 3), padding="same"), [EVERY_BYTE], 0.02),
        (L.Reduce(op="mean", axes=(2,)), [EVERY_BYTE], 0.02),
    ],
    ids=lambda value: getattr(value, "label", None),
)
def test_a_quantised_layer_is_the_float_one_rounded(descriptor, operands, scale):
    real = run(descriptor, *(run(L.Dequantize(), operand) for operand in operands))
    got = run(descriptor, *operands, output=Quantization(scale, -20))
    assert np.abs(got - np.clip(real / scale - 20, -128, 127)).max() <= 0.501


@pytest.mark.parametrize("mode", ["symmetric", "asymmetric", "tensor"])
def test_dynamic_range_keeps_a_range_for_each_row_unless_told_otherwise(mode):
    got = run(L.FullyConnected(dynamic=mode), f([1000, 1000], [0.01, 0.01]), q([[2, 2]], 0.5), f(1))
    np.testing.assert_allclose(got.ravel(), [2001, 1 if mode == "tensor" else 1.02], rtol=1e-6)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(ArmliteError, match="index 2 is out of range"):
        run(L.Gather(), GRID, i(2))
