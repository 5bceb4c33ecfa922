"""Convolutions whose matrix product reads its windows in place, from a padded copy of a few rows.

That costs far less than gathering each window, but a tile cannot run on from one output row into the next.
"""

from __future__ import annotations

import math

import numpy as np

from armlite.backends import Layer
from armlite.layers import Window, numerics
from armlite.sizes import greatest, least, mapped, surely_at_least
from armlite_cpu.conv.border_kernel import Border
from armlite_cpu.conv.pictures import by_picture, is_signal, window_rows
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.gemm.folding import gains_by_folding
from armlite_cpu.gemm.matrices import finish_product, pack_layer
from armlite_cpu.gemm.packing import choose_vectors, tile_cycles
from armlite_cpu.gemm.product import Product
from armlite_cpu.gemm.product_kernel import Lines
from armlite_cpu.gemm.weighted import Activations, float_dot
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.bands import usual_sizes
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation

_GATHER_CYCLES = 10
_GATHER_BYTES_PER_CYCLE = 12


def _runs(window: Window) -> tuple[int, int]:
    """A window is this many separate stretches of memory, down and across."""
    return window.kernel[0], 1 if window.dilations[1] == 1 else window.kernel[1]


def slides_well(lowering: Lowering, layer: Layer, window: Window, x: Activations, may_fold: bool) -> bool:
    target, weights = lowering.target, layer.inputs[1].info
    if len(window.kernel) != 2 or (x.magnitude > 255 and x.type.kind != "f"):
        return False
    made, *_, taken = weights.sizes
    window = mapped(window, usual_sizes(window.input))
    middle = 128 if weights.dtype == np.uint8 else 0
    dot = gatherer = float_dot(lowering, layer) if x.type.kind == "f" else target.byte_dot(2, True)
    if (numerics.parameters(weights)[1] != middle).any():  # only gathered rows have sums to correct for that
        dot, gatherer = target.wide_dot(), target.byte_dot(2, False)
    if may_fold and x.type.kind == "f" and gains_by_folding(target, layer):  # which takes gathered rows
        gatherer = target.folded_dot()
    vectors = choose_vectors(dot, made)
    width = window.output[1]
    depth = math.prod(window.kernel) * taken
    tallest, runs = dot.max_rows(vectors), math.prod(_runs(window))
    line_bytes = window.reach(1, width) * taken * dot.source.itemsize
    held = window.reach(1) * taken * dot.source.itemsize if is_signal(window) else window.reach(0) * line_bytes
    if held > target.cache_bytes or depth * made > target.cache_bytes // 2:
        return False
    line = min(ceil_div(width, rows) * tile_cycles(dot, rows, vectors, made) for rows in range(1, tallest + 1))
    sliding = line * runs * (ceil_div(depth // runs, dot.group) + 0.5) + window.strides[0] * line_bytes / 24
    vectors = choose_vectors(gatherer, made)
    step = tile_cycles(gatherer, gatherer.max_rows(vectors), vectors, made) / gatherer.max_rows(vectors)
    gathering = _GATHER_CYCLES + depth * gatherer.source.itemsize / _GATHER_BYTES_PER_CYCLE
    return sliding < width * (step * ceil_div(depth, gatherer.group) + gathering)


def sliding_operation(lowering: Lowering, epilogue: Epilogue, window: Window, x: Activations) -> Operation:
    layer, (down, across) = epilogue.layers[0], _runs(window)
    batch, *_, channels = layer.inputs[0].info.sizes
    (height, length), (rows, width) = window.input, window.output
    packed = pack_layer(lowering, layer, x, runs=down * across)
    source, cache_bytes = packed.panels.dot.source, lowering.target.cache_bytes
    pitch = 0 if is_signal(window) else window.reach(1, width) * channels
    lines = Lines(
        window.strides[0] * pitch, ((down, window.dilations[0] * pitch), (across, window.dilations[1] * channels))
    )
    bound = finish_product(epilogue, x, packed)
    stride = window.strides[1] * channels
    product = Product(lowering.target, packed, source, stride, bound, width, lines=lines)
    border = Border(x.type, source, None if x.pitch == channels else (channels, x.pitch))
    padding = constant(np.array([x.zero_point], x.type.dtype))

    def compute(chunk: Chunk, padded: Address, picture: int, corner: tuple[int, int], sizes: tuple[int, int]) -> None:
        """A block of outputs, which is whole rows or a part of one."""
        top, left = (at * step - before for at, step, (before, _) in zip(corner, window.strides, window.pads))
        box = top, top + window.reach(0, sizes[0]), left * channels, (left + window.reach(1, sizes[1])) * channels
        image = x.address + picture * height * length * x.pitch * x.type.itemsize
        chunk.call(border, *box, height, length * channels, image, padding, padded)
        product.call(chunk, padded, padded, (picture * rows + corner[0]) * width + corner[1], sizes[0] * sizes[1])

    def emit_rows(chunk: Chunk, start: int, stop: int) -> None:
        # Each block copies the rows that it shares with the one before, so it is several windows high.
        row_bytes = pitch * source.itemsize
        most = greatest(cache_bytes // 8 // row_bytes, 4 * window.reach(0)) // window.strides[0] + 1
        (padded,) = chunk.local(window.reach(0, least(most, rows)) * row_bytes)
        for picture, first_row, end_row in by_picture(chunk, batch, start, stop, rows):
            for first in chunk.loop(first_row, end_row, most):
                compute(chunk, padded, picture, (first, 0), (chunk.let(least(most, end_row - first), 1), width))

    def emit_pixels(chunk: Chunk, start: int, stop: int) -> None:
        most = round_up(max(cache_bytes // 16 // (stride * source.itemsize), 16 * product.rows), product.rows)
        (padded,) = chunk.local(window.reach(1, least(most, width)) * channels * source.itemsize)
        for picture, first_pixel, end_pixel in by_picture(chunk, batch, start, stop, width):
            enough = product.rows if surely_at_least(end_pixel - first_pixel, product.rows) else 1
            for at in chunk.loop(first_pixel, end_pixel, most):
                # A short last block steps back over the one before it, to have a whole tile.
                block = greatest(least(at, end_pixel - product.rows), first_pixel), least(at + most, end_pixel)
                for first, end in chunk.stretch(*block, at_least=enough):
                    compute(chunk, padded, picture, (0, first), (1, end - first))

    emit, count, grain = (emit_pixels, width, product.rows) if is_signal(window) else (emit_rows, rows, 1)
    name, cycles = product.name + " sliding", batch * rows * product.cycles
    operation = Operation(epilogue.layers, name, batch * count, cycles, emit, grain)
    if not x.ranges:
        operation.rows = window_rows(
            lowering, layer.inputs[0], epilogue.result, bound.output, window, emit, packed.data.nbytes
        )
    return operation
