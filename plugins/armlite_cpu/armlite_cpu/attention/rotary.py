"""Rotary embedding in one pass."""

from __future__ import annotations

import math

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite.sizes import Dim
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32
from armlite_cpu.ir.values import Pointer
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.addresses import Argument
from armlite_cpu.scheduling.operations import Operation, calling, scaled
from armlite_cpu.targets.base import Target


def _check(layer: Layer) -> str | None:
    return "its heads have an open size" if any(isinstance(t.shape[3], Dim) for t in layer.inputs) else None


@LAYERS.register(layers.Rotary, dtypes=["float32"], check=_check, open_sizes=True)
def lower_rotary(lowering: Lowering, layer: Layer) -> None:
    op, (x, cos, sin) = layer.descriptor, layer.inputs
    assert isinstance(op, layers.Rotary)
    batch, outer, inner, size = x.info.sizes
    addresses = map(lowering.exact_address, (x, *layer.outputs))
    tables = *_table(lowering, cos), *_table(lowering, sin)
    emit = calling(Rotate(size, cos.info.sizes[3], op.interleaved), outer, inner, *addresses, *tables)
    lowering.add(Operation((layer,), "rotary", batch * outer, scaled(x.info.size, 0.3), emit))


def _table(lowering: Lowering, table: Tensor) -> list[Argument]:
    sizes = table.info.sizes
    strides = [0 if sizes[axis] == 1 else math.prod(sizes[axis + 1 :]) for axis in range(3)]
    return [lowering.exact_address(table), *strides]


class Rotate(Kernel, frozen=True):
    """An item is an index on the first two axes. The arguments are:

    - the first and the end item; the sizes of the second and the third axis; the input and the output;
    - for the cosines and then the sines, their address and their strides on the first three axes.
    """

    size: int
    turned: int
    interleaved: bool

    def emit(self, b: Builder, target: Target) -> None:
        start, stop, outer, inner = (b.integer() for _ in range(4))
        source, output = b.pointer(F32), b.pointer(F32)
        tables = [(b.pointer(F32), b.integer(), b.integer(), b.integer()) for _ in range(2)]
        with b.loop(start, stop) as item:
            batch, index = item // outer, item % outer
            with b.loop(0, inner) as row:
                at = (item * inner + row) * self.size
                cos, sin = (
                    table + batch * first + index * second + row * third for table, first, second, third in tables
                )
                self._rotate(b, target.lanes, source + at, output + at, cos, sin)

    def _rotate(self, b: Builder, lanes: int, x: Pointer, y: Pointer, cos: Pointer, sin: Pointer) -> None:
        half = self.turned // 2

        def halves(at: Index, count: int) -> None:
            first, second = (x + at).load(count), (x + at + half).load(count)
            for offset, own, partner in ((0, first, -second), (half, second, first)):
                turned = own * (cos + at + offset).load(count) + partner * (sin + at + offset).load(count)
                (y + at + offset).store(turned)

        def neighbours(at: Index, count: int) -> None:
            own = (x + at).load(count)
            partner = own.shuffle([lane - 1 if lane % 2 else count + lane + 1 for lane in range(count)], -own)
            (y + at).store(own * (cos + at).load(count) + partner * (sin + at).load(count))

        def rest(at: Index, count: int) -> None:
            (y + at + self.turned).store((x + at + self.turned).load(count))

        if self.interleaved:
            in_pieces(b, self.turned, lanes, neighbours)
        else:
            in_pieces(b, half, lanes, halves)
        in_pieces(b, self.size - self.turned, lanes, rest)
