"""Interpolating pictures, one axis after the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from armlite.layers.resize import WEIGHT_BITS
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.types import F32, I32, I64, U32, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel, in_pieces
from armlite_cpu.kernels.lines import quantized
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class Interpolate(Kernel):
    """Resizes each source row that it needs into local memory, once, and blends those rows into rows of output.

    Its arguments are the first and the end output row, the pixels of an output row, the elements of a source row, the
    source, the output, local memory for `row_taps` rows and the pitch of those. Then come the tables for rows and for
    columns: each is int32 source indices and then weights, `[outputs, taps]`. An output's indices are consecutive,
    apart from repeats. 8-bit pictures take two integer weights on each axis. The last argument gives, for each output
    row, the end of the rows that have the same sources, and are blended together.
    """

    type: Type
    channels: int
    row_taps: int
    column_taps: int
    width: int
    """How many values to blend at once. An output row has at least so many."""

    @property
    def sums(self) -> Type:
        return I32 if self.type.bits == 8 else F32

    def emit(self, b: Builder, target: Target) -> None:
        first, end, pixels, source_pitch = (b.integer() for _ in range(4))
        source = b.pointer(self.type)
        output = b.pointer(self.type)
        local = b.pointer(self.sums)
        pitch = b.integer()
        rows, row_weights, columns, column_weights = map(b.pointer, (I32, self.sums) * 2)
        ends = b.pointer(I32)
        taps = self.row_taps
        length = pixels * self.channels
        held = b.array(I64, self.row_taps)
        held.store(b.constant(I64.times(taps), -1))
        following = b.variable(first)
        with b.forever() as done:
            row = following.value
            b.leave(done, row >= end)
            with b.loop(0, taps) as tap:
                wanted = (rows + row * taps + tap).load().to(I64)
                slot = wanted % taps
                with b.when((held + slot).load().differs(wanted)):
                    (held + slot).store(wanted)
                    tables = columns, column_weights
                    self._resize_row(b, target, source + wanted * source_pitch, local + slot * pitch, pixels, tables)
            resized = [local + (rows + row * taps + tap).load().to(I64) % taps * pitch for tap in range(taps)]
            following.value = stop = (ends + row).load().to(I64).min(end)
            with b.loop(0, length, self.width) as start:
                at = start.min(length - self.width)
                blend = self._blender([(line + at).load(self.width) for line in resized])
                with b.loop(row, stop) as each:
                    (output + at + each * length).store(blend(row_weights + each * taps))

    def _resize_row(
        self, b: Builder, target: Target, source: Pointer, output: Pointer, pixels: Value, tables: Sequence[Pointer]
    ) -> None:
        """Each pixel's last vector spills into the next pixel, which then overwrites it."""
        taps = self.column_taps
        lanes = min(target.lanes, 1 << (self.channels - 1).bit_length())
        with b.loop(0, pixels) as pixel:
            columns, weights = ([(table + pixel * taps + tap).load() for tap in range(taps)] for table in tables)
            neighbours = [source + column.to(I64) * self.channels for column in columns]
            result = output + pixel * self.channels
            weights = [weight.splat(lanes) for weight in weights]

            def piece(start: Index, length: int) -> None:
                for at in range(0, length, lanes):
                    values = [(neighbour + start + at).load(lanes).to(self.sums) for neighbour in neighbours]
                    (result + start + at).store(self._weighted(values, weights))

            in_pieces(b, self.channels, 4 * lanes, piece)

    def _blender(self, values: Sequence[Value]) -> Callable[[Pointer], Value]:
        """The function from an output row's weights to what it stores."""
        if self.sums == I32:
            # With this many more bits in the weights, the result is the top byte whatever its sign.
            spare = 24 - 2 * WEIGHT_BITS
            base = (values[0] << (WEIGHT_BITS + spare)) + (1 << 23)
            slope = (values[1] - values[0]) << spare
            return lambda weights: ((slope * (weights + 1).load() + base).to(U32) >> 24).to(self.type)

        def blend(weights: Pointer) -> Value:
            total = self._weighted(values, [(weights + tap).load() for tap in range(len(values))])
            return total if self.type == F32 else quantized(total, total.code.constant(F32, 0), self.type)

        return blend

    def _weighted(self, values: Sequence[Value], weights: Sequence[Value]) -> Value:
        if self.sums == I32:  # the weights add up to a power of two, which saves a multiplication
            return (values[0] << WEIGHT_BITS) + (values[1] - values[0]) * weights[1]
        total = values[0] * weights[0]
        for value, weight in zip(values[1:], weights[1:]):
            total = value.mul_add(weight, total)
        return total
