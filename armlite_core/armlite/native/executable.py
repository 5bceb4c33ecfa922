"""The loader: a program whose functions are mapped, and the runs of it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from armlite._deadline import check_deadline
from armlite.errors import ArmliteError
from armlite.execution.memory import HOST
from armlite.execution.routine import Mover, Runnable, Task
from armlite.native.pool import POOL
from armlite.native.program import SLICE_CYCLES, Base, Header, Outcome, Program
from armlite.native.regions import Regions
from armlite.sizes import Misfit, RunSizes
from armlite.tensor import Array

_POSITION, _SLICE, _ENTROPY = map(int, (Header.POSITION, Header.SLICE, Header.ENTROPY))


class Function:
    """Machine code, which stays mapped for as long as this object lives."""

    def __init__(self, library: Any, symbol: str) -> None:
        self._library = library
        self.address: int = library.addresses[symbol]


class NativeCode(NamedTuple):
    """What a workload saves if armlite's own loader can run it, so that a board needs no plugin."""

    program: Program
    objects: Mapping[str, bytes]
    """An ELF object for each of its functions."""
    needs: tuple[str, ...]
    """The CPU features that they use."""


class Executable(Runnable):
    def __init__(
        self, program: Program, functions: Mapping[str, Function], threads: int, has_all_guards: Callable[[], bool]
    ) -> None:
        """Unless the program `has_all_guards` of its graph, Python checks them too on the sizes that it finds."""
        self.program, self.functions, self.has_all_guards = program, functions, has_all_guards
        self.threads = min(threads, program.most_threads)
        self.scratch_bytes = program.scratch_bytes + self.threads * program.thread_bytes
        self.checks_guards = program.is_open

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Array) -> Task:
        return Binding(self, [*inputs, *outputs], scratch).task()


class Binding:
    """An executable with its buffers. It makes no circle of references, so its memory goes as soon as it does."""

    def __init__(self, executable: Executable, ports: Sequence[Any], scratch: Array) -> None:
        program, functions, threads = executable.program, executable.functions, executable.threads
        copies = HOST.allocate(threads * program.copy_bytes)
        self._words = words = program.bound(
            (scratch.ctypes.data, POOL.address, copies.ctypes.data),
            [port.ctypes.data if isinstance(port, np.ndarray) else 0 for port in ports],
            [functions[each].address if isinstance(each, str) else each.ctypes.data for each in program.externals],
        )
        self.header = header = words[program.origin :].data
        header[Header.THREADS], header[Header.BUDGET] = threads, SLICE_CYCLES
        # With no declared argument types, ctypes has the least to do on each call.
        function = ctypes.CFUNCTYPE(ctypes.c_int)(functions[program.entry].address)
        function.keeps_alive = executable, words, ports, scratch, copies  # type: ignore[attr-defined]
        self._enter = partial(function, ctypes.byref(ctypes.c_int64.from_buffer(header)))
        self._executable, self._program, self._start = executable, program, header[_POSITION]
        self._wake = partial(POOL.wake, threads, functions[program.worker]) if program.worker and threads > 1 else None
        self._regions = Regions(program, words, ports)

    def task(self, profile: Callable[[], Sequence[float]] | None = None) -> Task:
        is_one_call = self._program.is_brief and not self._wake
        return Task(self._enter if is_one_call else self.run, profile, lambda: self._regions.nbytes, self._mover)

    def _mover(self, port: int) -> Mover:
        places, words = np.flatnonzero(self._program.bases == Base.FIRST_PORT + port), self._words.data
        offsets = list(zip(places.tolist(), self._program.words[places].tolist()))

        def move(address: int) -> None:
            for place, offset in offsets:
                words[place] = address + offset

        return move

    def run(self, advance: Callable[[], int] | None = None) -> None:
        """`advance` stands in for the method of that name."""
        if not self._program.is_open:
            return self._run(advance or self.advance)
        sizes, regions = RunSizes.current(), self._regions
        try:
            regions.begin(sizes.values)
            self._run(advance or self.advance)
            if self._executable.has_all_guards():
                sizes.values.update(regions.found())
            else:
                sizes.find(regions.found().items())
            return regions.deliver()
        finally:
            regions.end()

    def rewind(self) -> None:
        self.header[_POSITION], self.header[_SLICE] = self._start, 0

    def advance(self) -> int:
        """Run until the next pause. It gives 0 at the end."""
        if self._wake:
            self._wake()
        outcome: int = self._enter()
        if outcome:
            self._handle(outcome, self.header[_POSITION])
        return outcome

    def _run(self, advance: Callable[[], int]) -> None:
        self.rewind()
        if self._program.draws:
            self.header[_ENTROPY : _ENTROPY + 2].cast("B")[:] = os.urandom(16)
        while advance():
            pass

    def _handle(self, outcome: int, position: int) -> None:
        regions = self._regions
        if outcome == Outcome.MISFIT or (outcome == Outcome.SHORT and not regions.grow(self._executable.scratch_bytes)):
            raise Misfit(RunSizes.current().values | regions.found(position))
        if outcome == Outcome.FAILED:
            message, sizes = self._program.errors[position]
            values = RunSizes((), RunSizes.current().values | regions.found(position)).of(tuple(sizes))
            raise ArmliteError(message.format(*values) if sizes else message)
        check_deadline()
