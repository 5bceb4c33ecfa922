"""Convolutions and fully connected layers, as matrix products."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite.layers import Window
from armlite.layers.weighted import is_dynamic_range
from armlite_cpu.kernels.control import Always
from armlite_cpu.kernels.patches import Patches
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.fusion import Epilogue
from armlite_cpu.lowering.grid import grid_operation
from armlite_cpu.lowering.groups import has_narrow_groups, lower_narrow_groups
from armlite_cpu.lowering.matrices import finish_product, multiplies_bytes, pack_layer
from armlite_cpu.lowering.pictures import laid_flat, pixelwise_rows, window_rows
from armlite_cpu.lowering.product import Product
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.sliding import slides_well, sliding_operation
from armlite_cpu.lowering.weighted import (
    WEIGHTED_TYPES,
    Activations,
    activations,
    check_weighted,
)
from armlite_cpu.lowering.winograd import plan_winograd, winograd_operation
from armlite_cpu.program import Chunk, Operation, constant


@LAYERS.register(layers.FullyConnected, layers.Conv2d, layers.Conv3d, dtypes=WEIGHTED_TYPES, check=check_weighted)
def lower_convolution(lowering: Lowering, layer: Layer) -> None:
    if has_narrow_groups(lowering, layer):
        lower_narrow_groups(lowering, layer)
        return
    descriptor = layer.descriptor
    count = math.prod(layer.outputs[0].info.sizes[:-1])
    window, groups = None, 1
    if isinstance(descriptor, layers.Conv2d | layers.Conv3d):
        window = laid_flat(descriptor.window(layer.input_infos))
        groups = descriptor.groups
        if window.input == window.output and set(window.kernel + window.strides) == {1}:
            window = None
    dynamic = window is None and is_dynamic_range(layer.input_infos)
    x = activations(lowering, layer, as_bytes=dynamic and multiplies_bytes(lowering.target, layer.inputs[1], count))
    epilogue = Epilogue(lowering, layer)
    transformed = plan_winograd(lowering, layer, window, x) if window and groups == 1 else None
    if window is None or transformed is None:
        lowering.add(_direct(lowering, epilogue, window, groups, x))
        return
    quick = winograd_operation(lowering, epilogue, window, x, transformed)
    if transformed.scheme.integer:
        lowering.add(quick)
    else:
        # Winograd's transforms would smear NaN and infinity, so a picture that has them is done again the direct way.
        _add_with_second_try(lowering, quick, _direct(lowering, epilogue.afresh(), window, groups, x))


def _add_with_second_try(lowering: Lowering, quick: Operation, sure: Operation) -> None:
    """`sure` runs only if `quick` gives a status."""
    after = Operation(quick.layers, quick.kernel, 0, 0, lambda *_: None)
    skip = Operation(quick.layers, quick.kernel, 1, 0, lambda chunk, *_: chunk.call(Always()), jump=after)
    quick.jump, sure.kernel = sure, quick.kernel
    for operation in (quick, skip, sure, after):
        lowering.add(operation)


def _direct(lowering: Lowering, epilogue: Epilogue, window: Window | None, groups: int, x: Activations) -> Operation:
    if window and groups == 1 and slides_well(lowering.target, window, x, epilogue.layers[0].inputs[1].info):
        return sliding_operation(lowering, epilogue, window, x)
    return _by_rows(lowering, epilogue, window, groups, x)


def _by_rows(lowering: Lowering, epilogue: Epilogue, window: Window | None, groups: int, x: Activations) -> Operation:
    """Each window is gathered into a row of the matrix. Without a window, the pixels are its rows as they are."""
    layer = epilogue.layers[0]
    source = layer.inputs[0]
    count = math.prod(layer.outputs[0].info.sizes[:-1])
    channels, itemsize = source.info.sizes[-1], x.type.itemsize
    packed = pack_layer(lowering, layer, x, groups, single_row=count == 1)
    panels, bound = packed.panels, finish_product(epilogue, x, packed)
    product = Product(lowering.target, packed, x.type, panels.depth if window else channels, bound, count)
    patches = window and Patches(window, channels * itemsize, channels // groups * itemsize)
    padding = constant(np.full(channels // groups, x.zero_point, x.type.dtype))

    def compute(chunk: Chunk, start: int, stop: int, columns: range | None = None) -> None:
        block = product.even_block(stop - start, gathered=True) if patches else stop - start
        staging, gathered = chunk.local(product.staging_bytes(), block * patches.row_bytes if patches else 0)
        for at in range(start, stop, block):
            first = max(min(at, stop - product.rows), start)
            end = min(at + block, stop)
            for group in range(groups):
                own = x.address + group * (channels // groups) * itemsize
                if patches:
                    chunk.call(patches, first, end, own, padding, gathered)
                rows = gathered if patches else own + first * channels * itemsize
                product.call(chunk, rows, staging, first, end - first, columns, group)

    operation = grid_operation(
        epilogue.layers,
        product.name,
        compute,
        threads=lowering.threads,
        cycles=product.cycles,
        packed=packed,
        rows=count,
        grain=product.rows,
        row_cycles=groups * panels.depth * panels.dot.source.itemsize / (8 if patches else 12),
    )

    def compute_lines(chunk: Chunk, start: int, stop: int) -> None:
        assert window
        compute(chunk, start * window.output[-1], stop * window.output[-1])

    if x.ranges:  # they are known only once the whole input is
        return operation
    pictures = lowering, source, epilogue.result, bound.output
    if window:
        operation.rows = window_rows(*pictures, window, compute_lines, packed.data.nbytes)
    else:
        operation.rows = pixelwise_rows(*pictures, count, compute, packed.data.nbytes)
    if operation.rows:
        operation.rows.call_cycles = product.cycles / count * product.rows / 2  # half a tile is repeated
    return operation
