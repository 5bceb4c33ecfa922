"""Unique: the slices are sorted by merging, grouped with their equals, and then numbered."""

from __future__ import annotations

import math

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.control.steering import Flow
from armlite_cpu.data.unique_kernels import Double, Group, Merge, Number, Slices, State
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.operations import IN_ORDER, Operation, calling


def _check(layer: Layer) -> str | None:
    return "no Unique kernel for complex numbers" if layer.inputs[0].dtype.kind == "c" else None


@LAYERS.register(layers.Unique, check=_check, open_sizes=True, takes_empty=True)
def lower_unique(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), flow = layer.descriptor, layer.inputs, Flow(lowering, layer)
    assert isinstance(descriptor, layers.Unique)
    sizes, axis = x.info.sizes, descriptor.axis % x.info.rank
    slices = Slices(Type.of(x.dtype), math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :]), x.info.rank == 1)
    count, source, state = sizes[axis], lowering.address(x), lowering.temporary(8 * len(State))
    orders, leaders = lowering.temporary(16 * count), lowering.temporary(8 * count)

    def over_slices(kernel: Kernel, *addresses: Address, shares: int = IN_ORDER) -> Operation:
        emit = calling(kernel, count, source, state, orders, *addresses)
        operation = Operation((layer,), "unique", count, 40 * count + 2 * x.info.size, emit, shares_per_thread=shares)
        lowering.add(operation)
        return operation

    flow.write(state, *(int(word == State.WIDTH) for word in State))
    merge = over_slices(Merge(slices), shares=4)
    flow.step(Double(), count, state).jump = merge
    over_slices(Group(slices), leaders)
    for symbol in layer.finds:
        lowering.find(layer, [symbol], state + 8 * State.GROUPS)
    numbering = Number(slices, Type.of(descriptor.dtype), descriptor.sort)
    over_slices(numbering, leaders, *map(lowering.address, layer.outputs))
