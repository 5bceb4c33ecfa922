"""Preparing float32 weights for `FoldedGemm`, and telling those that it would not serve well."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from armlite.backends import Array, Layer
from armlite_cpu.gemm.folded_kernel import Tables
from armlite_cpu.gemm.packing import Packed
from armlite_cpu.ir.kernel import round_up
from armlite_cpu.scheduling.addresses import padded
from armlite_cpu.scheduling.operations import typical
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

_ROW_CYCLES, _VECTOR_CYCLES = 25, 6
"""What staging a row takes."""
_FINISH_CYCLES = 3
"""For each vector of sums."""
_LEAST_ROWS = 16
_HUGE = 2.0**30
_FAINT = 2.0**-60
"""A column this much smaller than the others counts as of this size, since its squares would underflow."""
_SLIGHT, _MOST_SLIGHT = 2.0**-6, 0.25
"""A weight is slight if it is under this share of the usual. Every input and column must have few such."""


def gains_by_folding(target: Target, layer: Layer, any_rows: bool = False) -> bool:
    """The batch makes no difference to a convolution, nor the rows if `any_rows`, so that plans share their weights."""
    weights, sizes = layer.inputs[1].info, layer.outputs[0].info.sizes
    columns, depth = weights.sizes[0], weights.size // weights.sizes[0]
    rows = math.prod(sizes[:-1] if layer.type == "FullyConnected" else sizes[1:-1])
    saved = columns / target.lanes * (depth / 3 - _FINISH_CYCLES)
    pays = saved > _ROW_CYCLES + _VECTOR_CYCLES * depth / target.lanes
    return target.folds and pays and (any_rows or typical(rows) >= _LEAST_ROWS)


def folded(packed: Packed, plain: Dot) -> Packed:
    """Scales the weights of a single group where they lie. If they do not suit, they are left to the plain dot."""
    panels = packed.panels
    places, third = Tables.of(panels), panels.depth // 3
    tables = padded((places.end,), np.float32)
    inputs, columns, starts = (tables[start:stop] for start, stop in itertools.pairwise(places))
    inputs = inputs[: panels.depth]
    if not _find_scales(packed, inputs, columns):
        return Packed(replace(panels, dot=plain), packed.data)
    # With inputs of one sign the sum of their pairs would grow far beyond the result.
    inputs[:third] *= np.where(np.arange(third) ** 2 * 0.618034 % 1 < 0.5, 1, -1)
    by_input = _inverse(inputs)[:, None]
    for own, weights in _matrices(packed):
        weights *= by_input
        weights *= _inverse(columns[own])
        starts[own] = -np.einsum("kc,kc->c", weights[:third], weights[third : 2 * third])
    return Packed(panels, packed.data, tables=tables)


def _find_scales(packed: Packed, inputs: Array, columns: Array) -> bool:
    """Gives whether the weights are as evenly spread as trained ones.

    A folded sum is rounded as if every weight had the usual size. A bank of filters or a block matrix may count on
    its zeros to keep large inputs out of small results.
    """
    sizes = np.sum([_input_sizes(weights) for _, weights in _matrices(packed)], axis=0) / packed.panels.columns
    inputs[:] = _power_of_2(sizes)
    by_input, used = _inverse(inputs)[:, None], np.count_nonzero(inputs)
    most = len(inputs) - used + _MOST_SLIGHT * used
    counted, slights = np.zeros(len(columns), bool), np.zeros(len(inputs), np.int32)
    for own, weights in _matrices(packed):
        even = np.abs(weights)
        even *= by_input
        roots = np.sqrt(np.einsum("kc,kc->c", even, even) / len(inputs))
        counted[own] = roots > _FAINT
        columns[own] = _power_of_2(np.maximum(roots, _FAINT) * (counted[own].all() or even.any(axis=0)))
        is_slight = np.less(even, roots * counted[own] * _SLIGHT, out=even)
        if not roots.max() < _HUGE or np.einsum("kc->c", is_slight).max() > most:
            return False
        slights += np.einsum("kc->k", is_slight).astype(np.int32)
    return bool(counted.any() and sizes.max() < _HUGE and slights[inputs > 0].max() <= _MOST_SLIGHT * counted.sum())


def _input_sizes(weights: Array) -> Array:
    """The sum of each input's magnitudes, in which a few large columns count no more than the others."""
    magnitudes = np.abs(weights)
    totals = np.einsum("kc->c", magnitudes)
    middle = np.sort(totals)[len(totals) // 2]
    return np.asarray(np.einsum("kc,c->k", magnitudes, np.clip(middle * _inverse(totals), 1 / _HUGE, 1)))


def _matrices(packed: Packed) -> Iterator[tuple[slice, Array]]:
    """The columns of each panel, and its weights `[depth, columns]`."""
    panels, floats = packed.panels, packed.data.reshape(-1).view(np.float32)
    for first in range(0, panels.columns, panels.width):
        width = round_up(min(panels.width, panels.columns - first), panels.dot.lanes)
        own = floats[first * (panels.depth + 1) + width :][: panels.depth * width]
        yield slice(first, first + width), own.reshape(-1, width)


def _power_of_2(sizes: Array) -> Array:
    """The nearest normal one, or 0 for 0."""
    return np.ldexp(np.sign(sizes), np.frexp(np.maximum(sizes * 2**-0.5, 2.0**-126))[1])


def _inverse(scales: Array) -> Array:
    return 1 / np.where(scales, scales, 1)
