"""The native loops that walk a program's steps and cut them into shares, and that worker threads wait in.

Threads share a step through one claim word each, which holds a range of its shares. A thread takes from its own range
first, so that it tends to keep the same rows from step to step, and then from the others'. Nobody ever waits for a
thread that holds no share, so a worker that is asleep, or on a slow core, holds nothing up.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from armlite.native import LINE, MAX_THREADS, SLICE_CYCLES, Header, Outcome, Shared
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import FLAG, I64
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.native.bytecode import MISFIT, SHORT, Field, call
from armlite_cpu.scheduling.shares import SHARE_CYCLES, THREAD_CYCLES
from armlite_cpu.targets.base import Target

FINISHED, PAUSED, FAILED = int(Outcome.FINISHED), int(Outcome.PAUSED), int(Outcome.FAILED)
_IDLE_SPINS = 20_000
_SPINS_BETWEEN_YIELDS = 1024
_RANGE_BITS = 24
_STEP_CYCLES = 20


class Own(IntEnum):
    """The words that follow the header, and that no loader looks at. The first step's block is next."""

    POOL = Header.ENTROPY + 2
    INTERPRETER = POOL + 1
    SHARE = POOL + 2
    COPIES = POOL + 3  # the address of the first thread's room for a block
    COPY_STRIDE = POOL + 4
    END = POOL + 5


_BLOCK, _FIRST_SHARE, _ALL_SHARES = (Shared.SHARE + n for n in (1, 2, 3))


class Entry(Kernel, frozen=True):
    """Runs a program from its position, until it ends, fails or has used its budget."""

    def emit(self, b: Builder, target: Target) -> None:
        header = _fields(b.record)
        pool = Pointer.at(header(Own.POOL), I64)
        threads = b.variable(1)
        with b.when(header(Header.THREADS) > 1):  # while another run has the pool, this one works alone
            threads.value = _swap_if(pool + Shared.OWNED, b.index(0), b.index(1)).select(header(Header.THREADS), 1)
        position, spent, outcome = b.variable(header(Header.POSITION)), b.variable(0), b.variable(FINISHED)
        with b.forever() as stop:
            outcome.value = b.index(FINISHED)
            b.leave(stop, position.value.equals(0))
            outcome.value = b.index(PAUSED)
            b.leave(stop, spent.value > header(Header.BUDGET))
            block = b.record + position.value
            status, cycles = self._run_step(b, target, block, pool, threads.value)
            jump, is_own = _fields(block)(Field.JUMP), status.equals(MISFIT) | status.equals(SHORT)
            outcome.value = is_own.select(status, FAILED)
            b.leave(stop, is_own | (status.differs(0) & (jump < 0)))
            following = header(Header.SLICE).equals(0).select(_fields(block)(Field.NEXT), position.value)
            position.value = status.differs(0).select(jump, following)
            spent.value += cycles + _STEP_CYCLES
        (b.record + Header.POSITION).store(outcome.value.equals(FINISHED).select(Own.END, position.value))
        with b.when(threads.value > 1):
            _publish(pool + Shared.OWNED, b.index(0))
        b.finish(outcome.value)

    def _run_step(
        self, b: Builder, target: Target, block: Pointer, pool: Pointer, threads: Value
    ) -> tuple[Value, Value]:
        """Run the step, or the next slice of a long one. Gives its status and its cycles."""
        field, done = _fields(block), b.record + Header.SLICE
        status, cycles = b.variable(0), b.variable(0)
        with b.when(field(Field.SETUP).differs(0) & done.load().equals(0)):
            status.value = _interpret(block, field(Field.SETUP))
        count, grain = field(Field.COUNT), field(Field.GRAIN)
        with b.when(status.value.equals(0) & (count > 0)):
            cycles.value = whole = field(Field.CYCLES)
            # Another run may take or leave the pool between slices, so their number goes by the program's threads.
            most = _fields(b.record)(Header.THREADS)
            is_one = (whole < (most > 1).select(2 * THREAD_CYCLES, SLICE_CYCLES)) | (count < 2 * grain)
            with b.when(is_one):
                status.value = _run_items(block, field(Field.FIRST_LOCAL), b.index(0), count)
            with b.when(~is_one):
                grains = count // grain
                sharers = (field(Field.SHARES) > 0).select(most.min(grains).min(whole // THREAD_CYCLES).max(1), 1)
                # Several shares for each thread let a quick one take over from a slow one.
                each = field(Field.SHARES).min(whole // (sharers * SHARE_CYCLES)).min(grains // sharers).max(1)
                shares = (sharers > 1).select(sharers * each, 1)
                slices = (whole // (sharers * SLICE_CYCLES) + 1).min(grains // shares)
                first = done.load() * shares
                status.value = _share_out(b, target, block, pool, sharers.min(threads), first, shares, slices * shares)
                cycles.value = whole // (slices * sharers)
                done.store((status.value.equals(0) & (done.load() + 1 < slices)).select(done.load() + 1, 0))
        return status.value, cycles.value


def _share_out(
    b: Builder, target: Target, block: Pointer, pool: Pointer, sharers: Value, first: Value, count: Value, total: Value
) -> Value:
    """Run `count` of a step's `total` shares, from `first` on."""
    status = b.variable(0)
    with b.when(sharers <= 1):
        start, stop = _boundary(block, first, total), _boundary(block, first + count, total)
        status.value = _run_items(block, _fields(block)(Field.FIRST_LOCAL), start, stop - start)
    with b.when(sharers > 1):
        for word, value in ((_BLOCK, block.address), (_FIRST_SHARE, first), (_ALL_SHARES, total)):
            (pool + word).store(value)
        (pool + Shared.SHARE).store(_fields(b.record)(Own.SHARE))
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


class Worker(Kernel, frozen=True):
    """Takes shares as they appear, and returns once there has been no run for a while.

    It is called with the pool in place of a record, and with the thread's number.
    """

    def emit(self, b: Builder, target: Target) -> None:
        pool, me, idle = b.record, b.extra, b.variable(0)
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
    """Run shares until no range has any left."""
    with b.loop(me, me + sharers) as turn, b.forever() as empty:
        owner = (turn < sharers).select(turn, turn - sharers)
        word = _observe(_claim(pool, owner))
        start, stop, allowed = _unpack(word)
        # The word may be a later step's by now, which is why it says who may take part.
        b.leave(empty, (start >= stop) | (me >= allowed))
        own = owner.equals(me)  # others take from the far end
        with b.when(_swap_if(_claim(pool, owner), word, word + own.select(1, -(1 << _RANGE_BITS)))):
            status = call((pool + Shared.SHARE).load(), I64, pool, own.select(start, stop - 1) * MAX_THREADS + me)
            with b.when(status.differs(0)):
                _publish(pool + Shared.STATUS, status)
            b.assign(f"atomicrmw add {pool + Shared.DONE}, i64 1 release")


class Share(Kernel, frozen=True):
    """Runs a share that a thread has claimed, on a copy of the block. So workers need to know nothing of blocks.

    It is called with the pool in place of a record, and with the numbers of the share and of the thread in one.
    """

    def emit(self, b: Builder, target: Target) -> None:
        pool, me = b.record, b.extra & (MAX_THREADS - 1)
        share = (pool + _FIRST_SHARE).load() + b.extra // MAX_THREADS
        block, total = Pointer.at((pool + _BLOCK).load(), I64), (pool + _ALL_SHARES).load()
        field = _fields(block)
        header = _fields(Pointer.at(field(Field.WORDS), I64))
        own = Pointer.at(header(Own.COPIES) + me * header(Own.COPY_STRIDE), I64)
        with b.loop(0, field(Field.BLOCK_WORDS), 8) as at:
            (own + at).store((block + at).load(8))
        start, stop = _boundary(block, share, total), _boundary(block, share + 1, total)
        b.finish(_run_items(own, field(Field.FIRST_LOCAL) + me * field(Field.LOCAL_STRIDE), start, stop - start))


def _boundary(block: Pointer, share: Value, total: Value) -> Value:
    """The first item of a share. The last share also has what is left over from whole grains."""
    count, grain = (_fields(block)(name) for name in (Field.COUNT, Field.GRAIN))
    return share.equals(total).select(count, (count // grain * share + total - 1) // total * grain)


def _run_items(block: Pointer, local: Value, start: Value, length: Value) -> Value:
    for name, value in ((Field.START, start), (Field.LENGTH, length), (Field.LOCAL, local)):
        (block + name).store(value)
    return _interpret(block, _fields(block)(Field.ROUTINE))


def _interpret(block: Pointer, instructions: Value) -> Value:
    return call(_fields(Pointer.at(_fields(block)(Field.WORDS), I64))(Own.INTERPRETER), I64, block, instructions)


def _fields(words: Pointer) -> Callable[[int], Value]:
    return lambda place: (words + place).load()


def _spin(b: Builder, target: Target, pool: Pointer, spins: Value) -> None:
    target.pause(b)
    with b.when((spins & (_SPINS_BETWEEN_YIELDS - 1)).equals(_SPINS_BETWEEN_YIELDS - 1)):
        give_way = (pool + Shared.YIELD).load()  # the thread being waited for may need this very core
        with b.when(give_way.differs(0)):
            call(give_way, "i32")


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
