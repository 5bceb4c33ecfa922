"""Attention spelled out in products and a softmax, which hold every score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import described, reshaped
from armlite.graph import Graph, Layer
from armlite.layers import Attention, Elementwise, MatMul, Reduce, Select, Slice, Softmax, Transpose, Unary
from armlite.layers.elementwise import BinaryOp
from armlite.layers.shapes import indices_below, size_tensor
from armlite.tensor import Tensor

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


class Steps(NamedTuple):
    """The scores `[batch, heads, queries, keys]` at each stage, and the layer's output."""

    products: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


@decomposes(Attention, open_sizes=True)
def attention_as_products(layer: Layer, graph: Graph, *inputs: Tensor) -> Tensor:
    op = described(layer, Attention)
    return spell_out(graph, op, [inputs[0], *(_without_room(graph, op, x) for x in inputs[1:3]), *inputs[3:]]).output


def _without_room(graph: Graph, op: Attention, x: Tensor) -> Tensor:
    cuts = [(0, op.keys, 1) if axis == x.info.rank - 2 else (None, None, 1) for axis in range(x.info.rank)]
    return x if op.keys is None else graph.apply(Slice(slices=tuple(cuts)), x)


def spell_out(graph: Graph, op: Attention, inputs: Sequence[Tensor]) -> Steps:
    """Add the layers that attention comes down to. The inputs' shapes must be known."""
    key_heads = op.heads // op.group
    query, key, value = map(_heads_first, [graph] * 3, inputs, (op.heads, key_heads, key_heads))
    (batch, heads, queries, size), (_, _, keys, value_size) = query.info.sizes, value.info.sizes
    # The queries of the heads that share keys go one under the other, so that no key is repeated.
    stacked = (batch, key_heads, op.group * queries)
    products = graph.apply(MatMul(transpose_b=True), reshaped(graph, query, (*stacked, size)), key)
    capped = products = _binary(graph, "mul", reshaped(graph, products, (batch, heads, queries, keys)), op.scale)
    if op.soft_cap:
        squeezed = graph.apply(Unary(op="tanh"), _binary(graph, "div", products, op.soft_cap))
        capped = _binary(graph, "mul", squeezed, op.soft_cap)
    masked = capped
    for mask in op.masks(inputs):
        masked = _keep(graph, mask, masked, op.fill) if mask.dtype == bool else _binary(graph, "add", masked, mask)
    length = size_tensor(graph, [keys], (), np.int32)
    if lengths := op.lengths(inputs):
        length = reshaped(
            graph, _binary(graph, "maximum", _binary(graph, "minimum", lengths, length), 0), (batch, 1, 1, 1)
        )
        present = _binary(graph, "less", _count(graph, keys), length)
        masked = _keep(graph, present, masked, -np.inf)
        value = _keep(graph, reshaped(graph, present, (batch, 1, keys, 1)), value, 0)
    if "reach" in op.features([tensor.info for tensor in inputs]):
        masked = _keep(graph, _in_reach(graph, op, queries, keys, length), masked, -np.inf)
    weights = _weights(graph, op, masked)
    output = graph.apply(MatMul(), reshaped(graph, weights, (*stacked, keys)), value)
    output = reshaped(graph, output, (batch, heads, queries, value_size))
    if inputs[0].info.rank == 3:
        output = graph.apply(Transpose(permutation=_SWAP_HEADS_AND_TOKENS), output)
        output = reshaped(graph, output, (batch, queries, heads * value_size))
    return Steps(products, capped, masked, weights, output)


def _in_reach(graph: Graph, op: Attention, queries: int, keys: int, length: Tensor) -> Tensor:
    positions = reshaped(graph, _count(graph, queries), (queries, 1))
    if op.align == "end":
        positions = _binary(
            graph, "add", positions, _binary(graph, "sub", length, size_tensor(graph, [queries], (), np.int32))
        )
    (before, after), each = op.reach, _count(graph, keys)
    from_first = _binary(graph, "greater_equal", each, _binary(graph, "sub", positions, before))
    to_last = _binary(graph, "less_equal", each, _binary(graph, "add", positions, after))
    return _binary(graph, "and", from_first, to_last)


def _weights(graph: Graph, op: Attention, scores: Tensor) -> Tensor:
    weights = graph.apply(Softmax(), scores)
    if op.guard == "nan":
        return _keep(graph, _binary(graph, "equal", weights, weights), weights, 0)
    if op.guard == "hidden":
        peaks = graph.apply(Reduce(op="max", axes=(3,), keep_dims=True), scores)
        return _keep(graph, _binary(graph, "not_equal", peaks, -np.inf), weights, 0)
    return weights


def _heads_first(graph: Graph, x: Tensor, heads: int) -> Tensor:
    if x.info.rank == 4:
        return x
    batch, tokens, width = x.info.sizes
    return graph.apply(
        Transpose(permutation=_SWAP_HEADS_AND_TOKENS), reshaped(graph, x, (batch, tokens, heads, width // heads))
    )


def _count(graph: Graph, stop: int) -> Tensor:
    return indices_below(graph, stop, np.int32)


def _keep(graph: Graph, condition: Tensor, x: Tensor, otherwise: float) -> Tensor:
    return graph.apply(Select(), condition, x, _like(graph, x, otherwise))


def _binary(graph: Graph, op: BinaryOp, a: Tensor, b: Tensor | float) -> Tensor:
    return graph.apply(Elementwise(op=op), a, b if isinstance(b, Tensor) else _like(graph, a, b))


def _like(graph: Graph, x: Tensor, number: float) -> Tensor:
    with np.errstate(over="ignore"):
        return graph.constant(np.array(number, x.dtype))
