"""Choosing the arithmetic and the tile for a matrix of weights, and packing it to suit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from armlite.backends import Array, release
from armlite_cpu.gemm.product_kernel import LONG_SUM_DEPTH, Panels, half_stretch
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.ir.types import Type
from armlite_cpu.scheduling.addresses import padded
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

SMALL_WEIGHT = 64
_PIECE = 1 << 19
"""How many weights are worked on at once."""


class Packed(Struct, frozen=True, eq=False, weakref=True):
    """Weights as `Gemm` reads them: one row of `data` for each group of a convolution."""

    panels: Panels
    data: Array
    zero_point: int = 0
    """What the packed weights exceed the true ones by."""
    totals: Array | None = None
    """Each column's sum of integer weights."""
    largest_sum: float = 0
    tables: Array | None = None
    """Of weights for a `FoldedDot`."""


def tile_cycles(dot: Dot, rows: int, vectors: int, columns: int) -> float:
    """The time for one step over all the columns, in tiles of this size."""
    whole, rest = divmod(ceil_div(columns, dot.lanes), vectors)
    return whole * dot.cycles(rows, vectors) + (dot.cycles(rows, rest) if rest else 0)


def choose_vectors(dot: Dot, columns: int, single_row: bool = False) -> int:
    """The width of a panel. It hardly depends on the number of rows, so that plans for many sizes share weights."""

    def cycles_per_row(vectors: int) -> float:
        rows = 1 if single_row else dot.max_rows(vectors)
        return tile_cycles(dot, rows, vectors, columns) / rows

    widths = range(1, min(ceil_div(columns, dot.lanes), 8 if single_row else 5) + 1)
    return min((vectors for vectors in widths if dot.max_rows(vectors) >= (1 if single_row else 2)), key=cycles_per_row)


def choose_rows(panels: Panels, count: int) -> int:
    """The height of a tile. A last tile repeats rows, so a lower one can be quicker; it must win clearly."""
    dot = panels.dot
    tallest = min(panels.dot.max_rows(panels.vectors), count)

    def cycles(rows: int) -> float:
        preference = 1 if rows == tallest else 1.02
        return ceil_div(count, rows) * tile_cycles(dot, rows, panels.vectors, panels.columns) * preference

    return min(range(tallest, 0, -1), key=cycles)


def fit_half(weights: Array) -> bool:
    """Whether float16 holds each weight exactly, as it does those that a file stores so."""
    pieces = (weights[piece] for piece in _pieces(weights, 1))
    return all(not (own.view(np.int32) & 0x1FFF).any() and (own.astype(np.float16) == own).all() for own in pieces)


def pack_floats(dot: Dot, weights: Array, initial: Array, groups: int, single_row: bool) -> Packed:
    """`weights` is `[groups * columns, depth]`."""
    columns = len(weights) // groups
    depth = weights.shape[1]
    panels = Panels(dot, depth, columns, choose_vectors(dot, columns, single_row), half_stretch(dot, depth))
    data = interleave(panels, weights, initial, padded((groups, panels.nbytes), np.uint8))
    if dot.weight.bits == 32:  # denormal weights add nothing, and slow some CPUs down a hundredfold
        for start in range(0, data.size, 1 << 18):
            words = data.reshape(-1)[start : start + (1 << 18)].view(np.int32)
            words[(words & 0x7F800000) == 0] = 0
    return Packed(panels, data)


def pack_integers(
    target: Target,
    weights: Array,
    weight_zeros: Array,
    bias: Array,
    groups: int,
    source: Type,
    zero_point: int,
    magnitude: int,
    rows: int,
    single_row: bool = False,
    runs: int = 0,
) -> Packed:
    """`weight_zeros` has the int16 zero point of each row of `weights`. The source's own is folded into the bias."""
    low, high = 1 << 16, -(1 << 16)
    totals, reaches = np.zeros((2, len(weights)), np.int64)
    # Centred bytes stay bytes, and their sums fit 32 bits, which is far quicker.
    as_stored = weights.dtype == np.int8 and not weight_zeros.any() and weights.shape[1] < 1 << 23
    wide = np.int32 if as_stored else np.int64
    for own, along in _pieces(weights, 1):
        centred = weights[own, along] if as_stored else weights[own, along] - weight_zeros[own, None]
        low, high = min(low, int(centred.min())), max(high, int(centred.max()))
        totals[own] += centred.sum(axis=1, dtype=wide)
        reaches[own] += np.abs(centred).view(f"u{centred.itemsize}").sum(axis=1, dtype=wide)  # abs(-128) wraps
    symmetric = low >= -128 and high <= 127
    dot = target.byte_dot(rows, symmetric) if magnitude == 255 and high - low <= 255 else target.wide_dot()
    if magnitude == 255 and source.bits == 8 and max(-low, high) <= SMALL_WEIGHT and not runs:
        dot = target.small_weight_dot() or dot
    # Windows that are read in place have no row sums to correct for the weights' zero point.
    if dot.source.bits < source.bits or low < dot.least_weight or (runs and not symmetric):
        dot = target.wide_dot()
    if runs:
        by_run = (weights - weight_zeros[:, None]).reshape(len(weights), runs, -1)
        weight_zeros = np.zeros_like(weight_zeros)
        weights = np.pad(by_run, ((0, 0), (0, 0), (0, -by_run.shape[2] % dot.group))).reshape(len(weights), -1)
    offset = 0 if symmetric or dot.weight.bits > 8 else -128 - low
    largest = float((reaches * magnitude + np.abs(bias.astype(np.float64))).max())
    if dot.source.bits == 8 and dot.source != source:
        zero_point += 128 if dot.source.kind == "u" else -128
    columns = len(weights) // groups
    stretch = LONG_SUM_DEPTH if magnitude > 255 and largest >= 2**31 else 0
    panels = Panels(dot, weights.shape[1], columns, choose_vectors(dot, columns, single_row), stretch)
    data = padded((groups, panels.nbytes), np.uint8)
    interleave(panels, weights, bias - zero_point * totals, data, np.int16(offset) - weight_zeros)
    return Packed(panels, data, offset, totals, largest)


def interleave(panels: Panels, weights: Array, initial: Array, data: Array, shifts: Array | None = None) -> Array:
    """Fill `data`, which has a row of bytes for each group. `shifts` has a number to add to each row of weights."""
    whole = panels.columns // panels.width * panels.width
    shifts = shifts if shifts is not None and shifts.any() else None
    for group, output in enumerate(data):
        for start, stop, width in ((0, whole, panels.width), (whole, panels.columns, None)):
            if start == stop:
                continue
            width = width or round_up(stop - start, panels.dot.lanes)
            own = slice(group * panels.columns + start, group * panels.columns + stop)
            count = ceil_div(stop - start, width)
            region = output[start * panels.column_bytes :][: count * width * panels.column_bytes].reshape(count, -1)
            head = width * panels.initial.itemsize
            region[:, :head] = (
                _grown(initial[own, None], count * width, 1, panels.initial).reshape(count, -1).view(np.uint8)
            )
            _fill(region[:, head:], panels.dot, width, weights[own], None if shifts is None else shifts[own])
    return data


def _fill(region: Array, dot: Dot, width: int, weights: Array, shifts: Array | None) -> None:
    """`region` has a row of bytes for each panel. Every dot lays a panel out step by step."""
    for own, along in _pieces(weights, width, dot.group):
        piece = weights[own, along] if shifts is None else weights[own, along] + shifts[own, None]
        count, depth = ceil_div(len(piece), width), round_up(piece.shape[1], dot.group)
        ordered = dot.pack(_grown(piece, count * width, depth, dot.weight).reshape(count, width, depth))
        first, size = along.start * width * dot.weight.itemsize, depth * width * dot.weight.itemsize
        place = region[own.start // width :][:count, first : first + size]
        place.view(ordered.dtype).reshape(ordered.shape)[...] = ordered


def _pieces(weights: Array, width: int, group: int = 1) -> Iterator[tuple[slice, slice]]:
    """Blocks of whole panels and steps, each a stretch of the stored weights, whose pages are given back after it."""
    rows, depth = weights.shape
    down, across = (abs(stride) // weights.itemsize for stride in weights.strides)
    if down >= across:
        step = round_up(ceil_div(_PIECE, max(down, depth)), width)
        pieces = [(slice(start, start + step), slice(0, depth)) for start in range(0, rows, step)]
    else:
        step = round_up(ceil_div(_PIECE, max(across, rows)), group)
        pieces = [(slice(0, rows), slice(start, start + step)) for start in range(0, depth, step)]
    for piece in pieces:
        yield piece
        release(weights)


def _grown(matrix: Array, rows: int, columns: int, type: Type) -> Array:
    if matrix.shape == (rows, columns):
        return matrix.astype(type.dtype, copy=False)
    grown = np.zeros((rows, columns), type.dtype)
    grown[: matrix.shape[0], : matrix.shape[1]] = matrix
    return grown
