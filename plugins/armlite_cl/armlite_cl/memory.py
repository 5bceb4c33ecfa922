"""Tensors on the device, and the copies to and from the host.

A tensor is dense and channels-last, at an aligned offset in an arena, so a reshape is free and a copy is one transfer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from armlite import ArmliteError, TensorInfo
from armlite.backends import Array, Memory
from armlite_cl.device import Device, keep_after_fork, require_driver


@contextlib.contextmanager
def driver(action: str) -> Iterator[None]:
    """Guards calls to the driver, and explains their failure."""
    require_driver()
    try:
        yield
    except cl.Error as error:
        raise ArmliteError(
            f"backend 'cl' failed to {action} ({error}); free device memory, use smaller inputs or another backend"
        ) from None


class Allocation:
    """One OpenCL buffer, released when nothing refers to it."""

    def __init__(self, device: Device, nbytes: int, flags: int, contents: Array | None = None) -> None:
        if nbytes > device.target.allocation_bytes:
            raise ArmliteError(
                f"the model needs {nbytes:,} bytes in one piece, and {device.name} allows "
                f"{device.target.allocation_bytes:,}; use smaller inputs or another backend"
            )
        with driver(f"allocate {nbytes:,} bytes"):
            self.buffer = cl.Buffer(device.context, flags, max(nbytes, 1), contents)
        keep_after_fork(self)


def upload(device: Device, array: Array) -> Allocation:
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return Allocation(device, array.nbytes, flags, np.ascontiguousarray(array))


class Arena(Allocation):
    """The memory of one run at a time. Each has a queue of its own, so threads never wait for each other's work."""

    def __init__(self, device: Device, nbytes: int) -> None:
        mappable = cl.mem_flags.ALLOC_HOST_PTR if device.shares_memory else 0
        super().__init__(device, nbytes, cl.mem_flags.READ_WRITE | mappable)
        with driver("make a command queue"):
            self.queue = cl.CommandQueue(device.context)


class View(NamedTuple):
    """Where a tensor lies."""

    arena: Arena
    offset: int


class DeviceMemory(Memory):
    """Where the device shares the host's memory, a copy goes through a mapping."""

    name = "cl"

    def __init__(self, device: Device) -> None:
        self._device, self.alignment = device, device.alignment

    def allocate(self, nbytes: int) -> Arena:
        return Arena(self._device, nbytes)

    def view(self, arena: Arena, offset: int, info: TensorInfo) -> View:
        return View(arena, offset)

    def write(self, buffer: View, info: TensorInfo, array: Array) -> None:
        if not array.size:
            return
        arena, offset = buffer
        with driver("copy a tensor to the device"):
            if self._device.shares_memory:
                with _mapped(buffer, info, cl.map_flags.WRITE_INVALIDATE_REGION) as tensor:
                    tensor[...] = array
            else:
                cl.enqueue_copy(arena.queue, arena.buffer, np.ascontiguousarray(array, info.dtype), dst_offset=offset)

    def read(self, buffer: View, info: TensorInfo, array: Array) -> None:
        if not array.size:
            return
        arena, offset = buffer
        with driver("run the model and copy a tensor from the device"):
            if self._device.shares_memory:
                with _mapped(buffer, info, cl.map_flags.READ) as tensor:
                    array[...] = tensor
            else:
                cl.enqueue_copy(arena.queue, array, arena.buffer, src_offset=offset)


@contextlib.contextmanager
def _mapped(view: View, info: TensorInfo, flags: cl.map_flags) -> Iterator[Array]:
    arena, offset = view
    stored, _ = cl.enqueue_map_buffer(arena.queue, arena.buffer, flags, offset, (info.size,), info.dtype)
    assert isinstance(stored.base, cl.MemoryMap)
    try:
        yield stored.reshape(info.sizes)
    finally:
        stored.base.release()
