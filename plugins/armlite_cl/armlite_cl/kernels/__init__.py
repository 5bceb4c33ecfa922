"""The generators of OpenCL C, a module for each family of layers. None of them touches the driver."""

from armlite_cl.kernels.attention import decoding, layer
from armlite_cl.kernels.movement import copies, counting, gather, resize
from armlite_cl.kernels.products import convolution, depthwise, few_bits, matmul
from armlite_cl.kernels.rows import normalization, pooling, reduction
from armlite_cl.kernels.support import LAYERS

__all__ = [
    "LAYERS",
    "convolution",
    "copies",
    "counting",
    "decoding",
    "depthwise",
    "few_bits",
    "gather",
    "layer",
    "matmul",
    "normalization",
    "pooling",
    "reduction",
    "resize",
]
