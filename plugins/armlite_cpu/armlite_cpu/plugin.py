"""The entry point."""

from __future__ import annotations

from collections.abc import Callable

from armlite.backends import Backend, hookimpl
from armlite_cpu.backend import CpuBackend


@hookimpl
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    register(CpuBackend)
