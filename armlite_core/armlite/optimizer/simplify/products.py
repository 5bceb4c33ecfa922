"""Bringing matrix products into the forms that backends run best."""

from __future__ import annotations

import math

from armlite.constants import derive
from armlite.graph import Layer
from armlite.layers import Conv2d, DepthwiseConv2d, FullyConnected, MatMul, Reshape, Transpose
from armlite.optimizer.matching import is_constant
from armlite.optimizer.rewriter import Rewriter, StandIns, rule


@rule(MatMul)
def matmul_to_fully_connected(rewriter: Rewriter, layer: Layer, op: MatMul) -> StandIns:
    """One constant matrix on the right is a set of weights, which a backend can pack once."""
    a, b = layer.inputs
    if op.transpose_a or not is_constant(rewriter, b) or set(b.shape[:-2]) - {1} or b.info.rank > a.info.rank:
        return None
    if 0 in b.shape or not (a.dtype.kind == "f" or a.dtype.itemsize == b.dtype.itemsize == 1):
        return None
    weights = rewriter.transpose(rewriter.reshape(b, b.shape[-2:]), (0, 1) if op.transpose_b else (1, 0))
    return rewriter.apply(FullyConnected(), a, weights, like=layer.outputs[0])


@rule(Conv2d)
def groups_to_depthwise(rewriter: Rewriter, layer: Layer, op: Conv2d) -> StandIns:
    """A group for each input channel, which is how Keras writes ConvNeXt."""
    x, weights, *bias = layer.inputs
    if op.groups == 1 or weights.shape[3] != 1 or not is_constant(rewriter, weights):
        return None
    depthwise = DepthwiseConv2d(**{name: value for name, value in vars(op).items() if name != "groups"})
    return rewriter.apply(depthwise, x, rewriter.transpose(weights, (3, 1, 2, 0)), *bias, like=layer.outputs[0])


@rule(Transpose)
def swap_factors(rewriter: Rewriter, layer: Layer, op: Transpose) -> StandIns:
    """A product's transpose is the product of the transposes, the other way round. Keras 2 makes its scores so."""
    found = rewriter.source(layer.inputs[0], MatMul)
    rank = len(op.permutation)
    if found is None or op.permutation != (*range(rank - 2), rank - 1, rank - 2):
        return None
    (a, b), product = found[0].inputs, found[1]
    swapped = MatMul(transpose_a=not product.transpose_b, transpose_b=not product.transpose_a)
    # The left factor is read along its rows, so this saves a copy only if that needs no transpose of its own.
    if swapped.transpose_a and not rewriter.source(b, Transpose):
        return None
    return rewriter.apply(swapped, b, a, like=layer.outputs[0])


@rule(MatMul)
def fold_transposes_into_matmul(rewriter: Rewriter, layer: Layer, op: MatMul) -> StandIns:
    inputs = list(layer.inputs)
    for index, flag in enumerate(("transpose_a", "transpose_b")):
        found = rewriter.source(inputs[index], Transpose, sole=False)
        rank = inputs[index].info.rank
        if found and found[1].permutation == (*range(rank - 2), rank - 1, rank - 2):
            inputs[index] = found[0].inputs[0]
            return rewriter.apply(op.replace(**{flag: not getattr(op, flag)}), *inputs, like=layer.outputs[0])
    return None


@rule(Reshape)
def drop_reshapes_around_product(rewriter: Rewriter, layer: Layer, op: Reshape) -> StandIns:
    """Converters flatten the rows for a fully connected layer, which takes any rank."""
    product = rewriter.source(layer.inputs[0], FullyConnected)
    if product is None or not (flatten := rewriter.source(product[0].inputs[0], Reshape, sole=False)):
        return None
    (x,), (rows,), (y,) = flatten[0].inputs, flatten[0].outputs, layer.outputs
    if not x.info.is_static or x.shape[-1:] != rows.shape[-1:] or y.shape != (*x.shape[:-1], layer.inputs[0].shape[-1]):
        return None
    return rewriter.apply(product[1], x, *product[0].inputs[1:], like=y)


@rule(FullyConnected)
def fold_flattened_transpose(rewriter: Rewriter, layer: Layer, op: FullyConnected) -> StandIns:
    """Flattening a picture channels-first only orders the features, so the weights can be ordered to match."""
    rows, weights, *bias = layer.inputs
    flatten = rewriter.source(rows, Reshape)
    if flatten is None or weights.value is None or not (found := rewriter.source(flatten[0].inputs[0], Transpose)):
        return None
    (x,), (y,), permutation = found[0].inputs, found[0].outputs, found[1].permutation
    if not y.info.is_static or permutation[0] or not weights.value.size:
        return None
    if not math.prod(y.info.sizes[1:]) == rows.shape[-1] == weights.shape[-1]:
        return None
    stored = weights.value
    back = [permutation.index(axis) for axis in range(len(permutation))]
    ordered = derive(
        ("reordered features", y.shape[1:], permutation),
        [stored],
        lambda: stored.reshape(-1, *y.info.sizes[1:]).transpose(back).reshape(stored.shape).copy(),
        interim=True,
    )
    constant = rewriter.graph.constant(ordered, weights.info.quantization, weights.name)
    return rewriter.apply(op, rewriter.apply(flatten[1], x), constant, *bias, like=layer.outputs[0])
