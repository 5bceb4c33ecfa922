"""Grouping the heads of attention whose keys and values were repeated under a batch that is merged with the heads."""

from __future__ import annotations

import math

from armlite.graph import Layer
from armlite.layers import Attention, Broadcast, Reshape, Transpose
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Tensor


@rule(Attention)
def share_repeated_heads(rewriter: Rewriter, layer: Layer, op: Attention) -> StandIns:
    if layer.is_open or not layer.is_static or op.group != 1 or op.keys is not None or op.lengths(layer.inputs):
        return None
    query, key, value, *masks = layer.inputs
    batch = query.info.sizes[0]
    if op.heads != 1 and not (batch == 1 and key.info.rank == value.info.rank == 4):
        return None
    few_keys, few_values = (_before_repeating(rewriter, x) for x in (key, value))
    if not (few_keys and few_values) or few_keys.shape[:-2] != few_values.shape[:-2]:
        return None
    heads, key_heads = batch * op.heads, math.prod(few_keys.info.sizes[:-2])
    if batch != 1:
        query = rewriter.reshape(query, (1, heads, *query.shape[-2:]))
        masks = [rewriter.reshape(mask, (1, mask.shape[0], *mask.shape[2:])) for mask in masks]
    cache = (_as_it_lies(rewriter, x, key_heads) for x in (few_keys, few_values))
    y = rewriter.apply(op.replace(heads=heads, key_heads=key_heads), query, *cache, *masks)
    return rewriter.reshape(y, layer.outputs[0].shape)


def _before_reshapes(rewriter: Rewriter, x: Tensor) -> Tensor:
    while found := rewriter.source(x, Reshape, sole=False):
        x = found[0].inputs[0]
    return x


def _before_repeating(rewriter: Rewriter, x: Tensor) -> Tensor | None:
    """`[..., 1, tokens, size]`, from which `x` is spread along the 1."""
    found = rewriter.source(_before_reshapes(rewriter, x), Broadcast, sole=False)
    if not found or not found[0].is_static or found[0].is_open:
        return None
    (single,), spread = found[0].inputs, found[0].outputs[0].shape
    is_repeated = single.shape == (*spread[:-3], 1, *x.shape[-2:]) and spread[-2:] == x.shape[-2:]
    return single if is_repeated and 0 not in spread else None


def _as_it_lies(rewriter: Rewriter, x: Tensor, heads: int) -> Tensor:
    """With the tokens first if a transpose has only put the heads before them, and otherwise heads first."""
    tokens, size = x.info.sizes[-2:]
    if found := rewriter.source(moved := _before_reshapes(rewriter, x), Transpose, sole=False):
        order = [axis for axis, count in zip(found[1].permutation, moved.shape) if count != 1]
        if [n for n in moved.shape if n != 1] == [heads, tokens, size] and order[1] < order[0] < order[2]:
            return rewriter.reshape(found[0].inputs[0], (1, tokens, heads * size))
    return rewriter.reshape(x, (1, heads, tokens, size))
