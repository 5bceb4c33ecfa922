"""Layers that depend on the order of values along an axis."""

from __future__ import annotations

from functools import partial

from armlite import layers
from armlite.backends import Layer
from armlite.sizes import greatest, surely_at_least
from armlite_cpu.fusion.expression import PLAIN_TYPES
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rounds import add_in_rounds
from armlite_cpu.rows.lines import LineWork, add_lines, extent_along
from armlite_cpu.rows.sorting_kernels import Accumulate, KeepBest
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import filled

_FEW = 64
"""Up to this many values are kept faster by insertion than in a heap."""


@LAYERS.register(layers.Cumulative, dtypes=PLAIN_TYPES, open_sizes=True)
def lower_cumulative(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.Cumulative)
    extent = extent_along(layer.inputs[0], descriptor.axis)
    kernel = partial(Accumulate, op=descriptor.op, exclusive=descriptor.exclusive, reverse=descriptor.reverse)
    lanes = 2 * lowering.target.lanes if extent.inner != 1 else 1
    add_lines(lowering, layer, LineWork("accumulate", extent, kernel, (), lanes, 3 / lanes))


@LAYERS.register(layers.TopK, dtypes=PLAIN_TYPES, open_sizes=True, takes_empty=True)
def lower_top_k(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.TopK)
    outer, length, inner = extent_along(x, descriptor.axis)
    k = descriptor.k
    kernel = KeepBest(Type.of(x.dtype), Type.of(descriptor.dtype), descriptor.largest, surely_at_least(_FEW, k))
    addresses = [lowering.exact_address(tensor) for tensor in (x, *layer.outputs)]
    turn_cycles = 4 + 256 * k // greatest(length, 1)  # the more that are kept, the more values enter the heap

    def emit(chunk: Chunk, round: Address, start: int, stop: int) -> None:
        chunk.call(kernel, round, start, stop, length, inner, k, turn_cycles, *addresses)

    count = outer * inner * filled(k)
    add_in_rounds(lowering, layer, "top k", emit, count=count, turns=length + k, turn_cycles=turn_cycles)
