"""The entry point: the backend, and its choice of a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from armlite import ArmliteError
from armlite.backends import Backend, PlainOptions, Unavailable, hookimpl
from armlite.native import Cpu, host
from armlite_cpu.generator import GeneratedBackend


class NeonOptions(PlainOptions):
    target: Literal["auto", "i8mm", "dotprod", "neon"] = "auto"
    precision: Literal["fp32", "fp16"] = "fp32"


class NeonBackend(GeneratedBackend):
    name = "neon"
    contract = 1
    rank = 20
    options_model = NeonOptions

    def __init__(self, options: NeonOptions, threads: int, cpu: Cpu | None = None) -> None:
        super().__init__(options, threads)
        if cpu and cpu.machine != "aarch64":
            raise Unavailable(f"it needs a 64-bit Arm CPU, and {cpu.name} is {cpu.machine}; name one with cpu= (--cpu)")
        if not (cpu or host.is_aarch64()):
            raise Unavailable(f"it needs a 64-bit Arm CPU and Python, and this is {host.describe()}; use 'cpu' here")
        from armlite_neon.targets import TARGETS  # every machine loads this plugin, and few get this far

        name, features = (cpu.name, cpu.features) if cpu else ("this CPU", host.features())
        usable = [tier for tier, kinds in TARGETS.items() if features.issuperset(kinds["fp32"].needs)]
        tier = usable[0] if options.target == "auto" else options.target
        # Being unavailable instead would hand the model to a slower backend without a word.
        if tier not in usable:
            raise ArmliteError(f"{name} cannot run neon's target {tier!r}; choose from {', '.join(usable)}")
        kind = TARGETS[tier][options.precision]
        if not features.issuperset(kind.needs):
            raise ArmliteError(f"{name} has no half-precision arithmetic; leave out precision='fp16'")
        self.target = kind()
        self.device = f"AArch64 ({kind.name})"
        if cpu:
            self.aim_at(cpu)

    def plan_key(self) -> str | None:
        return self.generator_key()

    @classmethod
    def for_cpu(cls, options: NeonOptions, threads: int, cpu: Cpu) -> Backend:
        return cls(options, threads, cpu)


@hookimpl
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    register(NeonBackend)
