"""Running a 3x3 convolution of stride 1 or 2, or one along a signal, by Winograd's method, where that is quicker."""

from __future__ import annotations

import math

import numpy as np
from msgspec import Struct

from armlite.backends import Array, Layer, derive
from armlite.layers import Window
from armlite.sizes import Dim, greatest, least
from armlite_cpu.conv.winograd.choice import TRANSFORM_CYCLES, Choice
from armlite_cpu.conv.winograd.kernels import WinogradInput, WinogradOutput
from armlite_cpu.conv.winograd.signal_kernels import SignalInput, SignalOutput
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.fusion.expression import BoundFormula, plain_store
from armlite_cpu.gemm.grid import grid_operation
from armlite_cpu.gemm.packing import Packed, interleave
from armlite_cpu.gemm.product import Product
from armlite_cpu.gemm.product_kernel import Panels, half_stretch
from armlite_cpu.gemm.weighted import Activations, centred_weights, finish_sums, initial_sums, largest_sum
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address, constant, padded
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled
from armlite_cpu.targets.base import Target

_LONGEST_HALF_SUM = 96
"""The output transform magnifies the rounding of these sums, which is most of the error in half precision."""


class Transformed(Struct, frozen=True, eq=False, weakref=True):
    packed: Packed
    bias: Array
    largest_sum: float


def _transform(choice: Choice, layer: Layer, x: Activations) -> Transformed:
    scheme, dot, vectors, _ = choice
    weights = centred_weights(layer)
    bias = initial_sums(layer)
    matrix = scheme.weight_matrix().astype(np.float32)
    (made, *_, taken), largest = weights.shape, 0.0
    if scheme.integer:
        largest = largest_sum(weights, (1, 2, 3), bias, 255)
        bias = (bias - x.zero_point * weights.sum(axis=(1, 2, 3), dtype=np.int64)).astype(np.int32)
    # Whole vectors of columns leave no lane of the products unwritten.
    columns = round_up(made, dot.lanes)
    depth, length = scheme.pieces * taken, scheme.taps**scheme.axes
    panels = Panels(dot, depth, columns, vectors, half_stretch(dot, depth, _LONGEST_HALF_SUM))
    taps = np.zeros((columns, scheme.pieces * length, taken), np.float32)
    taps[:made, : weights[0].size // taken] = weights.reshape(made, -1, taken)
    taps = taps.reshape(columns, scheme.pieces, length, taken).transpose(2, 0, 1, 3).reshape(length, -1)
    taps[np.abs(taps) < 2.0**-100] = 0  # or the transform would make denormals
    data = padded((len(matrix) ** (scheme.axes - 1), len(matrix), panels.nbytes), np.uint8)
    for row, factors in zip(data, matrix):
        values = (np.kron(factors, matrix) if scheme.axes == 2 else matrix) @ taps
        interleave(panels, values.reshape(-1, depth), np.zeros(len(matrix) * columns), row)
    return Transformed(Packed(panels, data.reshape(-1, panels.nbytes)), bias, largest)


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
        tiles: int,
    ) -> None:
        self._target, self._packed, self._x = target, packed, x
        self._spread, self._collect, self._bound = spread, collect, bound
        self._padding = constant(np.full(spread.channels, x.zero_point, x.type.dtype))
        self._positions = spread.scheme.positions
        self._position_bytes = spread.pitch * packed.panels.dot.source.itemsize
        self._tile_bytes = (
            self._positions * self._position_bytes,
            self._positions * collect.pitch * collect.type.itemsize,
        )
        most = self._largest_block()
        tallest = min(packed.panels.dot.max_rows(packed.panels.vectors), most)
        self._usual_block = most // tallest * tallest if isinstance(tiles, Dim) else min(most, tiles)

    def compute(self, chunk: Chunk, start: int, stop: int, columns: tuple[int, int]) -> None:
        panels, most, tiles = self._packed.panels, self._usual_block, stop - start
        even = round_up(ceil_div(tiles, ceil_div(tiles, most)), panels.dot.max_rows(panels.vectors))
        block = chunk.let(least(even, most, tiles), 1)
        usual = most if isinstance(block, Dim) else block
        inputs, products = chunk.local(*(size * usual for size in self._tile_bytes))
        product = self._product(products, usual)
        channels = columns[0] * panels.width, least(columns[1] * panels.width, self._collect.channels)
        for at in chunk.loop(start, stop, block):
            for first, end in chunk.stretch(at, least(at + block, stop), at_least=1):
                # Too few tiles for the product's kernel are made up with copies of the last.
                count = end - first
                count = chunk.let(greatest(count, product.rows), product.rows) if isinstance(count, Dim) else count
                chunk.call(self._spread, first, first + count, end - 1, self._x.address, self._padding, inputs)
                for position, matrix in sorted(enumerate(self._spread.scheme.matrices), key=lambda pair: pair[1]):
                    source = inputs + position * self._position_bytes
                    product.call(chunk, source, inputs, 0, count, columns, position, matrix)
                chunk.call(self._collect, first, end, *channels, products, *self._bound.arguments())

    def _largest_block(self) -> int:
        """Each block reads all the weights, so it is as large as the cache allows, and larger if they are many."""
        cache_bytes = self._target.cache_bytes
        return max(cache_bytes // 2 // sum(self._tile_bytes), 64 if self._packed.data.nbytes > 4 * cache_bytes else 24)

    def _product(self, products: Address, block: int) -> Product:
        dot, pitch = self._packed.panels.dot, self._collect.pitch
        stored = plain_store(self._packed.panels.result, dot.sums, products, (self._positions * pitch, 1))
        stride = self._positions * self._spread.pitch
        groups = self._spread.channels * self._spread.scheme.pieces // self._packed.panels.depth
        return Product(self._target, self._packed, dot.source, stride, stored, block, pitch, groups=groups)


def winograd_operation(
    lowering: Lowering, epilogue: Epilogue, window: Window, x: Activations, choice: Choice
) -> Operation:
    target, layer, draft, (scheme, dot, vectors, _) = lowering.target, epilogue.layers[0], epilogue.draft, choice
    recipe = (scheme, dot, vectors, target.name, layer.inputs[1].info, x.zero_point)
    weights = derive(recipe, [tensor.contents for tensor in layer.inputs[1:]], lambda: _transform(choice, layer, x))
    lowering.kept.append(weights)
    panels = weights.packed.panels
    batch, *_, made = layer.outputs[0].info.sizes
    sums = draft.apply("add", draft.seed(dot.sums), draft.table(weights.bias.astype(dot.sums.dtype)))
    finish_sums(draft, layer, x, sums, weights.largest_sum)
    bound = epilogue.finish()
    taken, is_flat = layer.inputs[0].info.sizes[-1], scheme.axes == 1
    written = (scheme.pieces - 1) * taken + round_up(taken, dot.lanes)
    pitches = _pitch(written, dot.source.itemsize), _pitch(panels.columns, dot.sums.itemsize)
    spread = (SignalInput if is_flat else WinogradInput)(scheme, window, taken, x.type, x.pitch, dot.source, pitches[0])
    collect = (SignalOutput if is_flat else WinogradOutput)(scheme, window, made, dot.sums, pitches[1], bound.formula)
    tiles = batch * math.prod(scheme.tiles(window))
    return grid_operation(
        epilogue.layers,
        f"winograd {1 if is_flat else scheme.size}x{scheme.size}{' strided' * (scheme.stride > 1)} {dot.name}",
        _Blocks(target, weights.packed, x, spread, collect, bound, tiles).compute,
        threads=lowering.threads,
        cycles=scaled(tiles, choice.tile_cycles),
        packed=weights.packed,
        rows=tiles,
        grain=min(dot.max_rows(panels.vectors), 4),
        row_cycles=scheme.positions * written / dot.lanes * TRANSFORM_CYCLES,
    )


def _pitch(channels: int, itemsize: int) -> int:
    """An odd number of cache lines, so that a tile's positions fall into different sets of the cache."""
    return (ceil_div(channels * itemsize, 64) | 1) * 64 // itemsize
