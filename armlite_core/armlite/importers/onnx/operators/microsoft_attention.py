"""The attention operators that ONNX Runtime's optimisers write."""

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
from armlite.importers.onnx.operators.attention import cached
from armlite.importers.onnx.registry import Count, Flag, Group, Ints, operator
from armlite.layers.checks import require_rank
from armlite.sizes import agree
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
) -> Sequence[Tensor]:
    matrices = b.split(weights, qkv_hidden_sizes or 3, 1)
    offsets = b.split(bias, qkv_hidden_sizes or 3, 0) if bias else [None] * 3
    projected = [b.add(b.onnx("MatMul", x, matrix), offset) for matrix, offset in zip(matrices, offsets)]
    return _with_stacked_past(b, projected, past, mask, score_bias, heads)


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
) -> Sequence[Tensor]:
    packed = b.onnx("com.microsoft.MatMulIntegerToFloat", x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _with_stacked_past(b, b.split(packed, 3, -1), past, mask, None, heads)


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
) -> Sequence[Tensor]:
    if query.info.rank != 3 or key.info.rank not in (3, 4):
        raise Unsupported("packed queries, keys and values")
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    parts = [query, key, value]
    if bias and key.info.rank == 4:  # keys and values that are split into heads have had theirs
        parts[0] = b.add(query, b.slice(bias, 0, 0, known(query.shape[2])))
    elif bias:
        parts = list(map(b.add, parts, b.split(bias, [known(part.shape[2]) for part in parts], 0)))
    return _attend(b, parts, (past_key, past_value), mask, score_bias, heads)


def _with_stacked_past(
    b: Builder, parts: Sequence[Tensor], past: Optional, mask: Optional, score_bias: Optional, heads: Heads
) -> Sequence[Tensor]:
    """For an operator that keeps keys and values in one tensor, along a first axis of 2."""
    halves = [b.squeeze(half, 0) for half in b.split(past, 2, 0)] if past else [None, None]
    y, key, value = _attend(b, parts, halves, mask, score_bias, heads)
    return [y, b.concat([b.unsqueeze(key, 0), b.unsqueeze(value, 0)], 0)] if b.outputs > 1 else [y]


def _attend(
    b: Builder, parts: Sequence[Tensor], pasts: Sequence[Optional], mask: Optional, score_bias: Optional, heads: Heads
) -> Sequence[Tensor]:
    """The result, and all the keys and values."""
    query, key, value = parts
    require_rank(query.info, 3)
    require(heads.num_heads, "num_heads is missing")
    b.expect((*query.shape[:2], value.shape[2] if value.info.rank == 3 else None))
    new_keys = key.shape[-2]
    if pasts[0] or b.outputs > 1:
        key, value = (cached(b, past, new, heads.num_heads) for past, new in zip(pasts, (key, value)))
    if mask:
        score_bias = b.add(
            b.select(_allowed(b, mask, key), b.constant(0, query.dtype), heads.mask_filter_value), score_bias
        )
    require(known(query.shape[2]) >= heads.num_heads, "the heads are empty")
    scale = heads.scale or 1 / math.sqrt(known(query.shape[2]) // heads.num_heads)
    op, seen = layers.Attention(heads=heads.num_heads, scale=scale), None
    if heads.unidirectional and (queries := known(query.shape[1])) != 1:
        keys = known(key.shape[-2])
        if queries == known(new_keys):
            op = op.replace(causal=True, align="end" if pasts[0] else "start")
        else:
            seen = _up_to_each_query(b, queries, keys, keys - known(new_keys))
    return b.apply(op, query, key, value, score_bias, seen), key, value


def _up_to_each_query(b: Builder, queries: int, keys: int, past: int) -> Tensor:
    """ONNX Runtime lines the first query up with the first new key, but hides nothing from the last."""
    rows = b.along(b.count_to(queries), 2, 4)
    earlier = b.binary("less_equal", b.count_to(keys), b.add(rows, past))
    return b.unsqueeze(b.binary("or", earlier, b.binary("equal", rows, queries - 1)), 0, 1)


def _allowed(b: Builder, mask: Tensor, key: Tensor) -> Tensor:
    """Which keys each query may see, with rank 4. The mask has flags, or else ends and perhaps starts."""
    if mask.info.rank in (2, 3):
        return b.unsqueeze(b.binary("greater", mask, 0), *range(1, 5 - mask.info.rank))
    batch = known(key.shape[0])
    if mask.info.rank != 1 or not (agree(mask.info.size, batch) or agree(mask.info.size, 2 * batch)):
        raise Unsupported(f"a mask of {mask.info}")
    bounds = b.along(b.cast(mask, np.int64), 0, 4)
    positions = b.count_to(known(key.shape[-2]))
    allowed = b.binary("less", positions, b.slice(bounds, 0, 0, batch))
    if not agree(mask.info.size, batch):
        allowed = b.binary("and", allowed, b.binary("greater_equal", positions, b.slice(bounds, 0, batch, None)))
    return allowed
