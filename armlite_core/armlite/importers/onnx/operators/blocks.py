"""Microsoft's operators on weights with a scale for each block, which stay packed."""

from __future__ import annotations

from typing import Literal

import numpy as np

from armlite import layers
from armlite.constants import derive
from armlite.errors import require
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.registry import Count, Flag, operator
from armlite.layers.checks import axis_index
from armlite.layers.codes import Bits, unpack_codes
from armlite.layers.packed import Packed
from armlite.tensor import Tensor


def _matrix(b: Builder, form: Packed, rows: int, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> list[Tensor]:
    """The inputs of a packed layer. Zero points are floats, or are packed as the codes are."""
    shape = rows, form.blocks
    require(codes.dtype == np.uint8, f"the weights must be uint8, not {codes.dtype}")
    require(
        scales.dtype.kind == "f" and scales.info.size == rows * form.blocks,
        f"needs {rows * form.blocks} float scales, not {scales.info}",
    )
    if zeros is None:
        zeros = b.constant(1 << form.bits - 1, np.uint8)
    else:
        each = -(-form.blocks * form.bits // 8) if zeros.dtype == np.uint8 else form.blocks
        require(zeros.info.size == rows * each, f"the zero points need {rows * each} entries, not {zeros.info}")
        zeros = b.reshape(zeros, (rows, each))
        zeros = _unpacked(b, zeros, form) if zeros.dtype == np.uint8 else b.cast(zeros, np.float32)
    return [b.reshape(codes, (rows, -1)), b.reshape(b.cast(scales, np.float32), shape), zeros]


def _unpacked(b: Builder, zeros: Tensor, form: Packed) -> Tensor:
    if zeros.value is None:
        plain = layers.Unpack(bits=form.bits, depth=form.blocks, block=form.blocks)
        return b.apply(plain, zeros, b.constant(np.ones((zeros.info.sizes[0], 1)), np.float32), b.constant(0, np.uint8))
    stored = zeros.value
    wide = derive(("zero points", form.bits), [stored], lambda: unpack_codes(stored, form.bits), interim=True)
    return b.graph.constant(wide[:, : form.blocks], name=zeros.name)


@operator("com.microsoft.MatMulNBits")
def matmul_blocks(
    b: Builder,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: Count,
    N: Count,
    block_size: Count,
    bits: Bits = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
) -> Tensor:
    require(not group_indices, "armlite does not support MatMulNBits with g_idx")
    b.expect((*x.shape[:-1], N))
    rounds = accuracy_level == 4 and (zeros is None or zeros.dtype == np.uint8)
    product = layers.PackedFullyConnected(bits=bits, depth=K, block=block_size, dynamic="block" if rounds else None)
    require(
        codes.info.size * 8 == N * product.blocks * block_size * bits and codes.info.size % N == 0,
        f"the weights {codes.info} do not suit K, N and bits",
    )
    return b.apply(product, x, *_matrix(b, product, N, codes, scales, zeros), bias)


@operator("com.microsoft.GatherBlockQuantized", gives=(2,))
def gather_blocks(
    b: Builder,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Bits = 4,
    block_size: Count = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    widened: Flag = 0,
) -> Tensor:
    """The reader sets `widened` for a table of a 4-bit type, which then has a byte for each value."""
    if widened:
        real = b.onnx("DequantizeLinear", table, scales, zeros, axis=quantize_axis, block_size=block_size)
        return b.gather(real, indices, gather_axis)
    rank = table.info.rank
    require(
        rank > 1 and (axis_index(gather_axis, rank), axis_index(quantize_axis, rank)) == (0, rank - 1),
        "a table of bytes must be gathered along its first axis and quantised along its last",
    )
    *leading, length = table.info.sizes
    require(table.info.size, "the table is empty")
    lookup = layers.PackedGather(bits=bits, depth=length * 8 // bits, block=block_size)
    matrix = _matrix(b, lookup, table.info.size // length, table, scales, zeros)
    if rank > 2:
        indices = b.gather(b.reshape(b.count_to(table.info.size // length), leading), indices)
    return b.apply(lookup, *matrix, indices)
