"""From layers to operations: a module for each family registers what it takes, and picks and calls kernels."""

from armlite_cpu.lowering import convolution, depthwise, elementwise, matmul, movement, normalization, reduction, views
from armlite_cpu.lowering.context import LAYERS, Lowering

__all__ = [
    "LAYERS",
    "Lowering",
    "convolution",
    "depthwise",
    "elementwise",
    "matmul",
    "movement",
    "normalization",
    "reduction",
    "views",
]
