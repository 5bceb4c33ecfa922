"""Layers that depend on the order of values along an axis."""

from __future__ import annotations

from functools import partial

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.ordering import Accumulate, KeepBest
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.expression import PLAIN_TYPES
from armlite_cpu.lowering.lines import LineWork, add_lines, extent_along
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.program import Chunk, Operation

_MAX_KEPT = 512


@LAYERS.register(layers.Cumulative, dtypes=PLAIN_TYPES)
def lower_cumulative(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.Cumulative)
    extent = extent_along(layer.inputs[0], descriptor.axis)
    kernel = partial(Accumulate, op=descriptor.op, exclusive=descriptor.exclusive, reverse=descriptor.reverse)
    lanes = 2 * lowering.target.lanes if extent.inner > 1 else 1
    add_lines(lowering, layer, LineWork("accumulate", extent, kernel, (), lanes, 3 / lanes))


def _check_top_k(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.TopK)
    return f"sorting beats insertion for more than {_MAX_KEPT} values" if layer.descriptor.k > _MAX_KEPT else None


@LAYERS.register(layers.TopK, dtypes=PLAIN_TYPES, check=_check_top_k)
def lower_top_k(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.TopK)
    outer, length, inner = extent_along(x, descriptor.axis)
    k = descriptor.k
    kernel = KeepBest(Type.of(x.dtype), Type.of(descriptor.dtype), descriptor.largest)
    addresses = [lowering.address(tensor) for tensor in (x, *layer.outputs)]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, length, inner, k, *addresses)

    lowering.add(Operation((layer,), "top k", outer * inner, outer * inner * 3 * (length + k * k), emit))
