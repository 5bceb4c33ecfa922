"""The backend: from a subgraph to operations, to steps, to a native workload."""

from __future__ import annotations

from typing import Literal

import numpy as np

from armlite.backends import Backend, Options, Subgraph, Unavailable, Workload
from armlite_cpu.bands import fuse_bands
from armlite_cpu.lowering.context import lower_subgraph
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.native import llvm
from armlite_cpu.native.runner import MAX_THREADS
from armlite_cpu.native.workload import NativeWorkload
from armlite_cpu.schedule import schedule, usable_threads
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.x86 import Avx2, Avx2Vnni, Avx512, Avx512Vnni

TARGETS = (Avx512Vnni, Avx512, Avx2Vnni, Avx2, Target)
"""Best first."""


class GeneratedBackend(Backend):
    """A backend on generated kernels. A subclass sets `target` in its constructor."""

    layers = LAYERS
    target: Target

    @np.errstate(all="ignore")  # constants overflow as silently here as they do on ref
    def compile(self, subgraph: Subgraph) -> Workload:
        lowering = lower_subgraph(subgraph, self.target, min(self.threads, MAX_THREADS), self.layers)
        threads = usable_threads(lowering.operations, lowering.threads)
        steps = schedule(fuse_bands(lowering.operations, threads, self.target.cache_bytes), threads)
        return NativeWorkload(steps, subgraph, self.target, threads, lowering.kept)


class CpuOptions(Options):
    target: Literal["auto", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "portable"] = "auto"


class CpuBackend(GeneratedBackend):
    name = "cpu"
    contract = 1
    rank = 10
    options_model = CpuOptions

    def __init__(self, options: CpuOptions, threads: int) -> None:
        super().__init__(options, threads)
        usable = {kind.name: kind for kind in TARGETS if llvm.host().features.issuperset(kind.needs)}
        if options.target not in ("auto", *usable):
            raise Unavailable(f"this CPU cannot run the target {options.target!r}; choose from {', '.join(usable)}")
        self.target = usable.get(options.target, next(iter(usable.values())))()
        self.device = f"{llvm.host().cpu} ({self.target.name})"
