"""Rounding rows of floats to 8 bits, in the order in which a product with packed weights reads them."""

from __future__ import annotations

import operator
from collections.abc import Callable

from msgspec import Struct

from armlite_cpu.gemm.range_kernels import find_range
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, ceil_div, floor_power
from armlite_cpu.ir.types import F32, I8, I32, I64
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.packed.layout import Layout
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.codes import CELL

_ROUNDER = 1.5 * 2**23


class Rounded(Struct, frozen=True):
    """Rows of int8. Each block is a cell with a float32 scale and a correction, and then the cells of its values.

    The correction makes up for the weights' zero point. It is what to add to the scaled sums if all the weights share
    one, and otherwise what to add for each unit of it.
    """

    bits: int
    depth: int
    block: int
    stretch: int
    interleaved: int
    gain: int
    zero_point: int | None

    @classmethod
    def for_weights(cls, layout: Layout) -> Rounded:
        dot, zero_point = layout.dot, None if layout.zero_type else layout.zero_point
        sizes = layout.bits, layout.depth, layout.block, layout.stretch
        return cls(*sizes, dot.interleaved, dot.gain(layout.bits), zero_point)

    @property
    def row_bytes(self) -> int:
        return ceil_div(self.depth, self.block) * (CELL + self.block)

    @property
    def block_bytes(self) -> int:
        """From one block of a row to its next."""
        return (CELL + self.block) * self.interleaved

    @property
    def starts_sums(self) -> bool:
        """Whether the correction is instead an int32 to start from. That is exact, which matters in a long sum."""
        return bool(self.zero_point) and self.block > self.stretch

    def row(self, start: Pointer, row: Index) -> Pointer:
        if self.interleaved == 1:
            return start + row * self.row_bytes
        turn = row % self.interleaved
        return start + (row - turn) * self.row_bytes + turn * CELL

    def values(self, head: Pointer, at: Index) -> Pointer:
        return head + CELL * self.interleaved + at * self.interleaved


class RoundRows(Kernel, frozen=True):
    """Its arguments are the first and the end row, the source and the output.

    For an asymmetric range there is one more: where each row's float32 goes that all its stored values fall short by.
    """

    rounded: Rounded
    dynamic: str

    def emit(self, b: Builder, target: Target) -> None:
        rounded, first, end = self.rounded, b.integer(), b.integer()
        source, output = b.pointer(F32), b.pointer(I8)
        with b.loop(first, end) as row:
            values, results = source + row * rounded.depth, rounded.row(output, row)
            if self.dynamic == "block":
                with b.loop(0, ceil_div(rounded.depth, rounded.block)) as block:
                    self._block(b, values, results, block, *self._own_range(b, values, block))
            else:
                self._row(b, target, values, results, row)

    def _row(self, b: Builder, target: Target, values: Pointer, results: Pointer, row: Value) -> None:
        depth, symmetric = self.rounded.depth, self.dynamic == "symmetric"
        width = min(4 * target.lanes, floor_power(depth))
        scale, zero_point, to_steps = find_range(b, values, b.index(depth), width, symmetric)
        if not symmetric:
            (b.pointer(F32) + row).store((128.0 - zero_point) * scale)
        with b.loop(0, ceil_div(depth, self.rounded.block)) as block:
            self._block(b, values, results, block, scale, lambda x: to_steps(x) + (zero_point - 128.0))

    def _own_range(self, b: Builder, values: Pointer, block: Value) -> tuple[Value, Callable[[Value], Value]]:
        """Sizes are compared by their bits, among which NaN is the greatest."""
        rounded = self.rounded
        largest = b.variable(b.constant(I32.times(rounded.stretch), 0))
        with b.loop(0, rounded.block, rounded.stretch) as at:
            sizes = self._read(values, block * rounded.block + at, lambda x: x.bitcast(I32) & 0x7FFFFFFF)
            largest.value = largest.value.max(sizes)
        size = largest.value.fold(Value.max).bitcast(F32)
        scale = size / 127.0
        divisor = scale.equals(0.0).select(1.0, scale)
        return scale + size * 0.0, lambda x: (x / divisor).max(-127.0).min(127.0)

    def _read(self, values: Pointer, at: Value, convert: Callable[[Value], Value]) -> Value:
        """A stretch, converted, with zeros for what lies past the end of the row."""
        depth, count = self.rounded.depth, self.rounded.stretch
        if depth % self.rounded.block == 0:
            return convert((values + at).load(count))
        exists = at.code.constant(I32.times(count), range(count)) < (depth - at).to(I32)
        return exists.select(convert((values + at.min(depth)).load(count)), 0)

    def _block(
        self, b: Builder, values: Pointer, row: Pointer, block: Value, scale: Value, to_steps: Callable[[Value], Value]
    ) -> None:
        rounded, each = self.rounded, 8 // self.rounded.bits
        head, totals = row + block * rounded.block_bytes, b.variable(b.constant(I32.times(rounded.stretch), 0))
        units = range(0, rounded.stretch, CELL * each)
        order = [unit + byte * each + field for unit in units for field in range(each) for byte in range(CELL)]
        with b.loop(0, rounded.block, rounded.stretch) as at:
            steps = self._read(values, block * rounded.block + at, lambda x: _whole(to_steps(x)))
            totals.value += steps
            cells, place = steps.to(I8).shuffle(order), rounded.values(head, at)
            if rounded.interleaved == 1:
                place.store(cells)
            else:
                for cell in range(rounded.stretch // CELL):
                    (place.cast(I64) + cell * rounded.interleaved).store(cells.bitcast(I64).lane(cell))
        total = totals.value.fold(operator.add) * (-1 if rounded.zero_point is None else -rounded.zero_point)
        head.cast(F32).store(scale * (1 / rounded.gain))
        (head.cast(I32) + 1).store(total * rounded.gain if rounded.starts_sums else total.to(F32) * scale)


def _whole(x: Value) -> Value:
    """A small float, rounded half to even, as an integer. Unlike a conversion, this is defined for NaN."""
    return (x + _ROUNDER).bitcast(I32) - x.like(_ROUNDER).bitcast(I32)
