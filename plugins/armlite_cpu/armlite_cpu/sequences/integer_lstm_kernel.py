"""An LSTM in TFLite's fixed-point arithmetic. Core's `IntegerLstm` defines it, and supplies every constant."""

from __future__ import annotations

from typing import NamedTuple

from armlite_cpu.ir.types import I8, I16, I32, I64, U16, U32
from armlite_cpu.ir.values import Pointer, Value, vector
from armlite_cpu.sequences.recurrent_kernels import Cells, Frame

# The first row of each group among the vectors. A multiplier takes three rows: mantissa, left shift, right shift.
FROM_INPUT = 0
FROM_STATE = 12
TO_HIDDEN = 24
TO_PROJECTED = 27
PROJECTION_BIAS = 30
ROWS = 31


class Numbers(NamedTuple):
    """What follows the vectors, as int32. The bounds of hidden values count from their zero point."""

    hidden_zero: int
    cell_low: int
    cell_high: int
    unprojected_low: int
    unprojected_high: int
    unprojected_offset: int
    hidden_low: int
    hidden_high: int
    admit_shift: int


class IntegerLstmWalk(Cells, frozen=True):
    """After the numbers come three int16 tables: logistic, the gate's tanh and the cell's."""

    states = (I8, I16)
    held = I16
    summed = I32
    one = 32767

    def hidden_zero(self, frame: Frame) -> Value:
        return self._number(frame, "hidden_zero").to(I16)

    def gate(self, frame: Frame, fed: Pointer, index: int, at: Value, cell: Value) -> Value:
        ahead, back = self.parts(frame, fed, index, at)
        total = _saturate(self._rescale(frame, ahead, FROM_INPUT + 3 * index, at))
        # Limited first, so that the sum stays within int32.
        total = total + self._rescale(frame, back, FROM_STATE + 3 * index, at).max(-(1 << 17)).min(1 << 17)
        return self._look_up(frame, 1 if index == 2 else 0, _saturate(total))

    def new_cell(self, frame: Frame, kept: Value, admitted: Value) -> Value:
        total = _shift_right(kept, kept.like(15)) + _shift_right(admitted, self._number(frame, "admit_shift"))
        return self._within(frame, total, "cell")

    def new_hidden(self, frame: Frame, gate: Value, cell: Value, at: Value) -> Value:
        squashed = gate * self._look_up(frame, 2, cell)
        steps = self._within(frame, self._rescale(frame, squashed, TO_HIDDEN, at), "unprojected")
        return steps + self._number(frame, "unprojected_offset")

    def projected(self, frame: Frame, sums: Value, at: Value) -> Value:
        total = sums + self.vector(frame, PROJECTION_BIAS, at)
        return self._within(frame, self._rescale(frame, total, TO_PROJECTED, at), "hidden")

    def _number(self, frame: Frame, name: str) -> Value:
        return (frame.vectors + ROWS * self.pitch + Numbers._fields.index(name)).load()

    def _within(self, frame: Frame, x: Value, bounds: str) -> Value:
        return x.max(self._number(frame, f"{bounds}_low")).min(self._number(frame, f"{bounds}_high"))

    def _rescale(self, frame: Frame, x: Value, row: int, at: Value) -> Value:
        mantissa, left, right = (self.vector(frame, row + part, at) for part in range(3))
        return _shift_right((((x << left).to(I64) * mantissa.to(I64) + (1 << 30)) >> 31).to(I32), right)

    def _look_up(self, frame: Frame, table: int, x: Value) -> Value:
        tables = (frame.vectors + ROWS * self.pitch + len(Numbers._fields)).cast(I16)
        indices = x.to(U16)
        return vector([(tables + (table << 16) + indices.lane(lane)).load() for lane in range(self.lanes)]).to(I32)


def _saturate(x: Value) -> Value:
    return x.max(-32768).min(32767)


def _shift_right(x: Value, bits: Value) -> Value:
    """Halves go away from zero."""
    size, count = (x < 0).select(-x, x).to(U32), x.like(bits).to(U32)
    rounded = ((size + ((size.like(1) << count) >> 1)) >> count).to(I32)
    return (x < 0).select(-rounded, rounded)
