"""The fused float operators that ONNX Runtime's optimisers write, other than attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from armlite import layers
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.operators.convolution import Sliding, convolve
from armlite.importers.onnx.registry import Count, Flag, Floats, operator
from armlite.tensor import Tensor

Activation = Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish"]
_PARAMETERS = {"LeakyRelu": ("alpha",), "Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta")}


@operator("com.microsoft.FusedConv")
def conv(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    group: Count = 1,
    window: Sliding,
) -> Tensor:
    y = b.add(convolve(b, x, weights, bias, window, group), residual)
    parameters = dict(zip(_PARAMETERS.get(activation, ()), activation_params))
    return b.onnx(activation, y, **parameters) if activation else y


@operator("com.microsoft.FusedGemm")
def gemm(
    b: Builder,
    x: Tensor,
    y: Tensor,
    addend: Tensor | None = None,
    *,
    activation: Literal["Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Softplus", "Softsign"],
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Tensor:
    product = b.onnx("Gemm", x, y, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = zip(
        ("alpha",) if activation == "Elu" else _PARAMETERS.get(activation, ()), (activation_alpha, activation_beta)
    )
    return b.onnx(activation, product, **{name: value for name, value in given if value is not None})


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def matmul(
    b: Builder,
    x: Tensor,
    y: Tensor,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Tensor:
    def oriented(factor: Tensor, batch: int, matrix: int) -> Tensor:
        factor = b.move_axis(factor, 0, -2) if batch else factor
        return b.move_axis(factor, -1, -2) if matrix and factor.info.rank > 1 else factor

    return b.mul(b.onnx("MatMul", oriented(x, transBatchA, transA), oriented(y, transBatchB, transB)), alpha)


@operator("com.microsoft.SkipLayerNormalization", gives=(0, "float32", "float32", 0))
def skip_layer_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Tensor]:
    total = b.add(b.add(x, bias), skip)
    settings = {"epsilon": epsilon}
    return [*b.add_node(b.graph, "LayerNormalization", 17, [total, scale, offset], settings, min(b.outputs, 3)), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization", gives=(0, "float32", "float32", 0))
def skip_rms_normalization(
    b: Builder, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Sequence[Tensor]:
    total = b.add(b.add(x, bias), skip)
    power = b.reduce("mean", b.unary("square", b.cast(total, np.float32)), [-1])
    y = b.apply(layers.Normalize(op="rms", epsilon=epsilon), total, scale)
    return [y, b.mul(power, 0), b.unary("rsqrt", b.add(power, epsilon)), total]


@operator("com.microsoft.EmbedLayerNormalization", gives=(2, "int32", 2))
def embed_layer_normalization(
    b: Builder,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> Sequence[Tensor]:
    total = b.add(b.gather(token_table, tokens), b.gather(position_table, positions or b.positions(tokens, 1)))
    if segments and segment_table:
        total = b.add(total, b.gather(segment_table, segments))
    attended = b.cast(b.binary("equal", mask, 1), np.int32) if mask else b.mul(b.cast(tokens, np.int32), 0)
    y = b.apply(layers.Normalize(op="layer", epsilon=epsilon), total, scale, offset)
    return [y, b.reduce("sum", attended, [1], keep=False), total]
