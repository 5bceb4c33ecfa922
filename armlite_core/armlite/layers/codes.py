"""Matrices of small integers, several to a byte. The first of a byte is in its lowest bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from armlite.storage import release
from armlite.tensor import Array

Bits = Literal[2, 4, 8]
_PIECE = 1 << 19
"""How many weights are worked on at once."""


def row_pieces(matrix: Array, depth: int, multiple: int = 1) -> Iterator[slice]:
    """A few rows at a time. The pages that they take are given back after each."""
    step = max(_PIECE // depth // multiple, 1) * multiple
    for start in range(0, len(matrix), step):
        yield slice(start, start + step)
        release(matrix)


def unpack_codes(codes: Array, bits: int, signed: bool = False) -> Array:
    """A matrix of bytes, with each code in a byte of its own."""
    fields = [
        (codes << shift).view(np.int8 if signed else np.uint8) >> 8 - bits for shift in range(8 - bits, -1, -bits)
    ]
    return np.stack(fields, axis=2).reshape(len(codes), codes.shape[1] * len(fields))


def narrowest_bits(values: Array) -> Bits:
    """The fewest bits that hold each of a matrix of int8 or uint8."""
    largest = 0
    for rows in row_pieces(values, values.shape[1]):
        piece = values[rows]
        largest = max(largest, int(piece.max()), ~int(piece.min()))
        if largest > 15:
            break
    needed = largest.bit_length() + (values.dtype.kind == "i")
    return 2 if needed <= 2 else 4 if needed <= 4 else 8


def pack_codes(values: Array, bits: int) -> Array:
    """The codes for a matrix of int8 or uint8 that fit in `bits`."""
    if bits == 8:
        return values.view(np.uint8)
    each, depth = 8 // bits, values.shape[1]
    codes = np.zeros((len(values), -(-depth // each)), np.uint8)
    for rows in row_pieces(values, depth):
        piece = values[rows].view(np.uint8) & (1 << bits) - 1
        for field in range(each):
            own = piece[:, field::each]
            codes[rows, : own.shape[1]] |= own << field * bits
    return codes
