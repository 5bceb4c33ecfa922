"""Layers that read or write at indices which come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.gather import CombineRuns, GatherRuns, GatherValues, ScatterRuns
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.program import Chunk, Operation, constant


def _check_indexed(layer: Layer) -> str | None:
    return "its indices select nothing" if layer.inputs[1].info.size and not layer.outputs[0].info.size else None


def _index_error(sizes: Sequence[int]) -> str:
    bounds = f"a size of {sizes[0]}" if len(sizes) == 1 else f"the sizes {tuple(sizes)}"
    return f"an index is out of range for {bounds}; check the input"


@LAYERS.register(layers.Gather, layers.GatherNd, check=_check_indexed)
def lower_gather(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Gather | layers.GatherNd)
    if isinstance(descriptor, layers.Gather):
        axis, depth = descriptor.axis % x.info.rank, 1
    else:
        axis, depth = descriptor.batch_dims, indices.info.sizes[-1]
    sizes, itemsize = x.info.sizes, x.dtype.itemsize
    addressed, run = sizes[axis : axis + depth], math.prod(sizes[axis + depth :]) * itemsize
    runs, kernel = result.info.nbytes // run, GatherRuns(Type.of(indices.dtype), depth, run)
    counts = runs // math.prod(sizes[:axis]), math.prod(sizes[descriptor.batch_dims : axis]), math.prod(addressed) * run
    in_place = x.value is not None and x.value.flags.c_contiguous  # an embedding table can be most of a model
    source = constant(x.contents, copy=False) if in_place else lowering.address(x)
    addresses = source, lowering.address(indices), lowering.address(result)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, *counts, *addresses, *addressed)

    can_fail = indices.value is None or not ((indices.value >= 0) & (indices.value < addressed)).all()
    error = _index_error(addressed) if can_fail else None
    lowering.add(Operation((layer,), "gather", runs, runs * (3 + run / 16), emit, error=error))


def _check_elements(layer: Layer) -> str | None:
    descriptor, (x, indices) = layer.descriptor, layer.input_infos
    assert isinstance(descriptor, layers.GatherElements)
    others = (axis for axis in range(1, x.rank) if axis != descriptor.axis % x.rank)
    return None if all(x.shape[axis] == indices.shape[axis] for axis in others) else "its indices leave out some lines"


@LAYERS.register(layers.GatherElements, check=_check_elements)
def lower_gather_elements(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.GatherElements)
    axis, sizes = descriptor.axis % x.info.rank, indices.info.sizes
    kernel, size = GatherValues(Type.of(indices.dtype), x.dtype.itemsize), x.info.sizes[axis]
    addresses = [lowering.address(tensor) for tensor in layer.inputs + layer.outputs]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, size, sizes[axis], math.prod(sizes[axis + 1 :]), *addresses)

    count = math.prod(sizes[:axis])
    lowering.add(Operation((layer,), "gather", count, 3 * indices.info.size, emit, error=_index_error([size])))


def _check_scatter(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.ScatterNd)
    dtype = layer.outputs[0].dtype
    if layer.descriptor.op != "set" and dtype.kind not in "iu" and dtype != "float32":
        return f"no kernel combines updates of {dtype}"
    return _check_indexed(layer)


@LAYERS.register(layers.ScatterNd, check=_check_scatter)
def lower_scatter(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices, updates) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.ScatterNd)
    *leading, depth = indices.info.sizes
    count, addressed = math.prod(leading), x.info.sizes[:depth]
    kernel = ScatterRuns(Type.of(indices.dtype), depth, x.info.nbytes // math.prod(addressed))
    if descriptor.op != "set":
        kernel = CombineRuns(kernel.index, depth, kernel.run, descriptor.op, Type.of(x.dtype))
    addresses = [lowering.address(tensor) for tensor in (updates, indices, *layer.outputs)]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, count, *addresses, *addressed)

    lowering.copy(layer, lowering.address(x), addresses[-1], x.info.nbytes)
    lowering.add(Operation((layer,), "scatter", 1, count * (3 + kernel.run / 16), emit, error=_index_error(addressed)))
