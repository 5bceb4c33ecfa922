"""The passes on graphs that are traced with open sizes: the fusions stay, and no guard is added."""

import numpy as np
import pytest

from armlite import Quantization, layers
from armlite.layers.deferred import Deferred, Operator
from armlite.optimizer.passes import tidy
from armlite.planning.tracing import traced
from armlite.sizes import Misfit
from tests.optimizer.support import Sketch, labels, sample


class Built(Operator):
    kind = "built"

    def __init__(self, build):
        self.build = build

    def lower(self, graph, inputs):
        graph.random = np.random.default_rng(0)
        return [self.build(graph, inputs[0], *inputs[0].info.sizes)]


def opened(shape, build):
    """The network that `build(n, x, *sizes)` makes, and its tracing with every open size at 1."""
    n = Sketch(shape)
    n.output(n.apply(Deferred(operator=Built(build), results=(n.x.info.replace(ranked=False),)), n.x), "y")
    groups = {(0, axis): axis for axis, size in enumerate(shape) if size is None}
    return n, traced(n, (tuple(1 if size is None else size for size in shape),), groups, {})


def becomes(shape, build, sizes=(0, 1, 2, 5)):
    n, plain = opened(shape, build)
    guards = plain.guards.sizes
    graph = tidy(plain)
    assert graph.guards.sizes == guards
    for size in sizes:
        x = sample(n.x.info, np.random.default_rng(size), size)
        fixed = n.specialise({"x": n.x.info.with_shape(x.shape)})
        np.testing.assert_allclose(graph.evaluate(x)[0], fixed.evaluate(x)[0], 1e-4, 1e-4, strict=True)
    return [label for label in labels(graph) if label != "Reshape"], graph


def test_attention_keeps_its_heads_side_by_side_and_its_mask_small():
    def build(n, x, batch, tokens, _):
        heads = n.transpose(n.reshape(x, (batch, tokens, 2, 4)), (0, 2, 1, 3))
        mask = n.reshape(n.cut(x, 2, 0, 1), (batch, 1, 1, tokens))
        mask = n.binary("mul", n.apply(layers.Broadcast(shape=(batch, 2, tokens, tokens)), mask), 3.0)
        weights = n.softmax(n.add(n.matmul(heads, heads, transpose_b=True), mask))
        return n.reshape(n.transpose(n.matmul(weights, heads), (0, 2, 1, 3)), (batch, tokens, 8))

    assert becomes((None, None, 8), build)[0] == ["Slice", "Elementwise(mul)", "Attention"]


def test_an_open_batch_is_not_taken_for_heads():
    def build(n, x, *_):
        x = n.transpose(x, (1, 0, 2))
        return n.matmul(n.softmax(n.matmul(x, x, transpose_b=True)), x)

    assert becomes((None, None, 4), build)[0] == ["Transpose", "Attention"]


def test_transposes_cancel_through_a_reshape_that_merges_open_sizes():
    def build(n, x, batch, height, width, _):
        rows = n.reshape(n.tanh(n.transpose(x, (0, 3, 1, 2))), (batch, 3, height * width))
        return n.transpose(rows, (0, 2, 1))

    assert becomes((None, None, None, 3), build)[0] == ["Unary(tanh)"]


def test_a_1d_convolution_takes_its_padding_and_lies_next_to_its_sum():
    def build(n, x, batch, length, _):
        row = n.reshape(n.pad(x, [(0, 0), (2, 0), (0, 0)]), (batch, 1, length + 2, 4))
        return n.add(n.reshape(n.conv2d(row, n.floats(4, 1, 3, 4)), x.shape), x)

    graph = becomes((None, None, 4), build, (1, 2, 5))[1]
    assert labels(graph) == ["Reshape", "Conv2d", "Elementwise(add)", "Reshape"]


def test_a_factor_is_not_repeated_for_each_of_a_batch():
    def build(n, x, batch, *_):
        return n.matmul(n.apply(layers.Tile(repeats=(batch, 1, 1)), n.floats(1, 2, 3)), x)

    assert becomes((None, 3, None), build)[0] == ["MatMul"]


def test_an_index_into_an_open_axis_is_still_checked():
    assert becomes((None, 3), lambda n, x, *_: n.gather(x, -1), (1, 4))[0] == ["Gather"]


def test_an_integer_product_of_open_depth_is_guarded_against_overflow():
    def build(n, x, *_):
        x = n.dequantize(n.quantize(x, "int8", Quantization(0.1)))
        return n.quantize(n.matmul(x, x, transpose_b=True), "int8", Quantization(9.0))

    graph = tidy(opened((2, None), build)[1])
    assert labels(graph) == ["Quantize", "MatMul"]
    assert graph.evaluate(np.ones((2, 90), np.float32))[0].tolist() == [[10, 10], [10, 10]]
    with pytest.raises(Misfit):
        graph.evaluate(np.ones((2, 40000), np.float32))
