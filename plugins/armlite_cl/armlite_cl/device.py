"""Finding the OpenCL devices, choosing one, and keeping away from its driver after a fork."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref

# pyopencl reads this as it is imported. Its own caches fail where the user's cache folder cannot be written to.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import numpy as np
import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import Unavailable
from armlite_cl import shutdown
from armlite_cl.kernels.target import DotProduct, Target

DEVICE_VARIABLE = "ARMLITE_CL_DEVICE"

_INSTALL = (
    "install your GPU's OpenCL driver (libmali for Mali, intel-opencl-icd for Intel, mesa-opencl-icd for AMD and "
    "Adreno, NVIDIA's own driver), or pocl-opencl-icd to run OpenCL on the CPU"
)
_FORKED = (
    "an OpenCL driver does not survive a fork, and the parent process had already used it; "
    'start workers with multiprocessing.get_context("spawn"), or use the cpu backend in them'
)
_RUSTICL = (
    "Mesa's rusticl lists a GPU only when the environment variable RUSTICL_ENABLE names its driver: panfrost for Mali, "
    "freedreno for Adreno, iris for Intel, radeonsi for AMD"
)
_DOT_PRODUCTS: dict[str, DotProduct] = {
    "cl_arm_integer_dot_product_accumulate_int8": "arm accumulating",
    "cl_arm_integer_dot_product_int8": "arm",
    "cl_qcom_dot_product8": "qualcomm",
    "cl_khr_integer_dot_product": "khronos",
}

_lock = threading.Lock()
_owners: weakref.WeakSet[object] = weakref.WeakSet()
_forked = False


class Device:
    """A device and its context. The process has one for each device, so that its models can share weights."""

    def __init__(self, handle: cl.Device) -> None:
        self.handle, self.name = handle, _name(handle)
        self.identity = "|".join([self.name, handle.platform.version, handle.version, handle.driver_version])
        """Everything that compiled code and timings depend on."""
        self.shares_memory = _shares_memory(handle)
        self.alignment = max(handle.mem_base_addr_align // 8, 64)
        self.target = _target(handle)
        self.offset_type = np.uint64 if self.target.longs else np.uint32
        """Of the offset that goes with each of a kernel's buffers."""
        # Khronos's dot product is a feature of OpenCL C 3.0. All else is written in 1.2.
        self.build_options = [f"-cl-std=CL{'3.0' if self.target.dot_product == 'khronos' else '1.2'}", "-w"]
        if self.target.exact_division:
            self.build_options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self.context = cl.Context([handle])
        keep_after_fork(self)


def open_device(choice: str | int | None) -> Device:
    with _lock:
        handle = _choose(os.environ.get(DEVICE_VARIABLE, "") if choice is None else str(choice))
        try:
            return _opened(handle)
        except cl.Error as error:
            raise Unavailable(
                f"{_name(handle)} cannot be opened ({error}); check that no other program holds it, and that this "
                "user may open it (on Linux, is in the groups video and render)"
            ) from None


def device_names() -> list[str]:
    """The devices, best first."""
    return [f"{number}: {_name(handle)}" for number, handle in enumerate(_handles())]


def require_driver() -> None:
    """Call before any use of an OpenCL object, which could hang or crash in a forked child."""
    if _forked:
        raise ArmliteError(f"backend 'cl' cannot run here: {_FORKED}")


def keep_after_fork(owner: object) -> None:
    """Never free this holder of OpenCL objects in a forked child: that, too, would call the driver."""
    _owners.add(owner)


def _target(handle: cl.Device) -> Target:
    extensions, floats, config = handle.extensions.split(), handle.single_fp_config, cl.device_fp_config
    as_ieee = config.ROUND_TO_NEAREST | config.INF_NAN
    tensor_cores = "cl_nv_device_attribute_query" in extensions and handle.compute_capability_major_nv >= 8
    return Target(
        compute_units=handle.max_compute_units,
        group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_bytes=handle.local_mem_size,
        allocation_bytes=handle.max_mem_alloc_size,
        large=not _shares_memory(handle) and handle.local_mem_type == cl.device_local_mem_type.LOCAL,
        exact_division=bool(floats & config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        doubles="cl_khr_fp64" in extensions,
        longs=handle.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        rounds_to_nearest=bool(floats & config.ROUND_TO_NEAREST),
        infinities=bool(floats & config.INF_NAN),
        half_arithmetic="cl_khr_fp16" in extensions and handle.half_fp_config & as_ieee == as_ieee,
        dot_product=None if tensor_cores else _dot_product(handle, extensions),
        matrix_unit="ptx" if tensor_cores else None,
        relay="ptx" if tensor_cores else None,
        image_size=(handle.image2d_max_width, handle.image2d_max_height) if handle.image_support else (0, 0),
        prefers_images="adreno" in f"{handle.name} {handle.version}".lower(),
    )


def _dot_product(handle: cl.Device, extensions: list[str]) -> DotProduct | None:
    """A maker's own extension comes first: it is sure to be an instruction, where Khronos's may be emulated."""
    for extension, kind in _DOT_PRODUCTS.items():
        if extension in extensions and (kind != "khronos" or handle.version.startswith("OpenCL 3")):
            return kind
    return None


def _choose(wanted: str) -> cl.Device:
    handles = _handles()
    if wanted.isdecimal() and int(wanted) < len(handles):
        return handles[int(wanted)]
    for handle in handles:
        # A small number is a mistaken position, not part of a name.
        if wanted.lower() in _name(handle).lower() and not (wanted.isdecimal() and len(wanted) < 3):
            return handle
    raise Unavailable(
        f"no OpenCL device matches {wanted!r}; set the option device, or {DEVICE_VARIABLE}, to the number or "
        f"part of the name of one of these: {'; '.join(device_names())}"
        + (f". {_RUSTICL}" if _has_idle_rusticl() else "")
    )


def _handles() -> list[cl.Device]:
    if _forked:
        raise Unavailable(_FORKED)
    _watch_for_forks_and_exit()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    if not platforms:
        raise Unavailable(f"no OpenCL driver is installed; {_INSTALL}")
    # A driver that is registered twice lists its platform twice.
    handles = dict.fromkeys(handle for platform in platforms for handle in _usable_devices(platform))
    if not handles:
        names = ", ".join(sorted({platform.name for platform in platforms}))
        access = "check that this user may open the GPU (on Linux, is in the groups video and render)"
        advice = f"{_RUSTICL}. Set that, and {access}" if _has_idle_rusticl() else f"{access}, or {_INSTALL}"
        raise Unavailable(f"the OpenCL drivers ({names}) find no device; {advice}")
    return sorted(handles, key=_merit, reverse=True)


def _has_idle_rusticl() -> bool:
    return any("rusticl" in platform.name.lower() and not _usable_devices(platform) for platform in cl.get_platforms())


def _usable_devices(platform: cl.Platform) -> list[cl.Device]:
    try:
        return [d for d in platform.get_devices() if d.available and d.compiler_available and d.endian_little]
    except cl.Error:
        return []


def _merit(handle: cl.Device) -> tuple[bool, bool, int]:
    is_gpu = bool(handle.type & cl.device_type.GPU)
    return is_gpu, not _shares_memory(handle), handle.max_compute_units * handle.max_clock_frequency


def _shares_memory(handle: cl.Device) -> bool:
    try:
        return bool(handle.host_unified_memory)
    except cl.Error:  # OpenCL 2.0 made the question optional
        return False


def _name(handle: cl.Device) -> str:
    return f"{handle.name.strip()} ({handle.platform.name.strip()})"


@functools.cache
def _opened(handle: cl.Device) -> Device:
    return Device(handle)


@functools.cache
def _watch_for_forks_and_exit() -> None:
    shutdown.guard_exit()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_abandon_driver)


def _abandon_driver() -> None:
    global _forked, _lock
    _forked, _lock = True, threading.Lock()
    # A reference that nothing holds outlasts even the interpreter's shutdown.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_owners)))
