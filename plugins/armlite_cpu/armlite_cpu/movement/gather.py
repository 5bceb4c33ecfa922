"""Layers that read or write at indices which come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec.structs import replace

from armlite import Tensor, layers
from armlite.backends import Array, Layer
from armlite.sizes import Dim, surely_at_least
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.movement.gather_kernels import CombineRuns, GatherRuns, GatherValues, ScatterRuns
from armlite_cpu.movement.strided import byte_strides, merged
from armlite_cpu.movement.strided_kernel import Axis
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import IN_ORDER, Operation, filled


def _check_indexed(layer: Layer) -> str | None:
    return "its indices select nothing" if layer.inputs[1].info.size and not layer.outputs[0].info.size else None


def add_indexing(lowering: Lowering, operation: Operation, indices: Tensor, sizes: Sequence[int]) -> None:
    """Add an operation that fails if an index is out of range for the sizes."""
    if indices.value is None or not _are_within(indices.value.reshape(-1, len(sizes) or 1), sizes):
        bounds = "a size of {}" if len(sizes) == 1 else f"the sizes ({', '.join('{}' for _ in sizes)})"
        operation.error, operation.error_sizes = f"an index is out of range for {bounds}; check the input", sizes
    lowering.add(operation)


def _are_within(coordinates: Array, sizes: Sequence[int]) -> bool:
    return all(
        surely_at_least(size, max(int(column.max(initial=0)) + 1, -int(column.min(initial=0))))
        for column, size in zip(coordinates.T, sizes)
    )


def gathering(
    layer: Layer, kernel: GatherRuns, tables: int, count: int, sharing: int, sizes: Sequence[int], *addresses: Address
) -> Operation:
    """Takes `count` runs from each of the tables, of which `sharing` in a row have the same indices."""

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, count, sharing, math.prod(sizes) * kernel.run, *addresses, *sizes)

    return Operation((layer,), "gather", tables * count, tables * count * (3 + kernel.run // 16), emit)


@LAYERS.register(layers.Gather, layers.GatherNd, check=_check_indexed, open_sizes=True, takes_empty=True)
def lower_gather(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Gather | layers.GatherNd)
    sizes, paired = x.info.sizes, descriptor.batch_dims
    if isinstance(descriptor, layers.Gather):
        axis, depth, count = descriptor.axis % x.info.rank, 1, math.prod(indices.info.sizes[paired:])
    else:
        axis, depth, count = paired, int(indices.info.sizes[-1]), math.prod(indices.info.sizes[paired:-1])
    batch, sharing, addressed = math.prod(sizes[:paired]), math.prod(sizes[paired:axis]), sizes[axis : axis + depth]
    kernel = GatherRuns(Type.of(indices.dtype), depth, math.prod(sizes[axis + depth :]) * x.dtype.itemsize)
    in_place = x.value is not None and x.value.flags.c_contiguous  # an embedding table can be most of a model
    source = constant(x.contents, copy=False) if in_place else lowering.exact_address(x)
    addresses = source, lowering.exact_address(indices), lowering.address(result)
    operation = gathering(layer, kernel, batch * sharing, count, sharing, addressed, *addresses)
    add_indexing(lowering, operation, indices, addressed)
    if operation.error and isinstance(lacking := 1 - filled(sharing), Dim):  # a bad index is an error with no table too
        checking = gathering(layer, replace(kernel, run=0), batch * lacking, count, 1, addressed, *addresses)
        add_indexing(lowering, checking, indices, addressed)


@LAYERS.register(layers.GatherElements, open_sizes=True, takes_empty=True)
def lower_gather_elements(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.GatherElements)
    axis, strides, count = descriptor.axis % x.info.rank, byte_strides(x), indices.info.size
    size, stride, strides[axis] = x.info.sizes[axis], strides[axis], 0
    axes = [each for each in map(Axis, result.info.sizes, strides, byte_strides(result)) if each.size != 1]
    line, *outer = merged(reversed(axes)) or [Axis(1, 0, 0)]
    kernel = GatherValues(Type.of(indices.dtype), x.dtype.itemsize, len(outer))
    addresses = [lowering.exact_address(tensor) for tensor in (x, indices, result)]
    steps = [number for each in (line, *outer) for number in each[:2]]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, size, stride, *addresses, *steps)

    add_indexing(lowering, Operation((layer,), "gather", count, 3 * count, emit, grain=16), indices, [size])


def _check_scatter(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.ScatterNd)
    dtype = layer.outputs[0].dtype
    if layer.descriptor.op != "set" and dtype.kind not in "iu" and dtype != "float32":
        return f"no kernel combines updates of {dtype}"
    return _check_indexed(layer)


@LAYERS.register(layers.ScatterNd, check=_check_scatter, open_sizes=True, takes_empty=True)
def lower_scatter(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices, updates) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.ScatterNd)
    count, depth = math.prod(indices.info.sizes[:-1]), int(indices.info.sizes[-1])
    addressed, run = x.info.sizes[:depth], math.prod(x.info.sizes[depth:]) * x.dtype.itemsize
    kernel = ScatterRuns(Type.of(indices.dtype), depth, run)
    if descriptor.op != "set":
        kernel = CombineRuns(kernel.index, depth, run, descriptor.op, Type.of(x.dtype))
    addresses = [lowering.exact_address(tensor) for tensor in (updates, indices, *layer.outputs)]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, *addresses, *addressed)

    lowering.copy(layer, lowering.exact_address(x), addresses[-1], x.info.nbytes)
    operation = Operation((layer,), "scatter", count, count * (5 + run // 16), emit, shares_per_thread=IN_ORDER)
    add_indexing(lowering, operation, indices, addressed)
