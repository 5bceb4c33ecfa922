"""The CPUs that a model can be compiled for, by the names that people know."""

import re
from typing import NamedTuple

from armlite.errors import ArmliteError, did_you_mean


class Cpu(NamedTuple):
    name: str
    machine: str
    """Either "x86_64" or "aarch64"."""
    features: frozenset[str]
    """By LLVM's names. Only those that decide on a kernel are listed."""
    cache_bytes: int
    """The second-level cache that tiles are fitted to."""
    cores: int = 4
    """How many threads the work is cut for, unless the user says."""

    @property
    def triple(self) -> str:
        return f"{self.machine}-unknown-linux-gnu"


_ARM_8_2 = "dotprod fullfp16"
_ARM_8_6 = f"{_ARM_8_2} i8mm"
_V3 = "avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512dq avx512vl avx512cd"

_KINDS = (
    # names, architecture, features, KiB of cache
    ("cortex-a53 raspberry-pi-3 raspberry-pi-zero-2 armv8-a", "aarch64", "", 512),
    ("cortex-a72 cortex-a57 cortex-a73 raspberry-pi-4 jetson-nano", "aarch64", "", 1024),
    ("cortex-a55", "aarch64", _ARM_8_2, 128),
    ("cortex-a76 cortex-a77 cortex-a78 raspberry-pi-5 rk3588 armv8.2-a", "aarch64", _ARM_8_2, 512),
    ("jetson-orin", "aarch64", _ARM_8_2, 256),
    ("neoverse-n1 cortex-x1 graviton2 ampere-altra", "aarch64", _ARM_8_2, 1024),
    ("cortex-a710 cortex-a720", "aarch64", _ARM_8_6, 512),
    ("neoverse-v1 neoverse-n2 graviton3", "aarch64", _ARM_8_6, 1024),
    ("neoverse-v2 graviton4", "aarch64", _ARM_8_6, 2048),
    ("x86-64 x86-64-v2", "x86_64", "", 512),
    ("x86-64-v3 znver2 znver3", "x86_64", _V3, 512),
    ("alderlake", "x86_64", f"{_V3} avxvnni", 1024),
    ("x86-64-v4", "x86_64", _V4, 1024),
    ("cascadelake icelake-server", "x86_64", f"{_V4} avx512vnni", 1024),
    ("znver4 znver5", "x86_64", f"{_V4} avx512vnni sse4a", 1024),
    ("sapphirerapids", "x86_64", f"{_V4} avx512vnni", 2048),
)
CPUS = {
    name: Cpu(name, machine, frozenset(features.split()), cache << 10)
    for names, machine, features, cache in _KINDS
    for name in names.split()
}


def named(name: str) -> Cpu:
    """Case, spaces, hyphens and underscores make no difference."""
    if cpu := {_bare(known): cpu for known, cpu in CPUS.items()}.get(_bare(name)):
        return cpu
    raise ArmliteError(f"there is no CPU {name!r}{did_you_mean(name, CPUS)}; choose from native, {', '.join(CPUS)}")


def _bare(name: str) -> str:
    return re.sub(r"[ _-]", "", name.lower())
