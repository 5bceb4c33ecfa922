"""Building kernels into one program, whose binary is cached by device and driver."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterable

import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import DiskCache
from armlite_cl.device import Device, keep_after_fork, require_driver
from armlite_cl.kernels.code import Kernel

# A multiply that is fused into an add rounds once instead of twice, which would change 8-bit results.
_PRELUDE = "#pragma OPENCL FP_CONTRACT OFF\n"
_DOUBLES = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"

_building = threading.Lock()
"""Warning filters are shared by all threads."""


class BuildError(ArmliteError):
    """The driver's compiler refused a program."""


class Program:
    def __init__(self, device: Device, kernels: Iterable[Kernel]) -> None:
        require_driver()
        self.device = device
        # Some drivers write a log for every build, which pyopencl would pass on as a warning.
        with _building, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            self._program = _build(device, _source(device, kernels))
        keep_after_fork(self)

    def instance(self, kernel: Kernel) -> cl.Kernel:
        """A handle with arguments of its own."""
        return cl.Kernel(self._program, kernel.name)

    def can_run(self, kernel: Kernel) -> bool:
        """A kernel that needs many registers may be allowed smaller work groups than the device's own limit."""
        limit = self.instance(kernel).get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device.handle)
        return kernel.group_size <= limit


def _source(device: Device, kernels: Iterable[Kernel]) -> str:
    functions = {kernel.name: kernel.source for kernel in kernels}
    return _PRELUDE + (_DOUBLES if device.target.doubles else "") + "\n".join(functions.values())


def _build(device: Device, source: str) -> cl.Program:
    options = ["-cl-std=CL1.2", "-w"]
    if device.target.exact_division:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    cache = DiskCache("cl")
    key = "\n".join([device.identity, *options, source])
    if binary := cache.get(key):
        with contextlib.suppress(cl.Error):  # a driver may disown its own binary, which costs only a build
            program = cl.Program(device.context, [device.handle], [binary])
            program.build(options)
            return program
    try:
        # False turns off pyopencl's own cache, which is neither private nor bounded.
        program = cl.Program(device.context, source)
        program.build(options, cache_dir=False)  # type: ignore[arg-type]
    except cl.Error as error:
        lines = [line.strip() for line in str(error).splitlines()]
        detail = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"the OpenCL driver could not build its kernel ({detail:.200})") from None
    with contextlib.suppress(cl.Error):
        cache.put(key, bytes(program.binaries[0]))
    return program
