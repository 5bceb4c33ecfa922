"""Choosing the arithmetic and the tile for a matrix of weights, and packing it to suit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from armlite.backends import Array
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.base import ceil_div, round_up
from armlite_cpu.kernels.gemm import Panels
from armlite_cpu.lowering.weighted import largest_sum
from armlite_cpu.program import padded
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

SMALL_WEIGHT = 64


@dataclass(frozen=True, eq=False)
class Packed:
    """Weights as `Gemm` reads them: one row of `data` for each group of a convolution."""

    panels: Panels
    data: Array
    zero_point: int = 0
    """What the packed weights exceed the true ones by."""
    totals: Array | None = None
    """Each column's sum of integer weights."""
    largest_sum: float = 0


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


def pack_floats(dot: Dot, weights: Array, initial: Array, groups: int, single_row: bool) -> Packed:
    """`weights` is `[groups * columns, depth]`."""
    columns = len(weights) // groups
    panels = Panels(dot, weights.shape[1], columns, choose_vectors(dot, columns, single_row))
    data = interleave(panels, weights, initial, padded((groups, panels.nbytes), np.uint8))
    if dot.weight.bits == 32:  # denormal weights add nothing, and slow some CPUs down a hundredfold
        for start in range(0, data.size, 1 << 18):
            words = data.reshape(-1)[start : start + (1 << 18)].view(np.int32)
            words[(words & 0x7F800000) == 0] = 0
    return Packed(panels, data)


def pack_integers(
    target: Target,
    weights: Array,
    bias: Array,
    groups: int,
    source: Type,
    zero_point: int,
    magnitude: int,
    rows: int,
    runs: int = 0,
) -> Packed:
    """`weights` has its zero points taken off already. The source's own is folded into the bias."""
    low, high = int(weights.min()), int(weights.max())
    symmetric = low >= -128 and high <= 127
    dot = target.byte_dot(rows, symmetric) if magnitude == 255 and high - low <= 255 else target.wide_dot()
    if magnitude == 255 and source.bits == 8 and max(-low, high) <= SMALL_WEIGHT and not runs:
        dot = target.small_weight_dot() or dot
    # Windows that are read in place have no row sums to correct for the weights' zero point.
    if dot.source.bits < source.bits or low < dot.least_weight or (runs and not symmetric):
        dot = target.wide_dot()
    if runs:
        by_run = weights.reshape(len(weights), runs, -1)
        weights = np.pad(by_run, ((0, 0), (0, 0), (0, -by_run.shape[2] % dot.group))).reshape(len(weights), -1)
    offset = 0 if symmetric or dot.weight.bits > 8 else -128 - low
    totals = weights.sum(axis=1, dtype=np.int64)
    largest = largest_sum(weights, (1,), bias, magnitude)
    if dot.source.bits == 8 and dot.source != source:
        zero_point += 128 if dot.source.kind == "u" else -128
    columns = len(weights) // groups
    long_sums = magnitude > 255 and largest >= 2**31
    panels = Panels(dot, weights.shape[1], columns, choose_vectors(dot, columns, rows == 1), long_sums)
    data = padded((groups, panels.nbytes), np.uint8)
    interleave(panels, weights + np.int16(offset) if offset else weights, bias - zero_point * totals, data)
    return Packed(panels, data, offset, totals, largest)


def interleave(panels: Panels, weights: Array, initial: Array, data: Array) -> Array:
    """Fill `data`, which has a row of bytes for each group."""
    dot, depth = panels.dot, panels.steps * panels.dot.group
    whole = panels.columns // panels.width * panels.width
    for group, output in enumerate(data):
        for start, stop, width in ((0, whole, panels.width), (whole, panels.columns, None)):
            if start == stop:
                continue
            width = width or round_up(stop - start, dot.lanes)
            own = slice(group * panels.columns + start, group * panels.columns + stop)
            count = ceil_div(stop - start, width)
            region = output[start * panels.column_bytes :][: count * width * panels.column_bytes].reshape(count, -1)
            head = width * panels.initial.itemsize
            region[:, :head] = (
                _grown(initial[own, None], count * width, 1, panels.initial).reshape(count, -1).view(np.uint8)
            )
            ordered = dot.pack(_grown(weights[own], count * width, depth, dot.weight).reshape(count, width, depth))
            region[:, head:].view(ordered.dtype).reshape(ordered.shape)[...] = ordered
    return data


def _grown(matrix: Array, rows: int, columns: int, type: Type) -> Array:
    if matrix.shape == (rows, columns):
        return matrix.astype(type.dtype, copy=False)
    grown = np.zeros((rows, columns), type.dtype)
    grown[: matrix.shape[0], : matrix.shape[1]] = matrix
    return grown
