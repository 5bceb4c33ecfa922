"""Recognising `softmax(scale * query @ key.T + mask) @ value`, with the reshapes that split it into heads."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from armlite.graph import Layer
from armlite.layers import Attention, Broadcast, Elementwise, MatMul, Reduce, Select, Softmax, Transpose, Unary
from armlite.optimizer.matching import affine, before_moves, either_way, is_float, moved, operands, scalar
from armlite.optimizer.movement import moves_data
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Tensor

_SWAMPING = -1e30
"""Adding a number this low to any sane score gives that number, so it does the same as putting it in its place."""


class _Scores(NamedTuple):
    product: Layer
    op: MatMul
    scale: float
    mask: Tensor | None = None


class _Operand(NamedTuple):
    """A query, key or value of `[..., tokens, size]`, as a transpose of the tensor that it comes from."""

    tensor: Tensor
    source: Tensor
    permutation: tuple[int, ...]

    def moves(self, order: tuple[int, ...]) -> bool:
        return moves_data(self.source.shape, [self.permutation[axis] for axis in order])


@rule(MatMul)
def recognise_attention(rewriter: Rewriter, layer: Layer, op: MatMul) -> StandIns:
    (weights, values), (y,) = layer.inputs, layer.outputs
    unguarded = _before_nan_guard(rewriter, weights)
    found = rewriter.source(unguarded or weights, Softmax, sole=not unguarded)
    rank = y.info.rank
    if found is None or op.transpose_a or not is_float(y) or not layer.is_static or rank not in (3, 4):
        return None
    softmax, scores = found[1], _scores(rewriter, found[0].inputs[0])
    if scores is None or softmax.log or softmax.axis not in (-1, weights.info.rank - 1):
        return None
    tensors = (*scores.product.inputs, values)
    if not scores.product.is_static or any(t.shape[:-2] != y.shape[:-2] or 0 in t.shape for t in tensors):
        return None
    if scores.product.outputs[0].shape != weights.shape or (scores.mask and softmax.beta != 1):
        return None
    query, key = (affine(rewriter, tensor, shifts=False) for tensor in scores.product.inputs)
    parts = [
        _operand(rewriter, query.base, swapped=scores.op.transpose_a),
        _operand(rewriter, key.base, swapped=not scores.op.transpose_b),
        _operand(rewriter, values, swapped=op.transpose_b),
    ]
    scale = scores.scale * query.scale * key.scale * softmax.beta
    result = _attend(rewriter, parts, scale, scores.mask, y.info.sizes)
    return _zero_hidden_rows(rewriter, result, scores.mask) if unguarded and scores.mask else result


def _before_nan_guard(rewriter: Rewriter, weights: Tensor) -> Tensor | None:
    """`x`, for `where(is_nan(x), 0, x)`: PyTorch's way to give zeros for a query from which every key is hidden."""
    if not (select := rewriter.source(weights, Select)):
        return None
    condition, fill, x = select[0].inputs
    test = rewriter.source(condition, Unary)
    guards = test and test[1].op == "is_nan" and test[0].inputs[0] is x and scalar(fill, x) == 0
    return x if guards and rewriter.uses(x) == 2 else None


def _zero_hidden_rows(rewriter: Rewriter, result: Tensor, mask: Tensor) -> Tensor:
    zero, lowest = (rewriter.graph.constant(np.float32(value)) for value in (0, -math.inf))
    highest = rewriter.apply(Reduce(op="max", axes=(-1,), keep_dims=True), mask) if mask.info.rank else mask
    return rewriter.apply(Select(), rewriter.apply(Elementwise(op="equal"), highest, lowest), zero, result)


def _attend(
    rewriter: Rewriter, parts: list[_Operand], scale: float, mask: Tensor | None, shape: tuple[int, ...]
) -> Tensor:
    """Heads stay side by side in each token's row where they arrive so. Otherwise they count as part of the batch."""
    rank, leading = len(shape), shape[:-2]
    plain = tuple(range(rank))
    by_token = (*range(rank - 3), rank - 2, rank - 3, rank - 1)
    readers = Counter(part.tensor for part in parts)
    saved = {part.tensor for part in parts if part.moves(plain) and rewriter.uses(part.tensor) == readers[part.tensor]}
    # Side by side, the result needs a transpose too, unless it cancels against the next one.
    side_by_side = sum(part.moves(by_token) for part in parts) < len(saved)
    order, heads = (by_token, leading[-1]) if side_by_side else (plain, 1)
    batch = math.prod(leading) // heads
    inputs = []
    for _, source, permutation in parts:
        tokens, size = (source.info.sizes[axis] for axis in permutation[-2:])
        ordered = rewriter.transpose(source, [permutation[axis] for axis in order])
        inputs.append(rewriter.reshape(ordered, (batch, tokens, heads * size)))
    if mask is not None:
        sizes = (1,) * (rank - mask.info.rank) + mask.info.sizes
        if not side_by_side and math.prod(sizes[:-2]) > 1:
            mask = rewriter.apply(Broadcast(shape=(*leading, 1, 1)), mask)
            sizes = (*leading, *sizes[-2:])
        front = (1, *sizes)[-4:-2] if side_by_side else (math.prod(sizes[:-2]), 1)
        inputs.append(rewriter.reshape(mask, (*front, *sizes[-2:])))
    result = rewriter.apply(Attention(heads=heads, scale=scale), *inputs)
    return rewriter.transpose(rewriter.reshape(result, [shape[axis] for axis in order]), order)


def _scores(rewriter: Rewriter, tensor: Tensor, masks: int = 2) -> _Scores | None:
    """A scaled product under at most this many masks, which become one that is added."""
    if not masks:
        return _scaled_product(rewriter, tensor)
    for inner, mask in either_way(operands(rewriter, tensor, "add")):
        if mask.info.is_static and (scores := _scores(rewriter, inner, masks - 1)):
            total = rewriter.apply(Elementwise(op="add"), scores.mask, mask) if scores.mask else mask
            return scores._replace(mask=total)
    if (select := rewriter.source(tensor, Select)) and select[0].is_static:
        condition, *choices = select[0].inputs
        for inner, fill in either_way(tuple(choices)):
            low = scalar(fill, inner)
            if low is not None and low <= _SWAMPING and (scores := _scores(rewriter, inner, masks - 1)):
                kept = scores.mask or rewriter.graph.constant(np.float32(0))
                mask = rewriter.apply(select[1], condition, *(kept if each is inner else fill for each in choices))
                return scores._replace(mask=mask)
    return _scaled_product(rewriter, tensor)


def _scaled_product(rewriter: Rewriter, tensor: Tensor) -> _Scores | None:
    base, scale, _ = affine(rewriter, tensor, shifts=False)
    found = rewriter.source(base, MatMul)
    return _Scores(*found, scale) if found else None


def _operand(rewriter: Rewriter, tensor: Tensor, *, swapped: bool) -> _Operand:
    found = rewriter.source(tensor, Transpose, sole=False)
    source, axes = (found[0].inputs[0], found[1].permutation) if found else (tensor, tuple(range(tensor.info.rank)))
    return _Operand(tensor, source, (*axes[:-2], axes[-1], axes[-2]) if swapped else axes)


@rule(Attention)
def fold_attention_scale(rewriter: Rewriter, layer: Layer, op: Attention) -> StandIns:
    """A factor on the query or the key, from before they were split into heads."""
    inputs = list(layer.inputs)
    for index, tensor in enumerate(inputs[:2]):
        unsplit, moves = before_moves(rewriter, tensor, sole=True)
        base, scale, _ = affine(rewriter, unsplit, shifts=False)
        if scale != 1:
            inputs[index] = moved(rewriter, base, moves)
            return rewriter.apply(op.replace(scale=op.scale * scale), *inputs)
    return None
