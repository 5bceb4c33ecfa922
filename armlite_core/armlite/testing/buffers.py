"""Buffers that show it when a workload strays outside them, or trusts what it did not write."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from armlite.execution.memory import HostMemory, Memory, Slot
from armlite.tensor import Array, TensorInfo

Guard = Literal["before", "after"] | None


class Buffers:
    """A workload's tensors and scratch, in one arena of a backend's memory."""

    def __init__(self, memory: Memory, infos: Sequence[TensorInfo], scratch_bytes: int, guard: Guard = None) -> None:
        self._memory, self._infos, self._guard = memory, infos, guard
        sizes = [memory.size(info) if info.is_fixed else 0 for info in infos] + [scratch_bytes]
        *places, scratch_place = self._allocate(sizes, guard)
        self.tensors = [memory.view(*place, info) if info.is_fixed else Slot() for place, info in zip(places, infos)]
        self.scratch = memory.scratch(*scratch_place, scratch_bytes)
        self.housed: set[int] = set()

    def house(self, index: int, offset: int) -> None:
        """Move a tensor into the scratch memory."""
        self.tensors[index] = self._memory.view(self.scratch, offset, self._infos[index])
        self.housed.add(index)

    def poison(self, byte: int) -> None:
        self._memory.write(self._whole, self._cover, np.full(self._cover.sizes, byte, np.uint8))

    def write(self, index: int, array: Array) -> None:
        if isinstance(buffer := self.tensors[index], Slot):
            buffer.lend(_like_a_callers(array, self._guard))
        else:
            self._memory.write(buffer, self._infos[index], np.array(array, order="C"))

    def read(self, index: int) -> Array:
        buffer, info = self.tensors[index], self._infos[index]
        if isinstance(buffer, Slot):
            return buffer.copy()
        array = np.empty(info.sizes, info.dtype)
        self._memory.read(buffer, info, array)
        return array

    def overrun(self) -> int | None:
        """The index of a buffer, with scratch as the last, around which something was written."""
        return None

    def _allocate(self, sizes: Sequence[int], guard: Guard) -> list[tuple[Any, int]]:
        offsets = [0]
        for size in sizes:
            offsets.append(offsets[-1] + _round_up(size + 1, self._memory.alignment))
        self._cover = TensorInfo((offsets.pop(),), np.uint8)
        arena = self._memory.allocate(max(self._memory.size(self._cover), self._cover.size))
        self._whole = self._memory.view(arena, 0, self._cover)
        return [(arena, offset) for offset in offsets]


class HostBuffers(Buffers):
    """Each buffer has pages of its own, with poison around it and, on request, a page that faults on one side."""

    def poison(self, byte: int) -> None:
        self._byte = byte
        for pages, _, _ in self._blocks:
            pages.fill(byte)

    def overrun(self) -> int | None:
        for index, (pages, start, end) in enumerate(self._blocks):
            if (pages[:start] != self._byte).any() or (pages[end:] != self._byte).any():
                return index
        return None

    def _allocate(self, sizes: Sequence[int], guard: Guard) -> list[tuple[Any, int]]:
        self._blocks: list[tuple[Array, int, int]] = []
        for size in sizes:
            readable = _round_up(size + HostMemory.slack, self._memory.alignment)
            pages = _pages(_round_up(readable + HostMemory.slack, mmap.PAGESIZE), fenced=guard is not None)
            start = 0 if guard == "before" else len(pages) - readable
            self._blocks.append((pages, start, start + size))
        return [(pages[start:end], 0) for pages, start, end in self._blocks]


def _like_a_callers(array: Array, guard: Guard) -> Array:
    """A copy with no slack, which on request ends or starts at a page that faults."""
    pages = _pages(_round_up(array.nbytes + 1, mmap.PAGESIZE), fenced=guard is not None)
    pages.fill(0xFF)
    start = {"before": 0, "after": len(pages) - array.nbytes, None: min(array.itemsize, len(pages) - array.nbytes)}[
        guard
    ]
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _pages(nbytes: int, fenced: bool) -> Array:
    block = np.frombuffer(mmap.mmap(-1, nbytes + 2 * mmap.PAGESIZE), np.uint8)
    if fenced:
        protect = ctypes.CDLL(None, use_errno=True).mprotect
        for offset in (0, nbytes + mmap.PAGESIZE):
            if protect(ctypes.c_void_p(block.ctypes.data + offset), ctypes.c_size_t(mmap.PAGESIZE), 0):
                raise OSError(ctypes.get_errno(), "cannot set up a guard page")
    return block[mmap.PAGESIZE : -mmap.PAGESIZE]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
