"""Rounding a matrix to codes of 4 or 8 bits, with a scale for each block of a row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from armlite.layers.codes import Bits, pack_codes, row_pieces
from armlite.quantizer.moments import Moments
from armlite.tensor import Array

_LARGEST_BYTE = 127
_SMALLEST_SCALE = 1e-18
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)
"""The shares of a block's range to try: a narrower one clips its ends, and rounds the rest more finely."""


class Blocks(NamedTuple):
    """The inputs of a `Packed` layer."""

    codes: Array
    scales: Array
    zero_points: Array


def in_blocks(matrix: Array, bits: Bits, block: int, moments: Moments | None) -> Blocks:
    rows, depth = matrix.shape
    count = -(-depth // block)
    spare = (0, count * block - depth)
    importance = moments.importance if moments else np.ones(depth)
    columns = np.pad(importance / (importance.max() or 1), spare).astype(np.float32).reshape(count, block).T[:, :, None]
    codes = np.empty((rows, count * block * bits // 8), np.uint8)
    scales, zeros = np.empty((rows, count), np.float32), np.empty((rows, count), np.uint8)
    for piece in row_pieces(matrix, depth):
        # With a block's values along the first axis, NumPy reduces them at full speed.
        values = np.pad(matrix[piece], ((0, 0), spare)).reshape(-1, count, block).transpose(2, 1, 0).copy()
        scale, zero = _fit_bytes(values) if bits == 8 else _fit_nibbles(values, columns)
        scales[piece], zeros[piece] = scale.T, zero.T
        each, low = (array.T.repeat(block, axis=1)[:, :depth] for array in (scale, -zero))
        if moments:
            steps = moments.rounded(matrix[piece], each, low, low + 2**bits - 1)
        else:
            steps = np.clip(np.rint(matrix[piece] / each), low, low + 2**bits - 1)
        codes[piece] = pack_codes(np.pad((steps - low).astype(np.uint8), ((0, 0), spare)), bits)
    result = Blocks(codes, scales, np.array(128, np.uint8) if bits == 8 else zeros)
    for array in result:
        array.flags.writeable = False
    return result


def _fit_bytes(values: Array) -> tuple[Array, Array]:
    scale = _as_stored(np.abs(values).max(axis=0) / _LARGEST_BYTE)
    return scale, np.full_like(scale, 128)


def _fit_nibbles(values: Array, weight: Array) -> tuple[Array, Array]:
    """The scale and zero point with the least weighted error, among a few that are each refined by least squares."""
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    full = np.maximum((high - low) / 15, np.float32(_SMALLEST_SCALE))
    best_gain, best_scale, best_zero = np.zeros_like(full), np.ones_like(full), np.zeros_like(full)
    units = values / full
    for shrink in _SHRINKS:
        zero = np.clip(np.rint(7.5 - (low + high) / (2 * shrink * full)), 0, 15)
        steps = np.minimum(np.maximum(np.rint(units / shrink), -zero), 15 - zero)
        weighted = steps * weight
        product, square = (np.einsum("ijk,ijk->jk", weighted, other) for other in (units, steps))
        factor = product / np.maximum(square, 1e-30)
        is_better = factor * product > best_gain
        for best, value in ((best_gain, factor * product), (best_scale, factor), (best_zero, zero)):
            np.copyto(best, value, where=is_better)
    return _as_stored(best_scale * full), best_zero


def _as_stored(scales: Array) -> Array:
    """Kernels keep scales in float16 where that holds them all exactly, and then have less to read."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16).astype(np.float32)
    scales = np.where(np.abs(halves - scales) <= scales / 128, halves, scales)
    return np.where(scales > _SMALLEST_SCALE, scales, np.float32(1))
