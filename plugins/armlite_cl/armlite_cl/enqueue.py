"""Enqueuing a list of kernels with the least work for the host, which is what a small model's time is made of."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

Launch = tuple[cl.Kernel, tuple[int], tuple[int]]
"""A kernel whose arguments are set, its number of work items, and the size of its work groups."""


def prepare(queue: cl.CommandQueue, launches: Sequence[Launch]) -> Callable[[], None]:
    """A function that enqueues the launches. The caller must keep the queue and the kernels alive."""
    enqueue = _entry_point()

    def through_pyopencl(first: int = 0) -> None:
        for launch in launches[first:]:
            cl.enqueue_nd_range_kernel(queue, *launch)

    if enqueue is None:
        return through_pyopencl
    calls = []
    for kernel, *sizes in launches:
        handles = (ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(kernel.int_ptr))
        calls.append((*handles, 1, None, *(ctypes.byref(ctypes.c_size_t(size)) for (size,) in sizes), 0, None, None))

    def directly() -> None:
        for index, arguments in enumerate(calls):
            if enqueue(*arguments):
                through_pyopencl(index)  # which frees memory and tries again, or says what is wrong
                return

    return directly


@functools.cache
def _entry_point() -> Any:
    """pyopencl has the driver make an event for each launch, which adds a fifth to its cost. This call need not."""
    try:
        return ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel
    except (OSError, AttributeError):  # not every system finds a symbol through the library that imports it
        return None
