"""The public interface for a plugin that brings the kernel generator to another kind of CPU.

Such a plugin subclasses `Target`, with `Dot` and `Taps` subclasses for its own instructions, and sets an instance
as the `target` of a `GeneratedBackend`. It gets every layer, fusion and loop nest from here.
"""

from armlite_cpu.backend import GeneratedBackend
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F16, F32, I8, I16, I32, I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value, join
from armlite_cpu.native.llvm import assembly
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.codes import CELL, CodeDot, Step
from armlite_cpu.targets.dots import Dot, Tile
from armlite_cpu.targets.taps import MaxTaps, Pixels, Taps

__all__ = [
    "CELL",
    "F16",
    "F32",
    "I8",
    "I16",
    "I32",
    "I64",
    "U8",
    "Builder",
    "CodeDot",
    "Dot",
    "GeneratedBackend",
    "MaxTaps",
    "Pixels",
    "Pointer",
    "Step",
    "Taps",
    "Target",
    "Tile",
    "Type",
    "Value",
    "assembly",
    "join",
]
