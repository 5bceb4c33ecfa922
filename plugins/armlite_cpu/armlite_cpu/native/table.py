"""Laying a program out as the table of words that the native entry walks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from armlite.backends import Array
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.native.arena import Layout, Local
from armlite_cpu.native.jit import Function
from armlite_cpu.native.runner import Header, StepField
from armlite_cpu.program import LOCAL, Address, Buffer, Chunk, Step

_ABSOLUTE, _TABLE, _ARENA, _FIRST_PORT = range(4)
_STEP_CYCLES = 20


class Table:
    """Each word is a number plus one of a few bases, which are known only when buffers are bound."""

    def __init__(
        self, steps: Sequence[Step], functions: Mapping[Kernel, Function], layout: Layout, threads: int
    ) -> None:
        self._functions, self._homes = functions, layout.homes
        self._constants: dict[Buffer, int] = {}
        self._words = [0] * (Header.SIZE + len(steps) * StepField.SIZE)
        self._relative: dict[int, int] = {}
        self._words[Header.STEPS] = len(steps)
        self._words[Header.THREADS] = threads
        positions = {step.operation: index for index, step in enumerate(steps)}
        for index, step in enumerate(steps):
            jump = step.operation.jump
            self._add_step(
                Header.SIZE + index * StepField.SIZE, step, layout.locals[index], positions[jump] if jump else -1
            )
        self._numbers = np.array(self._words, np.int64)
        self._bases = np.full(len(self._words), _ABSOLUTE, np.int32)
        self._bases[list(self._relative)] = list(self._relative.values())
        del self._words, self._relative

    def bind(self, ports: Sequence[Array], scratch: Array) -> Array:
        words = np.empty_like(self._numbers)
        bases = np.array([0, *(array.ctypes.data for array in (words, scratch, *ports))], np.uint64).view(np.int64)
        return np.add(self._numbers, bases[self._bases], out=words)

    def _add_step(self, at: int, step: Step, local: Local, jump: int) -> None:
        words = self._words
        starts = [self._add_chunk(chunk) for chunk in step.chunks]
        words[at + StepField.CHUNKS] = 8 * len(words)
        words[at + StepField.COUNT] = len(starts)
        words[at + StepField.CYCLES] = min(int(step.operation.cycles), 1 << 40) + _STEP_CYCLES
        words[at + StepField.JUMP] = jump
        words[at + StepField.LOCAL], words[at + StepField.LOCAL_STRIDE] = local
        self._relative[at + StepField.LOCAL] = _ARENA
        addresses = [at + StepField.CHUNKS, *range(len(words), len(words) + len(starts))]
        self._relative.update(dict.fromkeys(addresses, _TABLE))
        words += starts

    def _add_chunk(self, chunk: Chunk) -> int:
        words, start = self._words, len(self._words)
        for kernel, arguments in chunk.calls:
            mask_at = len(words) + 2
            words += self._functions[kernel].address, len(arguments) + 3, 0
            for position, argument in enumerate(arguments):
                if not isinstance(argument, Address):
                    words.append(argument)
                    continue
                buffer, offset = argument.resolved()
                if buffer in self._homes:
                    buffer, offset = self._homes[buffer] + offset
                if buffer is LOCAL:
                    words[mask_at] |= 1 << position
                elif buffer.constant is not None:
                    if buffer not in self._constants:  # this also keeps it alive
                        self._constants[buffer] = buffer.constant.ctypes.data
                    offset += self._constants[buffer]
                elif buffer.port is not None:
                    self._relative[len(words)] = _FIRST_PORT + buffer.port
                else:
                    self._relative[len(words)] = _ARENA
                words.append(offset)
        words.append(0)
        return 8 * start
