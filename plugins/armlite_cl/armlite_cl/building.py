"""Building kernels into one program, whose binary is cached by device and driver."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterable

import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import DiskCache
from armlite_cl.device import Device, keep_after_fork
from armlite_cl.kernels.code import Kernel
from armlite_cl.memory import driver

# A multiply that is fused into an add rounds once instead of twice, which would change 8-bit results.
_PRELUDE = "#pragma OPENCL FP_CONTRACT OFF\n"
_DOUBLES = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"

_building = threading.Lock()
"""Warning filters are shared by all threads."""


class BuildError(ArmliteError):
    """The driver's compiler refused a program."""


class Program:
    def __init__(self, device: Device, kernels: Iterable[Kernel] | str, language: str | None = None) -> None:
        """From kernels, or from the `source` of an earlier program and the version of OpenCL C that it needs."""
        self.device = device
        self.source = kernels if isinstance(kernels, str) else "\n".join({k.name: k.source for k in kernels}.values())
        options = [f"-cl-std=CL{language}" if language and o.startswith("-cl-std") else o for o in device.build_options]
        # Some drivers write a log for every build, which pyopencl would pass on as a warning.
        with (
            driver("build"),
            _building,
            warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
        ):
            self._program = _build(device, _PRELUDE + _DOUBLES * device.target.doubles + self.source, options)
        keep_after_fork(self)

    def instance(self, name: str) -> cl.Kernel:
        """A handle on a kernel, with arguments of its own."""
        return cl.Kernel(self._program, name)

    def limits(self, name: str) -> tuple[int, int]:
        """The largest work group that a kernel is allowed, and the bytes of local memory that it takes."""
        ask, facts, handle = self.instance(name).get_work_group_info, cl.kernel_work_group_info, self.device.handle
        return ask(facts.WORK_GROUP_SIZE, handle), ask(facts.LOCAL_MEM_SIZE, handle)

    def can_run(self, kernel: Kernel) -> bool:
        """A kernel that needs many registers may be allowed smaller work groups than the device's own limit."""
        return kernel.group_size <= self.limits(kernel.name)[0]


def _build(device: Device, source: str, options: list[str]) -> cl.Program:
    cache = DiskCache("cl")
    key = "\n".join([device.identity, *options, source])
    if binary := cache.get(key):
        with contextlib.suppress(cl.Error):  # a driver may disown its own binary, which costs only a build
            program = cl.Program(device.context, [device.handle], [binary])
            program.build(options, [device.handle])
            return program
    try:
        # False turns off pyopencl's own cache, which is neither private nor bounded.
        program = cl.Program(device.context, source)
        program.build(options, [device.handle], cache_dir=False)  # type: ignore[arg-type]
    except cl.Error as error:
        lines = [line.strip() for line in str(error).splitlines()]
        detail = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"the OpenCL driver could not build its kernel ({detail:.200})") from None
    with contextlib.suppress(cl.Error):
        place = program.devices.index(device.handle)  # a user's context may have several
        cache.put(key, bytes(program.binaries[place]))
    return program
