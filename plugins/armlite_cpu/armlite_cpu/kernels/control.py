"""Kernels that only give a status, which makes their step jump or fail."""

from __future__ import annotations

from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import I64, U8
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class Always(Kernel):
    """Gives a status every time."""

    def emit(self, b: Builder, target: Target) -> None:
        b.finish(1)


@dataclass(frozen=True)
class Unless(Kernel):
    """Gives a status unless a bool is true."""

    def emit(self, b: Builder, target: Target) -> None:
        b.finish(b.pointer(U8).load().equals(0).to(I64))


@dataclass(frozen=True)
class CountDown(Kernel):
    """Takes one off an int64, and gives a status once there was none left."""

    def emit(self, b: Builder, target: Target) -> None:
        counter = b.pointer(I64)
        left = counter.load()
        counter.store(left - 1)
        b.finish((left <= 0).to(I64))
