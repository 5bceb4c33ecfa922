"""Having products and lookups read quantised weights as they are stored, where they would be expanded."""

from __future__ import annotations

import numpy as np

from armlite.graph import Layer
from armlite.layers import (
    Dequantize,
    FullyConnected,
    Gather,
    MatMul,
    PackedFullyConnected,
    PackedGather,
    Transpose,
    Unpack,
    numerics,
)
from armlite.layers.codes import narrowest_bits
from armlite.layers.packed import packed_matrix
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Tensor

_MANY_WEIGHTS = 1 << 16
"""Fewer stay in the cache in any form."""

Matrix = tuple[Unpack, tuple[Tensor, ...]]


@rule(FullyConnected, MatMul)
def multiply_packed(rewriter: Rewriter, layer: Layer, op: FullyConnected | MatMul) -> StandIns:
    x, weights, *bias = layer.inputs
    if isinstance(op, MatMul) and op.transpose_a:
        return None
    if not (found := _unpacked(rewriter, weights, transposed=isinstance(op, MatMul) and not op.transpose_b)):
        return None
    clamp = op.clamp if isinstance(op, FullyConnected) else numerics.NO_CLAMP
    return rewriter.apply(found[0].format_as(PackedFullyConnected, clamp=clamp), x, *found[1], *bias)


@rule(Gather)
def gather_packed(rewriter: Rewriter, layer: Layer, op: Gather) -> StandIns:
    table, indices = layer.inputs
    found = _unpacked(rewriter, table) if op.axis in (0, -2) and not op.batch_dims else None
    return rewriter.apply(found[0].format_as(PackedGather), *found[1], indices) if found else None


@rule(FullyConnected)
def pack_channel_weights(rewriter: Rewriter, layer: Layer, op: FullyConnected) -> StandIns:
    """Quantised weights that meet floats, and those for a dynamic range that need less than a byte."""
    x, weights, *bias = layer.inputs
    dequantized = rewriter.source(weights, Dequantize, sole=False)
    stored = dequantized[0].inputs[0] if dequantized else weights
    if x.dtype != np.float32 or not _has_row_scales(stored):
        return None
    if not dequantized and (op.dynamic == "tensor" or narrowest_bits(stored.contents) == 8):
        return None
    values, (scales, zeros) = stored.contents, numerics.parameters(stored.info)
    form, matrix = packed_matrix(
        rewriter.graph, values, scales, zeros.astype(values.dtype), values.shape[1], stored.name
    )
    product = form.format_as(PackedFullyConnected, clamp=op.clamp, dynamic=None if dequantized else op.dynamic)
    return rewriter.apply(product, x, *matrix, *bias)


def _unpacked(rewriter: Rewriter, tensor: Tensor, transposed: bool = False) -> Matrix | None:
    """The packed matrix that the tensor is, or is the transpose of."""
    while (moved := rewriter.source(tensor, Transpose, sole=False)) and moved[1].permutation == (1, 0):
        tensor, transposed = moved[0].inputs[0], not transposed
    found = rewriter.source(tensor, Unpack, sole=False)
    return (found[1], found[0].inputs) if found and not transposed else None


def _has_row_scales(stored: Tensor) -> bool:
    if stored.value is None or stored.value.ndim != 2 or stored.value.size < _MANY_WEIGHTS:
        return False
    return stored.dtype.itemsize == 1 and stored.info.quantization is not None and not stored.info.quantization.axis
