"""A program: steps that run in order, each made of chunks that threads share, each a list of kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from armlite import Tensor
from armlite.backends import HOST, Array, Layer
from armlite_cpu.kernels.base import Kernel


@dataclass(eq=False, slots=True)
class Buffer:
    """Bytes in the run's arena, unless one of the other fields says where they are."""

    size: int
    constant: Array | None = None
    port: int | None = None
    """Its place among the subgraph's inputs and then outputs."""
    is_output: bool = False
    inside: Address | None = None

    @property
    def is_free(self) -> bool:
        return self.constant is None and self.port is None and self.inside is None and self is not LOCAL


class Address(NamedTuple):
    """A place in a buffer. Adding to it counts in bytes."""

    buffer: Buffer
    offset: int = 0

    def __add__(self, nbytes: int) -> Address:  # type: ignore[override]
        return Address(self.buffer, self.offset + nbytes)

    def resolved(self) -> Address:
        inside = self.buffer.inside
        return self if inside is None else inside.resolved() + self.offset


LOCAL = Buffer(0)
"""Stands for the private memory of whichever thread runs a chunk."""

Argument = Address | int


class Chunk:
    """Calls that one thread makes in order."""

    def __init__(self) -> None:
        self.calls: list[tuple[Kernel, tuple[Argument, ...]]] = []
        self.local_bytes = 0
        self.held_bytes = 0
        self.moved: dict[Buffer, Address] = {}
        """Buffers that exist only as a band of rows in local memory, and where their start would be."""

    def call(self, kernel: Kernel, *arguments: Argument) -> None:
        if self.moved:
            arguments = tuple(
                self.moved[a.buffer] + a.offset if isinstance(a, Address) and a.buffer in self.moved else a
                for a in arguments
            )
        self.calls.append((kernel, arguments))

    def local(self, *sizes: int) -> list[Address]:
        """Distinct stretches of the thread's own memory, which the next request will use again."""
        addresses, end = [], self.held_bytes
        for size in sizes:
            addresses.append(Address(LOCAL, end))
            end += -(-size // 64) * 64 + 64
        self.local_bytes = max(self.local_bytes, end)
        return addresses

    def hold(self, size: int) -> Address:
        """A stretch of the thread's own memory that lasts to the end of the chunk."""
        address, end = self.local(size, 0)
        self.held_bytes = end.offset
        return address


Emit = Callable[[Chunk, int, int], None]
"""Adds the calls that compute the items from a start to a stop."""


@dataclass
class Rows:
    """How an operation computes some rows of a picture from some rows of another, so that it can run in bands."""

    source: Tensor
    private: bool
    """Whether nothing else reads the source."""
    result: Tensor
    output: Address
    needs: Callable[[int, int], tuple[int, int]]
    """The source rows that a range of output rows reads. Rows are counted over the whole batch."""
    emit: Emit
    weight_bytes: int = 0
    call_cycles: float = 0
    """The work that each further band adds."""

    def __post_init__(self) -> None:
        self.count = self.result.info.sizes[0] * self.result.info.sizes[1]
        self.row_bytes = self.result.info.nbytes // self.count


@dataclass(eq=False)
class Operation:
    """Work that splits into `count` independent items."""

    layers: tuple[Layer, ...]
    kernel: str
    count: int
    cycles: float
    """A rough time for all of it on one core. It decides how many threads are worth waking."""
    emit: Emit
    grain: int = 1
    """Shares start at multiples of this."""
    shares_per_thread: int = 4
    """Fewer, where each share repeats some work."""
    rows: Rows | None = None
    error: str | None = None
    """What a status other than 0 from one of its kernels means."""
    jump: Operation | None = None
    """Where such a status makes the program go on instead."""


@dataclass(eq=False)
class Step:
    operation: Operation
    chunks: list[Chunk] = field(default_factory=list)


def spans(start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range of items at multiples of `length`: the number of each stretch, and the range within it."""
    for index in range(start // length, -(-stop // length)):
        yield index, max(start - index * length, 0), min(stop - index * length, length)


def padded(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
    """Zeros that are aligned, and followed by the slack that kernels may read."""
    return HOST.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def padded_copy(array: Array) -> Array:
    copy = padded(array.shape, array.dtype)
    copy[...] = array
    return copy


def constant(array: Array, *, copy: bool = True) -> Address:
    """The address of a constant. Without `copy`, the array must be dense, and have slack if a kernel needs it."""
    return Address(Buffer(array.nbytes, padded_copy(array) if copy else array))
