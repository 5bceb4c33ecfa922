"""Command buffers (cl_khr_command_buffer): launches that are recorded once, and then enqueued with one call.

pyopencl does not wrap them. The calls that are used here have the same form in every revision of the extension.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import pyopencl as cl

from armlite_cl.device import keep_after_fork
from armlite_cl.running.enqueue import Launch, driver_function

GPU = cl.device_type.GPU
_POINTER = c_void_p
_SIGNATURES: dict[str, Sequence[Any]] = {
    "clCreateCommandBufferKHR": (_POINTER, c_uint, _POINTER, _POINTER, _POINTER),
    "clCommandNDRangeKernelKHR": (c_int, *[_POINTER] * 4, c_uint, *[_POINTER] * 3, c_uint, *[_POINTER] * 3),
    "clFinalizeCommandBufferKHR": (c_int, _POINTER),
    "clEnqueueCommandBufferKHR": (c_int, c_uint, _POINTER, _POINTER, c_uint, _POINTER, _POINTER),
    "clReleaseCommandBufferKHR": (c_int, _POINTER),
}


class Recording:
    def __init__(self, queue: cl.CommandQueue, functions: dict[str, Any]) -> None:
        self._queue, self._functions = queue, functions
        self._handle = functions["clCreateCommandBufferKHR"](1, byref(c_void_p(queue.int_ptr)), None, byref(c_int()))
        self._enqueue = functions["clEnqueueCommandBufferKHR"]
        keep_after_fork(self)

    @classmethod
    def of(cls, queue: cl.CommandQueue, launches: Sequence[Launch]) -> Recording | None:
        """`None` where the driver cannot record them. The caller must keep the kernels and their buffers alive."""
        if not launches or (functions := _functions(queue.device)) is None:
            return None
        recording = cls(queue, functions)
        return recording if recording._handle and recording._record(launches) else None

    def replay(self) -> bool:
        """False if the driver declines, as some do while the last replay is still under way."""
        return not self._enqueue(0, None, self._handle, 0, None, None)

    def _record(self, launches: Sequence[Launch]) -> bool:
        add, before = self._functions["clCommandNDRangeKernelKHR"], None
        for kernel, items, group in launches:
            sizes, point = (1, None, byref(items), byref(c_size_t(group))), byref(c_uint())
            # Early revisions leave it open whether recorded commands keep the order of their queue.
            if add(self._handle, None, None, kernel.int_ptr, *sizes, int(before is not None), before, point, None):
                return False
            before = point
        return not self._functions["clFinalizeCommandBufferKHR"](self._handle)

    def __del__(self) -> None:
        if self._handle:
            self._functions["clReleaseCommandBufferKHR"](self._handle)


def is_promising(device: cl.Device) -> bool:
    """On a CPU they save nothing, and Intel's driver for CPUs leaks 2 kB for each kernel that it replays."""
    return bool(device.type & GPU) and _functions(device) is not None


@functools.cache
def _functions(device: cl.Device) -> dict[str, Any] | None:
    find = driver_function("clGetExtensionFunctionAddressForPlatform")
    if find is None or "cl_khr_command_buffer" not in device.extensions.split():
        return None
    find.restype = c_void_p
    addresses = {name: find(c_void_p(device.platform.int_ptr), name.encode()) for name in _SIGNATURES}
    if not all(addresses.values()):
        return None
    return {name: ctypes.CFUNCTYPE(*_SIGNATURES[name])(address) for name, address in addresses.items()}
