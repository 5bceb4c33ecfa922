"""Rotary embedding, as ONNX and ONNX Runtime each define it."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.frozen.fields import Within
from armlite.importers.onnx.builder import Builder, known
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import common_size, divides, require_indices, require_rank
from armlite.tensor import Tensor

Amount = Annotated[int, Within(ge=0)]


@operator("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: Flag = 0,
    rotary_embedding_dim: Amount = 0,
    num_heads: Amount = 0,
) -> Tensor:
    b.expect(x.shape)
    require(x.info.rank == 4 or (x.info.rank == 3 and num_heads), "the input needs rank 4, or rank 3 and num_heads")
    turned = rotary_embedding_dim or known(x.shape[-1]) // (num_heads if x.info.rank == 3 else 1)
    require(divides(2, turned), f"cannot rotate {turned} of a head's values in pairs")
    if positions:
        cos, sin = b.gather(cos, positions), b.gather(sin, positions)
    for table in (cos, sin):
        require_rank(table.info, 3, "the cosines and sines of the tokens")
        common_size(table.shape[2], turned // 2, "the width of the caches and half the rotated size")
    return rotated(b, x, num_heads, cos, sin, interleaved)


@operator("com.microsoft.RotaryEmbedding")
def microsoft_rotary_embedding(
    b: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: Flag = 0,
    rotary_embedding_dim: Amount = 0,
    num_heads: Amount = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,  # ONNX Runtime reads it, and does nothing with it
) -> Tensor:
    b.expect(x.shape)
    require(x.info.rank in (3, 4), f"the input must have rank 3 or 4, not {x.info}")
    require_indices(positions.info, "the positions")
    for table in (cos, sin):
        require_rank(table.info, 2, "each cache")
    half = int(known(cos.shape[1]))
    require(half and rotary_embedding_dim in (0, 2 * half), f"the caches cannot be {cos.info}")
    if positions.info.rank < 2:  # that of the first token
        positions = b.add(b.reshape(b.cast(positions, np.int64), (1, 1)), b.count_to(known(x.shape[-2])))
    heads = num_heads or int(known(x.shape[-1])) // (2 * half)
    return rotated(b, x, heads, b.gather(cos, positions), b.gather(sin, positions), interleaved)


def rotated(b: Builder, x: Tensor, heads: int, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """For tables of `[batch, tokens, pairs]`. `heads` counts only where `x` has rank 3."""

    def for_each_value(table: Tensor) -> Tensor:
        require_rank(table.info, 3, "the cosines and sines of the tokens")
        batch, tokens, pairs = map(known, table.shape)
        twice = b.concat([b.reshape(table, (batch, tokens, pairs, 1)) if interleaved else table] * 2, -1)
        return b.reshape(twice, (batch, 1, tokens, 2 * pairs) if x.info.rank == 4 else (batch, tokens, 1, 2 * pairs))

    by_head = x if x.info.rank == 4 else split_heads(b, x, heads)
    op = layers.Rotary(interleaved=bool(interleaved))
    return b.reshape(b.apply(op, by_head, for_each_value(cos), for_each_value(sin)), x.shape)


def split_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    require(heads and divides(heads, known(x.shape[2])), f"the width of {x.info} does not divide into {heads} heads")
    return b.reshape(x, (*x.shape[:2], heads, known(x.shape[2]) // heads))
