"""The features of an x86-64 CPU, by asking it. An emulator shows its guest the host's /proc/cpuinfo."""

from __future__ import annotations

import ctypes

from armlite.native.linker import Image
from armlite.native.mapping import MappedImage

_CPUID = bytes.fromhex(
    "53 8b07 8b4f08"  # push rbx; mov eax, [rdi]; mov ecx, [rdi + 8]
    "0fa2"  # cpuid
    "8907 895f04 894f08 89570c 5b c3"  # store eax, ebx, ecx and edx from [rdi] on; pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
PROBE = Image("x86_64", _CPUID + _XGETBV, {"cpuid": 0, "xgetbv": len(_CPUID)}, ())

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x80000000
_YMM, _ZMM = 0x06, 0xE6
"""The registers that the operating system must save, as bits of XCR0."""
_FEATURES = {
    # leaf, subleaf, register, bit, and what must be saved
    "fma": (1, 0, _ECX, 12, _YMM),
    "movbe": (1, 0, _ECX, 22, 0),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "bmi": (7, 0, _EBX, 3, 0),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "bmi2": (7, 0, _EBX, 8, 0),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512cd": (7, 0, _EBX, 28, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "lzcnt": (_EXTENDED + 1, 0, _ECX, 5, 0),
    "sse4a": (_EXTENDED + 1, 0, _ECX, 6, 0),
}
_HAS_XGETBV = 1 << 27


def features(probe: MappedImage) -> frozenset[str]:
    """By LLVM's names."""
    cpuid, xgetbv = (ctypes.CFUNCTYPE(ctypes.c_uint32)(probe.addresses[name]) for name in PROBE.symbols)

    def ask(leaf: int, subleaf: int = 0) -> list[int]:
        cpuid(registers := (ctypes.c_uint32 * 4)(leaf, 0, subleaf))
        return list(registers)

    # Past the last leaf a CPU gives that leaf again; past the last subleaf, zeros.
    last = {first: ask(first)[_EAX] for first in (0, _EXTENDED)}
    leaves = {row[:2] for row in _FEATURES.values()}
    answers = {leaf: ask(*leaf) if leaf[0] <= last[leaf[0] & _EXTENDED] else [0] * 4 for leaf in leaves}
    saved = xgetbv() if answers[1, 0][_ECX] & _HAS_XGETBV else 0
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in _FEATURES.items()
        if answers[leaf, subleaf][register] >> bit & 1 and saved & state == state
    )
