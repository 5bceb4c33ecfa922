"""The registry of layers, and the reasons for refusing one that hold for every type."""

from __future__ import annotations

from functools import partial

import numpy as np

from armlite import layers
from armlite.backends import Layer, LayerRegistry
from armlite.sizes import at_least, greatest, symbols_in
from armlite_cl.kernels.sizes import may_exceed
from armlite_cl.kernels.target import Target

LAYERS = LayerRegistry()
"""Each factory takes a `Job`, and gives the `Variants` of each launch that it needs."""
register = partial(LAYERS.register, open_sizes=True)

MAX_ELEMENTS = 1 << 30
"""Kernels index with 32 bits, and must have room to round a count up."""

REALS = ("float32", "int8", "uint8")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
NUMBERS = ("float32", "bool", *INTEGERS)
"""The types that kernels compute with."""
MOVABLE = (*NUMBERS, "float16", "float64", "complex64")
"""The types that kernels can copy."""

ROUNDS_EXACTLY = ("add", "sub", "mul")
_COPIES = (
    layers.Reshape, layers.Bitcast, layers.Transpose, layers.Slice, layers.Tile, layers.Broadcast, layers.Pad,
    layers.Concat, layers.Split, layers.Select, layers.Gather, layers.GatherNd, layers.Append,
)  # fmt: skip
_TAKE_EMPTY = (layers.Concat, layers.Append, layers.Slice, layers.Reshape)


def size_refusal(layer: Layer, target: Target) -> str | None:
    """Open sizes leave their guards here.

    A run with an empty output launches nothing. So an input may be empty if the output then is, or if it is joined.
    """
    if layer.finds and not isinstance(layer.descriptor, layers.ReadSizes):
        return "its shapes depend on data"
    is_copy = isinstance(layer.descriptor, _TAKE_EMPTY)
    results = sum(info.size for info in layer.output_infos)
    needed = [size for info in layer.input_infos for size in info.sizes if size and not is_copy and results % size]
    tensors = (layer.inputs + layer.outputs)[isinstance(layer.descriptor, layers.Append) :]  # a cache starts empty
    if any(0 in tensor.shape for tensor in tensors) or not all(at_least(n, 1) for n in needed):
        return "it has an empty tensor"
    for info in layer.input_infos + layer.output_infos:
        if not at_least(min(MAX_ELEMENTS, target.allocation_bytes // info.dtype.itemsize), info.size):
            return f"a tensor of {info} is more than the device can hold in one piece"
    return None


def device_refusal(layer: Layer, target: Target) -> str | None:
    descriptor, output = layer.descriptor, layer.outputs[0].info
    divides = (isinstance(descriptor, layers.Quantize) and not layer.inputs[0].info.quantization) or (
        isinstance(descriptor, layers.Elementwise) and output.quantization and descriptor.op not in ROUNDS_EXACTLY
    )
    floors = isinstance(descriptor, layers.Elementwise) and descriptor.op == "floor_div" and output.dtype.kind == "f"
    if (divides or floors) and not target.exact_division:
        return "the device does not round division correctly, so its results could be a whole step off"
    if isinstance(descriptor, layers.Normalize) and output.quantization and not target.doubles:
        return "a quantised result needs float64 to be exact, which the device lacks"
    return _embedded_refusal(layer, target)


def needs_long_sums(layer: Layer) -> bool:
    """Whether a reduction takes 64-bit integers. One that wraps around needs no more bits than its result."""
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    assert isinstance(descriptor, layers.Reduce)
    if source.dtype.kind == "f" or descriptor.op not in ("sum", "mean", "prod"):
        return False
    if source.quantization or descriptor.op == "mean":
        return may_exceed(descriptor.count(source), ((1 << 31) - 1) >> 8 * source.dtype.itemsize)
    return max(source.dtype.itemsize, output.dtype.itemsize) == 8


def _embedded_refusal(layer: Layer, target: Target) -> str | None:
    """For what OpenCL's embedded profile leaves optional."""
    descriptor, infos = layer.descriptor, layer.input_infos + layer.output_infos
    if not target.longs and (
        any(info.dtype.itemsize == 8 for info in infos)
        or (isinstance(descriptor, layers.Reduce) and needs_long_sums(layer))
        or (isinstance(descriptor, layers.Softmax) and infos[0].quantization)
    ):
        return "it needs 64-bit integers, which the device lacks"
    if isinstance(descriptor, _COPIES):
        return None
    if not target.rounds_to_nearest and any(info.quantization or info.dtype.kind == "f" for info in infos):
        return "the device rounds floats towards zero, not to the nearest, so results would drift"
    if not target.infinities and any(info.dtype.kind == "f" for info in infos):
        return "the device has neither infinity nor NaN, so an overflow would go unseen"
    return None


def window_refusal(window: layers.Window) -> str | None:
    if symbols_in(window.kernel):
        return "the size of its window is open"
    axes = zip(window.input, window.output, window.kernel, window.strides, window.dilations, window.pads)
    for size, count, kernel, stride, dilation, pads in axes:
        if (greatest(size, count) + 1) * stride + kernel * dilation + sum(pads) > MAX_ELEMENTS:
            return "its window reaches beyond 32-bit coordinates"
    return "its window is too large" if np.prod(window.kernel, dtype=float) > 1 << 23 else None
