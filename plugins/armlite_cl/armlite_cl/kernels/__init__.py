"""The generators of OpenCL C, a module for each family of layers. None of them touches the driver."""

from armlite_cl.kernels import (
    convolution,
    depthwise,
    gather,
    matmul,
    movement,
    normalization,
    pooling,
    reduction,
    resize,
)
from armlite_cl.kernels.support import LAYERS

__all__ = [
    "LAYERS",
    "convolution",
    "depthwise",
    "gather",
    "matmul",
    "movement",
    "normalization",
    "pooling",
    "reduction",
    "resize",
]
