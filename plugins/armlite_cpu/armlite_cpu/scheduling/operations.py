"""Operations: the work that layers are lowered to, each over a range of items that threads can share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from armlite import Tensor
from armlite.backends import Layer
from armlite.sizes import Dim, Guards, Symbol, evaluate, least
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.scheduling.addresses import Address, Argument, Buffer
from armlite_cpu.scheduling.chunks import Chunk

_TYPICAL_SIZE = 64

Emit = Callable[[Chunk, int, int], None]
"""Adds the calls that compute the items from a start to a stop. There is at least one."""
IN_ORDER = 0
"""For items that depend on those before them. One thread runs them, and can still pause between them."""


class Rows(Struct, dict=True):
    """How an operation computes some rows of a picture from some rows of another, so that it can run in bands."""

    source: Tensor
    private: bool
    """Whether nothing else reads the source."""
    result: Tensor
    output: Address
    needs: Callable[[int, int], tuple[int, int]]
    """The source rows that a range of output rows reads. Rows are counted over the whole batch."""
    most: Callable[[int], int]
    """A bound on how many those are, for a number of output rows."""
    emit: Emit
    weight_bytes: int = 0
    call_cycles: float = 0
    """The work that each further band adds."""
    by_pixel: bool = False
    """Whether both pictures are one row high, and each of their pixels counts as a row."""

    def __post_init__(self) -> None:
        sizes = self.result.info.sizes
        self.height = sizes[1 + self.by_pixel]
        self.count = sizes[0] * self.height
        self.row_bytes = math.prod(sizes[2 + self.by_pixel :]) * self.result.dtype.itemsize


class Operation(Struct, eq=False):
    """Work that splits into `count` independent items."""

    layers: tuple[Layer, ...]
    kernel: str
    count: int
    cycles: float
    """A rough time for all of it on one core, which decides how it is shared. For open sizes, see `scaled`."""
    emit: Emit
    grain: int = 1
    """Shares start at multiples of this, and hold as many items unless there are fewer in all."""
    shares_per_thread: int = 4
    """Fewer, where each share repeats some work; or `IN_ORDER`."""
    rows: Rows | None = None
    error: str | None = None
    """What a status other than 0 from one of its kernels means. Each `{}` stands for one of `error_sizes`."""
    error_sizes: Sequence[int] = ()
    jump: Operation | None = None
    """Where such a status makes the program go on instead."""
    needed: int = 1
    """0 in a run in which its layer's outputs are empty, and otherwise 1."""
    reserves: Sequence[tuple[Buffer, int]] = ()
    """Buffers that grow, with the bytes that each must have before it runs."""
    finds: tuple[Sequence[Symbol], Address] | None = None
    """In place of any work: symbols that take their values from the int64s at an address."""
    scopes: tuple[Guards, ...] = ()
    """The guards of the bodies that it is in."""


def marker(layer: Layer, name: str) -> Operation:
    """An operation with no work of its own."""
    return Operation((layer,), name, 0, 0, lambda *_: None)


def calling(kernel: Kernel, *arguments: Argument) -> Emit:
    """For a kernel that takes the first and the end item, and then these arguments."""
    return lambda chunk, start, stop: chunk.call(kernel, start, stop, *arguments)


def single_call(layer: Layer, name: str, kernel: Kernel, *arguments: Argument, cycles: int = 10) -> Operation:
    return Operation((layer,), name, 1, cycles, lambda chunk, *_: chunk.call(kernel, *arguments))


def scaled(size: int, factor: float) -> int:
    """About `size * factor`, for costs. Plain `*` would tie the plan to the number that an open size is at hand."""
    if not isinstance(size, Dim):
        return round(size * factor)
    numerator = max(round(factor * 256), 1)
    estimate: int = numerator // 256 * size if factor >= 8 else numerator * size // 256
    return estimate


def typical(size: int) -> int:
    """A number to choose tiles by. A plan may be made for empty or tiny sizes, and then serve large ones."""
    return evaluate(size, lambda symbol: max(symbol.hint, _TYPICAL_SIZE))


def filled(*sizes: int) -> int:
    """1 if none of the sizes is 0, and otherwise 0."""
    return math.prod([least(size, 1) for size in dict.fromkeys(sizes)])
