"""Laying steps out as a program.

The run starts, and goes on after each step that finds sizes, with two steps of the assembler's own. The first works
out all sizes that have become known and checks their guards. The second has memory grown and works out addresses.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from armlite import ArmliteError
from armlite.backends import Array, Subgraph
from armlite.native import SLICE_CYCLES, Base, Header, OpenOutput, Program, Region
from armlite.sizes import Dim, Guards, Symbol, symbols_in
from armlite_cpu.ir.kernel import Kernel, round_up, with_parameters
from armlite_cpu.native.arena import SCRATCH, THREADS, Layout
from armlite_cpu.native.arithmetic import SETUP, SHARE, Arithmetic, Instruction, Word
from armlite_cpu.native.bytecode import Field, Interpreter, Op
from armlite_cpu.native.jit import Names
from armlite_cpu.native.runner import Entry, Own, Share, Worker
from armlite_cpu.scheduling.addresses import ENTROPY, LOCAL, Address, Argument, Buffer
from armlite_cpu.scheduling.chunks import Call, Let, Loop, Statement, When
from armlite_cpu.scheduling.operations import Operation
from armlite_cpu.scheduling.shares import Step

_RETURN = (Op.RETURN, 0, 0, 0)
_HEADER = Buffer(0)
_MOST_CYCLES = 1 << 50


def assemble(
    steps: Sequence[Step], layout: Layout, subgraph: Subgraph, most_threads: int, kernels: Names
) -> tuple[Program, dict[int, int]]:
    """The program, and the number of the step for each position that it can stop at. It adds to `kernels`."""
    return _Assembler(layout, subgraph).assemble(steps, most_threads, kernels)


class _Assembler(Arithmetic):
    def __init__(self, layout: Layout, subgraph: Subgraph) -> None:
        super().__init__()
        self._layout, self._subgraph, self._is_open = layout, subgraph, subgraph.is_open
        self._ports = subgraph.inputs + subgraph.outputs
        self._externals: dict[Kernel | Buffer, int] = {}
        self._steps: dict[int, int] = {}
        self._listings: dict[int, list[list[Instruction]]] = {}
        """The instructions that each SETUP or ROUTINE word is to point at, in parts."""
        self._starts: dict[Buffer, Word] = {}
        self._regions: list[tuple[Word, Word, Word, bool]] = []
        self._region_of: dict[Buffer, int] = {}
        self._given: dict[Symbol, Word] = {}
        self._found: dict[Symbol, tuple[Word, int]] = {}
        self._unchecked: dict[Guards, list[int]] = {}
        self._epochs, self._draws = 0, False
        self._local: Address | None = None

    def assemble(self, steps: Sequence[Step], most_threads: int, kernels: Names) -> tuple[Program, dict[int, int]]:
        self.blocks += [0] * Own.END
        self.blocks[Header.POSITION] = Own.END
        self.bases |= {Own.INTERPRETER: self._external(Interpreter()), Own.POOL: Base.POOL, Own.COPIES: Base.COPIES}
        if most_threads > 1:
            self.bases[Own.SHARE] = self._external(Share())
        self.name(THREADS, Word(0, 2 * Header.THREADS))
        inputs = {}
        if self._is_open:
            self._given = {symbol: self.name(symbol, self.variable(0)) for symbol in sorted(self._subgraph.given)}
            inputs = {port: self.variable(1) for port, t in enumerate(self._subgraph.inputs) if t.info.is_open}
            self._starts |= {buffer: inputs[buffer.port] for buffer in self._layout.ports if buffer.port in inputs}
            self._begin_epoch(0, ())
        positions: dict[Operation, int] = {}
        for number, step in enumerate(steps):
            positions[step.operation] = len(self.blocks)
            if step.operation.finds:
                self._find(number, *step.operation.finds, step.operation.scopes)
            else:
                self._add_step(number, step)
        for operation, position in positions.items():
            self.blocks[position + Field.JUMP] = positions[operation.jump] if operation.jump else -1
        if not self._steps:
            self._begin_block(0)
        self.blocks[self.block + Field.NEXT] = 0
        return self._program(inputs, [step.operation for step in steps], most_threads, kernels), self._steps

    def _begin_block(self, number: int) -> int:
        if self._steps:
            self.blocks[self.block + Field.NEXT] = len(self.blocks)
        self.block = len(self.blocks)
        self._steps[self.block] = number
        self.blocks += [0] * Field.SIZE
        self.bases[self.block + Field.WORDS] = Base.WORDS
        return self.block

    def _find(self, number: int, symbols: Sequence[Symbol], address: Address, scopes: Sequence[Guards]) -> None:
        with self.passing():
            self.code[SETUP] = []
            source = self._fold(Op.ADD, self._address_terms(address))
        moment = 2 * self._epochs
        self.code[moment] += self.code[SETUP]
        for index, symbol in enumerate(symbols):
            word = self.name(symbol, self.variable(moment))
            self.code[moment].append((Op.LOAD, word.operand, source.operand, self.number(8 * index).operand))
            self._found[symbol] = word, len(self.blocks)
        self._begin_epoch(number, scopes)

    def _begin_epoch(self, number: int, scopes: Sequence[Guards]) -> None:
        epoch, moment = self._epochs, 2 * self._epochs
        self._epochs += 1
        self._listings[self._begin_block(number) + Field.SETUP] = [self.code[moment], self._due_checks(scopes)]
        self._listings[self._begin_block(number) + Field.SETUP] = [self.code[moment + 1]]
        for slots, buffer in self._layout.regions[epoch]:
            ends = [self.number(0)]
            for sizes in slots.values():
                largest = self._fold(Op.MAX, [self.number(0), *map(self.size, sizes)])
                ends.append(self.apply(Op.ADD, ends[-1], largest if buffer.is_output else self._aligned(largest)))
            need = self.variable(moment)
            self.code[moment].append((Op.ADD, need.operand, ends[-1].operand, self.number(0).operand))
            start, capacity = self._add_region(buffer, moment + 1, need)
            self.code[moment + 1].append((Op.ROOM, 0, capacity.operand, need.operand))
            self._starts |= {slot: self.apply(Op.ADD, start, end) for slot, end in zip(slots, ends)}

    def _aligned(self, size: Word) -> Word:
        lines = self.apply(Op.SHIFT, self.apply(Op.ADD, size, self.number(63)), self.number(6))
        return self.apply(Op.MUL, lines, self.number(64))

    def _add_region(self, buffer: Buffer, moment: int, need: Word) -> tuple[Word, Word]:
        start, capacity = self.variable(moment), self.variable(moment, -1)
        self._region_of[buffer] = len(self._regions)
        self._regions.append((start, capacity, need, buffer.grows))
        return start, capacity

    def _growing(self, buffer: Buffer) -> tuple[Word, Word, Word, bool]:
        if buffer not in self._region_of:
            self._starts[buffer], _ = self._add_region(buffer, SETUP, self.variable(SETUP))
        return self._regions[self._region_of[buffer]]

    def _due_checks(self, scopes: Sequence[Guards]) -> list[Instruction]:
        """For the guards that have not been checked yet, and whose symbols are all known by now."""
        checks: list[Instruction] = []
        for guards in (self._subgraph.guards, *scopes):
            waiting = []
            for size in self._unchecked.get(guards, guards.sizes):
                if all(symbol in self._given or symbol in self._found for symbol in symbols_in(size)):
                    checks.append((Op.REQUIRE, 0, self.size(size).operand, self.number(0).operand))
                else:
                    waiting.append(size)
            self._unchecked[guards] = waiting
        return checks

    def _add_step(self, number: int, step: Step) -> None:
        operation, block = step.operation, self._begin_block(number)
        self.code[SETUP], self.code[SHARE] = [], []
        setup, routine = self.code[SETUP], self.code[SHARE]
        if self._is_open and any(guards not in self._unchecked for guards in operation.scopes):
            setup += self._due_checks(operation.scopes)
        local = self._layout.locals[number]
        self._local = None if step.share else local.address
        with self.passing():
            for buffer, size in operation.reserves:
                _, capacity, need, _ = self._growing(buffer)
                setup.append((Op.ADD, need.operand, self.size(size).operand, self.number(0).operand))
                setup.append((Op.ROOM, 0, capacity.operand, need.operand))
            if step.chunk.calls:
                cycles = operation.cycles if isinstance(operation.cycles, Dim) else min(operation.cycles, _MOST_CYCLES)
                count, grain = (operation.count, operation.grain) if step.share else (1, 1)
                fields = {Field.COUNT: count * operation.needed, Field.GRAIN: grain, Field.LOCAL_STRIDE: local.stride}
                for field, value in (*fields.items(), (Field.CYCLES, cycles), (Field.FIRST_LOCAL, local.address)):
                    self._set(block + field, value)
                for symbol, field in zip(step.share or (), (Field.START, Field.LENGTH)):
                    self.name(symbol, self.in_block(block + field))
                self._add_statements(step.chunk.body)
                self._listings[block + Field.ROUTINE] = [routine]
        if setup:
            self._listings[block + Field.SETUP] = [setup]
        self.blocks[block + Field.SHARES] = operation.shares_per_thread
        self.blocks[block + Field.BLOCK_WORDS] = len(self.blocks) - block if step.share else 0

    def _add_statements(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            match statement:
                case Call(kernel, arguments):
                    self._add_call(kernel, arguments)
                case Let(symbol, size):
                    self.name(symbol, self.size(size))
                case When(size, body):
                    with self._if_positive(self.size(size)):
                        self._add_statements(body)
                case Loop(symbol, stop, step, body):
                    self._add_loop(symbol, self.size(stop), self.size(step), body)

    def _add_loop(self, symbol: Symbol, stop: Word, step: Word, body: Sequence[Statement]) -> None:
        code, counter, zero = self.code[SHARE], self.name(symbol, self.variable(SHARE)), self.number(0)
        code.append((Op.ADD, counter.operand, zero.operand, zero.operand))
        with self._if_positive(stop):
            start = len(code)
            self._add_statements(body)
            code.append((Op.ADD, counter.operand, counter.operand, step.operand))
            code.append((Op.BELOW, start - len(code) - 1, counter.operand, stop.operand))

    @contextmanager
    def _if_positive(self, size: Word) -> Iterator[None]:
        code = self.code[SHARE]
        code.append(_RETURN)  # until the distance is known
        start = len(code)
        with self.passing():
            yield
        code[start - 1] = (Op.NOT_BELOW, len(code) - start, self.number(0).operand, size.operand)

    def _add_call(self, kernel: Kernel, arguments: Sequence[Argument]) -> None:
        kernel, sizes = with_parameters(kernel) if self._is_open else (kernel, [])
        values = [*reversed(sizes), *arguments]
        first = len(self.blocks)
        self.blocks += [0] * len(values)
        for place, value in enumerate(values, first):
            self._set(place, value)
        function = self.number(0, self._external(kernel))
        self.code[SHARE].append((Op.CALL, 0, function.operand, self.in_block(first + len(sizes)).operand))

    def _set(self, place: int, value: Argument | float) -> None:
        if isinstance(value, Dim):
            self.store(place, self.terms(value))
        elif not isinstance(value, Address):
            self.blocks[place] = int(value)
        elif (base := self._base(value := self._home(value))) and not isinstance(value.offset, Dim):
            self.blocks[place], self.bases[place] = value.offset, base
        else:
            self.store(place, self._address_terms(value))

    def _home(self, address: Address) -> Address:
        buffer, offset = address = address.resolved()
        if buffer is LOCAL and self._local:
            return self._home(self._local + offset)
        if buffer is ENTROPY:
            self._draws = True
            return Address(_HEADER, 8 * Header.ENTROPY + offset)
        return self._layout.homes[buffer] + offset if buffer in self._layout.homes else address

    def _base(self, address: Address) -> int:
        """For a buffer whose place is known when the program is bound; otherwise 0."""
        buffer = address.buffer
        if buffer.constant is not None:
            return self._external(buffer)
        if buffer.port is not None and not self._ports[buffer.port].info.is_open:
            return Base.FIRST_PORT + buffer.port
        return {SCRATCH: Base.SCRATCH, _HEADER: Base.WORDS}.get(buffer, Base.NOTHING)

    def _address_terms(self, address: Address) -> list[Word]:
        buffer, offset = address = self._home(address)
        if buffer.grows:
            self._growing(buffer)
        if base := self._base(address):
            start = self.number(0, base)
        elif buffer is LOCAL:
            start = self.in_block(self.block + Field.LOCAL)
        elif buffer in self._starts:
            start = self._starts[buffer]
        elif not buffer.size:  # an open output that is always empty
            start = self.number(0, Base.SCRATCH)
        else:
            raise ArmliteError(f"a buffer of {buffer.size} bytes is needed before its size is known")
        return [start, *self.terms(offset)]

    def _external(self, thing: Kernel | Buffer) -> int:
        return self._externals.setdefault(thing, Base.FIRST_PORT + len(self._ports) + len(self._externals))

    def _program(
        self, inputs: dict[int, Word], operations: Sequence[Operation], most_threads: int, kernels: Names
    ) -> Program:
        shapes = {
            buffer.port: (self._region_of.get(buffer), list(map(self.size, self._ports[buffer.port].info.sizes)))
            for buffer in self._layout.ports
            if buffer.port is not None and buffer.is_output and self._ports[buffer.port].info.is_open
        }
        over = {buffer.port: buffer.inside.buffer.port for buffer in self._layout.ports if buffer.inside}
        instructions: list[Instruction] = []
        for place, parts in self._listings.items():
            self.blocks[place], self.bases[place] = 16 * len(instructions), Base.INSTRUCTIONS
            instructions += itertools.chain(*parts)
            instructions.append(_RETURN)
        origin, longest = len(self.before), max(self.blocks[block + Field.BLOCK_WORDS] for block in self._steps)
        self.blocks[Own.COPY_STRIDE] = copy_bytes = round_up(8 * longest + 64, 128)
        words: Array = np.array([*reversed(self.before), *self.blocks, *[0] * 8], np.int64)
        bases = np.zeros(len(words), np.int32)
        bases[origin + np.array(list(self.bases))] = list(self.bases.values())

        def at(word: Word) -> int:
            return origin + word.operand // 2

        return Program(
            words=words,
            bases=bases,
            origin=origin,
            instructions=np.array(instructions, np.int32),
            externals=[
                kernels.add(it) if isinstance(it, Kernel) else np.asarray(it.constant) for it in self._externals
            ],
            entry=kernels.add(Entry()),
            worker=kernels.add(Worker()) if most_threads > 1 else None,
            most_threads=most_threads,
            scratch_bytes=self._layout.size,
            thread_bytes=self._layout.thread_bytes,
            copy_bytes=copy_bytes,
            is_brief=not (self._is_open or self._draws) and _is_brief(operations),
            is_open=self._is_open,
            draws=self._draws,
            errors={at: _error(operations[n]) for at, n in self._steps.items() if operations and operations[n].error},
            given={symbol: at(word) for symbol, word in self._given.items()},
            found={symbol: (at(word), position) for symbol, (word, position) in self._found.items()},
            open_inputs={port: at(word) for port, word in inputs.items()},
            open_outputs={
                port: OpenOutput(region, tuple(map(at, shape)), self._ports[port].dtype.name, over.get(port))
                for port, (region, shape) in shapes.items()
            },
            regions=[
                Region(at(start), at(capacity), at(need), keeps) for start, capacity, need, keeps in self._regions
            ],
        )


def _is_brief(operations: Sequence[Operation]) -> bool:
    return not any(op.error or op.jump for op in operations) and sum(op.cycles for op in operations) < SLICE_CYCLES / 2


def _error(operation: Operation) -> tuple[str, tuple[int, ...]]:
    name = repr(operation.layers[0].name)
    name = name.replace("{", "{{").replace("}", "}}") if operation.error_sizes else name
    return f"layer {name}: {operation.error}", tuple(operation.error_sizes)
