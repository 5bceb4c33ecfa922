"""Machine code as plain data, and running it. This needs NumPy and the standard library, and nothing else."""

from armlite.native.cpus import Cpu
from armlite.native.executable import Binding, Executable, Function, NativeCode
from armlite.native.program import (
    LINE,
    MAX_THREADS,
    SLICE_CYCLES,
    Base,
    Header,
    OpenOutput,
    Outcome,
    Program,
    Region,
    Shared,
)
from armlite.native.signals import HeldSignals

__all__ = [
    "LINE",
    "MAX_THREADS",
    "SLICE_CYCLES",
    "Base",
    "Binding",
    "Cpu",
    "Executable",
    "Function",
    "Header",
    "HeldSignals",
    "NativeCode",
    "OpenOutput",
    "Outcome",
    "Program",
    "Region",
    "Shared",
]
