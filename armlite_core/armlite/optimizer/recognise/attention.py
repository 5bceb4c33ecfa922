"""Recognising `softmax(masked(scale * query @ key.T)) @ value`, with the steps that split and repeat its heads."""

from __future__ import annotations

import math
from itertools import dropwhile
from typing import NamedTuple

from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Attention, Broadcast, MatMul, Reshape, Select, Softmax, Tile, Transpose, Unary
from armlite.optimizer.matching import affine, before_moves, either_way, is_float, is_modest, moved, operands, scalar
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.optimizer.simplify.movement import moves_data
from armlite.sizes import Dim
from armlite.tensor import Shape, Tensor

_MOST_MASKS = 3


class _Mask(NamedTuple):
    tensor: Tensor
    fill: float | None = None
    """What a boolean mask puts in the place of a score."""
    hides_if_true: bool = False


class _Scores(NamedTuple):
    product: Layer
    op: MatMul
    scale: float
    soft_cap: float | None = None
    masks: tuple[_Mask, ...] = ()


class _Operand(NamedTuple):
    """A query, key or value of `[..., tokens, size]`, as a transpose of the tensor that it comes from."""

    source: Tensor
    permutation: tuple[int, ...]

    @property
    def sizes(self) -> list[int]:
        return [self.source.info.sizes[axis] for axis in self.permutation]

    def axes(self, *, heads_first: bool) -> list[int]:
        """The transpose of the source that has heads first, or else tokens."""
        *batch, heads, tokens, size = self.permutation
        return [*batch, heads, tokens, size] if heads_first else [*batch, tokens, heads, size]

    def moves(self, *, heads_first: bool) -> bool:
        return moves_data(self.source.shape, self.axes(heads_first=heads_first))


@rule(MatMul)
def recognise_attention(rewriter: Rewriter, layer: Layer, op: MatMul) -> StandIns:
    (weights, values), (y,) = layer.inputs, layer.outputs
    weights = _before_unit_axes(rewriter, weights)
    unguarded = _before_nan_guard(rewriter, weights)
    found = rewriter.source(unguarded or weights, Softmax, sole=not unguarded)
    rank = y.info.rank
    if found is None or op.transpose_a or not is_float(y) or not layer.is_static or rank not in (3, 4):
        return None
    softmax, scores = found[1], _scores(rewriter, found[0].inputs[0])
    if scores is None or softmax.log or softmax.axis not in (-1, weights.info.rank - 1):
        return None
    if not scores.product.is_static or any(
        t.info.rank != rank or 0 in t.shape for t in (*scores.product.inputs, values)
    ):
        return None
    fills = {mask.fill for mask in scores.masks if mask.fill is not None}
    if _trimmed(scores.product.outputs[0].shape) != _trimmed(weights.shape) or len(fills) > 1:
        return None
    if softmax.beta != 1 and (scores.masks or scores.soft_cap):
        return None
    query, query_scale = _factor(rewriter, scores.product.inputs[0], swapped=scores.op.transpose_a)
    # A query that is transposed for other readers too is free as it is, and spares the result a transpose.
    own = scores.product.inputs[0]
    if rewriter.uses(own) > (*scores.product.inputs, values).count(own) and not scores.op.transpose_a:
        query, query_scale = _Operand(own, tuple(range(rank))), 1.0
    key, key_scale = _factor(rewriter, scores.product.inputs[1], swapped=not scores.op.transpose_b)
    parts = _with_shared_heads(rewriter, query, key, _operand(rewriter, values, swapped=op.transpose_b))
    scale = scores.scale * query_scale * key_scale * softmax.beta
    if not is_modest(scale):
        return None
    *leading, key_heads = parts[1].sizes[:-2]
    *batch, heads = y.info.sizes[:-2]
    if parts[0].sizes[:-2] != [*batch, heads] or leading != batch or parts[2].sizes[:-2] != [*batch, key_heads]:
        return None
    fused = Attention(
        heads=1,
        scale=scale,
        soft_cap=scores.soft_cap,
        fill=min(fills, default=-math.inf),
        guard="nan" if unguarded else None,
    )
    return _attend(rewriter, fused, parts, scores.masks, y.info.sizes)


def _trimmed(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda size: size == 1, shape))


def _before_unit_axes(rewriter: Rewriter, tensor: Tensor) -> Tensor:
    """Some exporters drop a batch of 1 for each product, and put it back for the softmax."""
    found = rewriter.source(tensor, Reshape)
    is_same = found and found[0].is_static and _trimmed(found[0].inputs[0].shape) == _trimmed(tensor.shape)
    return found[0].inputs[0] if found and is_same else tensor


def _before_nan_guard(rewriter: Rewriter, weights: Tensor) -> Tensor | None:
    """`x`, for `where(is_nan(x), 0, x)`: PyTorch's way to give zeros for a query from which every key is hidden."""
    if not (select := rewriter.source(weights, Select)):
        return None
    condition, fill, x = select[0].inputs
    test = rewriter.source(condition, Unary)
    guards = test and test[1].op == "is_nan" and test[0].inputs[0] is x and scalar(fill, x) == 0
    return x if guards and rewriter.uses(x) == 2 else None


def _attend(
    rewriter: Rewriter, op: Attention, parts: list[_Operand], masks: tuple[_Mask, ...], shape: tuple[int, ...]
) -> Tensor:
    """Each of query, key and value is taken in the layout that it arrives in."""
    rank = len(shape)
    apart = [part.moves(heads_first=False) for part in parts]
    side_by_side = any(part.moves(heads_first=True) and not part.moves(heads_first=False) for part in parts)
    heads, key_heads = (part.sizes[-3] for part in parts[:2])
    if rank == 3 and heads == key_heads and (isinstance(heads, Dim) or not side_by_side):  # these are a batch
        inputs = [rewriter.transpose(*part) for part in parts]
        inputs += [_mask_input(rewriter, mask, rank, new_axis=1) for mask in masks]
        return rewriter.apply(op, *inputs)
    op = op.replace(heads=heads, key_heads=key_heads)
    batch, inputs = math.prod(shape[:-3]), []
    for part, heads_first in zip(parts, apart):
        heads, tokens, size = part.sizes[-3:]
        ordered = rewriter.transpose(part.source, part.axes(heads_first=heads_first))
        inputs.append(
            rewriter.reshape(ordered, (batch, heads, tokens, size) if heads_first else (batch, tokens, heads * size))
        )
    result = rewriter.apply(op, *inputs, *(_mask_input(rewriter, mask, rank, new_axis=0) for mask in masks))
    order = [*range(rank - 3), *((rank - 3, rank - 2) if apart[0] else (rank - 2, rank - 3)), rank - 1]
    return rewriter.transpose(rewriter.reshape(result, [shape[axis] for axis in order]), order)


def _mask_input(rewriter: Rewriter, mask: _Mask, rank: int, new_axis: int) -> Tensor:
    """With rank 4. Where the scores have rank 3, it gains `new_axis`."""
    tensor = rewriter.apply(Unary(op="not"), mask.tensor) if mask.hides_if_true else mask.tensor
    sizes = [*[1] * (rank - tensor.info.rank), *tensor.info.sizes][-rank:]
    return rewriter.reshape(tensor, sizes if rank == 4 else [*sizes[:new_axis], 1, *sizes[new_axis:]])


def _scores(rewriter: Rewriter, tensor: Tensor, masks: int = _MOST_MASKS) -> _Scores | None:
    """A scaled and perhaps capped product, under at most this many masks."""
    for inner, mask in _ways_to_unmask(rewriter, tensor) if masks else ():
        if mask.tensor.info.is_static and (scores := _scores(rewriter, inner, masks - 1)):
            return scores._replace(masks=(*scores.masks, mask))
    base, scale, _ = affine(rewriter, tensor, shifts=False)
    soft_cap = None
    if 0 < scale < math.inf and (squeezed := operands(rewriter, base, "tanh")):
        soft_cap, (base, slope, _) = scale, affine(rewriter, squeezed[0], shifts=False)
        scale *= slope
    found = rewriter.source(_before_unit_axes(rewriter, base), MatMul)
    return _Scores(*found, scale, soft_cap) if found else None


def _ways_to_unmask(rewriter: Rewriter, tensor: Tensor) -> list[tuple[Tensor, _Mask]]:
    """What the tensor could be a masked form of."""
    if not (select := rewriter.source(tensor, Select)):
        return [(inner, _Mask(mask)) for inner, mask in either_way(operands(rewriter, tensor, "add"))]
    condition, if_true, if_false = select[0].inputs
    return [
        (inner, _Mask(condition, fill, hides_if_true=inner is if_false))
        for inner, other in either_way((if_true, if_false))
        if (fill := scalar(other, inner)) is not None and not math.isnan(fill)
    ]


def _factor(rewriter: Rewriter, tensor: Tensor, *, swapped: bool) -> tuple[_Operand, float]:
    """A query or a key, and what it is multiplied by on either side of its transpose."""
    outer = affine(rewriter, tensor, shifts=False)
    part = _operand(rewriter, outer.base, swapped=swapped)
    if rewriter.uses(outer.base) > 1:  # its transpose stays, and the unscaled values would need another
        return part, outer.scale
    inner = affine(rewriter, part.source, shifts=False)
    return _before_transpose(rewriter, part._replace(source=inner.base)), outer.scale * inner.scale


def _operand(rewriter: Rewriter, tensor: Tensor, *, swapped: bool) -> _Operand:
    axes = tuple(range(tensor.info.rank))
    return _before_transpose(rewriter, _Operand(tensor, (*axes[:-2], axes[-1], axes[-2]) if swapped else axes))


def _before_transpose(rewriter: Rewriter, part: _Operand) -> _Operand:
    found = rewriter.source(part.source, Transpose, sole=False)
    return (
        _Operand(found[0].inputs[0], tuple(found[1].permutation[axis] for axis in part.permutation)) if found else part
    )


def _with_shared_heads(rewriter: Rewriter, query: _Operand, key: _Operand, value: _Operand) -> list[_Operand]:
    """Key and value from before their heads were repeated, if both were repeated alike."""
    few = [_before_repeating(rewriter, part) for part in (key, value)]
    return [query, *few] if few[0].sizes[-3] == few[1].sizes[-3] else [query, key, value]


def _before_repeating(rewriter: Rewriter, part: _Operand) -> _Operand:
    """Exporters spread a new axis after the heads, and merge the two."""
    merged = rewriter.source(part.source, Reshape, sole=False)
    spread = rewriter.source(merged[0].inputs[0], Descriptor, sole=False) if merged else None
    if not spread or not isinstance(spread[1], Broadcast | Tile) or not spread[0].is_static:
        return part
    (single,), (repeated,), axis = spread[0].inputs, spread[0].outputs, part.permutation[-3]
    front, back = part.source.shape[:axis], part.source.shape[axis + 1 :]
    heads_and_repeats = repeated.shape[axis : axis + 2]
    if repeated.shape != (*front, *heads_and_repeats, *back) or len(heads_and_repeats) != 2:
        return part
    heads = heads_and_repeats[0]
    if single.shape != (*front, heads, 1, *back):
        return part
    if unsqueezed := rewriter.source(single, Reshape, sole=False):
        single = unsqueezed[0].inputs[0]
    return _before_transpose(rewriter, part._replace(source=rewriter.reshape(single, (*front, heads, *back))))


@rule(Attention)
def fold_attention_scale(rewriter: Rewriter, layer: Layer, op: Attention) -> StandIns:
    """A factor on the query or the key, from before they were split into heads."""
    inputs = list(layer.inputs)
    for index, tensor in enumerate(inputs[:2]):
        unsplit, moves = before_moves(rewriter, tensor, sole=True)
        base, scale, _ = affine(rewriter, unsplit, shifts=False)
        if scale != 1 and is_modest(op.scale * scale):
            inputs[index] = moved(rewriter, base, moves)
            return rewriter.apply(op.replace(scale=op.scale * scale), *inputs)
    return None
