"""The smallest model for each kind of fault that the fuzzer has found."""

import numpy as np
import pytest

import armlite
from support.tflite.writer import const, given
from tests.fuzz.outsized import onnx_model, tflite_model

CROPPED = 'auto_pad="SAME_UPPER", output_padding=[1099511627776,0]'


def run(graph, backend):
    model = armlite.optimize(armlite.load(onnx_model(graph)), [backend])
    return next(iter(model.run(*(np.ones(info.shape, info.dtype) for info in model.inputs.values())).values()))


def resize(scales, attributes):
    return f'(float[1,1,4,4] x) => (y) <float[4] s = {{{scales}}}> {{ y = Resize<{attributes}>(x, "", s) }}'


pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("backend", ["ref", "cpu"])]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[1,68719476736,2,2] x) => (y, i) { y, i = MaxPool<kernel_shape=[2,2]>(x) }", "tensor_bytes"),
        (f"(float[3,{2**63 - 1}] x) => (y) <bool[2] c = {{0,1}}> {{ y = Compress(x, c) }}", "tensor_bytes"),
        (resize("1,1,0.8,0.8", 'mode="cubic", cubic_coeff_a=-3e38, exclude_outside=1'), "cubic_a"),
        (f"(float[1,1,2,2] x) => (y) <float[1,1,1,1] w = {{1}}> {{ y = ConvTranspose<{CROPPED}>(x, w) }}", "uncropped"),
    ],
    ids=["table of indices", "more than 2**63 values", "filter that cancels", "all cropped away"],
)
def test_it_is_refused(graph, message, backend):
    with pytest.raises(armlite.ArmliteError, match=message):
        run(graph, backend)


def test_each_class_of_a_suppression_counts_as_work(backend, monkeypatch):
    monkeypatch.setattr(armlite.limits, "operations", 1 << 29)
    graph = "(float[1,3,4] b, float[1,{},3] s) => (y) <int64[1] n = {{2}}> {{ y = NonMaxSuppression(b, s, n) }}"
    assert run(graph.format(80), backend).shape == (160, 3)
    with pytest.raises(armlite.ArmliteError, match="operations"):
        run(graph.format(65536), backend)


def test_constants_that_overflow_when_they_are_merged_raise_no_warning(backend):
    constants = "<float[1,1,1,1] w = {3e38}, float s = {3e38}>"
    assert run(f"(float[1,1,1,1] x) => (y) {constants} {{ c = Conv(x, w) y = Mul(c, s) }}", backend) == np.inf


def test_an_axis_that_shrinks_to_nothing_needs_no_filter(backend):
    assert run(resize("1,1e-37,1,1", 'mode="linear", antialias=1'), backend).shape == (1, 0, 4, 4)


def test_an_axis_that_is_listed_twice_counts_once(backend):
    graph = "(float[2,3,4] x) => (y) <int64[3] a = {0,-1,-3}> { y = ReduceSum<keepdims=0>(x, a) }"
    assert run(graph, backend).tolist() == [8, 8, 8]


def test_segments_can_be_unsigned(backend):
    x = np.float32([1, 2, 4])
    network = armlite.load(tflite_model("SEGMENT_SUM", given(x), const(np.uint16([0, 0, 1]))))
    (sums,) = armlite.optimize(network, [backend]).run(x).values()
    assert sums.tolist() == [3, 4]


def test_a_range_of_halves_raises_no_warning(backend):
    network = armlite.Network()
    first, step = network.constant(np.float16(0)), network.constant(np.float16(1))
    network.output(network.apply(armlite.layers.Range(), first, network.input("end", (), "float16"), step), "y")
    assert armlite.optimize(network, [backend]).run(np.float16(3))["y"].tolist() == [0, 1, 2]
