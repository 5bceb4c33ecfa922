"""The layer types. Each module holds a family: descriptors, validation and the NumPy reference."""

from armlite.descriptor import Descriptor
from armlite.layers import fixed_point, numerics
from armlite.layers.attention import Attention
from armlite.layers.control import If, Unsuited, While
from armlite.layers.convolution import Conv2d, Conv3d, DepthwiseConv2d, TransposeConv2d, TransposeConv3d
from armlite.layers.decoding import Append, Rotary
from armlite.layers.deferred import Deferred
from armlite.layers.detection import DetectionPostProcess, NonMaxSuppression
from armlite.layers.elementwise import Elementwise, Select
from armlite.layers.gather import Gather, GatherNd
from armlite.layers.indexing import GatherElements, NonZero, OneHot, Range
from armlite.layers.matmul import FullyConnected, MatMul
from armlite.layers.movement import Broadcast, Concat, Pad, Reshape, Slice, Split, Tile, Transpose
from armlite.layers.normalization import LocalResponseNorm, Normalize, Softmax
from armlite.layers.packed import Packed, PackedFullyConnected, PackedGather, Unpack
from armlite.layers.pooling import Pool2d, Pool3d
from armlite.layers.quantization import Bitcast, Dequantize, DynamicQuantize, Quantize
from armlite.layers.random import Random
from armlite.layers.random_bits import RandomBits
from armlite.layers.recurrent import Activation, Gru, Lstm, Recurrent, Rnn
from armlite.layers.recurrent_integer import GATE_BITS, IntegerLstm
from armlite.layers.reduction import ArgReduce, Reduce
from armlite.layers.regions import RoiAlign
from armlite.layers.resize import WEIGHT_BITS, Resize
from armlite.layers.scatter import ScatterElements, ScatterNd
from armlite.layers.shapes import ReadSizes, ShapeOf, SizeList
from armlite.layers.signal import Fft
from armlite.layers.sorting import Cumulative, TopK, Unique
from armlite.layers.unary import Cast, Unary
from armlite.layers.weighted import Weighted, is_dynamic_range
from armlite.layers.window import Window

__all__ = [
    "GATE_BITS",
    "TYPES",
    "WEIGHT_BITS",
    "Activation",
    "Append",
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
    "IntegerLstm",
    "LocalResponseNorm",
    "Lstm",
    "MatMul",
    "NonMaxSuppression",
    "NonZero",
    "Normalize",
    "OneHot",
    "Packed",
    "PackedFullyConnected",
    "PackedGather",
    "Pad",
    "Pool2d",
    "Pool3d",
    "Quantize",
    "Random",
    "RandomBits",
    "Range",
    "ReadSizes",
    "Recurrent",
    "Reduce",
    "Reshape",
    "Resize",
    "Rnn",
    "RoiAlign",
    "Rotary",
    "ScatterElements",
    "ScatterNd",
    "Select",
    "ShapeOf",
    "SizeList",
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
    "Unpack",
    "Unsuited",
    "Weighted",
    "While",
    "Window",
    "fixed_point",
    "is_dynamic_range",
    "numerics",
]

TYPES: dict[str, type[Descriptor]] = {
    name: kind
    for name, kind in sorted(globals().items())
    if isinstance(kind, type)
    and issubclass(kind, Descriptor)
    and kind not in (Descriptor, Packed, Recurrent, Weighted, Unsuited)
}
"""The layer types that a network is built of, by name."""
