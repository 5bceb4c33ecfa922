"""The attention operators that ONNX Runtime's optimisers write for encoders. ONNX's own is inlined as a function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, known
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.registry import Count, Flag, Group, Ints, operator
from armlite.layers.checks import require_rank
from armlite.tensor import Tensor

Optional = Tensor | None


@dataclass(frozen=True, kw_only=True)
class Heads(Group):
    num_heads: Count = 0
    scale: float = 0.0
    mask_filter_value: float = -10000.0
    unidirectional: Flag = 0
    do_rotary: Literal[0] = 0
    past_present_share_buffer: Literal[0] = 0
    rotary_embedding_dim: Literal[0] = 0


@operator("com.microsoft.Attention")
def attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Optional = None,
    mask: Optional = None,
    past: Optional = None,
    score_bias: Optional = None,
    *,
    qkv_hidden_sizes: Ints = (),
    heads: Heads,
) -> Tensor:
    _refuse_cache(b, past)
    matrices = b.split(weights, qkv_hidden_sizes or 3, 1)
    offsets = b.split(bias, qkv_hidden_sizes or 3, 0) if bias else [None] * 3
    projected = [b.add(b.onnx("MatMul", x, matrix), offset) for matrix, offset in zip(matrices, offsets)]
    return _attend(b, projected, mask, score_bias, heads)


@operator("com.microsoft.QAttention", gives=(2,))
def quantised_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Optional = None,
    x_zero: Optional = None,
    weight_zero: Optional = None,
    past: Optional = None,
    *,
    heads: Heads,
) -> Tensor:
    _refuse_cache(b, past)
    packed = b.onnx("com.microsoft.MatMulIntegerToFloat", x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend(b, b.split(packed, 3, -1), mask, None, heads)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Optional = None,
    mask: Optional = None,
    score_bias: Optional = None,
    past_key: Optional = None,
    past_value: Optional = None,
    *,
    heads: Heads,
) -> Tensor:
    _refuse_cache(b, past_key or past_value)
    parts = [query, key, value]
    if any(part.info.rank != 3 for part in parts):
        raise Unsupported("inputs that are already split into heads")
    if bias:
        parts = list(map(b.add, parts, b.split(bias, [known(part.shape[2]) for part in parts], 0)))
    return _attend(b, parts, mask, score_bias, heads)


def _refuse_cache(b: Builder, past: Optional) -> None:
    if past or b.outputs > 1:
        raise Unsupported("a cache of past keys and values; use the model as it was before ONNX Runtime optimised it")


def _attend(b: Builder, parts: Sequence[Tensor], mask: Optional, score_bias: Optional, heads: Heads) -> Tensor:
    query, key, value = parts
    require_rank(query.info, 3)
    require(heads.num_heads, "num_heads is missing")
    b.expect((*query.shape[:2], value.shape[2]))
    allowed = mask and _allowed(b, mask, key)
    if heads.unidirectional:
        causal = b.unsqueeze(
            b.binary("less_equal", b.move_axis(b.positions(key, 1), 0, 1), b.positions(query, 1)), 0, 1
        )
        allowed = b.binary("and", allowed, causal) if allowed else causal
    if allowed:
        score_bias = b.add(b.select(allowed, b.constant(0, query.dtype), heads.mask_filter_value), score_bias)
    scale = heads.scale or 1 / math.sqrt(known(query.shape[2]) // heads.num_heads)
    return b.apply(layers.Attention(heads=heads.num_heads, scale=scale), query, key, value, score_bias)


def _allowed(b: Builder, mask: Tensor, key: Tensor) -> Tensor:
    """Which keys each query may see, with rank 4. The mask has flags, or else ends and perhaps starts."""
    if mask.info.rank in (2, 3):
        return b.unsqueeze(b.binary("greater", mask, 0), *range(1, 5 - mask.info.rank))
    batch = known(key.shape[0])
    if mask.info.sizes not in ((batch,), (2 * batch,)):
        raise Unsupported(f"a mask of {mask.info}")
    bounds = b.along(b.cast(mask, np.int64), 0, 4)
    positions = b.count_to(known(key.shape[1]))
    allowed = b.binary("less", positions, b.slice(bounds, 0, 0, batch))
    if mask.shape != (batch,):
        allowed = b.binary("and", allowed, b.binary("greater_equal", positions, b.slice(bounds, 0, batch, None)))
    return allowed
