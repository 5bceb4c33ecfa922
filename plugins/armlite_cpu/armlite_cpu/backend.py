"""The backend: from a subgraph to operations, to steps, to a native workload."""

from __future__ import annotations

import importlib.util
import warnings
from typing import Literal

import numpy as np

from armlite import ArmliteWarning
from armlite.backends import Backend, PlainOptions, Subgraph, Unavailable, Workload
from armlite.native import MAX_THREADS, Cpu
from armlite_cpu.lowering.context import lower_subgraph
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.native import jit, llvm
from armlite_cpu.native.workload import NativeWorkload
from armlite_cpu.scheduling.bands import fuse_bands
from armlite_cpu.scheduling.shares import most_threads, record
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.x86 import Avx2, Avx2Vnni, Avx512, Avx512Vnni

TARGETS = (Avx512Vnni, Avx512, Avx2Vnni, Avx2, Target)
"""Best first."""
_AMD = "sse4a"
"""Only AMD's cores have this feature. Their adders work beside their multipliers, where Intel's share their ports."""


class GeneratedBackend(Backend):
    """A backend on generated kernels. A subclass sets `target` in its constructor."""

    layers = LAYERS
    open_sizes = True
    target: Target
    _runs_here = True

    def aim_at(self, cpu: Cpu) -> None:
        """Compile for a CPU that need not be this one, and load nothing."""
        self.target.triple, self.target.cache_bytes, self._runs_here = cpu.triple, cpu.cache_bytes, False
        self.device = f"{cpu.name} ({self.target.name})"

    def generator_key(self) -> str | None:
        """A `plan_key`, for a subclass whose options and target settle all that it does."""
        if LAYERS.has_foreign:
            return None
        return f"{jit.target_key(self.target)} {self.target.cache_bytes} {self.target.folds} {self.options!r}"

    @np.errstate(all="ignore")  # constants overflow as silently here as they do on ref
    def compile(self, subgraph: Subgraph) -> Workload:
        lowering = lower_subgraph(subgraph, self.target, min(self.threads, MAX_THREADS), self.layers)
        most = most_threads(lowering.operations) if self.threads > 1 else 1
        threads = min(lowering.threads, most)
        steps = record(fuse_bands(lowering.operations, threads, self.target.cache_bytes), threads)
        workload = NativeWorkload(steps, subgraph, lowering, most)
        if self._runs_here:
            workload.load()
        return workload


class CpuOptions(PlainOptions):
    target: Literal["auto", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "portable"] = "auto"
    folding: bool = True


class CpuBackend(GeneratedBackend):
    name = "cpu"
    contract = 1
    rank = 10
    options_model = CpuOptions

    def __init__(self, options: CpuOptions, threads: int, cpu: Cpu | None = None) -> None:
        super().__init__(options, threads)
        features = (cpu or llvm.host()).features
        usable = {kind.name: kind for kind in TARGETS if features.issuperset(kind.needs)}
        if options.target not in ("auto", *usable):
            name = cpu.name if cpu else "this CPU"
            raise Unavailable(f"{name} cannot run the target {options.target!r}; choose from {', '.join(usable)}")
        self.target = usable.get(options.target, next(iter(usable.values())))()
        # With 16 registers, the loads of a folded tile take as long as the multiplications that it saves.
        self.target.folds = options.folding and _AMD in features and self.target.registers == 32
        if cpu:
            self.aim_at(cpu)
        else:
            self.device = f"{llvm.host().cpu} ({self.target.name})"

    def plan_key(self) -> str | None:
        return self.generator_key()

    @classmethod
    def for_cpu(cls, options: CpuOptions, threads: int, cpu: Cpu) -> Backend:
        if cpu.machine == "aarch64" and not importlib.util.find_spec("armlite_neon"):
            warnings.warn("without armlite-neon, code for Arm is much slower; install it", ArmliteWarning, stacklevel=1)
        return cls(options, threads, cpu)
