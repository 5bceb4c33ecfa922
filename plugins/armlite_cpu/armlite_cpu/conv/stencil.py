"""What depthwise convolutions and pools share: the layout of their weights, and the calls of their kernel."""

from __future__ import annotations

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from armlite import layers
from armlite.backends import Array, Layer
from armlite.layers import Window
from armlite.sizes import Dim, surely_at_least
from armlite_cpu.conv.border_kernel import ROOM_BYTES, Border
from armlite_cpu.conv.pictures import by_picture, is_signal, window_rows
from armlite_cpu.conv.stencil_kernel import UNROLLED_WIDTH, Stencil
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.gemm.weighted import (
    Activations,
)
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address, constant, padded_copy, widened
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled
from armlite_cpu.targets.taps import Taps

_ANY_COLUMNS = 1 << 62


class Filters(Struct, frozen=True, eq=False, weakref=True):
    """Weights as `Stencil` reads them."""

    taps: Taps
    data: Array | Address
    row_bytes: int
    largest_sum: float = 0


def interleave(taps: Taps, weights: Array, initial: Array, largest: float) -> Filters:
    """`weights` is `[height, width, channels]`; a pool's has no width."""
    height, width, channels = weights.shape
    blocks = ceil_div(channels, taps.lanes)
    heads = widened(initial.astype(taps.sums.dtype), taps.lanes).reshape(blocks, -1).view(np.uint8)
    by_block = widened(weights, taps.lanes).reshape(height, width, blocks, taps.lanes)
    packed = np.ascontiguousarray(taps.pack(by_block.transpose(2, 0, 1, 3)))
    body = np.frombuffer(packed.tobytes(), np.uint8).reshape(blocks, packed.nbytes // blocks)
    body = widened(body, height * taps.lanes)  # for taps that pack whole columns
    return Filters(taps, padded_copy(np.concatenate([heads, body], axis=1)), body.shape[1] // height, largest)


def add_stencil(
    lowering: Lowering, epilogue: Epilogue, window: Window, x: Activations, filters: Filters, fill: float
) -> None:
    layer, bound, taps = epilogue.layers[0], epilogue.finish(), filters.taps
    (batch, *_, channels), (height, width), kernel_width = epilogue.result.info.sizes, window.output, window.kernel[1]
    pixels = taps.max_pixels(lowering.target.registers, kernel_width) if kernel_width <= UNROLLED_WIDTH else 4
    if not isinstance(width, Dim):
        # A tile costs its pixels, and about two more for its weights and the columns that it shares with the next.
        pixels = min(range(min(pixels, width), 0, -1), key=lambda pixels: ceil_div(width, pixels) * (pixels + 1.5))
    overhang = _overhang(layer, window)
    kernel = Stencil(taps, window, channels, x.pitch, x.type, pixels, filters.row_bytes, bound.formula, overhang)
    padding = _filled(lowering, layer, kernel.padding_size, np.full(1, fill, x.type.dtype))
    weights = filters.data if isinstance(filters.data, Address) else constant(filters.data, copy=False)

    def compute(chunk: Chunk, rows: tuple[int, int], first: int, end: int) -> None:
        for tile in chunk.fitting(end - first, pixels, 1):
            chunk.call(replace(kernel, pixels=tile), *rows, first, end, x.address, padding, weights, *bound.arguments())

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        if is_signal(window):
            for picture, first, end in by_picture(chunk, batch, start, stop, width):
                compute(chunk, (picture, picture + 1), first, end)
        else:
            compute(chunk, (start, stop), 0, width)

    values = batch * height * width * round_up(channels, taps.lanes)
    cycles = scaled(values, (2 + math.prod(window.kernel) / 2) / lowering.target.lanes)
    count, grain = (width, pixels) if is_signal(window) else (height, 1)
    operation = Operation(epilogue.layers, f"stencil {taps.name}", batch * count, cycles, emit, grain)
    if not x.ranges and not isinstance(filters.data, Address):
        pictures = layer.inputs[0], epilogue.result, bound.output
        operation.rows = window_rows(lowering, *pictures, window, emit, filters.data.nbytes)
    lowering.add(operation)


def _overhang(layer: Layer, window: Window) -> tuple[int, int]:
    """Bounds on the columns of padding that a window reads before a row, and after it."""
    descriptor, (before, _), reach = layer.descriptor, window.pads[1], window.reach(1)
    assert isinstance(descriptor, layers.Pool2d | layers.DepthwiseConv2d)
    most = reach // 2 + window.strides[1] if isinstance(descriptor.padding, str) else _ANY_COLUMNS

    def bound(columns: int) -> int:
        if not isinstance(columns, Dim):
            return max(columns, 0)
        return next((count for count in range(min(most, UNROLLED_WIDTH)) if surely_at_least(count, columns)), most)

    return bound(before), bound(window.reach(1, window.output[1]) - before - window.input[1])


def _filled(lowering: Lowering, layer: Layer, count: int, value: Array) -> Address:
    if not isinstance(count, Dim):
        return constant(value.repeat(count))
    type, element = Type.of(value.dtype), constant(value)
    address = lowering.temporary(count * type.itemsize + ROOM_BYTES)

    def emit(chunk: Chunk, *_: int) -> None:
        chunk.call(Border(type, type), 0, 1, 0, count, 0, 0, element, element, address)  # a row of an empty picture

    lowering.operations.append(Operation((layer,), "padding", 1, count // 16, emit))
    return address
