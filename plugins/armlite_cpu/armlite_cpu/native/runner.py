"""The native loops that walk a program's table, and that worker threads wait in.

Threads share a step through one claim word each, which holds a range of its chunks. A thread takes from its own range
first, so that it tends to keep the same rows from step to step, and then from the others'. Nobody ever waits for a
thread that holds no chunk, so a worker that is asleep, or on a slow core, holds nothing up.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.types import FLAG, I64
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.targets.base import Target

LINE = 16
"""Words that different threads write are kept this many apart, out of each other's cache lines."""
MAX_THREADS = 256
FINISHED, PAUSED, FAILED = range(3)
_IDLE_SPINS = 20_000
_SPINS_BETWEEN_YIELDS = 1024
_RANGE_BITS = 24


class Header(IntEnum):
    """The words that start a bound program. Its steps follow."""

    POSITION = 0
    STEPS = 1
    BUDGET = 2  # the entry pauses once it has run this many estimated cycles
    THREADS = 3
    POOL = 4
    SIZE = 5


class StepField(IntEnum):
    CHUNKS = 0  # the address of each chunk's first call; a call is its function, its length and its record
    COUNT = 1
    CYCLES = 2
    JUMP = 3  # -1 if a status is an error
    LOCAL = 4
    LOCAL_STRIDE = 5
    SIZE = 6


class Shared(IntEnum):
    """The words of the thread pool."""

    OWNED = 0
    YIELD = 1  # the address of sched_yield, or 0
    CHUNKS = LINE
    LOCAL = LINE + 1
    LOCAL_STRIDE = LINE + 2
    DONE = 2 * LINE
    STATUS = 2 * LINE + 1
    CLAIMS = 3 * LINE


@dataclass(frozen=True)
class Entry(Kernel):
    """Runs a bound program from its position, until it ends, fails or has used its budget."""

    def emit(self, b: Builder, target: Target) -> None:
        def header(field: Header) -> Value:
            return (b.record + field).load()

        pool = Pointer.at(header(Header.POOL), I64)
        threads = b.variable(1)
        with b.when(header(Header.THREADS) > 1):  # while another run has the pool, this one works alone
            threads.value = _swap_if(pool + Shared.OWNED, b.index(0), b.index(1)).select(header(Header.THREADS), 1)
        position = b.variable(header(Header.POSITION))
        spent = b.variable(0)
        outcome = b.variable(FINISHED)
        with b.forever() as stop:
            outcome.value = b.index(FINISHED)
            b.leave(stop, position.value >= header(Header.STEPS))
            outcome.value = b.index(PAUSED)
            b.leave(stop, spent.value > header(Header.BUDGET))
            step = b.record + Header.SIZE + position.value * StepField.SIZE
            status = self._run_step(b, target, step, pool, threads.value)
            jump = (step + StepField.JUMP).load()
            outcome.value = b.index(FAILED)
            b.leave(stop, status.differs(0) & (jump < 0))
            position.value = status.differs(0).select(jump, position.value + 1)
            spent.value += (step + StepField.CYCLES).load()
        (b.record + Header.POSITION).store(outcome.value.equals(FINISHED).select(0, position.value))
        with b.when(threads.value > 1):
            _publish(pool + Shared.OWNED, b.index(0))
        b.finish(outcome.value)

    def _run_step(self, b: Builder, target: Target, step: Pointer, pool: Pointer, threads: Value) -> Value:
        chunks = (step + StepField.CHUNKS).load()
        count = (step + StepField.COUNT).load()
        local = step + StepField.LOCAL
        sharers, status = threads.min(count), b.variable(0)
        with b.when(sharers <= 1), b.loop(0, count) as index:
            status.value |= _run_chunk(b, (Pointer.at(chunks, I64) + index).load(), local.load())
        with b.when(sharers > 1):
            (pool + Shared.CHUNKS).store(chunks)
            (pool + Shared.LOCAL).store(local.load(2))
            (pool + Shared.DONE).store(b.constant(I64.times(2), 0))
            with b.loop(0, sharers) as thread:
                start, stop = count * thread // sharers, count * (thread + 1) // sharers
                _publish(_claim(pool, thread), (((sharers << _RANGE_BITS) | stop) << _RANGE_BITS) | start)
            _work(b, pool, b.index(0), sharers)
            spins = b.variable(0)
            with b.forever() as done:
                b.leave(done, _observe(pool + Shared.DONE).equals(count))
                spins.value += 1
                _spin(b, target, pool, spins.value)
            status.value = _observe(pool + Shared.STATUS)
        return status.value


@dataclass(frozen=True)
class Worker(Kernel):
    """Takes chunks as they appear, and returns once there has been no run for a while.

    It is called with the pool in place of a record, and the thread's number in place of local memory.
    """

    def emit(self, b: Builder, target: Target) -> None:
        pool, me, idle = b.record, b.local, b.variable(0)
        with b.forever() as tired:
            word = _observe(_claim(pool, me))
            start, stop, sharers = _unpack(word)
            with b.when(start < stop):
                _work(b, pool, me, sharers)
                idle.value = b.index(0)
            idle.value += 1
            with b.when(idle.value > _IDLE_SPINS):
                needed = _observe(pool + Shared.OWNED).differs(0) & (idle.value < 16 * _IDLE_SPINS)
                b.leave(tired, ~needed)
            _spin(b, target, pool, idle.value)


def _work(b: Builder, pool: Pointer, me: Value, sharers: Value) -> None:
    """Run chunks until no range has any left."""
    with b.loop(me, me + sharers) as turn, b.forever() as empty:
        owner = (turn < sharers).select(turn, turn - sharers)
        word = _observe(_claim(pool, owner))
        start, stop, allowed = _unpack(word)
        # The word may be a later step's by now, which is why it says who may take part.
        b.leave(empty, (start >= stop) | (me >= allowed))
        own = owner.equals(me)  # others take from the far end
        with b.when(_swap_if(_claim(pool, owner), word, word + own.select(1, -(1 << _RANGE_BITS)))):
            chunk = (Pointer.at((pool + Shared.CHUNKS).load(), I64) + own.select(start, stop - 1)).load()
            status = _run_chunk(b, chunk, (pool + Shared.LOCAL).load() + me * (pool + Shared.LOCAL_STRIDE).load())
            with b.when(status.differs(0)):
                _publish(pool + Shared.STATUS, status)
            b.assign(f"atomicrmw add {pool + Shared.DONE}, i64 1 release")


def _run_chunk(b: Builder, first: Value, local: Value) -> Value:
    """Make each call up to a function of 0, or up to the first status."""
    cursor, status = b.variable(first), b.variable(0)
    with b.forever() as end:
        call = Pointer.at(cursor.value, I64)
        function = call.load()
        b.leave(end, function.equals(0))
        status.value = _call(function, I64, call + 2, local)
        b.leave(end, status.value.differs(0))
        cursor.value += (call + 1).load() * 8
    return status.value


def _spin(b: Builder, target: Target, pool: Pointer, spins: Value) -> None:
    target.pause(b)
    with b.when((spins & (_SPINS_BETWEEN_YIELDS - 1)).equals(_SPINS_BETWEEN_YIELDS - 1)):
        give_way = (pool + Shared.YIELD).load()  # the thread being waited for may need this very core
        with b.when(give_way.differs(0)):
            _call(give_way, "i32")


def _call(function: Value, result: object, *arguments: Value | Pointer) -> Value:
    callee = function.code.assign(f"inttoptr {function} to ptr")
    return function.code.emit(I64, f"call {result} {callee}({', '.join(map(str, arguments))})")


def _claim(pool: Pointer, thread: Index) -> Pointer:
    return pool + Shared.CLAIMS + thread * LINE


def _unpack(word: Value) -> tuple[Value, Value, Value]:
    mask = (1 << _RANGE_BITS) - 1
    return word & mask, (word >> _RANGE_BITS) & mask, word >> (2 * _RANGE_BITS)


def _observe(word: Pointer) -> Value:
    return word.code.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _publish(word: Pointer, value: Value) -> None:
    word.code.lines.append(f"store atomic {value}, {word} release, align 8")


def _swap_if(word: Pointer, expected: Value, new: Value) -> Value:
    result = word.code.assign(f"cmpxchg {word}, {expected}, {new} acq_rel acquire")
    return word.code.emit(FLAG, f"extractvalue {{i64, i1}} {result}, 1")
