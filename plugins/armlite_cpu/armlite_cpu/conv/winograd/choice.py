"""Which of Winograd's schemes suits a convolution, by a rough model of its time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from armlite import TensorInfo
from armlite.backends import Layer
from armlite.layers import Conv2d, Window
from armlite.sizes import mapped
from armlite_cpu.conv.pictures import is_signal
from armlite_cpu.conv.winograd.scheme import Scheme
from armlite_cpu.gemm.packing import choose_vectors, tile_cycles
from armlite_cpu.gemm.weighted import Activations, centred_weights, float_dot
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.ir.types import F16, F32
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.bands import usual_sizes
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

# The points 5/8 and 3/2 round far less than the usual 1 and 2, which integers need.
_FLOAT_SCHEMES = (Scheme((1,)), Scheme((0.625, 1.5)))
_LARGE_SCHEME = Scheme((0.5, 1.125), lone=2.625)
"""It rounds three times as much, so it is only for float32 and sums of up to `_LARGE_SCHEME_DEPTH` terms."""
_LARGE_SCHEME_DEPTH = 128
_STRIDED_SCHEMES = (Scheme((), lone=1, stride=2), Scheme((1.375,), lone=0.5, stride=2))
_STRIDED_WEIGHT_BYTES = 256 << 10
"""Transformed weights take four times as much, beside the plain ones, and larger ones gain too little for that."""
_INTEGER_SCHEMES = (Scheme((1,), integer=True), Scheme((1, 2), integer=True))
_SIGNAL_POINTS = ((0.625, 1.5), (0.5, 1, 2), (0.375, 0.875, 1.25, 2.25))
"""The last rounds twice as much along one axis as the first does along two, and is only for long kernels.
Half precision can afford only the first."""
_LARGE_HANDICAP = 1.05
_MOST_TAPS = 7
_FEW_TILES = 64
_CLEAR_WIN = 0.85
_MEMORY_BYTES_PER_CYCLE = 8
TRANSFORM_CYCLES = 4
"""For each position of a tile and each vector of channels, going in or coming out."""


class Choice(NamedTuple):
    scheme: Scheme
    dot: Dot
    vectors: int
    """The width of a panel."""
    tile_cycles: float


def choose_scheme(lowering: Lowering, layer: Layer, window: Window, x: Activations) -> Choice | None:
    """The quickest, or `None` if the direct way is best."""
    target, floats, weights = lowering.target, x.type.kind == "f", layer.inputs[1].info
    dot = float_dot(lowering, layer) if floats else target.wide_dot()
    (made, *_, taken), channels = weights.sizes, layer.inputs[0].info.sizes[-1]
    schemes, widths = _schemes(target, dot, window, x, weights), _widths(dot, made, channels // taken)
    if not schemes or not widths or (channels > taken and (not floats or is_signal(window))):
        return None
    batch, window = mapped((layer.outputs[0].info.sizes[0], window), usual_sizes(window.input))
    pixels, depth = batch * math.prod(window.output), math.prod(window.kernel) * taken
    direct_dot = dot if floats else target.byte_dot(2, True)
    width = choose_vectors(direct_dot, made * taken // channels)
    direct = _product_cycles(target, direct_dot, pixels, depth, made, width)

    def tiles(scheme: Scheme) -> int:
        return max(batch * math.prod(scheme.tiles(window)), 1)

    def choice(scheme: Scheme) -> Choice:
        count, vectors = tiles(scheme), _vectors(dot, tiles(scheme), made, widths)
        products = _product_cycles(target, dot, count, taken * scheme.pieces, made, vectors, scheme.matrices)
        transformed = scheme.positions * (ceil_div(channels * scheme.pieces, dot.lanes) + ceil_div(made, dot.lanes))
        return Choice(scheme, dot, vectors, products / count + transformed * TRANSFORM_CYCLES)

    def cycles(each: Choice) -> float:
        return tiles(each.scheme) * each.tile_cycles * (_LARGE_HANDICAP if each.scheme == _LARGE_SCHEME else 1)

    quicker = (each for each in sorted(map(choice, schemes), key=cycles) if cycles(each) < _CLEAR_WIN * direct)
    return next((each for each in quicker if _suits(each.scheme, layer)), None)


def _schemes(target: Target, dot: Dot, window: Window, x: Activations, weights: TensorInfo) -> Sequence[Scheme]:
    if (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1)):
        if dot.sums == F32 and weights.sizes[-1] <= _LARGE_SCHEME_DEPTH:
            return (*_FLOAT_SCHEMES, _LARGE_SCHEME)
        return _FLOAT_SCHEMES if x.type.kind == "f" else _INTEGER_SCHEMES if x.type.bits == 8 else ()
    if (window.kernel, window.strides, window.dilations) == ((3, 3), (2, 2), (1, 1)):
        return _STRIDED_SCHEMES if x.type.kind == "f" and weights.nbytes <= _STRIDED_WEIGHT_BYTES else ()
    if not is_signal(window) or window.strides[1] != 1 or window.kernel[1] == 1 or x.type.kind != "f":
        return ()
    pieces = ceil_div(window.kernel[1], _MOST_TAPS)
    taps = ceil_div(window.kernel[1], pieces)
    count = 1 if dot.sums == F16 else 2 if taps < 5 else 3
    schemes = (Scheme(points, False, taps, 1, pieces) for points in _SIGNAL_POINTS[:count])
    # Transformed weights are kept beside the plain ones, and large ones gain too little for that.
    tap_bytes = weights.nbytes // window.kernel[1]
    return [each for each in schemes if each.size > 1 and each.span * pieces * tap_bytes <= 2 * target.cache_bytes]


def _widths(dot: Dot, columns: int, groups: int) -> list[int]:
    """The vectors that a panel can have. None may straddle two groups."""
    widths = (width for width in range(1, min(ceil_div(columns, dot.lanes), 5) + 1) if dot.max_rows(width) > 1)
    return [width for width in widths if groups == 1 or not columns // groups % (width * dot.lanes)]


def _vectors(dot: Dot, tiles: int, columns: int, widths: Sequence[int]) -> int:
    """The width suits the tiles if they are few, as a last row of the product would waste much."""
    usual = choose_vectors(dot, columns)
    if usual in widths and (tiles > _FEW_TILES or dot.sums.kind != "f"):
        return usual
    return min(widths, key=lambda width: _step_cycles(dot, tiles, columns, width) * (1 if width == usual else 1.02))


def _step_cycles(dot: Dot, rows: int, columns: int, vectors: int) -> float:
    heights = range(1, dot.max_rows(vectors) + 1)
    return min(ceil_div(rows, height) * tile_cycles(dot, height, vectors, columns) for height in heights)


def _product_cycles(
    target: Target, dot: Dot, rows: int, depth: int, columns: int, vectors: int, matrices: Sequence[int] = (0,)
) -> float:
    arithmetic = len(matrices) * _step_cycles(dot, rows, columns, vectors) * (depth / dot.group + 4)
    weight_bytes = len(set(matrices)) * depth * columns * dot.weight.itemsize
    waiting = weight_bytes / _MEMORY_BYTES_PER_CYCLE if weight_bytes > target.cache_bytes else 0
    return max(arithmetic, waiting) + min(arithmetic, waiting) / 4


def _suits(scheme: Scheme, layer: Layer) -> bool:
    """Whether transformed integer weights fit 16 bits and their scaled sums 32, and no exact float sum is lost."""
    if not scheme.integer:
        filters = layer.inputs[1].contents
        return not (Conv2d().can_be_exact(filters) and filters.any())  # zeros give zeros either way
    weights = centred_weights(layer).reshape(layer.inputs[1].info.sizes[0], -1)
    growth = np.abs(scheme.weight_matrix()).sum(axis=1).max() ** 2
    one_sided = (np.abs(weights).sum(axis=1) + np.abs(weights.sum(axis=1))).max() // 2
    reach = 255 * one_sided * (scheme.scale**2 & -(scheme.scale**2))
    return bool(int(np.abs(weights).max()) * growth < 2**15 and reach < 2**31)
