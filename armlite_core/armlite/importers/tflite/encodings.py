"""The ways in which a file packs a constant: narrow integers, block formats and sparse layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite.errors import ArmliteError
from armlite.importers.tflite.flatbuffer import Table, damaged
from armlite.layers.codes import Bits
from armlite.tensor import Array

_PLAIN = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NARROW = {"int4": (4, np.int8), "uint4": (4, np.uint8), "int2": (2, np.int8)}
CODE_BITS: dict[str, Bits] = {"int2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
# Blocks of 32 values: the bytes of float16 header, and the bits of a value.
_GGML = {"ggml_q4_0": (2, 4), "ggml_q4_1": (4, 4), "ggml_q8_0": (2, 8), "ggml_q8_1": (4, 8)}
_INDEX_TABLES = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}


def held_as(stored_type: str) -> np.dtype[Any]:
    """The NumPy type that holds values of a type in the schema."""
    if stored_type in _PLAIN:
        return np.dtype(stored_type)
    if stored_type in _NARROW:
        return np.dtype(_NARROW[stored_type][1])
    if stored_type == "bfloat16" or stored_type in _GGML:
        return np.dtype(np.float32)
    raise ArmliteError(f"its type is {stored_type}, which is not supported; export the model with plain numbers")


def read_only(values: Array) -> Array:
    """Freeze an array and whatever it is a view of, so that a graph need not copy it."""
    base: Any = values
    while isinstance(base, np.ndarray):
        base.flags.writeable = False
        base = base.base
    return values


def decode(raw: Array, stored_type: str, count: int, name: str) -> Array:
    """`count` values from their bytes."""

    def first(size: int) -> Array:
        if raw.size < size:
            raise damaged(f"tensor {name!r} needs {size:,} bytes, and has {raw.size:,}")
        return raw[:size]

    dtype = held_as(stored_type)
    if stored_type in _NARROW:
        bits = _NARROW[stored_type][0]
        to_top = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        at_top = (first(-(-count * bits // 8))[:, None] << to_top).view(dtype)
        return np.asarray(at_top.ravel()[:count] >> (8 - bits))
    if stored_type in _GGML:
        header, bits = _GGML[stored_type]
        blocks = first(-(-count // 32) * (header + 4 * bits)).reshape(-1, header + 4 * bits)
        return _dequantize_ggml(blocks, header, bits).ravel()[:count]
    if stored_type == "bfloat16":
        return (first(2 * count).view("<u2").astype(np.uint32) << 16).view(np.float32)
    if stored_type == "bool":
        return np.asarray(first(count) != 0)
    return first(count * dtype.itemsize).view(dtype.newbyteorder("<"))


def _dequantize_ggml(blocks: Array, header: int, bits: int) -> Array:
    factors = blocks[:, :header].copy().view("<f2").astype(np.float32)
    packed = blocks[:, header:]
    with np.errstate(all="ignore"):
        if bits == 8:
            return np.asarray(packed.view(np.int8) * factors[:, :1])
        steps = np.concatenate([packed & 15, packed >> 4], axis=1).astype(np.float32)
        return np.asarray((steps - 8) * factors if header == 2 else steps * factors[:, :1] + factors[:, 1:])


def spread(values: Array, block: Sequence[int], shape: Sequence[int]) -> Array:
    """From a value for each block to one for each element, as far as broadcasting does not see to that."""
    for axis, (step, size) in enumerate(zip(block, shape)):
        if step > 1 and values.shape[axis] > 1:
            values = values.take(np.arange(size) // step, axis)
    return values


def densify(raw: Array, stored_type: str, shape: tuple[int, ...], sparsity: Table, name: str) -> Array:
    """Unpack a sparse tensor. Its axes, then those within a block, are walked in a given order, each dense or CSR."""
    order = sparsity["traversal_order"].tolist()
    blocked = sparsity["block_map"].tolist()
    levels = sparsity["dim_metadata"]
    problem = damaged(f"the sparse layout of tensor {name!r} does not fit its shape")
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order) or 0 in shape:
        raise problem
    sizes = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)]["dense_size"]
        if not 0 <= axis < rank or block <= 0 or sizes[axis] % block:
            raise problem
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if level["format"] == 0:
            places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        segments, indices = (index_vector(level, field) for field in ("array_segments", "array_indices"))
        counts = np.diff(segments)
        if len(segments) != len(places) + 1 or segments[0] != 0 or segments[-1] != len(indices):
            raise problem
        if ((counts < 0) | (counts > sizes[axis])).any() or ((indices < 0) | (indices >= sizes[axis])).any():
            raise problem
        places = np.repeat(places, counts) + indices * strides[axis]
    dense = np.zeros(math.prod(shape), held_as(stored_type))
    dense[places] = decode(raw, stored_type, len(places), name)
    return dense.reshape(shape)


def index_vector(level: Table, field: str) -> Array:
    if (kind := _INDEX_TABLES.get(level[f"{field}_type"])) is None:
        raise damaged("a sparse tensor has no indices")
    return np.asarray(level.table(field, kind)["values"], np.int64)
