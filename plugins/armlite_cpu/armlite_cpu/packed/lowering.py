"""Layers on packed weights."""

from __future__ import annotations

import math

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Array, Layer, derive
from armlite.sizes import Dim, least
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.fusion.expression import BoundFormula
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.ir.types import F32, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.movement.gather import add_indexing
from armlite_cpu.packed.gather_kernel import GatherPacked
from armlite_cpu.packed.layout import Layout, Slabs, has_whole_cells, pack
from armlite_cpu.packed.product_kernels import ByteProduct, FloatProduct
from armlite_cpu.packed.rounding_kernel import Rounded, RoundRows
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled

_LONGEST_BLOCK = 1 << 16
"""This many products of bytes are sure to fit int32."""
_TALLEST_FLOAT_TILE = 8
_FETCH_CYCLES_PER_BYTE = 0.15


def _check(layer: Layer) -> str | None:
    form = layer.descriptor
    assert isinstance(form, layers.Packed)
    constants = layer.inputs[:3] if isinstance(form, layers.PackedGather) else layer.inputs[1:]
    if any(tensor.value is None for tensor in constants):
        return "its weights are not constant"
    if not constants[0].info.size:
        return "it has no weights"
    if getattr(form, "dynamic", None) and min(form.block, form.depth) > _LONGEST_BLOCK:
        return "its sums need 64 bits"
    return None if has_whole_cells(form) else "its blocks are not a multiple of 8 bytes"


def _weights(lowering: Lowering, form: layers.Packed, inputs: tuple[Tensor, ...]) -> tuple[Layout, Address]:
    """A table and a product with the same weights, as tied embeddings are, share one copy."""
    dot, arrays = lowering.target.code_dot(), [tensor.contents for tensor in inputs]
    if Slabs not in lowering.shared:
        packed = (layer for layer in lowering.positions if isinstance(layer.descriptor, layers.Packed))
        lowering.shared[Slabs] = Slabs(
            sum(t.info.nbytes for each in packed for t in each.inputs if t.value is not None)
        )
    slabs = lowering.shared[Slabs]
    matrix = derive(("packed", dot, form.format_as(layers.Unpack)), arrays, lambda: pack(dot, form, arrays, slabs))
    lowering.kept.append(matrix)
    return matrix.layout, constant(matrix.data, copy=False)


@LAYERS.register(layers.PackedGather, check=_check, open_sizes=True)
def lower_packed_gather(lowering: Lowering, layer: Layer) -> None:
    form, indices = layer.descriptor, layer.inputs[3]
    assert isinstance(form, layers.PackedGather)
    layout, table = _weights(lowering, form, layer.inputs[:3])
    kernel, count = GatherPacked(layout, Type.of(indices.dtype)), indices.info.size
    addresses = table, lowering.exact_address(indices), lowering.address(layer.outputs[0])

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, *addresses)

    operation = Operation((layer,), "packed gather", count, count * form.depth, emit)
    add_indexing(lowering, operation, indices, [layout.columns])


@LAYERS.register(layers.PackedFullyConnected, check=_check, open_sizes=True)
def lower_packed_product(lowering: Lowering, layer: Layer) -> None:
    form, x, target = layer.descriptor, layer.inputs[0], lowering.target
    assert isinstance(form, layers.PackedFullyConnected)
    layout, weights = _weights(lowering, form, layer.inputs[1:4])
    count, rounds = math.prod(x.info.sizes[:-1]), form.dynamic is not None
    source, shortfalls = _rounded(lowering, layer, layout, count) if rounds else (lowering.address(x), None)
    epilogue = Epilogue(lowering, layer)
    bound = _finish(lowering, epilogue, shortfalls)
    rows = layout.dot.rows if rounds else min(target.float_dot().max_rows(layout.dot.vectors), _TALLEST_FLOAT_TILE)
    rows = rows if isinstance(count, Dim) or count >= rows else 1 if rounds else count
    # A band of rows stays in cache while each panel passes over it.
    band = round_up(max(target.cache_bytes // 2 // (form.depth * (1 if rounds else 4)), 8 * rows), rows)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for index, *panels in chunk.spans(start, stop, layout.panels):
            first, end = index * band, least(index * band + band, count)
            for height in (rows,) if rounds else chunk.fitting(end - first, rows, 1):
                kernel = (ByteProduct if rounds else FloatProduct)(layout, height, bound.formula)
                staging = chunk.local(kernel.staging_bytes)
                chunk.call(kernel, first, end, *panels, source, weights, *staging, *bound.arguments(0, 0))

    products = form.depth * layout.columns / (target.lanes * (4 if rounds else 1.5))
    cycles = scaled(count, products) + round(layout.panels * layout.panel_bytes * _FETCH_CYCLES_PER_BYTE)
    name = f"packed {rows}x{layout.width} int{form.bits} {layout.dot.name if rounds else target.float_dot().name}"
    items = ceil_div(count, band) * layout.panels
    lowering.add(Operation(epilogue.layers, name, items, cycles, emit, shares_per_thread=2))


def _rounded(lowering: Lowering, layer: Layer, layout: Layout, count: int) -> tuple[Address, Address | None]:
    """The input in 8 bits and, if its ranges are asymmetric, what each row falls short by."""
    form, x, rounded = layer.descriptor, layer.inputs[0], Rounded.for_weights(layout)
    assert isinstance(form, layers.PackedFullyConnected) and form.dynamic
    kernel = RoundRows(rounded, form.dynamic)
    if (x, kernel) not in lowering.shared:  # a gate and what it gates round the same tensor
        source, output = (
            lowering.address(x),
            lowering.temporary(round_up(count, rounded.interleaved) * rounded.row_bytes),
        )
        shortfalls = lowering.temporary(4 * count) if form.dynamic == "asymmetric" else None

        def emit(chunk: Chunk, start: int, stop: int) -> None:
            chunk.call(kernel, start, stop, source, output, *([shortfalls] if shortfalls else []))

        lowering.operations.append(Operation((layer,), "round to bytes", count, count * form.depth, emit))
        lowering.shared[x, kernel] = output, shortfalls
    shared: tuple[Address, Address | None] = lowering.shared[x, kernel]
    return shared


def _finish(lowering: Lowering, epilogue: Epilogue, shortfalls: Address | None) -> BoundFormula:
    layer, draft = epilogue.layers[0], epilogue.draft
    form, output = layer.descriptor, layer.outputs[0]
    assert isinstance(form, layers.PackedFullyConnected)
    sums = draft.seed(F32)
    if shortfalls:
        arrays = [tensor.contents for tensor in layer.inputs[1:4]]
        totals = derive(("row totals", form.format_as(layers.Unpack)), arrays, lambda: _totals(form, arrays))
        lowering.kept.append(totals)
        missing = draft.apply("mul", draft.read(shortfalls, F32, (*output.info.sizes[:-1], 1)), draft.table(totals))
        sums = draft.apply("add", sums, missing)
    for bias in layer.inputs[4:]:
        sums = draft.apply("add", sums, draft.table(bias.contents))
    draft.terms[output] = draft.result(sums, output.info, form.clamp)
    return epilogue.finish()


def _totals(form: layers.Packed, arrays: list[Array]) -> Array:
    return np.concatenate([piece.sum(1, np.float64) for _, piece in form.pieces(arrays)]).astype(np.float32)
