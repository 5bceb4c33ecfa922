"""How many threads this process can really keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from numbers import Integral
from typing import Any

from armlite.errors import require

MAX_THREADS = 1024


def checked_threads(threads: Any) -> int | None:
    whole = isinstance(threads, Integral) and not isinstance(threads, bool)
    fits = threads is None or (whole and 1 <= threads <= MAX_THREADS)
    require(fits, f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    return None if threads is None else int(threads)


def usable_cores(cgroup_root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The cores that the process may run on, lowered to any CPU quota of its container."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups: set[tuple[str, ...]] = {()}
    with contextlib.suppress(OSError):
        for line in _text(membership).splitlines():
            parts = tuple(filter(None, line.split(":", 2)[-1].split("/")))
            groups.update(parts[: depth + 1] for depth in range(len(parts)))
    quotas = (_quota(os.path.join(cgroup_root, kind, *group)) for kind in ("", "cpu") for group in groups)
    return max(1, math.floor(min(cores, *quotas)))


def _quota(folder: str) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = map(int, " ".join(_text(os.path.join(folder, name)) for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


def _text(path: str) -> str:
    with open(path, encoding="utf-8") as file:  # pathlib would add a tenth to what a compiled file takes to load
        return file.read()
