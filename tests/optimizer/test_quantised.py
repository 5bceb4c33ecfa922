"""QDQ pairs and dynamic quantisation."""

import numpy as np
import pytest

from armlite import Quantization, layers
from tests.optimizer.support import TO_FIRST, TO_LAST, Sketch, labels

STEP = 0.07
SCALES = [0.004, 0.002, 0.003, 0.001]


def weights(n, shape, axis=0):
    return n.dequantize(n.bytes(shape, SCALES, axis))


def integer_bias(n, scale):
    return n.dequantize(n.constant(n.random.integers(-999, 999, 4, np.int32), Quantization(scale, 0, 0)))


def other(n, x):
    return n.through_bytes(n.input("other", x.shape), 0.03, -9, "int8")


OPERATORS = {
    "conv": lambda n, x: n.conv2d(x, weights(n, (4, 3, 3, 4)), integer_bias(n, np.multiply(SCALES, 0.05))),
    "bias of another scale": lambda n, x: n.conv2d(x, weights(n, (4, 1, 1, 4)), integer_bias(n, 0.001)),
    "float bias and relu": lambda n, x: n.relu(n.conv2d(x, weights(n, (4, 1, 1, 4)), n.floats(4)), 3),
    "padded conv": lambda n, x: n.conv2d(n.pad(x, [(0, 0), (1, 1), (1, 0), (0, 0)]), weights(n, (4, 3, 3, 4))),
    "transposed weights": lambda n, x: n.conv2d(x, n.transpose(weights(n, (4, 4, 3, 3)), TO_LAST)),
    "reshaped weights": lambda n, x: n.depthwise_conv2d(x, n.reshape(weights(n, (9, 4), 1), (1, 3, 3, 4))),
    "transposed conv": lambda n, x: n.apply(layers.TransposeConv2d(strides=(2, 2)), x, weights(n, (4, 2, 2, 4))),
    "matmul and bias": lambda n, x: n.add(n.matmul(x, weights(n, (4, 4), 1)), integer_bias(n, SCALES)),
    "matmul": lambda n, x: n.matmul(x, other(n, x), transpose_b=True),
    "clamped matmul": lambda n, x: n.relu(n.matmul(x, other(n, x), transpose_b=True)),
    "add": lambda n, x: n.relu(n.add(x, other(n, x))),
    "mul": lambda n, x: n.mul(x, n.dequantize(n.bytes(4))),
    "max pool": lambda n, x: n.max_pool(x, 2),
    "average pool": lambda n, x: n.average_pool(x, 3, padding="same"),
    "mean": lambda n, x: n.reshape(n.mean(x, (1, 2), keep_dims=True), -1),
    "unary": lambda n, x: n.unary("hard_swish", x),
    "relu": lambda n, x: n.relu(x),
    "softmax": lambda n, x: n.softmax(x),
    "concat": lambda n, x: n.concat([x, other(n, x)], 3),
    "nearest": lambda n, x: n.apply(layers.Resize(op="nearest", sizes=(None, 9, 9, None)), x),
    "pad": lambda n, x: n.pad(x, [(0, 0), (1, 1), (0, 0), (0, 2)], value=1.0),
    "movement": lambda n, x: n.gather(n.split(n.cut(n.transpose(x, TO_FIRST), 2, 1, 4), 2, 1)[1], [0, 2, 1], 3),
    "nothing": lambda n, x: x,
}


def float_layers(graph):
    """Those that touch floats, other than the conversions of the graph's own inputs and outputs."""
    edges = {*graph.sources, *graph.results}
    return [
        layer
        for layer in graph.layers
        if any(t.dtype.kind == "f" and t not in edges for t in layer.inputs + layer.outputs)
    ]


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_between_pairs_runs_on_bytes(operator):
    n = Sketch((2, 6, 5, 4))
    graph = n.tidied(n.through_bytes(OPERATORS[operator](n, n.through_bytes(n.x)), STEP, 99), step=STEP)
    assert float_layers(graph) == []
    assert "Bitcast" not in labels(graph)


@pytest.mark.parametrize(("scale", "integer"), [(0.05, True), (0.01, False)])
def test_a_linear_resize_runs_on_bytes_only_if_it_keeps_their_scale(scale, integer):
    n = Sketch((1, 6, 5, 4))
    y = n.apply(layers.Resize(op="linear", sizes=(None, 7, 11, None)), n.through_bytes(n.x))
    assert (float_layers(n.tidied(n.through_bytes(y, scale), step=scale)) == []) == integer


def test_a_cubic_resize_stays_in_floats():
    n = Sketch((1, 6, 5, 4))
    y = n.apply(layers.Resize(op="cubic", sizes=(None, 7, 11, None)), n.through_bytes(n.x))
    assert n.becomes(n.through_bytes(y), step=0.1)[2] == "Resize(cubic)"


def test_a_planar_network_runs_on_bytes_with_transposes_at_its_edges():
    n = Sketch((1, 4, 6, 5))
    x = n.through_bytes(n.x)
    for _ in range(2):
        y = n.transpose(n.conv2d(n.transpose(x, TO_LAST), weights(n, (4, 1, 1, 4))), TO_FIRST)
        x = n.through_bytes(n.relu(n.add(x, n.through_bytes(y, 0.0513))), 0.0471)
    block = ["Conv2d", "Elementwise(add)"]
    assert n.becomes(x, step=0.1) == ["Quantize", "Transpose", *block, *block, "Transpose", "Dequantize"]


def shared(n, x):
    y = n.fully_connected(x, weights(n, (4, 4)))
    n.output(y, "spy")
    return y


def deep(n, x):
    wide = n.dequantize(n.constant(np.full((1, 1 << 18), 127, np.int8), Quantization(1e-7)))
    return n.fully_connected(n.through_bytes(n.input("long", (1, 1 << 18))), wide)


NEAR_MISSES = {
    "float weights": lambda n, x: n.fully_connected(x, n.floats(4, 4)),
    "float input": lambda n, x: n.fully_connected(n.x, weights(n, (4, 4))),
    "scales along the inputs": lambda n, x: n.fully_connected(x, weights(n, (4, 4), 1)),
    "result is an output": shared,
    "bias too fine for the sum": lambda n, x: n.fully_connected(x, n.dequantize(n.bytes((4, 4), 9.0)), n.floats(4)),
    "bias too large for the sum": lambda n, x: n.fully_connected(x, n.dequantize(n.bytes((4, 4), 1e-12)), n.floats(4)),
    "sum could overflow": deep,
    "bias is an input": lambda n, x: n.fully_connected(x, weights(n, (4, 4)), n.input("bias", (4,))),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_products_that_must_stay_float(case):
    n = Sketch((3, 4))
    graph = n.tidied(n.through_bytes(NEAR_MISSES[case](n, n.through_bytes(n.x)), STEP))
    assert [layer.outputs[0].dtype for layer in graph.layers if "FullyConnected" in layer.type] == [np.float32]


def test_a_dead_channel_whose_bias_fills_int32_still_runs_on_bytes():
    n = Sketch((30, 64))
    bias = n.dequantize(n.constant(np.full(4, 2**31 - 1000, np.int32), Quantization(0.05 * 1e-8)))
    y = n.fully_connected(n.through_bytes(n.x), n.dequantize(n.bytes((4, 64), 1e-8)), bias)
    assert float_layers(n.tidied(n.through_bytes(y, STEP), step=STEP)) == []


@pytest.mark.parametrize(
    "quantization",
    [Quantization(0.1, 3), Quantization(np.arange(1, 51) / 99, np.arange(50), 0), Quantization(SCALES, 0, 1)],
    ids=["one scale", "a scale a row", "a scale a column"],
)
def test_an_embedding_table_stays_in_bytes(quantization):
    n = Sketch((2, 3), "int64")
    table = n.constant(n.random.integers(-128, 127, (50, 4), np.int8), quantization)
    graph = n.tidied(n.apply(layers.Gather(), n.dequantize(table), n.x), exact=True)
    assert [t.dtype for layer in graph.layers for t in layer.inputs if t.shape == (50, 4)] == [np.int8]


def test_plain_bytes_keep_their_quantisation_through_movement_and_max_pooling():
    quantization = Quantization(0.1, 7)
    n = Sketch((1, 4, 4, 2), "uint8", quantization)
    plain = n.apply(layers.Bitcast(dtype="uint8"), n.x)
    moved = n.concat([n.max_pool(n.pad(plain, [(0, 0), (2, 2), (2, 2), (0, 0)]), 2), plain], 3)
    assert "Bitcast" not in n.becomes(n.apply(layers.Bitcast(dtype="uint8", quantization=quantization), moved))


def dynamically(n, product, scales, quantizer=None):
    """A product as the ONNX importer leaves MatMulInteger or ConvInteger, and the arithmetic after it."""
    values, scale, zero_point = quantizer or n.apply_all(layers.DynamicQuantize(), n.x)
    centred = n.sub(*(n.apply(layers.Cast(dtype="int16"), each) for each in (values, zero_point)))
    sums = n.apply(layers.Cast(dtype="float32"), product(centred))
    return n.mul(sums, n.mul(scale, np.array(scales, np.float32)))


@pytest.mark.parametrize("scales", [0.01, SCALES])
def test_one_dynamic_quantisation_feeds_three_products(scales):
    n = Sketch((2, 5, 6))
    quantizer = n.apply_all(layers.DynamicQuantize(), n.x)
    products = [dynamically(n, lambda x: n.fully_connected(x, n.bytes((4, 6), 1)), scales, quantizer) for _ in range(3)]
    graph = n.tidied(*(n.add(n.floats(4), y) for y in products))
    assert [(layer.type, layer.descriptor.dynamic) for layer in graph.layers] == [("FullyConnected", "tensor")] * 3


@pytest.mark.parametrize(("scales", "more"), [(0.01, []), (np.reshape(SCALES, (4, 1, 1)), ["Elementwise(mul)"])])
def test_a_dynamically_quantised_convolution(scales, more):
    n = Sketch((2, 3, 5, 4))

    def convolve(x):
        return n.transpose(n.conv2d(n.transpose(x, TO_LAST), n.bytes((4, 3, 3, 3), 1), padding="same"), TO_FIRST)

    assert n.becomes(dynamically(n, convolve, scales)) == ["Transpose", "Conv2d", *more, "Transpose"]


@pytest.mark.parametrize("case", ["another scale", "another zero point", "negative scale"])
def test_near_misses_keep_their_dynamic_quantisation(case):
    n = Sketch((2, 6))
    own, foreign = (n.apply_all(layers.DynamicQuantize(), x) for x in (n.x, n.input("other", (2, 6))))
    quantizer = {"another scale": (own[0], foreign[1], own[2]), "another zero point": (*own[:2], foreign[2])}
    scales = -0.01 if case == "negative scale" else 0.01
    y = dynamically(n, lambda x: n.fully_connected(x, n.bytes((4, 6), 1)), scales, quantizer.get(case, own))
    assert "DynamicQuantize" in n.becomes(y)


def test_a_bias_that_is_added_to_the_integer_sums():
    n = Sketch((2, 3, 5, 4))
    quantizer = n.apply_all(layers.DynamicQuantize(), n.planar_conv(n.x))
    steps = n.unary("floor", n.binary("div", n.floats(4, 1, 1), n.mul(quantizer[1], 0.01)))

    def convolve(x):
        sums = n.transpose(n.conv2d(n.transpose(x, TO_LAST), n.bytes((4, 1, 1, 4), 1)), TO_FIRST)
        return n.add(sums, n.apply(layers.Cast(dtype="int32"), steps))

    graph = n.tidied(dynamically(n, convolve, 0.01, quantizer))
    assert [layer.inputs[0].dtype for layer in graph.layers if layer.type == "Conv2d"] == [np.float32] * 2
    assert labels(graph).count("Transpose") == 2
