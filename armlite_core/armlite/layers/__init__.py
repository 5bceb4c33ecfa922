"""The layer types. Each module holds a family: descriptors, validation and the NumPy reference."""

from armlite.descriptor import Descriptor
from armlite.layers import numerics
from armlite.layers.control import If, While
from armlite.layers.convolution import Conv2d, Conv3d, DepthwiseConv2d, TransposeConv2d, TransposeConv3d
from armlite.layers.deferred import Deferred
from armlite.layers.detection import DetectionPostProcess, NonMaxSuppression
from armlite.layers.elementwise import Elementwise, Select
from armlite.layers.gather import Gather, GatherNd
from armlite.layers.indexing import GatherElements, NonZero, OneHot, Range
from armlite.layers.matmul import Attention, FullyConnected, MatMul
from armlite.layers.movement import Broadcast, Concat, Pad, Reshape, ShapeOf, Slice, Split, Tile, Transpose
from armlite.layers.normalization import LocalResponseNorm, Normalize, Softmax
from armlite.layers.pooling import Pool2d, Pool3d
from armlite.layers.quantization import Bitcast, Dequantize, DynamicQuantize, Quantize
from armlite.layers.random import Random
from armlite.layers.recurrent import Activation, Gru, Lstm, Rnn
from armlite.layers.reduction import ArgReduce, Reduce
from armlite.layers.regions import RoiAlign
from armlite.layers.resize import Resize
from armlite.layers.scatter import ScatterElements, ScatterNd
from armlite.layers.signal import Fft
from armlite.layers.sorting import Cumulative, TopK, Unique
from armlite.layers.unary import Cast, Unary
from armlite.layers.window import Window

__all__ = [
    "Activation",
    "ArgReduce",
    "Attention",
    "Bitcast",
    "Broadcast",
    "Cast",
    "Concat",
    "Conv2d",
    "Conv3d",
    "Cumulative",
    "Deferred",
    "DepthwiseConv2d",
    "Dequantize",
    "Descriptor",
    "DetectionPostProcess",
    "DynamicQuantize",
    "Elementwise",
    "Fft",
    "FullyConnected",
    "Gather",
    "GatherElements",
    "GatherNd",
    "Gru",
    "If",
    "LocalResponseNorm",
    "Lstm",
    "MatMul",
    "NonMaxSuppression",
    "NonZero",
    "Normalize",
    "OneHot",
    "Pad",
    "Pool2d",
    "Pool3d",
    "Quantize",
    "Random",
    "Range",
    "Reduce",
    "Reshape",
    "Resize",
    "Rnn",
    "RoiAlign",
    "ScatterElements",
    "ScatterNd",
    "Select",
    "ShapeOf",
    "Slice",
    "Softmax",
    "Split",
    "Tile",
    "TopK",
    "Transpose",
    "TransposeConv2d",
    "TransposeConv3d",
    "Unary",
    "Unique",
    "While",
    "Window",
    "numerics",
]
