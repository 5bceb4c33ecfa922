"""What ONNX's own tests leave out, since they cover only the newest opset and small cases."""

import itertools

import numpy as np
import pytest

import armlite
from support.onnx.models import (
    Fed,
    assert_agrees,
    assert_close,
    case,
    floats,
    ints,
    layer_types,
    load,
    parsed,
    reals,
    session,
    steps,
    x,
)

POSITIVE = {"low": 0.5, "high": 2.0}
NOT_FINITE = floats(np.nan, 0.3, np.inf, -0.6, 0.2, -np.inf, 0.7, np.nan).reshape(1, 2, 2, 2)

OLD_OPSETS = [
    *(
        case(kind, 11, x(2, 3, 4), **axis)
        for kind in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ({}, {"axis": 0})
    ),
    case("Softmax", 11, x(2, 5, 1, 1)),
    case("Clip", 9, x(9), min=-0.25, max=0.5),
    case("Clip", 9, x(9), max=0.5),
    case("Slice", 9, x(4, 5), starts=[1, -4], ends=[3, 100], axes=[1, 0]),
    case("Pad", 9, x(3, 4), pads=[1, 0, 0, 2], value=2.5),
    case("Pad", 9, x(3, 4), pads=[1, 2, 1, 0], mode="reflect"),
    case("Split", 9, x(2, 5), outputs=2, axis=1, split=[2, 3]),
    case("Squeeze", 11, x(1, 3, 1), axes=[-1]),
    case("Squeeze", 11, x(1, 3, 1)),
    case("Unsqueeze", 11, x(2, 3), axes=[3, 0]),
    *(case(f"Reduce{op}", 11, x(2, 3, 4), axes=[0, -1], keepdims=0) for op in ("Sum", "Mean", "L2", "LogSumExp")),
    case("TopK", 9, x(3, 6), outputs=2, k=2),
    case("Dropout", 10, x(3), ratio=0.5),
    case("Scatter", 9, x(3, 3), ints([1, 0, 2]), reals(1, 3)),
    case("OneHot", 11, Fed(ints(0, -1, 5)), ints(3), floats(2, 7)),
    case("Upsample", 7, x(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 3.0]),
    case("Upsample", 9, x(1, 2, 3, 4), floats(1, 1, 2, 1.5), mode="linear"),
    *(case("Resize", 10, x(1, 2, 7, 5), floats(1, 1, 0.6, 2.5), mode=mode) for mode in ("nearest", "linear")),
    case("BatchNormalization", 7, x(2, 3, 4), *(reals(3, 4, **POSITIVE) for _ in range(4)), spatial=0),
    case("BatchNormalization", 9, x(2, 3), *(reals(3, **POSITIVE) for _ in range(4)), epsilon=0.1),
    case("GridSample", 16, x(2, 3, 4, 5), x(2, 3, 2, 2, low=-2, high=2), mode="bicubic", padding_mode="reflection"),
    case("DFT", 17, x(2, 6, 5, 1), onesided=1),
]

COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
RESIZES = [
    *(
        case("Resize", 19, x(1, 2, 7, 6), None, *target, mode=mode, coordinate_transformation_mode=coordinates)
        for mode, coordinates in itertools.product(("nearest", "linear", "cubic"), COORDINATES)
        for target in ([floats(1, 1, 1.7, 0.55)], [None, ints(1, 2, 13, 4)])
    ),
    *(
        case("Resize", 11, x(1, 1, 9, 12), floats(), floats(1, 1, 3, 1 / 3), nearest_mode=rounding, **coordinates)
        for rounding in ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor")
        for coordinates in [{"coordinate_transformation_mode": name} for name in ("asymmetric", "tf_half_pixel_for_nn")]
    ),
    case("Resize", 13, x(2, 3, 5), None, floats(1, 1, 2), mode="linear"),
    case("Resize", 13, x(1, 2, 3, 3, 3), None, floats(1, 1, 2, 2, 2), mode="linear"),
]

SAME = ("SAME_UPPER", "SAME_LOWER", "VALID")
WINDOWS = [
    case("Conv", 11, x(2, 4, 9), reals(6, 2, 3), reals(6), group=2, pads=[2, 1], strides=[2], dilations=[2]),
    case("Conv", 11, x(1, 3, 9), reals(3, 1, 3), group=3),
    case("Conv", 11, x(1, 3, 6, 7), reals(6, 1, 3, 2), reals(6), group=3, pads=[0, 1, 2, 0]),
    case("Conv", 11, x(1, 4, 4, 5, 6), reals(4, 1, 2, 3, 2), group=4, strides=[1, 2, 2], pads=[1, 0, 1, 0, 1, 1]),
    *(case("Conv", 11, x(1, 2, 7, 8), reals(3, 2, 2, 3), auto_pad=mode, strides=[2, 2]) for mode in SAME),
    case("ConvTranspose", 11, x(2, 4, 5), reals(4, 3, 4), reals(6), group=2, strides=[2], pads=[1, 2]),
    case("ConvTranspose", 11, x(1, 3, 3, 4), reals(3, 1, 3, 3), group=3, strides=[2, 3], output_padding=[1, 2]),
    *(case("ConvTranspose", 11, x(1, 2, 3, 4), reals(2, 3, 3, 4), auto_pad=mode, strides=[2, 2]) for mode in SAME),
    case("ConvTranspose", 11, x(1, 2, 3, 4), reals(2, 3, 4, 4), output_shape=[7, 7], strides=[2, 2]),
    *(
        case("AveragePool", 19, x(1, 2, 8, 7), kernel_shape=[3, 3], strides=[2, 3], pads=[1, 1, 1, 0], **options)
        for options in [{"ceil_mode": ceil, "count_include_pad": count} for ceil in (0, 1) for count in (0, 1)]
    ),
    *(case("MaxPool", 12, x(1, 2, 7), kernel_shape=[2], strides=[2], auto_pad=mode) for mode in SAME),
    *(
        case("MaxPool", 12, x(2, 3, 5, 6), outputs=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0], storage_order=order)
        for order in (0, 1)
    ),
    case("LpPool", 18, x(1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, p=3),
    case("GlobalLpPool", 11, x(2, 3, 4, 5), p=3),
    case("LRN", 13, x(1, 7, 2, 3), size=3, alpha=0.5),
]


def recurrent(kind, gates, directions, *more, **attributes):
    weights = reals(directions, gates * 4, 3), reals(directions, gates * 4, 4), reals(directions, gates * 8)
    states = [x(directions, 2, 4) for _ in range(1 + (kind == "LSTM"))]
    lengths = Fed(np.array([5, 3], np.int32))
    return case(
        kind, 14, x(5, 2, 3), *weights, lengths, *states, *more, outputs=1 + len(states), hidden_size=4, **attributes
    )


RECURRENT = [
    recurrent("LSTM", 4, 2, reals(2, 12), direction="bidirectional"),
    recurrent("LSTM", 4, 1, direction="reverse", input_forget=1),
    recurrent("LSTM", 4, 1, clip=0.5),
    recurrent(
        "LSTM", 4, 1, activations=["HardSigmoid", "Softsign", "Elu"], activation_alpha=[0.3, 0.7], activation_beta=[0.4]
    ),
    recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
    recurrent("GRU", 3, 1, direction="reverse", clip=0.5),
    recurrent("RNN", 1, 2, direction="bidirectional", activations=["Relu", "Tanh"]),
]

OTHERS = [
    case("Slice", 13, x(5), ints(-9), ints(-99), ints(0), ints(-1)),
    case("Slice", 13, x(5, 4), ints(-1, 3), ints(-(2**63), 0), ints(0, 1), ints(-2, -1)),
    case("Pad", 13, x(4, 5), ints(-1, 2, 1, -2), mode="edge"),
    case("Reshape", 13, x(2, 3, 4), ints(0, 0, 2, -1)),
    case("Concat", 13, x(2, 3), reals(2, 0), x(2, 1), axis=1),
    case("MatMul", 13, x(3), reals(3, 4)),
    case("MatMul", 13, x(2, 1, 4, 3), x(3)),
    case("Gemm", 13, x(3, 2), reals(3, 4), reals(2, 1), transA=1, alpha=0.5, beta=2.0),
    case("Pow", 15, Fed(ints(2, 3, 9)), floats(0.5)),
    case("Einsum", 12, x(2, 3, 4), x(4, 5), x(2, 5), equation="bij,jk,bk->ib"),
    case("Einsum", 12, x(2, 1, 3, 3), x(1, 4, 3), equation="...ii,...i"),
    case("ReverseSequence", 10, x(4, 3, 2), Fed(ints(4, 1, 3))),
    case("DepthToSpace", 13, x(2, 8, 2, 3), blocksize=2, mode="CRD"),
    case("MatMulInteger", 10, Fed(steps(2, 3, 8)), steps(8, 4), Fed(np.uint8(7)), steps(4)),
    case("ConvInteger", 10, Fed(steps(1, 2, 5, 5)), steps(3, 2, 3, 3), Fed(np.uint8(99)), np.uint8(5), pads=[1] * 4),
    *(
        case("GridSample", 20, x(1, 2, 3, width), Fed(NOT_FINITE), mode=mode, padding_mode=border, align_corners=align)
        for mode, border in itertools.product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection"))
        for width, align in ((1, 0), (1, 1), (4, 0))
    ),
]


@pytest.mark.parametrize("case", OLD_OPSETS + RESIZES + WINDOWS + RECURRENT + OTHERS, ids=lambda case: case.name)
def test_agrees_with_onnxruntime(case):
    assert_agrees(case.model, case.feeds)


@pytest.mark.parametrize(
    ("case", "layer"),
    [
        (case("Conv", 11, x(1, 4, 6, 6), reals(8, 1, 3, 3), group=4), "DepthwiseConv2d"),
        (case("MatMul", 13, x(2, 5, 3), reals(3, 4)), "FullyConnected"),
        (case("Gemm", 13, x(5, 3), reals(4, 3), reals(4), transB=1), "FullyConnected"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_common_operators_become_one_fast_layer(case, layer):
    assert [kind for kind in layer_types(assert_agrees(case.model, case.feeds)) if kind != "Transpose"] == [layer]


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_an_empty_part_need_not_match_at_open_sizes(backend):
    model = parsed("""g (float[a, b] x, float[c, d] w) => (float[e, f] y, float[g, h] z) {
        y = Concat<axis = 0>(x, w)
        from = Constant<value_ints = [3]>()
        to = Constant<value_ints = [99]>()
        rest = Slice(x, from, to)
        z = Concat<axis = 0>(w, rest)
    }""")
    compiled = armlite.optimize(load(model), [backend], fallback=False)
    for shapes in (
        [(1, 2), (2, 2)],
        [(4, 3), (2, 3)],
        [(0, 5), (2, 3)],
        [(0, 2), (4, 7)],
        [(2, 3), (0, 1)],
        [(5, 2)] * 2,
    ):
        feeds = {name: reals(*shape) for name, shape in zip("xw", shapes)}
        assert_close(compiled.run(feeds), session(model).run(None, feeds))
    with pytest.raises(armlite.ArmliteError, match="differ"):
        compiled.run(reals(1, 5), reals(2, 3))


def test_a_grid_far_outside_samples_zeros():
    far = case("GridSample", 20, x(1, 1, 2, 5), Fed(floats(3e38, 0, 0, -3e38).reshape(1, 1, 2, 2)))
    assert not armlite.optimize(load(far.model), ["ref"]).run(far.feeds)["out0"].any()
