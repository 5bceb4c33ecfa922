"""Quantised and fused operators, as ONNX Runtime's tools write them."""

import numpy as np
import pytest

from support.onnx.models import Fed, assert_agrees, case, floats, layer_types, reals, steps, x

f32, i8, u8 = np.float32, np.int8, np.uint8
OUT = f32(0.05), u8(120)


def q(*shape, scale=0.02, zero=131):
    return Fed(steps(*shape)), f32(scale), u8(zero)


def weights(*shape, channels):
    """Seven bits, since ONNX Runtime's sums saturate on some processors."""
    return steps(*shape, dtype=i8) // 2, reals(channels, low=0.002, high=0.004), np.zeros(channels, i8)


def bias(count):
    return steps(count, dtype=i8).astype(np.int32) * 20


INTEGER = [
    case("QLinearConv", 10, *q(1, 4, 6, 6), *weights(5, 4, 3, 3, channels=5), *OUT, bias(5), pads=[1] * 4),
    case("QLinearConv", 10, *q(1, 4, 9), *weights(4, 1, 3, channels=4), *OUT, group=4),
    case("QLinearMatMul", 10, *q(2, 3, 16), *weights(16, 5, channels=5), *OUT),
    case("QLinearMatMul", 10, *q(2, 3, 4), *q(2, 4, 5, scale=0.01), *OUT),
    case("ms.QGemm", 17, *q(3, 16), *weights(5, 16, channels=5), bias(5), *OUT, transB=1, alpha=0.5),
    case("ms.QLinearAdd", 17, *q(2, 3, 4), *q(3, 1, scale=0.03, zero=90), *OUT),
    case("ms.QLinearMul", 17, *q(2, 3, 4), *q(4, scale=0.03, zero=90), *OUT),
    case("ms.QLinearSigmoid", 17, *q(40), f32(1 / 256), u8(0)),
    case("ms.QLinearLeakyRelu", 17, *q(40), *OUT, alpha=0.2),
    case("ms.QLinearSoftmax", 17, *q(3, 4, 5), f32(1 / 256), u8(0), axis=1, opset=13),
    case("ms.QLinearConcat", 17, *OUT, *q(2, 3), *q(2, 2, scale=0.04), axis=1),
    case("ms.QLinearGlobalAveragePool", 17, *q(2, 3, 4, 5), f32(0.01), u8(128), channels_last=0),
    case("ms.QLinearAveragePool", 17, *q(1, 5, 6, 3), *OUT, kernel_shape=[3, 2], pads=[1, 0, 1, 1], channels_last=1),
]

LENGTHS, FLAGS = np.array([5, 3], np.int32), np.array([[1, 1, 1, 1, 1], [1, 1, 0, 1, 0]], np.int32)
LEFT_PADDED = np.array([[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]], np.int32)
CAUSAL = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -30.0}  # -10000 would round padded rows coarsely
TOKENS = Fed(np.array([[1, 4, 2], [6, 0, 0]], np.int32))
TABLES = reals(7, 8), reals(5, 8), reals(7, 8), reals(8), reals(8)

FLOAT = [
    case("ms.Gelu", 17, x(20, low=-4, high=4)),
    case("ms.QuickGelu", 17, x(20, low=-4, high=4), alpha=1.5),
    *(case(kind, 17, x(2, 5, low=-3, high=3), reals(5)) for kind in ("ms.BiasGelu", "ms.FastGelu")),
    case("LayerNormalization", 11, x(2, 3, 8), reals(8), reals(8), epsilon=0.01),
    case("SimplifiedLayerNormalization", 11, x(2, 3, 8), reals(8), epsilon=0.01),
    case(
        "ms.SkipLayerNormalization",
        17,
        x(2, 3, 8),
        x(2, 3, 8),
        reals(8),
        reals(8),
        reals(8),
        outputs=["y", "", "", "s"],
    ),
    case("ms.SkipSimplifiedLayerNormalization", 17, x(2, 3, 8), x(2, 3, 8), reals(8), outputs=["y", "", "", "s"]),
    case("ms.EmbedLayerNormalization", 17, TOKENS, TOKENS, *TABLES, Fed(FLAGS[:, :3]), outputs=3),
    *(
        case("ms.Attention", 17, x(2, 5, 8), reals(8, 24), reals(24), mask, num_heads=2)
        for mask in (None, Fed(LENGTHS), Fed(FLAGS), Fed(np.array([5, 4, 1, 2], np.int32)))
    ),
    case("ms.Attention", 17, x(2, 5, 8), reals(8, 24), reals(24), Fed(FLAGS), num_heads=2, unidirectional=1, scale=0.3),
    case(
        "ms.Attention",
        17,
        x(2, 5, 8),
        reals(8, 20),
        reals(20),
        None,
        None,
        x(1, 2, 5, 5),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 12],
    ),
    case("ms.MultiHeadAttention", 17, x(2, 3, 8), x(2, 5, 8), x(2, 5, 8), reals(24), Fed(FLAGS), num_heads=4),
    *(
        case("ms.MultiHeadAttention", 17, x(2, count, 8), x(2, 5, 8), x(2, 5, 8), None, mask, **CAUSAL)
        for count in (1, 3, 5, 7)
        for mask in (None, Fed(LEFT_PADDED))
    ),
    case("ms.Attention", 17, x(2, 5, 8), reals(8, 24), reals(24), Fed(LEFT_PADDED), **CAUSAL),
    case(
        "ms.QAttention",
        17,
        Fed(steps(2, 5, 8)),
        steps(8, 24, dtype=i8) // 2,
        reals(24),
        f32(0.01),
        f32(0.01),
        Fed(LENGTHS),
        u8(128),
        i8(0),
        num_heads=2,
    ),
    case("ms.FusedMatMul", 17, x(2, 4, 3), x(2, 5, 4), alpha=0.5, transA=1, transB=1),
    case("ms.FusedMatMul", 17, x(3, 2, 4), x(4, 2, 5), transBatchA=1, transBatchB=1),
    case("ms.FusedGemm", 17, x(3, 4), reals(4, 5), reals(5), activation="LeakyRelu", activation_alpha=0.3),
    case("ms.FusedConv", 17, x(1, 2, 5, 5), reals(3, 2, 3, 3), reals(3), x(1, 3, 3, 3), activation="Relu"),
    case("ms.FusedConv", 17, x(1, 2, 5, 5), reals(3, 2, 1, 1), activation="Clip", activation_params=floats(-0.2, 0.4)),
    case("ms.QGemm", 17, *q(3, 16), *weights(16, 5, channels=5), bias(5)),
    case("ms.DynamicQuantizeMatMul", 17, x(2, 3, 16), *weights(16, 5, channels=5), reals(5)),
    case("ms.MatMulIntegerToFloat", 17, Fed(steps(3, 8)), steps(8, 5), Fed(f32(0.02)), f32(0.01), Fed(u8(3)), u8(128)),
    case("ms.MatMulNBits", 17, x(3, 40), steps(4, 3, 8), reals(12), K=40, N=4, block_size=16, bits=4),
    case("ms.MatMulNBits", 17, x(3, 48), steps(4, 3, 8), reals(12), steps(8), K=48, N=4, block_size=16, bits=4),
    case("ms.QLinearWhere", 17, Fed(reals(9) > 0), *q(9), *q(9, scale=0.04), *OUT),
]


@pytest.mark.parametrize("case", INTEGER, ids=lambda case: case.name)
def test_quantised_operators_stay_in_integers(case):
    assert "Dequantize" not in layer_types(assert_agrees(case.model, case.feeds))


@pytest.mark.parametrize("case", FLOAT, ids=lambda case: case.name)
def test_fused_operators(case):
    assert_agrees(case.model, case.feeds)


def test_a_dynamically_quantised_product_is_one_layer():
    product = case("ms.DynamicQuantizeMatMul", 17, x(2, 3, 16), *weights(16, 5, channels=5), reals(5))
    assert layer_types(assert_agrees(product.model, product.feeds)) == ["FullyConnected"]


def test_dynamically_quantised_lstm():
    matrices = steps(2, 6, 16, dtype=i8) // 2, steps(2, 4, 16, dtype=i8) // 2
    scales = reals(2, 16, low=0.01, high=0.02), np.zeros((2, 16), i8), floats(0.01, 0.02), np.zeros(2, i8)
    inputs = x(5, 2, 6), *matrices, reals(2, 32), None, None, None, None, *scales
    lstm = case("ms.DynamicQuantizeLSTM", 17, *inputs, outputs=3, hidden_size=4, direction="bidirectional")
    # armlite finds a range for each row, and ONNX Runtime one for the whole sequence.
    assert_agrees(lstm.model, lstm.feeds, tolerance=0.02)
