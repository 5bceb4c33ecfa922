"""Running a 3x3 convolution through Winograd's transforms, where that is quicker."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from armlite.backends import Array, Layer, derive
from armlite.layers import Window
from armlite_cpu.ir.types import F32
from armlite_cpu.kernels.base import ceil_div, round_up
from armlite_cpu.kernels.gemm import Panels
from armlite_cpu.kernels.winograd import Scheme, WinogradInput, WinogradOutput
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.expression import BoundFormula, plain_store
from armlite_cpu.lowering.fusion import Epilogue
from armlite_cpu.lowering.grid import grid_operation
from armlite_cpu.lowering.packing import Packed, choose_vectors, interleave
from armlite_cpu.lowering.product import Product
from armlite_cpu.lowering.weighted import Activations, centred_weights, finish_sums, initial_sums, largest_sum
from armlite_cpu.program import Address, Chunk, Operation, constant, padded
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

# The points 5/8 and 3/2 round far less than the usual 1 and 2, which integers need.
_FLOAT_SCHEMES = (Scheme((1,)), Scheme((0.625, 1.5)))
_INTEGER_SCHEMES = (Scheme((1,), integer=True), Scheme((1, 2), integer=True))
_CLEAR_WIN = 0.85
_MEMORY_BYTES_PER_CYCLE = 8
_TRANSFORM_CYCLES = 4
"""For each position of a tile and each vector of channels, going in or coming out."""


@dataclass(frozen=True, eq=False)
class Transformed:
    scheme: Scheme
    packed: Packed
    bias: Array
    largest_sum: float


def plan_winograd(lowering: Lowering, layer: Layer, window: Window, x: Activations) -> Transformed | None:
    """The transformed weights for the quickest scheme, or `None` if the direct way is best."""
    target, floats = lowering.target, x.type == F32
    is_plain = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    if not is_plain or not (floats or x.type.bits == 8):
        return None
    dot = target.float_dot() if floats else target.wide_dot()
    direct_dot = target.layer_dot() if floats else target.byte_dot(2, True)
    made, *_, taken = layer.inputs[1].info.sizes
    batch = layer.outputs[0].info.sizes[0]
    direct = _product_cycles(target, direct_dot, batch * math.prod(window.output), 9 * taken, made, 1)

    def cycles(scheme: Scheme) -> float:
        return _cycles(target, dot, scheme, batch * math.prod(scheme.tiles(window)), taken, made)

    schemes = sorted(_FLOAT_SCHEMES if floats else _INTEGER_SCHEMES, key=cycles)
    scheme = next((each for each in schemes if cycles(each) < _CLEAR_WIN * direct and _suits(each, layer)), None)
    if scheme is None:
        return None
    recipe = (scheme, target.name, layer.inputs[1].info, x.type, x.zero_point)
    sources = [tensor.contents for tensor in layer.inputs[1:]]
    transformed = derive(recipe, sources, lambda: _transform(scheme, dot, layer, x))
    lowering.kept.append(transformed)
    return transformed


def _product_cycles(target: Target, dot: Dot, rows: int, depth: int, columns: int, repeats: int) -> float:
    vectors = choose_vectors(dot, columns)
    height = min(dot.max_rows(vectors), rows)
    tiles = repeats * ceil_div(rows, height) * ceil_div(columns, dot.lanes) / vectors
    arithmetic = tiles * dot.cycles(height, vectors) * (depth / dot.group + 4)
    weight_bytes = repeats * depth * columns * dot.weight.itemsize
    waiting = weight_bytes / _MEMORY_BYTES_PER_CYCLE if weight_bytes > target.cache_bytes else 0
    return max(arithmetic, waiting) + min(arithmetic, waiting) / 4


def _cycles(target: Target, dot: Dot, scheme: Scheme, tiles: int, taken: int, made: int) -> float:
    positions = scheme.span**2
    vectors = ceil_div(taken, target.lanes) + ceil_div(made, target.lanes)
    return _product_cycles(target, dot, tiles, taken, made, positions) + tiles * positions * vectors * _TRANSFORM_CYCLES


def _suits(scheme: Scheme, layer: Layer) -> bool:
    """Whether transformed integer weights fit 16 bits, and their scaled sums 32."""
    if not scheme.integer:
        return True
    weights = centred_weights(layer).reshape(layer.inputs[1].info.sizes[0], -1)
    growth = np.abs(scheme.weight_matrix()).sum(axis=1).max() ** 2
    one_sided = (np.abs(weights).sum(axis=1) + np.abs(weights.sum(axis=1))).max() // 2
    reach = 255 * one_sided * (scheme.scale**2 & -(scheme.scale**2))
    return bool(int(np.abs(weights).max()) * growth < 2**15 and reach < 2**31)


def _transform(scheme: Scheme, dot: Dot, layer: Layer, x: Activations) -> Transformed:
    weights = centred_weights(layer)
    bias = initial_sums(layer)
    matrix = scheme.weight_matrix().astype(np.float32)
    (made, *_, taken), largest = weights.shape, 0.0
    if scheme.integer:
        largest = largest_sum(weights, (1, 2, 3), bias, 255)
        bias = (bias - x.zero_point * weights.sum(axis=(1, 2, 3), dtype=np.int64)).astype(np.int32)
    # Whole vectors of columns leave no lane of the products unwritten.
    columns = round_up(made, dot.lanes)
    panels = Panels(dot, taken, columns, choose_vectors(dot, columns))
    taps = np.zeros((9, columns, taken), np.float32)
    taps[:, :made] = weights.reshape(made, 9, taken).swapaxes(0, 1)
    taps[np.abs(taps) < 2.0**-100] = 0  # or the transform would make denormals
    data = padded((scheme.span, scheme.span, panels.nbytes), np.uint8)
    for row, factors in zip(data, matrix):
        values = np.kron(factors, matrix) @ taps.reshape(9, -1)
        interleave(panels, values.reshape(-1, taken), np.zeros(scheme.span * columns), row)
    return Transformed(scheme, Packed(panels, data.reshape(-1, panels.nbytes)), bias, largest)


class _Blocks:
    """Computes blocks of tiles: the input transform, a product for each position, and the output transform."""

    def __init__(
        self,
        target: Target,
        packed: Packed,
        x: Activations,
        spread: WinogradInput,
        collect: WinogradOutput,
        bound: BoundFormula,
    ) -> None:
        self._target, self._packed, self._x = target, packed, x
        self._spread, self._collect, self._bound = spread, collect, bound
        self._padding = constant(np.full(packed.panels.depth, x.zero_point, x.type.dtype))
        self._positions = spread.scheme.span**2
        self._position_bytes = spread.pitch * packed.panels.dot.source.itemsize
        self._tile_bytes = self._positions * self._position_bytes, self._positions * collect.pitch * 4

    def compute(self, chunk: Chunk, start: int, stop: int, columns: range) -> None:
        block = self._block_size(stop - start)
        panels = self._packed.panels
        inputs, products = chunk.local(*(size * block for size in self._tile_bytes))
        product = self._product(products, block)
        channels = columns.start * panels.width, min(columns.stop * panels.width, self._collect.channels)
        for first in range(start, stop, block):
            end = min(first + block, stop)
            chunk.call(self._spread, first, end, self._x.address, self._padding, inputs)
            for position in range(self._positions):
                product.call(chunk, inputs + position * self._position_bytes, inputs, 0, end - first, columns, position)
            chunk.call(self._collect, first, end, *channels, products, *self._bound.arguments())

    def _block_size(self, tiles: int) -> int:
        """Each block reads all the weights, so it is as large as the cache allows, and larger if they are many."""
        cache_bytes, panels = self._target.cache_bytes, self._packed.panels
        least = 64 if self._packed.data.nbytes > 4 * cache_bytes else 24
        most = max(cache_bytes // 2 // sum(self._tile_bytes), least)
        even = ceil_div(tiles, ceil_div(tiles, most))
        return min(round_up(even, panels.dot.max_rows(panels.vectors)), most, tiles)

    def _product(self, products: Address, block: int) -> Product:
        dot, pitch = self._packed.panels.dot, self._collect.pitch
        stored = plain_store(dot.sums, products, (self._positions * pitch, 1))
        is_heavy = self._packed.data.nbytes > self._target.cache_bytes // 2
        stride = self._positions * self._spread.pitch
        return Product(self._target, self._packed, dot.source, stride, stored, block, is_heavy, pitch)


def winograd_operation(
    lowering: Lowering, epilogue: Epilogue, window: Window, x: Activations, weights: Transformed
) -> Operation:
    target, scheme, panels = lowering.target, weights.scheme, weights.packed.panels
    layer, draft, dot = epilogue.layers[0], epilogue.draft, panels.dot
    batch, *_, made = layer.outputs[0].info.sizes
    sums = draft.apply("add", draft.seed(dot.sums), draft.table(weights.bias))
    finish_sums(draft, layer, x, sums, weights.largest_sum)
    bound = epilogue.finish()
    spread = WinogradInput(scheme, window, panels.depth, x.type, _pitch(panels.depth, dot.source.itemsize))
    collect = WinogradOutput(scheme, window, made, _pitch(panels.columns, 4), bound.formula)
    tiles = batch * math.prod(scheme.tiles(window))
    return grid_operation(
        epilogue.layers,
        f"winograd {scheme.size}x{scheme.size} {dot.name}",
        _Blocks(target, weights.packed, x, spread, collect, bound).compute,
        threads=lowering.threads,
        cycles=_cycles(target, dot, scheme, tiles, panels.depth, made),
        packed=weights.packed,
        rows=tiles,
        grain=min(dot.max_rows(panels.vectors), 4),
        row_cycles=scheme.span**2 * panels.depth / target.lanes * _TRANSFORM_CYCLES,
    )


def _pitch(channels: int, itemsize: int) -> int:
    """An odd number of cache lines, so that a tile's positions fall into different sets of the cache."""
    return (ceil_div(channels * itemsize, 64) | 1) * 64 // itemsize
