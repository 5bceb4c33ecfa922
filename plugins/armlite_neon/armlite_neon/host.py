"""What the CPU can do, according to the operating system. LLVM's own list leaves some features out."""

from __future__ import annotations

import ctypes
import platform
import sys
from typing import NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    auxiliary_entry: int
    bits: int
    sysctl: bytes


_FEATURES = {
    "dotprod": _Feature(_AT_HWCAP, 1 << 20, b"hw.optional.arm.FEAT_DotProd"),
    "fullfp16": _Feature(_AT_HWCAP, 1 << 9 | 1 << 10, b"hw.optional.arm.FEAT_FP16"),  # scalar and vector
    "i8mm": _Feature(_AT_HWCAP2, 1 << 13, b"hw.optional.arm.FEAT_I8MM"),
}


def is_aarch64() -> bool:
    # Raspberry Pi OS can pair a 64-bit kernel with 32-bit programs.
    return platform.machine().lower() in ("aarch64", "arm64") and sys.maxsize > 2**32


def describe() -> str:
    return f"a {sys.maxsize.bit_length() + 1}-bit Python on {platform.machine()}"


def features() -> frozenset[str]:
    """Those that every core has, by LLVM's names. A system that cannot be asked is taken to have none."""
    try:
        libc = ctypes.CDLL(None)
        has = _in_sysctl if platform.system() == "Darwin" else _in_auxiliary_vector
        return frozenset(name for name, feature in _FEATURES.items() if has(libc, feature))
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
