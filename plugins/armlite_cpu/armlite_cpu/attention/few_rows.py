"""A few rows times the transpose of a matrix that is read as it lies.

That is attention spelled out on a cache whose values are stored transposed. To pack the matrix would take several times
as long as the product.
"""

from __future__ import annotations

import math

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel, ceil_div
from armlite_cpu.ir.shuffles import sum_each
from armlite_cpu.ir.types import F32
from armlite_cpu.ir.values import Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.operations import Operation, calling
from armlite_cpu.targets.base import Target

_COLUMNS = 4
_MOST_ROWS = 16
_LEAST_VALUES = 4096
_AHEAD = 512  # floats


def add_few_rows(lowering: Lowering, layer: Layer) -> bool:
    """Lower a MatMul, if it is of this kind."""
    (a, b), lanes = layer.input_infos, lowering.target.lanes
    if layer.descriptor != layers.MatMul(transpose_b=True) or layer.is_open or layer in lowering.precision.layers:
        return False
    (*batch, rows, depth), columns = a.sizes, b.sizes[-2]
    if a.dtype != "float32" or a.shape[:-2] != b.shape[:-2] or depth % lanes or columns % _COLUMNS:
        return False
    if rows > _MOST_ROWS or depth * columns < _LEAST_VALUES:
        return False
    addresses = map(lowering.exact_address, (*layer.inputs, *layer.outputs))
    emit, count = calling(FewRows(rows, depth, columns), *addresses), math.prod(batch) * columns // _COLUMNS
    lowering.add(Operation((layer,), "few rows", count, b.size // 2 + layer.macs // lanes, emit, grain=4))
    return True


class FewRows(Kernel, frozen=True):
    """An item is four columns of one product. The arguments are the first and the end item, a, b and the output."""

    rows: int
    depth: int
    columns: int

    def emit(self, b: Builder, target: Target) -> None:
        start, stop, lanes, depth = b.integer(), b.integer(), target.lanes, self.depth
        left, right, output = (b.pointer(F32) for _ in range(3))
        height = ceil_div(self.rows, ceil_div(self.rows, (target.registers - 1) // (_COLUMNS + 1)))
        with b.loop(start * _COLUMNS, stop * _COLUMNS, _COLUMNS) as index:
            top, own = index // self.columns * self.rows, right + index * depth
            for first in range(0, self.rows, height):
                rows = [top + row for row in range(first, min(first + height, self.rows))]
                sums = [[b.variable(b.constant(F32.times(lanes), 0)) for _ in rows] for _ in range(_COLUMNS)]
                with b.loop(0, depth, lanes) as at:
                    factors = [(left + row * depth + at).load(lanes) for row in rows]
                    for column, totals in enumerate(sums):
                        (own + (max(_COLUMNS * depth, _AHEAD) + column * lanes) + at * _COLUMNS).prefetch()
                        values = (own + column * depth + at).load(lanes)
                        for total, factor in zip(totals, factors):
                            total.value = values.mul_add(factor, total.value)
                for row, along in zip(rows, zip(*sums)):
                    place = output + row * self.columns + index % self.columns
                    place.store(_folded(sum_each([total.value for total in along])))


def _folded(sums: Value) -> Value:
    while (half := sums.type.lanes // 2) >= _COLUMNS:
        sums = sums.part(0, half) + sums.part(half, half)
    return sums
