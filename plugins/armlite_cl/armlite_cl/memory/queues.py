"""Queues that are shared with the user, and work that outlasts the run that enqueued it."""

from __future__ import annotations

import functools
import threading
import weakref

import pyopencl as cl

from armlite import ArmliteError
from armlite_cl import shutdown
from armlite_cl.device import Device, device_names, keep_after_fork
from armlite_cl.memory.buffers import driver

_lock = threading.Lock()
_devices: weakref.WeakValueDictionary[tuple[int, int], Device] = weakref.WeakValueDictionary()
"""By context and handle, so that the models of one context share their weights."""


class _Held:
    """A queue that is finished at exit, with the last event that a run has left on it."""

    def __init__(self, queue: cl.CommandQueue, event: cl.Event | None = None) -> None:
        self.queue, self.event = queue, event
        keep_after_fork(self)
        shutdown.finish_at_exit(self, queue)

    @property
    def is_busy(self) -> bool:
        return self.event is not None and self.event.command_execution_status > cl.command_execution_status.COMPLETE


_under_way: dict[int, _Held] = {}


def shared_queue(device: Device) -> cl.CommandQueue:
    with driver("make a command queue"), _lock:
        return _shared(device).queue


@functools.cache
def _shared(device: Device) -> _Held:
    _devices[device.context.int_ptr, device.handle.int_ptr] = device
    return _Held(cl.CommandQueue(device.context))


def device_of(queue: object) -> Device:
    """The device of a user's queue, in the user's context."""
    if not isinstance(queue, cl.CommandQueue):
        raise ArmliteError(f"cl's option queue must be a pyopencl.CommandQueue, not {queue!r:.60}")
    device_names()  # which refuses a forked child, and watches for later forks
    with driver("open the queue's device"), _lock:
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ArmliteError("cl's option queue must run its commands in order; make another queue in that context")
        key = queue.context.int_ptr, queue.device.int_ptr
        if (device := _devices.get(key)) is None:
            device = _devices[key] = Device(queue.device)
            device.context = queue.context
        return device


def leave_under_way(queue: cl.CommandQueue, event: cl.Event) -> None:
    """Note the end of work that nothing waits for. Its model may be gone by the time the process exits."""
    with _lock:
        for key in [key for key, held in _under_way.items() if not held.is_busy]:
            del _under_way[key]
        _under_way[queue.int_ptr] = _Held(queue, event)


def is_busy(queue: cl.CommandQueue) -> bool:
    """Whether an earlier run is still at work on it."""
    held = _under_way.get(queue.int_ptr) if _under_way else None
    return held is not None and held.is_busy
