"""Enqueuing a list of kernels with the least work for the host, which is what a small model's time is made of."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyopencl as cl


class Launch(NamedTuple):
    kernel: cl.Kernel
    items: ctypes.c_size_t
    """It may change between runs, and a launch with none is left out."""
    group_size: int

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self.kernel, (self.items.value,), (self.group_size,))


def prepare(queue: cl.CommandQueue, launches: Sequence[Launch]) -> Callable[[], None]:
    """A function that enqueues the launches. The caller must keep the queue and the kernels alive."""
    enqueue = _entry_point()

    def through_pyopencl(first: int = 0) -> None:
        for launch in launches[first:]:
            if launch.items:
                launch.enqueue(queue)

    if enqueue is None:
        return through_pyopencl
    calls = []
    for kernel, items, group_size in launches:
        handles = (ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(kernel.int_ptr))
        sizes = (ctypes.byref(items), ctypes.byref(ctypes.c_size_t(group_size)))
        calls.append((items, (*handles, 1, None, *sizes, 0, None, None)))

    def directly() -> None:
        for index, (items, arguments) in enumerate(calls):
            if items and enqueue(*arguments):
                through_pyopencl(index)  # which frees memory and tries again, or says what is wrong
                return

    return directly


def _entry_point() -> Any:
    """pyopencl has the driver make an event for each launch, which adds a fifth to its cost. This call need not."""
    return driver_function("clEnqueueNDRangeKernel")


@functools.cache
def driver_function(name: str) -> Any:
    try:
        return ctypes.CDLL(cl._cl.__file__)[name]
    except (OSError, AttributeError):  # not every system finds a symbol through the library that imports it
        return None
