"""Where a backend keeps tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from armlite._tally import counted_copy
from armlite.errors import OutOfMemory
from armlite.tensor import Array, TensorInfo


class DeviceArray(ABC):
    """A caller's own array on a device, as an input or in `out=`. To define a subclass is to make its kind known."""

    kinds: ClassVar[list[type[DeviceArray]]] = []

    def __init_subclass__(cls) -> None:
        DeviceArray.kinds.append(cls)

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype, self.ndim = tuple(map(int, shape)), np.dtype(dtype), len(shape)

    @classmethod
    @abstractmethod
    def adopt(cls, value: object) -> Self | None:
        """`None` for a value of another kind. Raise `ArmliteError` for one of this kind that cannot be used."""

    @abstractmethod
    def read(self, array: Array) -> None:
        """Fill a dense host array from it, once all earlier work on it is done."""

    @abstractmethod
    def write(self, array: Array) -> None:
        """Fill it from a dense host array, which may be reused as soon as this returns."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy on the host, for the layers that run there."""
        self.read(array := np.empty(self.shape, self.dtype))
        return array if dtype is None else array.astype(dtype, copy=False)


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

    def holds(self, array: DeviceArray) -> bool:
        """Whether `copy_in` and `copy_out` take it. If not it goes through the host, unless this raises the reason."""
        return False

    def copy_in(self, buffer: Any, info: TensorInfo, array: Any) -> None:
        """Fill a buffer from a `DeviceArray`. This need not wait, if what the caller does next cannot overtake it."""
        raise NotImplementedError

    def copy_out(self, buffer: Any, info: TensorInfo, array: Any) -> None:
        """Fill a `DeviceArray` from a buffer, after all earlier work on both. This need not wait either."""
        raise NotImplementedError


class HostMemory(Memory):
    """Dense NumPy arrays. `slack` readable bytes follow each, so that a kernel may load a whole last vector."""

    name = "host"
    slack = 256

    def allocate(self, nbytes: int) -> Array:
        try:
            return self._aligned(np.zeros(nbytes + self.slack + self.alignment, np.uint8), nbytes)
        except MemoryError:
            raise OutOfMemory(f"cannot allocate {nbytes:,} bytes; free memory or use smaller inputs") from None

    def empty(self, nbytes: int) -> Array:
        """As `allocate`, but it spends no time on zeros."""
        return self._aligned(np.empty(nbytes + self.slack + self.alignment, np.uint8), nbytes)

    def _aligned(self, block: Array, nbytes: int) -> Array:
        start = -block.ctypes.data % self.alignment
        return block[start : start + nbytes]

    def view(self, arena: Array, offset: int, info: TensorInfo) -> Array:
        return arena[offset : offset + info.nbytes].view(info.dtype).reshape(info.sizes)

    def write(self, buffer: Array, info: TensorInfo, array: Array) -> None:
        buffer[...] = array

    def read(self, buffer: Array, info: TensorInfo, array: Array) -> None:
        array[...] = buffer


class Stored:
    """A tensor of known shape in a backend's memory."""

    def __init__(self, memory: Memory, buffer: Any, info: TensorInfo) -> None:
        self.memory, self.buffer, self.info, self.shape = memory, buffer, info, info.sizes

    def copy(self) -> Array:
        """A copy on the host."""
        self.memory.read(self.buffer, self.info, array := np.empty(self.shape, self.info.dtype))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy(), dtype)


class Slot:
    """The buffer of a tensor whose shape is not fixed: it holds a dense array for as long as the run lasts."""

    def __init__(self, memory: Memory | None = None) -> None:
        self.memory = memory or HOST
        """Unless it is the host, the tensor may be `on_device` there, rather than in `array`."""
        self.on_device: Stored | DeviceArray | None = None
        self.followers: list[Callable[[int], object]] = []
        """Each is told the address of every array that is put in, so one that stays here costs a run nothing."""
        self.clear()

    def __setitem__(self, _: object, array: Array) -> None:
        self.give(counted_copy(array))

    def give(self, array: Array) -> None:
        """Put in an array that nothing else refers to, so that it can go to the caller without a copy."""
        self._put(array, True)

    def lend(self, array: Array) -> None:
        """Put in a caller's array, which must not be written, read past its end, or kept."""
        is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        self._put(array if is_plain else array.astype(array.dtype.newbyteorder("="), "C"), False)

    def keep(self, tensor: Stored | DeviceArray) -> None:
        """Put in a tensor that stays in the slot's `memory`. It must last until the end of the run."""
        self.array, self.on_device = _NOTHING, tensor

    def _put(self, array: Array, is_owned: bool) -> None:
        for follow in self.followers:
            follow(array.ctypes.data)
        self.array, self._is_owned, self.on_device = array, is_owned, None

    def copy(self) -> Array:
        """An array for the caller to keep."""
        if self.on_device:
            return np.asarray(self.on_device)
        is_owned, self._is_owned = self._is_owned, False
        return self.array if is_owned else self.array.copy()

    def clear(self) -> None:
        self.array, self._is_owned, self.on_device = _NOTHING, False, None


_NOTHING: Array = np.empty(0)


def contents(buffer: Array | Slot) -> Array:
    return np.asarray(buffer.on_device or buffer.array) if isinstance(buffer, Slot) else buffer


HOST = HostMemory()
