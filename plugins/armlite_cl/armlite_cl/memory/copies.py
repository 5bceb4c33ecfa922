"""The device as a `Memory`: copies to and from the host, and to and from the user's own arrays."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyopencl as cl

from armlite import ArmliteError, TensorInfo
from armlite.backends import Array, DeviceArray, Memory
from armlite_cl.device import Device, keep_after_fork
from armlite_cl.memory.arrays import ClArray
from armlite_cl.memory.buffers import Arena, View, driver
from armlite_cl.memory.queues import is_busy, leave_under_way

LARGE_BYTES = 1 << 20
"""An upload that is worth a second copy, on the mere chance that there is work to overlap with."""


class DeviceMemory(Memory):
    """Where the device shares the host's memory, a copy goes through a mapping."""

    name = "cl"

    def __init__(self, device: Device, queue: cl.CommandQueue | None = None) -> None:
        """`queue` is the user's, for all the work."""
        self._device, self._queue, self.alignment = device, queue, device.alignment
        self._stagings: weakref.WeakKeyDictionary[Arena, dict[tuple[int, int], _Staging]] = weakref.WeakKeyDictionary()
        keep_after_fork(self)

    def allocate(self, nbytes: int) -> Arena:
        return Arena(self._device, nbytes, self._queue)

    def view(self, arena: Arena, offset: int, info: TensorInfo) -> View:
        return View(arena, offset)

    def write(self, buffer: View, info: TensorInfo, array: Array) -> None:
        if not array.size:
            return
        arena, offset = buffer
        with driver("copy a tensor to the device"):
            may_wait = is_busy(arena.queue) or (self._queue is not None and array.nbytes >= LARGE_BYTES)
            if may_wait and arena.has_kernels:
                self._staging(buffer, array.nbytes).send(np.ascontiguousarray(array, info.dtype), buffer)
            elif self._device.shares_memory:
                with _mapped(buffer, info, cl.map_flags.WRITE_INVALIDATE_REGION) as tensor:
                    tensor[...] = array
            else:
                cl.enqueue_copy(arena.queue, arena.buffer, np.ascontiguousarray(array, info.dtype), dst_offset=offset)
            _settle(arena)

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
            _settle(arena)

    def holds(self, array: DeviceArray) -> bool:
        if not isinstance(array, ClArray) or array.context is None:
            return False
        if array.context != self._device.context:
            raise ArmliteError(
                "it is in another OpenCL context than the model; make it on armlite_cl.command_queue(), "
                "or give the model your queue with options={'cl': {'queue': queue}}"
            )
        return True

    def copy_in(self, buffer: View, info: TensorInfo, array: ClArray) -> None:
        queue, own = buffer.arena.queue, (buffer.arena.buffer, buffer.offset)
        with driver("copy an array within the device"):
            array.in_turn(queue, partial(copy_within, queue, own, (array.buffer, array.offset), info.nbytes))

    def copy_out(self, buffer: View, info: TensorInfo, array: ClArray) -> None:
        queue, own = buffer.arena.queue, (buffer.arena.buffer, buffer.offset)
        with driver("copy an array within the device"):
            event = array.in_turn(queue, partial(copy_within, queue, (array.buffer, array.offset), own, info.nbytes))
            leave_under_way(queue, event)

    def _staging(self, view: View, nbytes: int) -> _Staging:
        stagings = self._stagings.setdefault(view.arena, {})
        if (view.offset, nbytes) not in stagings:
            stagings[view.offset, nbytes] = _Staging(self._device, nbytes)
        return stagings[view.offset, nbytes]


def _settle(arena: Arena) -> None:
    """A copy or an unmapping may outlast its call, and the kernels that use a carried cache are on another queue."""
    if not arena.has_kernels:
        arena.queue.finish()


@contextlib.contextmanager
def _mapped(view: View, info: TensorInfo, flags: cl.map_flags) -> Iterator[Array]:
    arena, offset = view
    stored, _ = cl.enqueue_map_buffer(arena.queue, arena.buffer, flags, offset, (info.size,), info.dtype)
    assert isinstance(stored.base, cl.MemoryMap)
    try:
        yield stored.reshape(info.sizes)
    finally:
        stored.base.release()


class _Staging(Arena):
    """Takes an upload on a queue of its own, while the kernels before it still use the tensor's place."""

    _emptied: cl.Event | None = None

    def send(self, array: Array, view: View) -> None:
        arena, offset = view
        filled = cl.enqueue_copy(self.queue, self.buffer, array, wait_for=[self._emptied] if self._emptied else None)
        self._emptied = copy_within(arena.queue, (arena.buffer, offset), (self.buffer, 0), array.nbytes, [filled])
        arena.queue.flush()


def copy_within(
    queue: cl.CommandQueue, to: tuple[cl.Buffer, int], source: tuple[cl.Buffer, int], nbytes: int, after: list[cl.Event]
) -> cl.Event:
    return cl.enqueue_copy(
        queue, to[0], source[0], byte_count=nbytes, src_offset=source[1], dst_offset=to[1], wait_for=after
    )
