"""From layers to operations: a module for each family registers what it takes, and picks and calls kernels."""

from armlite_cpu.lowering import (
    control,
    convolution,
    depthwise,
    elementwise,
    gather,
    matmul,
    movement,
    normalization,
    reduction,
    resize,
    transposed,
    views,
)
from armlite_cpu.lowering.context import LAYERS, Lowering

__all__ = [
    "LAYERS",
    "Lowering",
    "control",
    "convolution",
    "depthwise",
    "elementwise",
    "gather",
    "matmul",
    "movement",
    "normalization",
    "reduction",
    "resize",
    "transposed",
    "views",
]
