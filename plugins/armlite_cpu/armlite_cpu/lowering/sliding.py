"""Convolutions whose matrix product reads its windows in place, from a padded copy of a few rows.

That costs far less than gathering each window, but a tile cannot run on from one output row into the next.
"""

from __future__ import annotations

import math

import numpy as np

from armlite import TensorInfo
from armlite.layers import Window, numerics
from armlite_cpu.kernels.base import ceil_div
from armlite_cpu.kernels.border import Border
from armlite_cpu.kernels.gemm import Lines
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.fusion import Epilogue
from armlite_cpu.lowering.matrices import finish_product, pack_layer
from armlite_cpu.lowering.packing import choose_vectors, tile_cycles
from armlite_cpu.lowering.pictures import window_rows
from armlite_cpu.lowering.product import Product
from armlite_cpu.lowering.weighted import Activations
from armlite_cpu.program import Chunk, Operation, constant, spans
from armlite_cpu.targets.base import Target

_GATHER_CYCLES = 10
_GATHER_BYTES_PER_CYCLE = 12


def _runs(window: Window) -> tuple[int, int]:
    """A window is this many separate stretches of memory, down and across."""
    return window.kernel[0], 1 if window.dilations[1] == 1 else window.kernel[1]


def _reach(window: Window, axis: int, outputs: int) -> int:
    return (outputs - 1) * window.strides[axis] + (window.kernel[axis] - 1) * window.dilations[axis] + 1


def slides_well(target: Target, window: Window, x: Activations, weights: TensorInfo) -> bool:
    if len(window.kernel) != 2 or (x.magnitude > 255 and x.type.kind != "f"):
        return False
    made, *_, taken = weights.sizes
    middle = 128 if weights.dtype == np.uint8 else 0
    dot = gatherer = target.layer_dot() if x.type.kind == "f" else target.byte_dot(2, True)
    if (numerics.parameters(weights)[1] != middle).any():  # only gathered rows have sums to correct for that
        dot, gatherer = target.wide_dot(), target.byte_dot(2, False)
    vectors = choose_vectors(dot, made)
    width = window.output[1]
    depth = math.prod(window.kernel) * taken
    tallest, runs = dot.max_rows(vectors), math.prod(_runs(window))
    line_bytes = _reach(window, 1, width) * taken * dot.source.itemsize
    if _reach(window, 0, 1) * line_bytes > target.cache_bytes or depth * made > target.cache_bytes // 2:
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
    height, _ = window.input
    rows, width = window.output
    packed = pack_layer(lowering, layer, x, runs=down * across)
    source = packed.panels.dot.source
    pitch = _reach(window, 1, width) * channels
    border = Border(x.type, source, window.input[1] * channels, window.pads[1][0] * channels, pitch)
    lines = Lines(
        window.strides[0] * pitch, ((down, window.dilations[0] * pitch), (across, window.dilations[1] * channels))
    )
    bound = finish_product(epilogue, x, packed)
    stride = window.strides[1] * channels
    product = Product(lowering.target, packed, source, stride, bound, width, lines=lines)
    padding = constant(np.array([x.zero_point], x.type.dtype))
    row_bytes = pitch * source.itemsize
    # Each block copies the rows that it shares with the one before, so it is several windows high.
    most = max(lowering.target.cache_bytes // 8 // row_bytes, 4 * _reach(window, 0, 1)) // window.strides[0] + 1

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        (padded,) = chunk.local(_reach(window, 0, min(most, rows)) * row_bytes + border.before * source.itemsize)
        for picture, first_row, end_row in spans(start, stop, rows):
            image = x.address + picture * height * border.length * x.type.itemsize
            for first in range(first_row, end_row, most):
                count = min(most, end_row - first)
                top = first * window.strides[0] - window.pads[0][0]
                chunk.call(border, top, top + _reach(window, 0, count), height, image, padding, padded)
                product.call(chunk, padded, padded, (picture * rows + first) * width, count * width)

    operation = Operation(epilogue.layers, product.name + " sliding", batch * rows, batch * rows * product.cycles, emit)
    if not x.ranges:
        operation.rows = window_rows(
            lowering, layer.inputs[0], epilogue.result, bound.output, window, emit, packed.data.nbytes
        )
    return operation
