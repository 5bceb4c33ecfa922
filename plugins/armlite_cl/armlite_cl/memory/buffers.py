"""Memory on the device.

A tensor is dense and channels-last, at an aligned offset in an arena, so a reshape is free and a copy is one transfer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import Array
from armlite_cl import shutdown
from armlite_cl.device import Device, keep_after_fork, require_driver


@contextlib.contextmanager
def driver(action: str) -> Iterator[None]:
    """Guards calls to the driver, and explains their failure."""
    require_driver()
    shutdown.enter()
    try:
        yield
    except cl.Error as error:
        raise ArmliteError(
            f"backend 'cl' failed to {action} ({error}); free device memory, use smaller inputs or another backend"
        ) from None
    finally:
        shutdown.leave()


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


class Image(Allocation):
    """An array of the shape `[height, width, 4]`, which kernels read through the texture cache."""

    def __init__(self, device: Device, array: Array) -> None:
        kinds = cl.channel_type
        kind = {"float32": kinds.FLOAT, "float16": kinds.HALF_FLOAT, "uint32": kinds.UNSIGNED_INT32}[array.dtype.name]
        flags, form = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, cl.ImageFormat(cl.channel_order.RGBA, kind)
        with driver(f"allocate an image of {array.nbytes:,} bytes"):
            image = cl.create_image(device.context, flags, form, array.shape[1::-1], None, np.ascontiguousarray(array))
        self.buffer = cast("cl.Buffer", image)
        keep_after_fork(self)


class Arena(Allocation):
    """The memory of one run at a time. It has its own queue unless given one, so that threads never wait."""

    has_kernels = False
    """Whether a frame's kernels are bound to it, so that an earlier run may still be at work there."""

    def __init__(self, device: Device, nbytes: int, queue: cl.CommandQueue | None = None) -> None:
        mappable = cl.mem_flags.ALLOC_HOST_PTR if device.shares_memory else 0
        super().__init__(device, nbytes, cl.mem_flags.READ_WRITE | mappable)
        with driver("make a command queue"):
            self.queue = queue or cl.CommandQueue(device.context, device.handle)
            shutdown.finish_at_exit(self, self.queue)


class View(NamedTuple):
    """Where a tensor lies."""

    arena: Arena
    offset: int
