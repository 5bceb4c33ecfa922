"""Recognising rotary embedding that a model spells out in the halves of each head."""

from __future__ import annotations

from itertools import product

from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Concat, Elementwise, Rotary, Slice, Split, Transpose
from armlite.layers.numerics import NO_CLAMP
from armlite.optimizer.matching import either_way, operands
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.sizes import Dim
from armlite.tensor import Tensor


@rule(Elementwise)
def recognise_rotary(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * cos + concat(-second, first) * sin`."""
    (y,) = layer.outputs
    if op.op != "add" or op.clamp != NO_CLAMP or y.info.rank != 4 or not layer.is_static or isinstance(y.shape[3], Dim):
        return None
    for straight, crossed in either_way(layer.inputs):
        for partners, sin in either_way(operands(rewriter, crossed, "mul")):
            x = _before_swapping(rewriter, partners)
            for own, cos in either_way(operands(rewriter, straight, "mul")):
                if own is x and own.shape == y.shape and cos.shape[-1:] == sin.shape[-1:] == y.shape[-1:]:
                    return _rotated(rewriter, own, cos, sin)
    return None


@rule(Concat)
def recognise_rotary_halves(rewriter: Rewriter, layer: Layer, op: Concat) -> StandIns:
    """`concat(first * cos - second * sin, second * cos + first * sin)`."""
    (y,) = layer.outputs
    if len(layer.inputs) != 2 or y.info.rank != 4 or op.axis not in (-1, 3) or isinstance(y.shape[3], Dim):
        return None
    difference, total = operands(rewriter, layer.inputs[0], "sub"), operands(rewriter, layer.inputs[1], "add")
    if not (difference and total):
        return None
    added = {frozenset(operands(rewriter, term, "mul") or ()) for term in total}
    for (first, cos), (second, sin) in product(*(either_way(operands(rewriter, t, "mul")) for t in difference)):
        x = _halved(rewriter, first, 0)
        if x is None or x.shape != y.shape or _halved(rewriter, second, 1) is not x:
            continue
        is_full = cos.shape[-1:] == sin.shape[-1:] == first.shape[-1:]
        if is_full and added == {frozenset((second, cos)), frozenset((first, sin))}:
            return _rotated(rewriter, x, *(rewriter.apply(Concat(axis=-1), table, table) for table in (cos, sin)))
    return None


def _rotated(rewriter: Rewriter, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """It goes before a transpose that puts the heads first, which attention can then do without."""
    tables = [rewriter.reshape(table, (1,) * (4 - table.info.rank) + table.shape) for table in (cos, sin)]
    found = rewriter.source(x, Transpose, sole=False)
    if not found or found[1].permutation != (0, 2, 1, 3):
        return rewriter.apply(Rotary(), x, *tables)
    swap = found[1].permutation
    return rewriter.transpose(
        rewriter.apply(Rotary(), *(rewriter.transpose(each, swap) for each in (x, *tables))), swap
    )


def _before_swapping(rewriter: Rewriter, partners: Tensor) -> Tensor | None:
    joined = rewriter.source(partners, Concat)
    if not joined or len(joined[0].inputs) != 2 or joined[1].axis not in (-1, 3):
        return None
    negated, first = joined[0].inputs
    second = operands(rewriter, negated, "neg")
    whole = _halved(rewriter, first, 0)
    return whole if second and _halved(rewriter, second[0], 1) is whole else None


def _halved(rewriter: Rewriter, part: Tensor, which: int) -> Tensor | None:
    """The tensor whose first or second half, along its last axis, this is."""
    found = rewriter.source(part, Descriptor, sole=False)
    if not found or not isinstance(found[1], Slice | Split) or not found[0].is_static:
        return None
    (layer, op), (*leading, half) = found, part.info.sizes
    (whole,) = layer.inputs
    if whole.shape != (*leading, 2 * half):
        return None
    if isinstance(op, Slice):
        wanted = [(0, 1)] * len(leading) + [(which * half, 1)]
        return whole if [(cut.start, cut.step) for cut in op.cuts(whole.info.sizes)] == wanted else None
    return whole if len(layer.outputs) == 2 and layer.outputs[which] is part else None
