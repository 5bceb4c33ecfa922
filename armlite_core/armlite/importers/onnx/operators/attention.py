"""ONNX's own Attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from armlite import layers
from armlite.decompositions.attention import spell_out
from armlite.errors import require
from armlite.frozen.fields import Within
from armlite.importers.onnx.builder import Builder, known
from armlite.importers.onnx.operators.rotary import split_heads
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.attention import FAR
from armlite.layers.checks import require_indices
from armlite.sizes import agree
from armlite.tensor import Tensor

Optional = Tensor | None
WindowSize = Annotated[int, Within(ge=-1)]

_SHORT_MASKS_SINCE = 24


@operator("Attention", gives=(0, 0, 2, 0))
def attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional = None,
    past_key: Optional = None,
    past_value: Optional = None,
    lengths: Optional = None,
    *,
    q_num_heads: Count = 0,
    kv_num_heads: Count = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: Flag = 0,
    left_window_size: WindowSize = -1,
    right_window_size: WindowSize = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    softmax_precision: Literal[1, 10, 11, 16] = 1,  # the softmax is taken in float32 or better
) -> Sequence[Tensor]:
    rank = query.info.rank
    require(rank in (3, 4) and key.info.rank == value.info.rank == rank, "Q, K and V must all have rank 3 or rank 4")
    require(rank == 4 or (q_num_heads and kv_num_heads), "inputs of rank 3 need q_num_heads and kv_num_heads")
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    require(not (past_key and lengths), "nonpad_kv_seqlen cannot be combined with a past")
    b.expect((*query.shape[:-1], value.shape[3] if rank == 4 else None), *[(None,) * 4] * 3)
    heads, key_heads = (known(query.shape[1]), known(key.shape[1])) if rank == 4 else (q_num_heads, kv_num_heads)
    size = known(query.shape[-1]) // (heads if rank == 3 else 1)
    queries, new_keys = known(query.shape[-2]), known(key.shape[-2])
    if past_key or b.outputs > 1:
        key, value = cached(b, past_key, key, key_heads), cached(b, past_value, value, key_heads)
    keys = known(key.shape[-2])
    before, after = (None if side < 0 else side for side in (left_window_size, right_window_size))
    require(size > 0, "the heads are empty")
    op = layers.Attention(
        heads=heads,
        key_heads=key_heads,
        scale=1 / math.sqrt(size) if scale is None else scale,
        soft_cap=softcap if softcap > 0 else None,
        causal=bool(is_causal),
        window=(before, after),
        align="end" if past_key or lengths else "start",
    )
    inputs = [query, key, b.cast(value, query.dtype), *([_mask(b, mask, query, keys)] if mask else [])]
    if past_key and op.reach != (FAR, FAR) and new_keys != queries:  # the queries follow the past, but not to the end
        inputs.append(_in_reach(b, op, keys - new_keys, queries, keys))
        op = op.replace(causal=False, window=(None, None))
    if lengths:
        require_indices(lengths.info, "nonpad_kv_seqlen")
        inputs.append(b.cast(b.binary("maximum", b.binary("minimum", lengths, FAR), 0), np.int32))
    if len(inputs) > 3 or left_window_size >= 0:  # only then can a query be left without keys
        op = op.replace(guard="hidden")
    if b.outputs < 4:
        return b.apply(op, *inputs), key, value
    op.infer([tensor.info.with_shape([known(size) for size in tensor.shape]) for tensor in inputs])
    steps = spell_out(b.graph, op, inputs)
    return steps.output, key, value, steps[qk_matmul_output_mode]


def cached(b: Builder, past: Optional, new: Tensor, heads: int) -> Tensor:
    """The past and the new tokens, heads first."""
    if new.info.rank == 3:
        new = b.transpose(split_heads(b, new, heads), (0, 2, 1, 3))
    return b.concat([past, new], 2) if past else new


def _mask(b: Builder, mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """With rank 4. Keys past the end of a short mask are hidden."""
    require(mask.info.rank <= 4, f"the mask cannot be {mask.info}")
    covered = known(mask.shape[-1]) if mask.info.rank else keys
    mask = b.unsqueeze(mask if mask.dtype == bool else b.cast(mask, query.dtype), *range(4 - mask.info.rank))
    if covered >= keys or (b.opset < _SHORT_MASKS_SINCE and agree(covered, 1)):
        return mask
    pads = ((0, 0), (0, 0), (0, 0), (0, keys - covered))
    return b.apply(layers.Pad(pads=pads, value=0 if mask.dtype == bool else -math.inf), mask)


def _in_reach(b: Builder, op: layers.Attention, first_position: int, queries: int, keys: int) -> Tensor:
    ahead = b.sub(b.along(b.count_to(keys), 3, 4), b.along(b.add(b.count_to(queries), first_position), 2, 4))
    near = b.binary("and", b.binary("greater_equal", ahead, -op.reach[0]), b.binary("less_equal", ahead, op.reach[1]))
    return b.unsqueeze(near, 0, 1)
