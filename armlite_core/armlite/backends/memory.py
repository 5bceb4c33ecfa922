"""Where a backend keeps tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from armlite.errors import ArmliteError
from armlite.tensor import Array, TensorInfo


class Memory(ABC):
    """A memory domain, with its own layout and padding. Backends with the same `Memory` object share buffers."""

    name: str
    alignment: int = 64
    """Every offset given to `view` is a multiple of this."""

    def size(self, info: TensorInfo) -> int:
        """The bytes that a tensor takes here, padding included."""
        return info.nbytes

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """An arena. It is freed when nothing refers to it."""

    @abstractmethod
    def view(self, arena: Any, offset: int, info: TensorInfo) -> Any:
        """The buffer of a tensor within an arena."""

    def scratch(self, arena: Any, offset: int, nbytes: int) -> Any:
        """A stretch of an arena that has no layout."""
        return self.view(arena, offset, TensorInfo((nbytes,), np.uint8))

    @abstractmethod
    def write(self, buffer: Any, info: TensorInfo, array: Array) -> None:
        """Fill a buffer from a dense host array, which may be reused as soon as this returns."""

    @abstractmethod
    def read(self, buffer: Any, info: TensorInfo, array: Array) -> None:
        """Fill a dense host array from a buffer, once all earlier work on it is done."""


class HostMemory(Memory):
    """Dense NumPy arrays. `slack` readable bytes follow each, so that a kernel may load a whole last vector."""

    name = "host"
    slack = 256

    def allocate(self, nbytes: int) -> Array:
        try:
            block = np.zeros(nbytes + self.slack + self.alignment, np.uint8)
        except MemoryError:
            raise ArmliteError(f"cannot allocate {nbytes:,} bytes; free memory or use smaller inputs") from None
        start = -block.ctypes.data % self.alignment
        return block[start : start + nbytes]

    def view(self, arena: Array, offset: int, info: TensorInfo) -> Array:
        return arena[offset : offset + info.nbytes].view(info.dtype).reshape(info.sizes)

    def write(self, buffer: Array, info: TensorInfo, array: Array) -> None:
        buffer[...] = array

    def read(self, buffer: Array, info: TensorInfo, array: Array) -> None:
        array[...] = buffer


class Slot:
    """The buffer of a tensor whose shape depends on data: it holds whichever array was last put in."""

    def __init__(self) -> None:
        self.array: Array = np.empty(0)

    def __setitem__(self, _: object, array: Array) -> None:
        self.array = array.copy()

    def copy(self) -> Array:
        return self.array.copy()


def contents(buffer: Array | Slot) -> Array:
    return buffer.array if isinstance(buffer, Slot) else buffer


HOST = HostMemory()
