"""Walking along sequences. The products with the input are done beforehand, for all time steps at once."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from msgspec import Struct

from armlite_cpu.ir import functions
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces, round_up
from armlite_cpu.ir.types import F32, I32, I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.rounds import Round
from armlite_cpu.sequences.matvec import MatVec
from armlite_cpu.targets.base import Target

_GATE_CYCLES = 40
ACTIVATIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "logistic": lambda x, *_: functions.logistic(x),
    "tanh": lambda x, *_: functions.tanh(x),
    "clamp": lambda x, alpha, beta: x.max(alpha).min(beta),
    "hard_sigmoid": lambda x, alpha, beta: (x * alpha + beta).max(0.0).min(1.0),
}


class Activation(NamedTuple):
    op: str
    alpha: float
    beta: float

    def __call__(self, x: Value, bound: float | None = None) -> Value:
        return ACTIVATIONS[self.op](bounded(x, bound), self.alpha, self.beta)


def bounded(x: Value, bound: float | None) -> Value:
    return x if bound is None else x.max(-bound).min(bound)


class Frame(Struct):
    """Where one sequence is worked on. Each row of `vectors` holds a constant for every unit, `pitch` apart."""

    b: Builder
    matrices: Sequence[Pointer]
    vectors: Pointer
    hidden: Pointer
    cell: Pointer
    spare: Pointer
    staging: Pointer
    sums: Pointer


class Walk(Kernel, frozen=True):
    """Runs some sequences of a batch, and gives 1 for a length that is out of range.

    The arguments are the `Round`, the first and the end sequence, the steps, the rows from step to step and from
    sequence to sequence, the input's products, the output, `work_bytes` of local memory, the vectors, each matrix, the
    start and the final place of each state, and any lengths. Between rounds, the states wait in their final places.
    """

    matrices: tuple[MatVec, ...]
    reverse: bool
    lengths: Type | None

    gates: ClassVar[int]
    states: ClassVar[tuple[Type, ...]] = (F32,)
    """How the states are stored outside the kernel."""
    held: ClassVar[Type] = F32
    """And inside it."""
    summed: ClassVar[Type] = F32

    @abstractmethod
    def step(self, frame: Frame, fed: Pointer) -> None:
        """Update the frame's states, given the input's products for this step."""

    @property
    def units(self) -> int:
        return self.matrices[0].units

    @property
    def lanes(self) -> int:
        return self.matrices[0].dot.lanes

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the hidden state and of the cell."""
        return self.matrices[0].depth, self.units

    @property
    def pitch(self) -> int:
        return round_up(max(self.sizes), self.lanes)

    @property
    def work_bytes(self) -> int:
        return (4 + self.gates) * 4 * self.pitch

    @property
    def step_cycles(self) -> int:
        return (
            int(sum(matrix.cycles for matrix in self.matrices)) + _GATE_CYCLES * self.gates * self.pitch // self.lanes
        )

    def hidden_zero(self, frame: Frame) -> Value:
        """The stored value that the frame holds as 0."""
        return frame.b.constant(self.held, 0)

    def emit(self, b: Builder, target: Target) -> None:
        round = Round(b)
        first, end, steps, step_rows, sequence_rows = (b.integer() for _ in range(5))
        fed, output, work, vectors = map(b.pointer, (self.summed, self.states[0], I32, self.summed))
        matrices = [b.pointer(U8) for _ in self.matrices]
        ports = [(b.pointer(stored), b.pointer(stored)) for stored in self.states]
        lengths = self.lengths and b.pointer(self.lengths)
        hidden, cell, spare, staging = ((work + index * self.pitch).cast(self.held) for index in range(4))
        frame = Frame(b, matrices, vectors, hidden, cell, spare, staging, (work + 4 * self.pitch).cast(self.summed))
        zeros = (self.hidden_zero(frame), b.constant(self.held, 0))
        width = self.sizes[0]
        first_turn, end_turn = round.stretch(steps, self.step_cycles)
        with b.loop(0, 4 * self.pitch, self.lanes) as at:
            (work + at).store(b.constant(I32.times(self.lanes), 0))
        with b.loop(first, end) as sequence:
            length = (lengths + sequence).load().to(I64) if lengths else steps
            with b.when(~length.within(steps + 1)):
                b.finish(1)
            for (start, final), held, size, zero in zip(ports, (hidden, cell), self.sizes, zeros):
                self._move(b, start.where(round.is_first, final) + sequence * size, held, size, -zero)
            with b.loop(first_turn, end_turn.min(length)) as turn:
                row = sequence * sequence_rows + (length - 1 - turn if self.reverse else turn) * step_rows
                self.step(frame, fed + row * (self.gates * self.units))
                self._move(b, hidden, output + row * width, width, zeros[0])
            if lengths:
                with b.loop(first_turn.max(length), end_turn) as time, b.loop(0, width) as at:
                    row = sequence * sequence_rows + time * step_rows
                    (output + (row * width + at)).store(zeros[0].to(output.type))
            for (_, final), held, size, zero in zip(ports, (hidden, cell), self.sizes, zeros):
                self._move(b, held, final + sequence * size, size, zero)

    def _move(self, b: Builder, source: Pointer, output: Pointer, size: int, offset: Value) -> None:
        def piece(at: Index, count: int) -> None:
            value = (source + at).load(self.lanes).to(self.held)
            (output + at).store((value if self.held == F32 else value + offset).to(output.type), count)

        in_pieces(b, size, self.lanes, piece)

    def multiply(self, frame: Frame, index: int, row: Pointer, sums: Pointer) -> None:
        self.matrices[index].emit(frame.b, row, frame.matrices[index], sums, frame.staging)

    def fill(self, frame: Frame, output: Pointer, size: int, compute: Callable[[Value], Value]) -> None:
        """Store `compute(position)` vector by vector, with zeros in the lanes past the size."""
        with frame.b.loop(0, size, self.lanes) as at:
            value = compute(at)
            if size % self.lanes:
                lanes = frame.b.constant(I32.times(self.lanes), range(self.lanes))
                value = (lanes < (size - at).to(I32)).select(value, 0)
            (output + at).store(value.to(output.type))

    def parts(self, frame: Frame, fed: Pointer, gate: int, at: Value) -> tuple[Value, Value]:
        """A gate's products with the input and with the state."""
        back = frame.sums + gate * self.matrices[0].pitch
        return (fed + gate * self.units + at).load(self.lanes), (back + at).load(self.lanes)

    def vector(self, frame: Frame, row: int, at: Value) -> Value:
        return (frame.vectors + row * self.pitch + at).load(self.lanes)


class RnnWalk(Walk, frozen=True):
    activation: Activation
    clip: float | None

    gates = 1

    def step(self, frame: Frame, fed: Pointer) -> None:
        def unit(at: Value) -> Value:
            ahead, back = self.parts(frame, fed, 0, at)
            return self.activation(ahead + back, self.clip)

        self.multiply(frame, 0, frame.hidden, frame.sums)
        self.fill(frame, frame.hidden, self.units, unit)


class GruWalk(Walk, frozen=True):
    """One matrix has the update and reset gates, and another the candidate. The vectors are the recurrent bias."""

    gate_activation: Activation
    activation: Activation
    clip: float | None
    linear_before_reset: bool

    gates = 3

    def step(self, frame: Frame, fed: Pointer) -> None:
        def gate(index: int, at: Value) -> Value:
            ahead, back = self.parts(frame, fed, index, at)
            return self.gate_activation(ahead + (back + self.vector(frame, index, at)), self.clip)

        def unit(at: Value) -> Value:
            ahead, back = self.parts(frame, fed, 2, at)
            back, update = back + self.vector(frame, 2, at), gate(0, at)
            candidate = self.activation(ahead + (gate(1, at) * back if self.linear_before_reset else back), self.clip)
            return (1.0 - update) * candidate + update * (frame.hidden + at).load(self.lanes)

        self.multiply(frame, 0, frame.hidden, frame.sums)
        if not self.linear_before_reset:
            self.fill(frame, frame.spare, self.units, lambda at: gate(1, at) * (frame.hidden + at).load(self.lanes))
        self.multiply(frame, 1, frame.hidden if self.linear_before_reset else frame.spare, frame.sums + 2 * self.pitch)
        self.fill(frame, frame.hidden, self.units, unit)


class Cells(Walk, frozen=True):
    """What an LSTM does in any arithmetic. A second matrix is the projection."""

    coupled: str | None

    gates = 4
    one: ClassVar[float] = 1.0

    @abstractmethod
    def gate(self, frame: Frame, fed: Pointer, index: int, at: Value, cell: Value) -> Value: ...

    @abstractmethod
    def new_cell(self, frame: Frame, kept: Value, admitted: Value) -> Value: ...

    @abstractmethod
    def new_hidden(self, frame: Frame, gate: Value, cell: Value, at: Value) -> Value: ...

    @abstractmethod
    def projected(self, frame: Frame, sums: Value, at: Value) -> Value: ...

    def step(self, frame: Frame, fed: Pointer) -> None:
        def update(at: Value) -> Value:
            cell = (frame.cell + at).load(self.lanes).to(self.summed)
            own = [index for index, name in enumerate(("input", "forget")) if name != self.coupled]
            gates = {index: self.gate(frame, fed, index, at, cell) for index in (*own, 2)}
            admit, keep = (gates[index] if index in own else self.one - gates[1 - index] for index in (0, 1))
            return self.new_cell(frame, keep * cell, admit * gates[2])

        def emit(at: Value) -> Value:
            cell = (frame.cell + at).load(self.lanes).to(self.summed)
            return self.new_hidden(frame, self.gate(frame, fed, 3, at, cell), cell, at)

        projects = len(self.matrices) > 1
        self.multiply(frame, 0, frame.hidden, frame.sums)
        self.fill(frame, frame.cell, self.units, update)
        self.fill(frame, frame.spare if projects else frame.hidden, self.units, emit)
        if projects:
            self.multiply(frame, 1, frame.spare, frame.sums)
            self.fill(
                frame,
                frame.hidden,
                self.sizes[0],
                lambda at: self.projected(frame, (frame.sums + at).load(self.lanes), at),
            )


class LstmWalk(Cells, frozen=True):
    """The vectors are the projection's bias, and then any peepholes."""

    peepholes: bool
    gate_activation: Activation
    activation: Activation
    output_activation: Activation
    clip: float | None
    cell_clip: float | None
    projection_clip: float | None

    states = (F32, F32)

    def gate(self, frame: Frame, fed: Pointer, index: int, at: Value, cell: Value) -> Value:
        ahead, back = self.parts(frame, fed, index, at)
        if index == 2:
            return self.activation(ahead + back, self.clip)
        total = (
            cell.mul_add(self.vector(frame, 1 + min(index, 2), at), ahead + back) if self.peepholes else ahead + back
        )
        return self.gate_activation(total, self.clip)

    def new_cell(self, frame: Frame, kept: Value, admitted: Value) -> Value:
        return bounded(kept + admitted, self.cell_clip)

    def new_hidden(self, frame: Frame, gate: Value, cell: Value, at: Value) -> Value:
        return gate * self.output_activation(cell)

    def projected(self, frame: Frame, sums: Value, at: Value) -> Value:
        return bounded(sums + self.vector(frame, 0, at), self.projection_clip)
