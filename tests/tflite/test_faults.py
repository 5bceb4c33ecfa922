"""The kinds of fault that users have reported in other runtimes."""

import numpy as np
import pytest

from support.tflite.formats import Maker
from support.tflite.judge import assert_agrees, assert_close, outputs
from support.tflite.writer import SAME, VALID, Graph, Op, const, given, like, result

pytestmark = pytest.mark.parametrize("backend", ["ref", "cpu"])
FORMATS = pytest.mark.parametrize("format", ["float32", "qint8", "quint8"])


def windowed(kind, m, kernel=(3, 3), strides=(1, 1), multiplier=1, padding=SAME):
    x = m.x(1, 9, 11, 5, low=-1, high=6)  # its zero point is far from 0, and from the middle
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
    if kind == "CONV_2D":
        return Op(kind, [x, *m.weights(x, 7, *kernel, 5)], [m.y(-14, 14)], **options)
    if kind == "DEPTHWISE_CONV_2D":
        weights = m.weights(x, 1, *kernel, 5 * multiplier, axis=3)
        return Op(kind, [x, *weights], [m.y(-9, 9)], depth_multiplier=multiplier, **options)
    return Op(kind, [x], [like(x)], filter_height=kernel[0], filter_width=kernel[1], **options)


@FORMATS
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize(
    "geometry",
    [{}, {"kernel": (2, 1), "strides": (4, 4)}, {"strides": (1, 3), "padding": VALID}],
    ids=["same padding with a zero point", "stride above the kernel", "unequal strides"],
)
def test_window_geometry(geometry, kind, format, backend):
    assert_agrees(windowed(kind, Maker(format, kind), **geometry), backend=backend)


@FORMATS
def test_depth_multiplier(format, backend):
    assert_agrees(windowed("DEPTHWISE_CONV_2D", Maker(format, 0), multiplier=3), backend=backend)


@pytest.mark.parametrize("format", ["float32", "qint8", "quint8", "qint16"])
@pytest.mark.parametrize(("corners", "centres"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("kind", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_resize_modes(kind, corners, centres, format, backend):
    m, options = Maker(format, 0), {"align_corners": corners, "half_pixel_centers": centres}
    x = m.x(1, 7, 26, 3)
    op = Op(kind, [x, const([33, 22])], [m.y()], **options)
    if kind == "RESIZE_NEAREST_NEIGHBOR" or format == "float32":
        assert_agrees(op, backend=backend, steps=0)
        return
    # LiteRT's integer kernels drift, so its float one judges.
    exact = Op(kind, [given(x.value.astype(np.float32)), const([33, 22])], [result()], **options)
    (wanted,) = assert_agrees(exact).run(exact.inputs[0].value).values()
    assert_close(outputs(Graph.around(op), backend)[0], np.rint(wanted).astype(m.dtype), steps=1)


@pytest.mark.parametrize(("size", "count"), [(2, 82), (14, 46), (26, 22), (3, 111)])
@pytest.mark.parametrize("centres", [False, True])
def test_nearest_neighbours_where_float32_rounds_across_a_border(size, count, centres, backend):
    inputs = [Maker("float32", 0).x(1, size, 2, 1), const([count, 4])]
    assert_agrees(Op("RESIZE_NEAREST_NEIGHBOR", inputs, [result()], half_pixel_centers=centres), backend=backend)


@FORMATS
@pytest.mark.parametrize(
    ("kernel", "padding", "size"),
    [((2, 5), SAME, (8, 9)), ((5, 1), VALID, (11, 7)), ((3, 3), VALID, (10, 11))],
    ids=["wide kernel", "tall kernel", "larger output"],
)
def test_transposed_convolution(kernel, padding, size, format, backend):
    m = Maker(format, kernel)
    x = m.x(1, 4, 3, 5)
    weights, bias = m.weights(x, 6, *kernel, 5)
    op = Op(
        "TRANSPOSE_CONV",
        [const([1, *size, 6]), weights, x, bias],
        [m.y(-9, 9)],
        padding=padding,
        stride_h=2,
        stride_w=3,
    )
    assert_agrees(op, backend=backend)


@pytest.mark.parametrize("format", ["qint8", "quint8"])
def test_average_over_a_very_large_window(format, backend):
    x = Maker(format, 0).x(1, 300, 290, 2)
    x.value[..., 0] = np.iinfo(x.dtype).max
    options = {"filter_height": 300, "filter_width": 290, "stride_h": 1, "stride_w": 1, "padding": VALID}
    assert_agrees(Op("AVERAGE_POOL_2D", [x], [like(x)], **options), backend=backend)


@pytest.mark.parametrize("format", ["qint8", "quint8"])
def test_concat_of_different_scales(format, backend):
    m = Maker(format, 0)
    parts, y = [m.x(2, 9, low=-1, high=1), m.x(2, 5, low=0, high=9), m.x(2, 3)], m.y()
    op = Op("CONCATENATION", parts, [y], axis=1)
    real = np.concatenate([(part.value.astype(int) - part.zero_point) * part.scale for part in parts], axis=1)
    bounds = np.iinfo(m.dtype)
    wanted = np.clip(np.rint(real / y.scale) + y.zero_point, bounds.min, bounds.max).astype(m.dtype)
    assert_close(outputs(Graph.around(op), backend)[0], wanted, steps=1)
    if format == "quint8":  # LiteRT refuses it in int8
        assert_agrees(op, backend=backend)


@FORMATS
def test_pad_before_a_max_pool_over_negative_values(format, backend):
    m = Maker(format, 0)
    x = m.x(1, 6, 6, 4, low=-5, high=-1)
    pad = Op("PAD", [x, const([[0, 0], [1, 1], [1, 1], [0, 0]])], [like(x)])
    options = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1, "padding": VALID}
    assert_agrees(pad, Op("MAX_POOL_2D", pad.outputs, [like(x)], **options), backend=backend, steps=0)


def test_a_constant_or_an_input_as_an_output(backend):
    x, fixed, y = given(np.float32([1, -2])), const([3.0, 4.0]), result()
    graph = Graph([x], [x, fixed, y, y], [Op("MUL", [x, fixed], [y])])
    found = outputs(graph, backend)
    assert [array.tolist() for array in found] == [[1, -2], [3, 4], [3, -8], [3, -8]]
    assert all(array.flags.writeable and not np.shares_memory(array, x.value) for array in found)
