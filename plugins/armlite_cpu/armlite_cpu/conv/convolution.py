"""Convolutions and fully connected layers, as matrix products."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite.layers import Window, is_dynamic_range
from armlite.sizes import greatest, least, surely_at_least
from armlite_cpu.control.kernels import Always
from armlite_cpu.conv.groups import has_narrow_groups, lower_narrow_groups
from armlite_cpu.conv.patch_kernel import Patches
from armlite_cpu.conv.pictures import is_signal, laid_flat, pixelwise_rows, window_rows
from armlite_cpu.conv.sliding import slides_well, sliding_operation
from armlite_cpu.conv.winograd.choice import choose_scheme
from armlite_cpu.conv.winograd.lowering import winograd_operation
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.gemm.grid import grid_operation
from armlite_cpu.gemm.matrices import finish_product, multiplies_bytes, pack_layer
from armlite_cpu.gemm.product import Product
from armlite_cpu.gemm.weighted import WEIGHTED_TYPES, Activations, activations, check_weighted
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.addresses import constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, marker


@LAYERS.register(
    layers.FullyConnected, layers.Conv2d, layers.Conv3d, dtypes=WEIGHTED_TYPES, check=check_weighted, open_sizes=True
)
def lower_convolution(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    count = math.prod(layer.outputs[0].info.sizes[:-1])
    window, groups = None, 1
    if isinstance(descriptor, layers.Conv2d | layers.Conv3d):
        window = laid_flat(descriptor.window(layer.input_infos))
        groups = descriptor.groups
        if window.input == window.output and set(window.kernel + window.strides) == {1}:
            window = None
    is_narrow = has_narrow_groups(lowering, layer)
    if is_narrow and layer.inputs[1].dtype != np.float32:
        lower_narrow_groups(lowering, layer)
        return
    dynamic = window is None and is_dynamic_range(layer.input_infos)
    x = activations(lowering, layer, as_bytes=dynamic and multiplies_bytes(lowering.target, layer.inputs[1], count))
    choice = choose_scheme(lowering, layer, window, x) if window else None
    if choice is None and is_narrow:
        lower_narrow_groups(lowering, layer)
        return
    epilogue = Epilogue(lowering, layer)
    if window is None or choice is None:
        lowering.add(_direct(lowering, epilogue, window, groups, x, may_fold=True))
        return
    quick = winograd_operation(lowering, epilogue, window, x, choice)
    if choice.scheme.integer:
        lowering.add(quick)
    else:
        # Winograd's transforms would smear NaN and infinity, so a picture that has them is done again the direct way.
        _add_with_second_try(lowering, quick, _direct(lowering, epilogue.afresh(), window, groups, x, may_fold=False))


def _add_with_second_try(lowering: Lowering, quick: Operation, sure: Operation) -> None:
    """`sure` runs only if `quick` gives a status."""
    after = marker(quick.layers[0], quick.kernel)
    skip = Operation(quick.layers, quick.kernel, 1, 0, lambda chunk, *_: chunk.call(Always()), jump=after)
    quick.jump, sure.kernel = sure, quick.kernel
    for operation in (quick, skip, sure, after):
        lowering.add(operation)


def _direct(
    lowering: Lowering, epilogue: Epilogue, window: Window | None, groups: int, x: Activations, may_fold: bool
) -> Operation:
    if window and groups == 1 and slides_well(lowering, epilogue.layers[0], window, x, may_fold):
        return sliding_operation(lowering, epilogue, window, x)
    return _by_rows(lowering, epilogue, window, groups, x, may_fold)


def _by_rows(
    lowering: Lowering, epilogue: Epilogue, window: Window | None, groups: int, x: Activations, may_fold: bool
) -> Operation:
    """Each window is gathered into a row of the matrix. Without a window, the pixels are its rows as they are."""
    layer = epilogue.layers[0]
    source = layer.inputs[0]
    count = math.prod(layer.outputs[0].info.sizes[:-1])
    channels, itemsize = source.info.sizes[-1], x.type.itemsize
    packed = pack_layer(lowering, layer, x, groups, single_row=count == 1, may_fold=may_fold)
    panels, bound = packed.panels, finish_product(epilogue, x, packed)
    product = Product(lowering.target, packed, x.type, panels.depth if window else x.pitch, bound, count)
    patches = window and Patches(window, x.pitch * itemsize, channels // groups * itemsize)
    padding = constant(np.full(channels // groups, x.zero_point, x.type.dtype))

    def compute(chunk: Chunk, start: int, stop: int, columns: tuple[int, int] | None = None) -> None:
        block = product.even_block(chunk, stop - start, gathered=True) if patches else stop - start
        room = product.largest_block(gathered=True) * patches.row_bytes if patches else 0
        staging, gathered = chunk.local(product.staging_bytes(), room)
        enough = product.rows if surely_at_least(stop - start, product.rows) else 1
        for at in chunk.loop(start, stop, block):
            # A short last block steps back over the one before it, and so needs no kernel of its own.
            last = greatest(least(at, stop - product.rows), start), least(at + block, stop)
            for first, end in chunk.stretch(*last, at_least=enough):
                for group in range(groups):
                    own = x.address + group * (channels // groups) * itemsize
                    if patches:
                        chunk.call(patches, first, end, own, padding, gathered)
                    rows = gathered if patches else own + first * x.pitch * itemsize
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
        emit = compute if is_signal(window) else compute_lines
        operation.rows = window_rows(*pictures, window, emit, packed.data.nbytes)
    else:
        operation.rows = pixelwise_rows(*pictures, count, compute, packed.data.nbytes)
    if operation.rows:
        operation.rows.call_cycles = product.tile_cycles / 2  # half a tile is repeated
    return operation
