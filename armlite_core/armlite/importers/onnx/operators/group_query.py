"""GroupQueryAttention, which onnxruntime-genai's builder writes for decoders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from armlite import layers
from armlite.errors import ArmliteError, require
from armlite.importers.onnx.builder import Builder, known, one_size
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.operators.rotary import rotated, split_heads
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.checks import common_size, divides, require_indices, require_rank
from armlite.sizes import at_least, greatest
from armlite.tensor import Tensor

Optional = Tensor | None


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    b: Builder,
    query: Tensor,
    key: Optional = None,
    value: Optional = None,
    past_key: Optional = None,
    past_value: Optional = None,
    last_positions: Optional = None,
    total_length: Optional = None,
    cos: Optional = None,
    sin: Optional = None,
    positions: Optional = None,
    score_bias: Optional = None,
    head_sink: Optional = None,
    key_scale: Optional = None,
    value_scale: Optional = None,
    query_norm: Optional = None,
    key_norm: Optional = None,
    *,
    num_heads: Count,
    kv_num_heads: Count,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: Flag = 1,
    local_window_size: Literal[-1] | Count = -1,
    do_rotary: Flag = 0,
    rotary_interleaved: Flag = 0,
    qk_norm_epsilon: float = 1e-6,
    smooth_softmax: Literal[-1, 0] = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Flag = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
) -> Sequence[Tensor]:
    if head_sink or key_scale or value_scale:
        raise Unsupported("head sinks" if head_sink else "a quantised cache")
    if not (last_positions and total_length):
        raise ArmliteError("seqlens_k and total_sequence_length are needed")
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    query, key, value = _unpacked(b, query, key, value, num_heads, kv_num_heads)
    size = int(known(query.shape[2])) // num_heads
    b.expect(query.shape, *[(query.shape[0], kv_num_heads, None, size)] * 2)
    batch, tokens = known(query.shape[0]), known(query.shape[1])
    require(size, "the heads are empty")
    common_size(tokens, key.shape[1], "the token counts of query and key")
    total = one_size(total_length)
    require(at_least(total, tokens), f"total_sequence_length is {total}, but {tokens} tokens are new")
    require_indices(last_positions.info, "seqlens_k")
    lengths = b.add(b.reshape(b.cast(last_positions, np.int32), (batch,)), 1)
    starts = b.binary("maximum", b.sub(lengths, tokens), 0)  # a prompt may be padded on the right
    query = _normalised(b, query, num_heads, query_norm, qk_norm_epsilon)
    key = _normalised(b, key, kv_num_heads, key_norm, qk_norm_epsilon)
    if do_rotary:
        if not (cos and sin):
            raise ArmliteError("do_rotary needs cos_cache and sin_cache")
        positions = positions or b.add(b.reshape(b.cast(starts, np.int64), (batch, 1)), b.count_to(tokens))
        cos, sin = b.gather(cos, positions), b.gather(sin, positions)
        query = rotated(b, query, num_heads, cos, sin, rotary_interleaved)
        key = rotated(b, key, kv_num_heads, cos, sin, rotary_interleaved)
    pasts = [_past(b, past, query, kv_num_heads, size) for past in (past_key, past_value)]
    held = known(pasts[0].shape[2])
    op = layers.Attention(
        heads=num_heads,
        key_heads=kv_num_heads,
        scale=scale or 1 / math.sqrt(size),
        soft_cap=softcap if softcap > 0 else None,
        causal=bool(causal),
        window=(local_window_size - 1 if local_window_size > 0 else None, None),
        align="end",
    )
    if sliding_window_cache and 0 < local_window_size <= held:  # a shorter cache grows, as any other does
        if score_bias:
            raise Unsupported("an attention bias and a cache of one window")
        return _attend_and_evict(b, op, query, (key, value), pasts, starts, lengths)
    # A past that is longer than the total is a padded buffer, and keeps its length.
    append = layers.Append(length=greatest(held, total))
    key, value = (b.apply(append, past, new, starts) for past, new in zip(pasts, (key, value)))
    if score_bias and total != append.length:
        op = op.replace(keys=total)
    ends = b.add(starts, tokens) if causal else lengths
    return b.apply(op, query, key, value, score_bias, ends), key, value


def _attend_and_evict(
    b: Builder,
    op: layers.Attention,
    query: Tensor,
    news: Sequence[Tensor],
    pasts: Sequence[Tensor],
    starts: Tensor,
    lengths: Tensor,
) -> Sequence[Tensor]:
    """For a cache that keeps its length. When it is full, it drops all that the window no longer needs."""
    held, tokens = known(pasts[0].shape[2]), known(query.shape[1])

    def evicted(total: Tensor, length: int) -> Tensor:
        stride = length - op.reach[0]
        return b.mul(b.div(b.binary("maximum", b.add(total, stride - 1 - length), 0), stride), stride)

    before = evicted(starts, held)
    starts = b.sub(starts, before)
    staged = [b.apply(layers.Append(length=held + tokens), past, new, starts) for past, new in zip(pasts, news)]
    # Exactly one window is as good a cache, and is always the last tokens, which lets it stay where it is.
    length = op.reach[0] + 1 if all(past.is_carried for past in pasts) else held
    firsts = b.along(b.cast(b.sub(evicted(lengths, length), before), np.int64), 0, 2)
    kept = b.binary("minimum", b.add(firsts, b.count_to(length)), held + tokens - 1)
    presents = [b.apply(layers.Gather(axis=2, batch_dims=1), each, kept) for each in staged]
    return b.apply(op, query, *staged, b.add(starts, tokens)), *presents


def _unpacked(
    b: Builder, query: Tensor, key: Optional, value: Optional, heads: int, key_heads: int
) -> Sequence[Tensor]:
    require(bool(key) == bool(value), "key and value go together")
    for part in filter(None, (query, key, value)):
        require_rank(part.info, 3, "each of query, key and value")
    b.expect((*query.shape[:2], None), *[(query.shape[0], key_heads, None, None)] * 2)
    if key and value:
        return query, key, value
    width, count = int(known(query.shape[2])), heads + 2 * key_heads
    require(divides(count, width), f"the width of {query.info} does not divide into {count} heads")
    return b.split(query, [each * width // count for each in (heads, key_heads, key_heads)], 2)


def _normalised(b: Builder, x: Tensor, heads: int, weights: Optional, epsilon: float) -> Tensor:
    if not weights:
        return x
    return b.reshape(b.apply(layers.Normalize(op="rms", epsilon=epsilon), split_heads(b, x, heads), weights), x.shape)


def _past(b: Builder, past: Optional, query: Tensor, heads: int, size: int) -> Tensor:
    if not past:
        return b.broadcast(b.constant(np.zeros((heads, 0, size)), query.dtype), (known(query.shape[0]), heads, 0, size))
    require_rank(past.info, 4, "the past")
    common_size(past.shape[1], heads, "kv_num_heads and the heads of the past")
    common_size(past.shape[3], size, "the head sizes of the query and the past")
    return past
