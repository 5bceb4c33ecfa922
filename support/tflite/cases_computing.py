"""For each builtin that computes, a function from a `Maker` to operators that exercise it."""

import numpy as np

from support.tflite.formats import Maker, cases
from support.tflite.writer import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Op, const, given, like, result

CASES, case = cases()


@case("ADD", "SUB", "MUL")
def arithmetic(kind, m):
    more = {"pot_scale_int16": False} if kind != "MUL" else {}
    for shape, activation in ((2, 3, 4), 0), ((3, 1), RELU6), ((), RELU_N1_TO_1):
        inputs = [m.x(2, 3, 4), m.x(*shape, low=-2, high=2)]
        yield Op(kind, inputs, [m.y(-7, 8)], fused_activation_function=activation * (m.dtype != "complex64"), **more)


@case("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW", "ATAN2")
def division(kind, m):
    options = {"fused_activation_function": RELU6} if kind == "DIV" else {}
    yield Op(
        kind, [m.x(2, 9, low=0.1 if kind == "POW" else -9, high=9), m.x(2, 9, low=1, high=3)], [m.y(-9, 9)], **options
    )
    if kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        yield Op(kind, [m.x(2, 9, low=-9, high=9), m.x(9, low=-4, high=-2)], [m.y(-9, 9)])


@case("MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR", "BITWISE_XOR", "RIGHT_SHIFT")
def alike(kind, m):
    yield Op(kind, [m.x(2, 3, 4, low=-40, high=40), m.x(3, 1, low=-40, high=40)], [m.y(-40, 40)])


@case("SQUARED_DIFFERENCE", "PRELU")
def rescaling(kind, m):
    slopes = m.symmetric(1, 4) if (kind, m.format) == ("PRELU", "qint16") else m.c(1, 4, low=-1, high=1)
    yield Op(kind, [m.x(2, 3, 4), slopes], [m.y(-3, 20)])


@case("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def comparison(kind, m):
    a = m.x(3, 8)
    yield Op(kind, [a, given(a.value[1], a.scale, a.zero_point)], [result("bool")])


@case("ADD_N")
def add_n(kind, m):
    yield Op(kind, [m.x(2, 3) for _ in range(3)], [m.y(-9, 12)])


@case("ABS", "SIN", "COS", "EXP", "SQUARE", "FLOOR", "CEIL", "ROUND", "SIGN", "ELU", "HARD_SWISH", "LOGICAL_NOT")
@case("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def unary(kind, m):
    yield Op(kind, [m.x(3, 40, low=-7, high=7)], [m.y(-1, 1100 if kind == "EXP" else 8)])


@case("NEG")
def negation(kind, m):
    x = m.x(3, 40, low=-2, high=2)
    x.value, x.zero_point = np.maximum(x.value, -127) if m.format == "qint8" else x.value, 0  # LiteRT negates the bytes
    yield Op(kind, [x], [like(x)])


@case("ZEROS_LIKE")
def zeros_like(kind, m):
    yield Op(kind, [m.x(3, 2)], [m.y()])


@case("LOG", "SQRT", "RSQRT")
def of_positive(kind, m):
    yield Op(kind, [m.x(3, 40, low=0.3, high=7)], [m.y(-2, 3)])


@case("LOGISTIC", "TANH")
def squashing(kind, m):
    yield Op(kind, [m.x(3, 40, low=-7, high=6)], [m.fixed(2, -1) if kind == "TANH" else m.fixed(1, 0)])


@case("LEAKY_RELU", "GELU")
def parametrised(kind, m):
    for options in ({"alpha": 0.2}, {"alpha": 1.5}) if kind == "LEAKY_RELU" else ({}, {"approximate": True}):
        yield Op(kind, [m.x(3, 40)], [m.y(-4, 5)], **options)


@case("REAL", "IMAG", "COMPLEX_ABS")
def of_complex(kind, m):
    yield Op(kind, [m.x(3, 4)], [result("float32")])


@case("RFFT2D")
def rfft(kind, m):
    for lengths in (1, 16), (4, 8), (8, 4):
        yield Op(kind, [m.x(2, 5, 6), const(lengths)], [result("complex64")])


@case("SOFTMAX")
def softmax(kind, m):
    for shape, beta in ((3, 11), 1.0), ((2, 2, 3, 5), 0.4):
        yield Op(kind, [m.x(*shape)], [m.fixed(1, 0)], beta=beta)


@case("LOG_SOFTMAX")
def log_softmax(kind, m):
    yield Op(kind, [m.x(3, 11)], [m.fixed(16, -16)])


@case("L2_NORMALIZATION")
def l2_normalization(kind, m):
    yield Op(kind, [m.x(2, 3, 11)], [m.fixed(2, -1)], fused_activation_function=0)


@case("LOCAL_RESPONSE_NORMALIZATION")
def local_response(kind, m):
    yield Op(kind, [m.x(1, 2, 3, 9)], [m.y()], radius=2, bias=1.5, alpha=0.3, beta=0.7)


@case("CAST")
def cast(kind, m):
    for dtype in "float32", "int32", "int64", "uint8", "int16", "bool", "float16", "complex64":
        yield Op(kind, [m.x(12, low=0 if dtype == "uint8" else -9, high=9)], [result(dtype)])


@case("BITCAST")
def bitcast(kind, m):
    for dtype in "uint8", "int16", "int32", "int64":
        parts = np.dtype(dtype).itemsize // np.dtype(m.dtype).itemsize
        yield Op(kind, [m.x(3, max(parts, 2), low=-100, high=100)], [result(dtype)])


@case("QUANTIZE")
def quantize(kind, m):
    for format in "qint8", "quint8", "qint16":
        yield Op(kind, [m.x(3, 40)], [Maker(format, 0).y(-2, 5)])
    if m.format == "float32":
        yield Op(kind, [m.x(3, 40)], [result("int8", [0.1, 0.02, 0.05], [0, 3, -7], shape=(3, 40))])


@case("DEQUANTIZE")
def dequantize(kind, m):
    yield Op(kind, [m.x(3, 40)], [result()])
    if m.format == "qint8":
        yield Op(kind, [m.symmetric(3, 4, 2, axis=1)], [result()])


@case("FAKE_QUANT")
def fake_quant(kind, m):
    for low, bits in (-1.3, 8), (0.2, 4), (-2, 16):
        yield Op(kind, [m.x(3, 40)], [m.y()], min=low, max=2.1, num_bits=bits)


@case("BUCKETIZE")
def bucketize(kind, m):
    yield Op(kind, [m.x(3, 9)], [result("int32")], boundaries=[-1.0, 0.5, 1.0, 3.0])


@case("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
def reduction(kind, m):
    for axes, keep in ([1, 2], True), ([-1, 3], False), (0, False):
        output = m.y() if kind in ("REDUCE_MAX", "REDUCE_MIN") else m.y(-3, 3) if kind == "MEAN" else m.y(-60, 60)
        yield Op(kind, [m.x(2, 2, 2, 3), const(axes)], [output], keep_dims=keep)


@case("ARG_MAX", "ARG_MIN")
def arg_reduction(kind, m):
    for axis, dtype, code in (1, "int32", 2), (-1, "int64", 4):
        yield Op(kind, [m.x(2, 5, 7), const([axis])], [result(dtype)], output_type=code)


@case("CUMSUM")
def cumsum(kind, m):
    for axis, exclusive, reverse in (0, False, False), (-1, True, False), (1, True, True):
        yield Op(kind, [m.x(3, 4), const(axis)], [m.y(-12, 16)], exclusive=exclusive, reverse=reverse)


def _window(m, axes="hw", dilated=True):
    options = {"padding": m.pick(SAME, VALID), "fused_activation_function": m.pick(0, 0, RELU, RELU6)}
    options |= {f"stride_{axis}": m.size(1, 3) for axis in axes}
    return options | {f"dilation_{axis}_factor": m.size(1, 2) for axis in axes if dilated}


@case("CONV_2D")
def conv(kind, m):
    for groups in 1, 1, 2:
        depth = m.size(1, 9)
        x = m.x(m.size(1, 2), m.size(5, 9), m.size(5, 9), depth * groups)
        weights = m.weights(x, groups * m.size(1, 9), m.size(1, 3), m.size(1, 3), depth, per_channel=m.pick(0, 1))
        yield Op(kind, [x, *weights], [m.y(-9, 8)], **_window(m))


@case("DEPTHWISE_CONV_2D")
def depthwise(kind, m):
    for multiplier in 1, 3:
        x = m.x(m.size(1, 2), m.size(5, 9), m.size(5, 9), m.size(1, 9))
        weights = m.weights(x, 1, m.size(1, 3), m.size(1, 3), x.shape[3] * multiplier, axis=3)
        yield Op(kind, [x, *weights], [m.y(-6, 7)], depth_multiplier=multiplier, **_window(m))


@case("TRANSPOSE_CONV")
def transpose_conv(kind, m):
    for _ in range(4):
        x, options = m.x(2, 3, 4, 3), _window(m, dilated=False)
        weights, bias = m.weights(x, 5, m.size(1, 4), m.size(1, 4), 3)
        strides, same = (options["stride_h"], options["stride_w"]), options["padding"] == SAME
        axes = zip(x.shape[1:], strides, weights.shape[1:])
        sizes = [(n - 1) * s + (1 if same else k) + m.size(0, s - 1) for n, s, k in axes]
        yield Op(kind, [const([2, *sizes, 5]), weights, x, *m.pick([], [bias])], [m.y(-6, 7)], **options)


@case("CONV_3D")
def conv_3d(kind, m):
    yield Op(kind, [m.x(2, 5, 6, 7, 2), m.c(2, 3, 1, 2, 4), m.c(4)], [m.y()], **_window(m, "dhw"))


@case("CONV_3D_TRANSPOSE")
def conv_3d_transpose(kind, m):
    for padding, shape in (SAME, [1, 2, 5, 12, 4]), (VALID, [1, 4, 7, 10, 4]):
        options = {"padding": padding, "stride_d": 1, "stride_h": 2, "stride_w": 3, "dilation_d_factor": 2}
        yield Op(kind, [const(shape), m.c(2, 3, 1, 4, 2), m.x(1, 2, 3, 4, 2), m.c(4)], [m.y()], **options)


@case("FULLY_CONNECTED")
def fully_connected(kind, m):
    for shape, keep in ((m.size(1, 5), 13), False), ((2, 3, 13), True), ((2, 13, 2), False):
        x = m.x(*shape)
        weights, bias = m.weights(x, m.size(1, 20), 13, per_channel=keep)
        options = {"keep_num_dims": keep, "fused_activation_function": m.pick(0, RELU)}
        yield Op(kind, [x, weights, m.pick(bias, bias, None)], [m.y(-9, 8)], **options)


@case("BATCH_MATMUL")
def batch_matmul(kind, m):
    for flip_a, flip_b, b in (0, 0, m.x(3, 4, 5)), (1, 1, m.x(5, 4)), (1, 0, m.c(1, 4, 5)), (0, 1, m.c(5, 4)):
        a = m.x(2, 1, 4, 6) if flip_a else m.x(2, 1, 6, 4)
        yield Op(kind, [a, b], [result("int32") if m.format == "int8" else m.y(-30, 30)], adj_x=flip_a, adj_y=flip_b)


@case("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(kind, m):
    for _ in range(2):
        x, options = m.x(m.size(1, 2), m.size(4, 9), m.size(4, 9), m.size(1, 9)), _window(m, dilated=False)
        yield Op(kind, [x], [m.y()], filter_height=m.size(1, 4), filter_width=m.size(1, 4), **options)


@case("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(kind, m):
    for corners, centres in (False, False), (True, False), (False, True):
        # Ratios that are exact in ten bits: LiteRT's integer kernels drift with any other.
        x, size = (m.x(2, 5, 9, 3), (17, 5)) if corners else (m.x(2, 3, 6, 3), (12, 3))
        yield Op(kind, [x, const(size)], [m.y()], align_corners=corners, half_pixel_centers=centres)


@case("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def depth(kind, m):
    yield Op(kind, [m.x(2, 4, 6, 8)], [m.y()], block_size=2)


@case("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def batch(kind, m):
    yield Op(kind, [m.x(6, 3, 4, 2), const([2, 3]), const([[1, 0], [0, 2]])], [m.y()])
    yield Op(kind, [m.x(4, 4, 3), const([2]), const([[0, 0]])], [m.y()])
