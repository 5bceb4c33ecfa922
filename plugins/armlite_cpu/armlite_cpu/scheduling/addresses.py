"""Where bytes are: buffers, which get their places later, and addresses within them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from armlite.backends import HOST, Array
from armlite.sizes import Dim


class Buffer(Struct, eq=False):
    """Bytes in the run's own memory, unless one of the other fields says where they are. The size may be open."""

    size: int
    constant: Array | None = None
    port: int | None = None
    """Its place among the subgraph's inputs and then outputs."""
    is_output: bool = False
    inside: Address | None = None
    grows: bool = False
    """Whether operations `reserve` room in it as they go. It may then move, and keeps its contents."""
    found: int = 0
    """How many sizes from data the program has found when the buffer is first written."""

    @property
    def is_free(self) -> bool:
        is_placed = self.constant is not None or self.port is not None or self.inside is not None
        return not (is_placed or self.grows or self in (LOCAL, ENTROPY))

    @property
    def has_slack(self) -> bool:
        """Whether kernels may read past its end. An input of open size is the caller's own array."""
        return self.port is None or self.is_output or not isinstance(self.size, Dim)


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
ENTROPY = Buffer(16)
"""Stands for bytes that the system draws anew for each run. Kernels may change them."""

Argument = Address | int


def padded(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
    """Zeros that are aligned, and followed by the slack that kernels may read."""
    return HOST.allocate(int(math.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def widened(array: Array, multiple: int) -> Array:
    """With zeros after the last axis, up to a multiple. `np.pad` takes long even to add none."""
    extra = -array.shape[-1] % multiple
    return np.concatenate([array, np.zeros((*array.shape[:-1], extra), array.dtype)], axis=-1) if extra else array


def padded_copy(array: Array) -> Array:
    copy = padded(array.shape, array.dtype)
    copy[...] = array
    return copy


def constant(array: Array, *, copy: bool = True) -> Address:
    """The address of a constant. Without `copy`, the array must be dense, and have slack if a kernel needs it."""
    return Address(Buffer(array.nbytes, padded_copy(array) if copy else array))
