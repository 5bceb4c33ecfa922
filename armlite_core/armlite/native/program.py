"""A program as plain data, and all that its code and its loader must agree on.

Compiled files hold programs, so no number or field here may change its meaning. The code that walks the words travels
with them, and is free to change.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from armlite.sizes import Symbol
from armlite.tensor import Array

LINE = 16
"""Words that different threads write are kept this many apart, out of each other's cache lines."""
MAX_THREADS = 256
SLICE_CYCLES = 40_000_000
"""A run returns to Python about this often, within a step too, so that timeouts and Ctrl-C take effect."""


class Outcome(IntEnum):
    """What a program's entry returns."""

    FINISHED = 0
    PAUSED = 1
    FAILED = 2  # a kernel has met bad data
    MISFIT = -2  # a guard fails, or a size overflows
    SHORT = -3  # a region must grow first


class Header(IntEnum):
    """The words that the loader reads and writes, from the program's `origin` on."""

    POSITION = 0  # of the step to run next
    SLICE = 1  # how much of that step is done, if it is a long one
    BUDGET = 2  # the entry pauses once it has run this many estimated cycles
    THREADS = 3
    ENTROPY = 4  # two words


class Shared(IntEnum):
    """The words of the thread pool. One program's worker serves the others' entries too."""

    OWNED = 0
    YIELD = 1  # the address of sched_yield, or 0
    SHARE = LINE  # the function that runs a share. The rest of this line is for that function alone
    DONE = 2 * LINE
    STATUS = 2 * LINE + 1
    CLAIMS = 3 * LINE  # a line for each thread


class Base(IntEnum):
    """What a word counts from. The ports follow, and then the program's `externals`."""

    NOTHING = 0
    WORDS = 1  # the header
    INSTRUCTIONS = 2
    SCRATCH = 3
    POOL = 4
    COPIES = 5  # `copy_bytes` for each thread
    FIRST_PORT = 6


class Region(NamedTuple):
    """Memory whose size only a run knows. The loader sets the first two words, and the program the third."""

    address: int
    capacity: int
    need: int
    keeps_contents: bool


class OpenOutput(NamedTuple):
    region: int | None
    """It is made afresh in each run, and goes to the caller. An output that is always empty has none."""
    shape: tuple[int, ...]
    """The words that hold its sizes."""
    dtype: str
    over: int | None
    """In place of a region: the port of the input that it is written over."""


class Program(NamedTuple):
    """Words are named by their places in `words`."""

    words: Array
    bases: Array
    """For each word, a `Base` or a later index, whose address is added to it."""
    origin: int
    instructions: Array
    externals: Sequence[str | Array]
    """The names of functions, and constants."""
    entry: str
    worker: str | None
    """The function that the pool's threads wait in, if the program shares any step."""
    most_threads: int
    scratch_bytes: int
    thread_bytes: int
    """How much more scratch each thread needs."""
    copy_bytes: int
    is_brief: bool
    """Whether one call of the entry always runs all of it, and cannot fail."""
    is_open: bool
    draws: bool
    """Whether each run needs new entropy in the header."""
    errors: dict[int, tuple[str, tuple[int, ...]]]
    """For each position at which it can fail: the message, and the sizes that go in its braces."""
    given: dict[Symbol, int]
    found: dict[Symbol, tuple[int, int]]
    """The word of each size from data, and the position from which it is known."""
    open_inputs: dict[int, int]
    """The word for the address of each, by its port."""
    open_outputs: dict[int, OpenOutput]
    regions: Sequence[Region]

    def bound(self, own: Sequence[int], ports: Sequence[int], externals: Sequence[int]) -> Array:
        """The words for one run at a time. `own` has the addresses of the bases from `SCRATCH` on."""
        words = np.empty_like(self.words)
        first = 0, words.ctypes.data + 8 * self.origin, self.instructions.ctypes.data
        bases = np.array([*first, *own, *ports, *externals], np.uint64).view(np.int64)
        return np.add(self.words, bases[self.bases], out=words)

    @property
    def functions(self) -> list[str]:
        named = (self.entry, self.worker, *self.externals)
        return [name for name in named if isinstance(name, str)]
