"""Weights in blocks, which stay as small as they are.

Products and lookups take ONNX Runtime's operators for them where those fit, as ONNX's own cannot say whether the other
factor is rounded, and would expand a whole table to read one row. The rest is a blockwise `DequantizeLinear`.
"""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.constants import derive
from armlite.exporter.operators.weighted import in_steps
from armlite.exporter.scope import Call, Results, writes
from armlite.exporter.values import (
    Value,
    as_indices,
    cast,
    constant,
    joined,
    node,
    nodes,
    padded,
    reshaped,
    since,
    sliced,
    transposed,
    unsqueezed,
)
from armlite.layers.codes import pack_codes, unpack_codes
from armlite.tensor import Array

_BLOCKS = (16, 32, 64, 128, 256)


@writes(layers.Unpack)
def unpack(call: Call, op: layers.Packed, codes: Value, scales: Value, zeros: Value) -> Value:
    if codes.array is None or scales.array is None or zeros.array is None:
        return _in_arithmetic(
            op, codes, scales, zeros, call.inputs[2 + isinstance(op, layers.PackedFullyConnected)].rank
        )
    stored, bits = codes.array, max(op.bits, 4)
    values = derive(("widened", op.bits, op.signed), [stored], lambda: unpack_codes(stored, op.bits, op.signed))
    low = -(1 << bits - 1) if op.signed else 0
    if not _are_whole(zeros.array, low, low + (1 << bits) - 1):
        return _in_arithmetic(op, codes, scales, zeros, zeros.array.ndim)
    parameters = [scales.array, np.broadcast_to(zeros.array.astype(values.dtype), scales.array.shape)]
    layout = {"axis": 1, "block_size": op.block} if op.blocks > 1 else {"axis": 0}
    factors, offsets = (np.ascontiguousarray(each if op.blocks > 1 else each[:, 0]) for each in parameters)
    matrix, offset = constant(values[:, : op.depth], name=codes.name), constant(offsets, name=zeros.name)
    matrix.nibbles = offset.nibbles = bits == 4
    inputs = [matrix, constant(factors, name=scales.name), offset if offsets.any() else None]
    return since(21, node("DequantizeLinear", *inputs, **layout))


def _are_whole(values: Array, low: int, high: int) -> bool:
    return bool(((values >= low) & (values <= high) & (values % 1 == 0)).all())


def _in_arithmetic(op: layers.Packed, codes: Value, scales: Value, zeros: Value, zero_rank: int) -> Value:
    places = np.array([1 << shift for shift in range(0, 8, op.bits)], np.int32)
    fields = node("Mod", unsqueezed(cast(codes, np.int32), 2) / places, 1 << op.bits)
    steps = sliced(node("Flatten", fields, axis=1), 1, 0, op.depth)
    if op.signed:
        steps = steps - steps / (1 << op.bits - 1) * (1 << op.bits)
    blocks = np.arange(op.depth) // op.block
    offsets = cast(node("Gather", zeros, blocks, axis=1) if zero_rank else zeros, np.float32)
    return (cast(steps, np.float32) - offsets) * node("Gather", scales, blocks, axis=1)


def _in_blocks(op: layers.Packed, codes: Value, scales: Value, zeros: Value) -> list[Value | None] | None:
    """The matrix as ONNX Runtime's operators take it: unsigned, in whole blocks, with packed zero points."""
    if codes.array is None or scales.array is None or zeros.array is None or not len(codes.array):
        return None
    stored, middle, length = codes.array, 1 << op.bits - 1, op.blocks * op.block * op.bits // 8
    offsets = zeros.array.astype(np.float32) + middle * op.signed
    if op.block not in _BLOCKS or op.bits == 2 or not _are_whole(offsets, 0, 2 * middle - 1):
        return None

    def unsigned() -> Array:
        whole = np.pad(stored[:, :length], ((0, 0), (0, max(length - stored.shape[1], 0))))
        return np.asarray(whole ^ np.uint8(op.signed * (0x88 if op.bits == 4 else 0x80)))

    if op.signed or stored.shape[1] != length:
        stored = derive(("unsigned", op.bits, op.signed, length), [stored], unsigned)
    packed = None
    if (offsets != middle).any():
        packed = constant(pack_codes(np.broadcast_to(offsets, scales.array.shape).astype(np.uint8), op.bits))
    return [constant(stored, name=codes.name), constant(np.ascontiguousarray(scales.array), name=scales.name), packed]


@writes(layers.PackedGather)
def gather(call: Call, op: layers.PackedGather, codes: Value, scales: Value, zeros: Value, indices: Value) -> Results:
    if not (matrix := _in_blocks(op, codes, scales, zeros)):
        return node("Gather", unpack(call, op, codes, scales, zeros), as_indices(indices))
    inputs = [matrix[0], as_indices(indices), *matrix[1:]]
    (rows,) = nodes("com.microsoft.GatherBlockQuantized", inputs, [np.float32], bits=op.bits, block_size=op.block)
    return sliced(rows, -1, 0, op.depth) if op.depth % op.block else rows


@writes(layers.PackedFullyConnected)
def product(call: Call, op: layers.PackedFullyConnected, x: Value, *others: Value) -> Results:
    if op.dynamic in (None, "block") and (matrix := _in_blocks(op, *others[:3])) and matrix[0]:
        rows = call.y.shape[-1] or 0
        inputs = [x, reshaped(matrix[0], (rows, op.blocks, -1)), *matrix[1:], None, *others[3:]]
        sizes = {"K": op.depth, "N": rows, "bits": op.bits, "block_size": op.block}
        return call.stored(node("com.microsoft.MatMulNBits", *inputs, accuracy_level=4 if op.dynamic else 0, **sizes))

    def spelled(x: Value, codes: Value, scales: Value, zeros: Value, bias: Value | None = None) -> Value:
        y = node("MatMul", _rounded(op, x, call.x.rank), transposed(unpack(call, op, codes, scales, zeros), (1, 0)))
        return call.stored(y + bias if bias else y)

    return call.kept([x, *others], spelled) if op.dynamic else spelled(x, *others)


def _rounded(op: layers.PackedFullyConnected, x: Value, rank: int) -> Value:
    if op.dynamic is None:
        return x
    if op.dynamic != "block":
        steps, scale = in_steps(x, (-1,), op.dynamic)
        return steps * scale
    block = min(op.block, op.depth)
    steps, scale = in_steps(reshaped(padded(x, rank, {-1: (0, -op.depth % block)}), (-1, block)), (1,), "symmetric")
    whole = node("Reshape", steps * scale, joined([node("Shape", x, end=-1), [op.blocks * block]], 0), allowzero=1)
    return sliced(whole, -1, 0, op.depth)
