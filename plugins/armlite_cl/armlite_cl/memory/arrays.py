"""A user's `pyopencl.array.Array`, as an input or in `out=`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import Array, DeviceArray
from armlite_cl.memory.buffers import driver


class ClArray(DeviceArray):
    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, array.dtype)
        self._array, self.buffer, self.offset = array, array.base_data, array.offset
        self.context: cl.Context | None = None
        """An empty array has none."""
        if not array.size:
            return
        if not isinstance(self.buffer, cl.MemoryObjectHolder):
            raise ArmliteError("it is in shared virtual memory; allocate it as a buffer, as pyopencl does by default")
        if not _is_dense(array):
            raise ArmliteError(f"it has the strides {array.strides}; make it dense, in C order")
        with driver("look at an array"):
            self.context, room = map(array.base_data.get_info, (cl.mem_info.CONTEXT, cl.mem_info.SIZE))
        if not 0 <= array.offset <= room - array.nbytes:
            raise ArmliteError(f"its {array.nbytes:,} bytes at {array.offset:,} lie outside its buffer of {room:,}")

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        arrays = sys.modules.get("pyopencl.array")  # slow to import, and whoever has an array has done so
        return cls(value) if arrays and isinstance(value, arrays.Array) else None

    def read(self, array: Array) -> None:
        self._with_host(array, self.buffer, src_offset=self.offset)

    def write(self, array: Array) -> None:
        self._with_host(self.buffer, array, dst_offset=self.offset)

    def in_turn(self, queue: cl.CommandQueue, enqueue: Callable[[list[cl.Event]], cl.Event]) -> cl.Event:
        """Enqueue a command after the array's events and all that is on its queue, and before what comes there next.

        A kernel that is launched by hand leaves no event on its arrays, so those alone would not do.
        """
        own, earlier = self._array.queue, list(self._array.events)
        is_apart = own is not None and not (own == queue and _is_in_order(own))
        if is_apart:
            earlier.append(cl.enqueue_marker(own))
        for other in {event.command_queue for event in earlier} - {None, queue}:
            other.flush()  # or it may never start what this waits for
        event = enqueue(earlier)
        queue.flush()
        if is_apart:
            cl.enqueue_barrier(own, [event])
        self._array.add_event(event)
        return event

    def _with_host(self, destination: Any, source: Any, **offset: Any) -> None:
        if self.context is not None:
            with driver("copy an array between the device and the host"):
                queue = self._array.queue or cl.CommandQueue(self.context)
                copy = partial(cl.enqueue_copy, queue, destination, source, **offset)
                self.in_turn(queue, lambda after: copy(wait_for=after)).wait()  # the event then lets go of the array


def _is_dense(array: Any) -> bool:
    step = array.dtype.itemsize
    for size, stride in zip(array.shape[::-1], array.strides[::-1]):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _is_in_order(queue: cl.CommandQueue) -> bool:
    return not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
