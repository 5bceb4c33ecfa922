"""What this process's CPU is and can do, according to the operating system and to the CPU itself."""

import contextlib
import ctypes
import functools
import itertools
import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

from armlite.errors import require
from armlite.native import cpuid
from armlite.native.cpus import Cpu
from armlite.native.linker import Image
from armlite.native.mapping import MappedImage

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    auxiliary_entry: int
    bits: int
    sysctl: bytes


_ARM_FEATURES = {
    "dotprod": _Feature(_AT_HWCAP, 1 << 20, b"hw.optional.arm.FEAT_DotProd"),
    "fullfp16": _Feature(_AT_HWCAP, 1 << 9 | 1 << 10, b"hw.optional.arm.FEAT_FP16"),  # scalar and vector
    "i8mm": _Feature(_AT_HWCAP2, 1 << 13, b"hw.optional.arm.FEAT_I8MM"),
}


def architecture() -> str:
    """That of this process. The machine's may differ: Windows on Arm emulates x86-64 programs, and says "ARM64"."""
    if sys.platform == "win32":
        import sysconfig

        return sysconfig.get_platform().removeprefix("win-")
    built_for, _, system = getattr(sys.implementation, "_multiarch", "").partition("-")
    return built_for if system else platform.machine()  # on macOS, where one Python holds both, that follows Rosetta


def is_aarch64() -> bool:
    # Raspberry Pi OS can pair a 64-bit kernel with 32-bit programs.
    return architecture().lower() in ("aarch64", "arm64") and sys.maxsize > 2**32


def machine() -> str | None:
    """The linker's name for the architecture, if it is one of the linker's."""
    is_x86_64 = architecture().lower() in ("x86_64", "amd64") and sys.maxsize > 2**32
    return "aarch64" if is_aarch64() else "x86_64" if is_x86_64 else None


def describe() -> str:
    return f"a {sys.maxsize.bit_length() + 1}-bit Python for {architecture()}"


def name() -> str:
    """What Linux calls the CPU, for people. Where it does not say, as on Arm, the architecture."""
    with contextlib.suppress(OSError, ValueError), open("/proc/cpuinfo", encoding="utf-8") as file:
        for line in itertools.takewhile(str.strip, file):
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return architecture()


def cpu(cores: int) -> Cpu:
    require(kind := machine(), f"compiled files are for 64-bit x86 and Arm, and this is {describe()}; name a CPU")
    return Cpu("native", str(kind), features(), cache_bytes(), cores)


@functools.cache
def cache_bytes() -> int:
    """The size of one core's second-level cache."""
    with contextlib.suppress(OSError, ValueError), open("/sys/devices/system/cpu/cpu0/cache/index2/size") as file:
        return min(max(int(file.read().strip().removesuffix("K")) << 10, 128 << 10), 2 << 20)
    return 512 << 10


def features(load: Callable[[Image], MappedImage] = MappedImage) -> frozenset[str]:
    """Those that every core has, by LLVM's names. A system that cannot be asked is taken to have none."""
    if machine() == "x86_64":
        return cpuid.features(load(cpuid.PROBE)) if sys.platform == "linux" else frozenset()
    try:
        libc = ctypes.CDLL(None)
        has = _in_sysctl if platform.system() == "Darwin" else _in_auxiliary_vector
        return frozenset(name for name, feature in _ARM_FEATURES.items() if has(libc, feature))
    except (AttributeError, OSError, TypeError):
        return frozenset()


def _in_auxiliary_vector(libc: ctypes.CDLL, feature: _Feature) -> bool:
    libc.getauxval.restype = ctypes.c_ulong
    word: int = libc.getauxval(ctypes.c_ulong(feature.auxiliary_entry))
    return word & feature.bits == feature.bits


def _in_sysctl(libc: ctypes.CDLL, feature: _Feature) -> bool:
    answer = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(answer))
    failed = libc.sysctlbyname(feature.sysctl, ctypes.pointer(answer), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return not failed and answer.value != 0
