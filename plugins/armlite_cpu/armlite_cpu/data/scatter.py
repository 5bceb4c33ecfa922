"""ScatterElements: writing single values at places that come from data."""

from __future__ import annotations

import math
import operator

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.movement.gather_kernels import checked_position
from armlite_cpu.scheduling.operations import IN_ORDER, Operation, calling
from armlite_cpu.targets.base import Target


def _check(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.ScatterElements)
    dtype = layer.outputs[0].dtype
    if layer.descriptor.op != "set" and (dtype.kind not in "iuf" or dtype == "float16"):
        return f"no kernel combines updates of {dtype}"
    return None if layer.outputs[0].info.size else "it gives nothing"


@LAYERS.register(layers.ScatterElements, check=_check, open_sizes=True, takes_empty=True)
def lower_scatter_elements(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x, indices, _), output = layer.descriptor, layer.inputs, lowering.address(layer.outputs[0])
    assert isinstance(descriptor, layers.ScatterElements)
    source, *others = map(lowering.exact_address, layer.inputs)
    axis, count = descriptor.axis % x.info.rank, indices.info.size
    kernel = ScatterValues(
        descriptor.op, Type.of(x.dtype), Type.of(indices.dtype), axis, x.info.sizes, indices.info.sizes[1:]
    )
    lowering.copy(layer, source, output, x.info.nbytes)
    emit = calling(kernel, *others, output)
    lowering.add(scatter := Operation((layer,), "scatter", count, 10 * count, emit, shares_per_thread=IN_ORDER))
    scatter.error, scatter.error_sizes = (
        "an index is out of range for a size of {}; check the input",
        [x.info.sizes[axis]],
    )


class ScatterValues(Kernel, frozen=True):
    """Its arguments are the first and the end update, the indices, the updates and the output."""

    op: str
    type: Type
    index: Type
    axis: int
    sizes: tuple[int, ...]
    inner: tuple[int, ...]
    """The sizes of the indices, but for the first."""

    def emit(self, b: Builder, target: Target) -> None:
        first, end, indices = b.integer(), b.integer(), b.pointer(self.index)
        updates, output, itemsize = b.pointer(U8), b.pointer(U8), self.type.itemsize
        strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        along, strides[self.axis] = strides[self.axis], 0
        combine = {"add": operator.add, "mul": operator.mul, "max": target.maximum, "min": target.minimum}.get(self.op)
        start = b.variable(first)
        with b.forever() as done:  # a row at a time, which spares most divisions
            coordinates = b.unravel(row := start.value, self.inner)
            stop = end.min(row - coordinates[-1] + self.inner[-1]) if self.inner else end
            origin = sum(map(operator.mul, coordinates, strides))
            with b.loop(row, stop) as item:
                position = checked_position(b, indices + item, [b.index(self.sizes[self.axis])])
                old = output + (origin + (item - row) * strides[-1] + position * along) * itemsize
                new = (updates + item * itemsize).load(itemsize)
                if combine:
                    new = combine(old.cast(self.type).load(), new.bitcast(self.type)).bitcast(U8)
                old.store(new)
            start.value = stop
            b.leave(done, stop.equals(end))
