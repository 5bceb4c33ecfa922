"""Where arithmetic may be regrouped, and where it must stay as the model has it."""

import numpy as np
import pytest

import armlite
from armlite import Quantization, layers
from armlite.optimizer.passes import tidy
from support.onnx.models import load, parsed
from tests.optimizer.support import Sketch, labels

STEPS = Quantization(0.05, 3)


def seven_twelfths(n, x):
    return n.binary("div", n.mul(x, 7), 12)


@pytest.mark.parametrize("backend", ["cpu", "ref"])
@pytest.mark.parametrize(
    ("steps", "size", "wanted"),
    [
        ("p = Mul(n, seven)  q = Div(p, twelve)  whole = Floor(q)", 108, 63),
        ("p = Sub(n, five)  q = Div(p, three)  r = Add(q, one)  whole = Ceil(r)", 14, 4),
    ],
)
def test_a_size_that_is_computed_in_floats_is_exact(backend, steps, size, wanted):
    model = parsed(f"""g (float[N] x) => (float[?] y)
        <float one = {{1}}, float three = {{3}}, float five = {{5}}, float seven = {{7}}, float twelve = {{12}},
         int64[1] zero = {{0}}>
        {{ shape = Shape(x)  n = Cast<to = 1>(shape)  {steps}  end = Cast<to = 7>(whole)  y = Slice(x, zero, end) }}""")
    assert armlite.optimize(load(model), backend).run(np.zeros(size, np.float32))["y"].shape == (wanted,)


def test_a_parameter_of_an_operator_that_waits_is_exact():
    model = parsed("""g (float[1,1,2,12] x, float[4] n) => (float[?,?,?,?] y) <float seven = {7}, float twelve = {12}>
        { p = Mul(n, seven)  scales = Div(p, twelve)  y = Resize(x, , scales) }""")
    assert labels(tidy(load(model))) == ["Elementwise(mul)", "Elementwise(div)", "Resize"]


def test_a_mask_does_not_swallow_a_bias():
    n = Sketch((4,))
    n.output(n.add(n.mul(n.binary("sub", 1, n.x), -1e9), np.float32([0, 1, 2, 3])))
    assert tidy(n).evaluate(np.float32([1, 1, 1, 0]))[0].tolist() == [0, 1, 2, -1e9]


def test_a_batch_norm_keeps_a_spread_far_below_its_mean():
    model = parsed("""g (float[3,1] x) => (float[3,1] y)
        <float[1] one = {1}, float[1] offset = {0.01}, float[1] mean = {1e6}, float[1] variance = {9}>
        { y = BatchNormalization<epsilon = 0.0>(x, one, offset, mean, variance) }""")
    (got,) = tidy(load(model)).evaluate(np.float32([[1e6 - 3], [1e6], [1e6 + 6]]))
    np.testing.assert_allclose(got.ravel(), [-0.99, 0.01, 2.01], rtol=1e-6)


def test_a_variance_that_is_not_part_of_a_norm_keeps_its_correction():
    n = Sketch((2, 5))
    centred = n.sub(n.x, n.mean(n.x, -1, keep_dims=True))
    y = n.sub(n.mean(n.unary("square", centred), -1), n.unary("square", n.mean(centred, -1)))
    assert len(n.becomes(y, exact=True)) == len(n.layers)


class Foreign(layers.Descriptor):
    def infer(self, inputs):
        return inputs


JUMPS = {
    "floor": lambda n, x: n.unary("floor", x),
    "through a sum": lambda n, x: n.unary("ceil", n.apply(layers.Reduce(op="sum", axes=(1,)), x)),
    "through a count": lambda n, x: n.unary("ceil", n.fully_connected(x, np.ones((1, 6), np.float32))),
    "through a logistic": lambda n, x: n.binary("greater", n.logistic(x), 0.5),
    "half": lambda n, x: n.apply(layers.Cast(dtype="float16"), x),
    "quantize": lambda n, x: n.quantize(x, "int8", STEPS),
    "dynamic range": lambda n, x: n.fully_connected(x, n.bytes((2, 6))),
    "index": lambda n, x: n.apply(layers.ArgReduce(op="max", axis=1), x),
    "a plugin's layer": lambda n, x: n.apply(Foreign(), x),
}


@pytest.mark.parametrize("jump", JUMPS)
def test_what_reaches_a_jump_is_not_regrouped(jump):
    n = Sketch((4, 6))
    n.output(JUMPS[jump](n, seven_twelfths(n, n.x)))
    assert labels(tidy(n))[:2] == ["Elementwise(mul)", "Elementwise(div)"]


def test_what_reaches_the_next_run_is_not_regrouped():
    n = Sketch((4,))
    state = n.state("count", np.zeros(4, np.float32))
    n.update(state, seven_twelfths(n, n.x))
    assert n.becomes(n.unary("floor", state), exact=True)[:2] == ["Elementwise(mul)", "Elementwise(div)"]


@pytest.mark.parametrize("jump", JUMPS)
def test_trained_layers_keep_their_fusions_before_a_jump(jump):
    n = Sketch((4, 6))
    y = n.fully_connected(seven_twelfths(n, n.x), n.floats(6, 6))
    y = n.fully_connected(n.mul(y, n.binary("div", n.relu(n.add(y, 3), 6), 6)), n.floats(6, 6), n.floats(6))
    y = n.add(n.mul(y, n.floats(6)), n.floats(6))
    y = n.mul(n.mul(y, n.add(n.unary("erf", n.mul(y, 0.5**0.5)), 1)), 0.5)
    y = n.mul(y, n.unary("rsqrt", n.mean(n.mul(y, y), -1, keep_dims=True)))
    n.output(JUMPS[jump](n, n.mul(y, n.floats(6))))
    left = labels(tidy(n))
    assert left[1:5] == ["Unary(hard_swish)", "FullyConnected", "Unary(gelu)", "Normalize(rms)"]
    assert "Elementwise(mul)" not in left


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_narrowing_cast_is_kept(dtype):
    n = Sketch((1, 4, 5, 3))
    narrow = n.apply(layers.Cast(dtype=dtype), n.transpose(n.mul(n.x, 30001), (0, 3, 1, 2)))
    y = n.apply(layers.Cast(dtype="float32"), n.transpose(narrow, (0, 2, 3, 1)))
    assert n.becomes(n.mul(y, 3), exact=True).count("Cast") == 2


@pytest.mark.parametrize("between", ["floor", "ceil", "round", None])
@pytest.mark.parametrize("scales", [(0.1, 0.2), (0.1, 0.05), (0.3, 0.2), (0.01, 0.06)])
def test_ties_between_conversions_fall_as_in_the_model(between, scales):
    n = Sketch((2000,), "int8", Quantization(scales[0], 0))
    y = n.dequantize(n.x)
    n.tidied(n.quantize(n.unary(between, y) if between else y, "int8", Quantization(scales[1], 0)), exact=True)


@pytest.mark.parametrize("backend", ["cpu", "ref"])
def test_counts_and_averages_of_whole_numbers_are_exact(backend):
    n = Sketch((1, 24, 24, 64))
    n.output(n.conv2d(n.x, np.ones((64, 3, 3, 64), np.float32)), "count")
    n.output(n.average_pool(n.x, (1, 7), strides=1), "average")
    x = n.random.integers(0, 99, n.x.shape).astype(np.float32)
    got = armlite.optimize(n, backend, 1).run(x)
    windows = np.lib.stride_tricks.sliding_window_view
    np.testing.assert_array_equal(got["count"][..., 0], windows(x.sum(3), (3, 3), (1, 2)).sum((3, 4)))
    np.testing.assert_array_equal(got["average"], windows(x, 7, 2).sum(4) / np.float32(7))


@pytest.mark.parametrize("exponent", [0.5, -0.5])
@pytest.mark.parametrize("backend", ["cpu", "ref"])
def test_a_root_keeps_what_pow_makes_of_signs(backend, exponent):
    n = Sketch((6,))
    n.output(n.binary("pow", n.x, exponent), "y")
    (got,) = armlite.optimize(n, backend).run(np.float32([-np.inf, -0.0, 0, 4, np.inf, -1])).values()
    wanted = [np.inf, 0, 0, 2, np.inf, np.nan] if exponent > 0 else [0, np.inf, np.inf, 0.5, 0, np.nan]
    np.testing.assert_array_equal(got, wanted)
    assert not np.signbit(got[:5]).any()


def test_factors_merge_only_where_no_bit_changes():
    n = Sketch((500,))
    assert n.becomes(n.binary("div", n.mul(n.x, 0.3), 4), exact=True) == ["Elementwise(mul)"]
    n = Sketch((500,))
    n.tidied(n.sub(n.mul(n.binary("div", n.x, 7), 7), n.x), n.mul(n.binary("div", n.x, 3), 2), exact=True)


def test_a_large_offset_comes_after_the_whole_sum():
    n = Sketch((4, 300))
    assert n.becomes(n.add(n.fully_connected(n.x, n.floats(2, 300)), 1e5)) == ["FullyConnected", "Elementwise(add)"]
