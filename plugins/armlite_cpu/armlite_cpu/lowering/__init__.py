"""From layers to operations: a module for each family registers what it takes, and picks and calls kernels."""

from armlite_cpu.lowering import (
    composites,
    control,
    convolution,
    depthwise,
    detection,
    elementwise,
    fft,
    gather,
    matmul,
    movement,
    normalization,
    ordering,
    recurrent,
    reduction,
    resize,
    transposed,
    views,
)
from armlite_cpu.lowering.context import LAYERS, Lowering

__all__ = [
    "LAYERS",
    "Lowering",
    "composites",
    "control",
    "convolution",
    "depthwise",
    "detection",
    "elementwise",
    "fft",
    "gather",
    "matmul",
    "movement",
    "normalization",
    "ordering",
    "recurrent",
    "reduction",
    "resize",
    "transposed",
    "views",
]
