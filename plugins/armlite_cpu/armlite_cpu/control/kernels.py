"""Kernels that steer a program. A status makes their step jump or fail."""

from __future__ import annotations

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I64, U8, Type
from armlite_cpu.targets.base import Target


class Always(Kernel, frozen=True):
    """Gives a status every time."""

    def emit(self, b: Builder, target: Target) -> None:
        b.finish(1)


class Unless(Kernel, frozen=True):
    """Gives a status unless a bool is true."""

    def emit(self, b: Builder, target: Target) -> None:
        b.finish(b.pointer(U8).load().equals(0).to(I64))


class CountDown(Kernel, frozen=True):
    """Takes one off an int64, and gives a status once there was none left."""

    def emit(self, b: Builder, target: Target) -> None:
        counter = b.pointer(I64)
        left = counter.load()
        counter.store(left - 1)
        b.finish((left <= 0).to(I64))


class WriteNumbers(Kernel, frozen=True):
    """Its arguments are an address, and the integers to store there."""

    type: Type
    length: int

    def emit(self, b: Builder, target: Target) -> None:
        output = b.pointer(self.type)
        for index in range(self.length):
            (output + index).store(b.integer().to(self.type))


class Differs(Kernel, frozen=True):
    """Its arguments are an address and some integers. It gives a status unless those are the int64s there."""

    length: int

    def emit(self, b: Builder, target: Target) -> None:
        stored = b.pointer(I64)
        for index in range(self.length):
            with b.when((stored + index).load().differs(b.integer())):
                b.finish(1)
