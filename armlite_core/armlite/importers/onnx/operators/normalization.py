"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.dtypes import Type, Unsupported, numpy_type
from armlite.importers.onnx.operators.reduction import lp_norm
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.checks import axis_index, divides
from armlite.tensor import Tensor

Stash = Literal[1, 10, 11, 16]
"""The least precision for the statistics. Normalize never takes less than float32, or than its input has."""


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(b: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    b.expect(x.shape)
    index = axis_index(axis if axis is not None else 1 if b.opset < 13 else -1, x.info.rank)
    if b.opset < 13 and any(size != 1 for size in x.shape[index + 1 :]):
        # Before opset 13, everything from the axis on is one row.
        return b.reshape(b.onnx(b.kind, b.onnx("Flatten", x, axis=index)), x.info.sizes)
    if b.kind != "Hardmax":
        return b.apply(layers.Softmax(axis=index, log=b.kind == "LogSoftmax"), x)
    best = b.apply(layers.ArgReduce(op="max", axis=index, keep_dims=True), x)
    return b.cast(b.binary("equal", best, b.positions(x, index)), x.dtype)


@operator("BatchNormalization", gives=(0, 3))
def batch_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Flag = 1,
    training_mode: Flag = 0,
) -> Sequence[Tensor]:
    require(all(each.dtype.kind == "f" for each in (x, scale, offset, mean, variance)), "every input must be float")
    require(
        all(each.info.admits(scale.shape) for each in (offset, mean, variance)), "its four parameters differ in shape"
    )
    rank, running = x.info.rank, []
    if training_mode:
        others = [axis for axis in range(rank) if axis != 1]
        centred = b.sub(x, b.reduce("mean", x, others))
        found = [b.cast(b.reduce("mean", y, others, keep=False), mean.dtype) for y in (x, b.unary("square", centred))]
        running = [b.add(b.mul(old, momentum), b.mul(new, 1 - momentum)) for old, new in zip((mean, variance), found)]
        mean, variance = found
    elif b.outputs > 1:
        raise Unsupported("the outputs of training; export the model for inference")
    if all(tensor.value is not None for tensor in (scale, offset, mean, variance)):
        with np.errstate(all="ignore"):
            gain = scale.contents / np.sqrt(variance.contents.astype(np.float64) + epsilon)
            factor = b.constant(gain, x.dtype)
    else:
        factor = b.div(b.cast(scale, x.dtype), b.unary("sqrt", b.add(b.cast(variance, x.dtype), epsilon)))
    mean, offset = b.cast(mean, x.dtype), b.cast(offset, x.dtype)
    if spatial and rank > 1:
        mean, factor, offset = (b.along(each, 1, rank) for each in (mean, factor, offset))
    # The mean goes first, or one far above the spread would cancel it.
    return [b.add(b.mul(b.sub(x, mean), factor), offset), *running]


@operator("InstanceNormalization")
def instance_normalization(b: Builder, x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    layer = layers.Normalize(op="layer", axes=tuple(range(2, x.info.rank)), epsilon=epsilon)
    return b.apply(layer, x, b.along(scale, 1, x.info.rank), b.along(offset, 1, x.info.rank))


@operator("GroupNormalization")
def group_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    *,
    num_groups: Count,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Tensor:
    b.expect(x.shape)
    sizes = x.info.sizes
    layer = layers.Normalize(op="layer", epsilon=epsilon)
    require(len(sizes) >= 2 and divides(num_groups, sizes[1]), f"{x.info} does not divide into {num_groups} groups")
    groups = b.reshape(x, (sizes[0], num_groups, -1))
    if b.opset < 21:  # the scale and offset have an entry for each group, not for each channel
        return b.reshape(b.apply(layer, groups, b.along(scale, 1, 3), b.along(offset, 1, 3)), sizes)
    y = b.reshape(b.apply(layer, groups), sizes)
    return b.add(b.mul(y, b.along(scale, 1, len(sizes))), b.along(offset, 1, len(sizes)))


def _stash_type(_: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    return numpy_type(attributes.get("stash_type", 1))


@operator("LayerNormalization", gives=(0, _stash_type))
def layer_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Sequence[Tensor]:
    axes = tuple(range(axis_index(axis, x.info.rank), x.info.rank))
    y = b.apply(layers.Normalize(op="layer", axes=axes, epsilon=epsilon), x, scale, offset)
    if b.outputs == 1:
        return [y]
    wide = b.cast(x, numpy_type(stash_type))
    mean = b.reduce("mean", wide, axes)
    variance = b.reduce("mean", b.unary("square", b.sub(wide, mean)), axes)
    return [y, mean, b.unary("rsqrt", b.add(variance, epsilon))]


@operator("RMSNormalization", "SimplifiedLayerNormalization", gives=(1,))
def rms_normalization(
    b: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Tensor:
    axes = tuple(range(axis_index(axis, x.info.rank), x.info.rank))
    return b.cast(b.apply(layers.Normalize(op="rms", axes=axes, epsilon=epsilon), x, scale), scale.dtype)


@operator("LpNormalization")
def lp_normalization(b: Builder, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    require(x.dtype.kind == "f", f"the input must be float, not {x.dtype}")
    tiny = float(np.finfo(x.dtype).tiny)  # a row of zeros stays zero
    if p == 2:
        return b.apply(layers.Normalize(op="l2", axes=(axis_index(axis, x.info.rank),), epsilon=tiny), x)
    return b.div(x, b.binary("maximum", lp_norm(b, x, p, [axis]), tiny))


@operator("LRN")
def local_response_normalization(
    b: Builder, x: Tensor, *, size: Count, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    layer = layers.LocalResponseNorm(before=(size - 1) // 2, after=size // 2, bias=bias, alpha=alpha / size, beta=beta)
    return b.move_axis(b.apply(layer, b.move_axis(x, 1, -1)), -1, 1)
