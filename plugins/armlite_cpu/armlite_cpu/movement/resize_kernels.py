"""Interpolating pictures, one axis after the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from armlite.layers import WEIGHT_BITS
from armlite.sizes import Dim
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32, I32, I64, U32, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.rows.line_kernel import quantized
from armlite_cpu.targets.base import Target


class Interpolate(Kernel, frozen=True):
    """Resizes each source row that it needs into local memory, once, and blends those rows into rows of output.

    Its arguments are the first and the end output row, counted over all pictures, the height of a source picture and
    of an output one, the pixels of an output row, the elements of a source row, the source, the output, local memory
    for `row_taps` rows and the pitch of those. Then come the tables for rows and for columns: each is int64 source
    indices and then weights, `[outputs, taps]`. An output's indices are consecutive, apart from repeats. 8-bit pictures
    take two integer weights on each axis.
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
        first, end, source_height, height, pixels, source_pitch = (b.integer() for _ in range(6))
        source = b.pointer(self.type)
        output = b.pointer(self.type)
        local = b.pointer(self.sums)
        pitch = b.integer()
        rows, row_weights, columns, column_weights = map(b.pointer, (I64, self.sums) * 2)
        taps = self.row_taps
        length = pixels * self.channels
        held = b.array(I64, self.row_taps)
        held.store(b.constant(I64.times(taps), -1))
        with b.loop(first // height, (end + height - 1) // height) as picture:
            top, source_top = picture * height, picture * source_height
            following, bottom = b.variable((first - top).max(0)), (end - top).min(height)
            with b.forever() as done:
                row = following.value
                b.leave(done, row >= bottom)
                with b.loop(0, taps) as tap:
                    wanted = source_top + (rows + row * taps + tap).load()
                    slot = wanted % taps
                    with b.when((held + slot).load().differs(wanted)):
                        (held + slot).store(wanted)
                        line, tables = source + wanted * source_pitch, (columns, column_weights)
                        self._resize_row(b, target, line, local + slot * pitch, pixels, tables)
                resized = [local + (source_top + (rows + row * taps + n).load()) % taps * pitch for n in range(taps)]
                following.value = stop = self._end_of_alike(b, rows, row, bottom)
                with b.loop(0, length, self.width) as start:
                    at = start.min(length - self.width)
                    blend = self._blender([(line + at).load(self.width) for line in resized])
                    with b.loop(row, stop) as each:
                        (output + at + (top + each) * length).store(blend(row_weights + each * taps))

    def _end_of_alike(self, b: Builder, rows: Pointer, row: Value, bottom: Value) -> Value:
        """The end of the output rows that have the same sources as this one, and are blended together."""
        taps, stop = self.row_taps, b.variable(row)
        with b.forever() as done:
            stop.value += 1
            b.leave(done, stop.value >= bottom)
            for tap in range(taps):
                b.leave(done, (rows + row * taps + tap).load().differs((rows + stop.value * taps + tap).load()))
        return stop.value

    def _resize_row(
        self, b: Builder, target: Target, source: Pointer, output: Pointer, pixels: Value, tables: Sequence[Pointer]
    ) -> None:
        """Each pixel's last vector spills into the next pixel, which then overwrites it."""
        taps = self.column_taps
        is_open = isinstance(self.channels, Dim)
        lanes = target.lanes if is_open else min(target.lanes, 1 << (self.channels - 1).bit_length())
        with b.loop(0, pixels) as pixel:
            columns, weights = ([(table + pixel * taps + tap).load() for tap in range(taps)] for table in tables)
            neighbours = [source + column * self.channels for column in columns]
            result = output + pixel * self.channels
            weights = [weight.splat(lanes) for weight in weights]

            def piece(start: Index, length: int) -> None:
                for at in range(0, length, lanes):
                    values = [(neighbour + start + at).load(lanes).to(self.sums) for neighbour in neighbours]
                    (result + start + at).store(self._weighted(values, weights))

            if is_open:
                with b.loop(0, self.channels, lanes) as start:
                    piece(start, lanes)
            else:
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
            if self.type.kind == "f":
                return total.to(self.type)
            return quantized(total, total.code.constant(F32, 0), self.type)

        return blend

    def _weighted(self, values: Sequence[Value], weights: Sequence[Value]) -> Value:
        if self.sums == I32:  # the weights add up to a power of two, which saves a multiplication
            return (values[0] << WEIGHT_BITS) + (values[1] - values[0]) * weights[1]
        total = values[0] * weights[0]
        for value, weight in zip(values[1:], weights[1:]):
            total = value.mul_add(weight, total)
        return total


class WeighRuns(Kernel, frozen=True):
    """Resizes one axis of floats, with any number of taps. Each place on the axis is a run of `run` values.

    Its arguments are the first and the end run of output, the sizes of the source and of the output on the axis, the
    number of taps, the source, the output, and the indices and the weights as for `Interpolate`.
    """

    type: Type
    run: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, size, count, taps = (b.integer() for _ in range(5))
        source, output, indices, weights = map(b.pointer, (self.type, self.type, I64, F32))
        with b.loop(first // count, (end + count - 1) // count) as line:
            own, top = source + line * size * self.run, line * count
            with b.loop((first - top).max(0), (end - top).min(count)) as place:

                def piece(start: Index, length: int) -> None:
                    total = b.variable(b.constant(F32.times(length), 0))
                    with b.loop(place * taps, (place + 1) * taps) as tap:
                        values = (own + (indices + tap).load() * self.run + start).load(length).to(F32)
                        total.value = values.mul_add((weights + tap).load(), total.value)
                    (output + (top + place) * self.run + start).store(total.value.to(self.type))

                in_pieces(b, self.run, 4 * target.lanes, piece)
