"""The registry of layers, and the reasons for refusing one that hold for every type."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.backends import Layer, LayerRegistry
from armlite_cl.kernels.target import Target

LAYERS = LayerRegistry()
"""Each factory takes a `Job`, and gives the `Variants` of each launch that it needs."""

MAX_ELEMENTS = 1 << 30
"""Kernels index with 32 bits, and must have room to round a count up."""

REALS = ("float32", "int8", "uint8")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
NUMBERS = ("float32", "bool", *INTEGERS)
"""The types that kernels compute with."""
MOVABLE = (*NUMBERS, "float16", "float64", "complex64")
"""The types that kernels can copy."""

ROUNDS_EXACTLY = ("add", "sub", "mul")


def device_refusal(layer: Layer, target: Target) -> str | None:
    for tensor in layer.inputs + layer.outputs:
        info = tensor.info
        if not info.size:
            return "it has an empty tensor"
        if info.size > MAX_ELEMENTS or info.nbytes > target.allocation_bytes:
            return f"a tensor of {info} is more than the device can hold in one piece"
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    divides = (isinstance(descriptor, layers.Quantize) and not source.quantization) or (
        isinstance(descriptor, layers.Elementwise) and output.quantization and descriptor.op not in ROUNDS_EXACTLY
    )
    floors = isinstance(descriptor, layers.Elementwise) and descriptor.op == "floor_div" and source.dtype.kind == "f"
    if (divides or floors) and not target.exact_division:
        return "the device does not round division correctly, so its results could be a whole step off"
    if isinstance(descriptor, layers.Normalize) and output.quantization and not target.doubles:
        return "a quantised result needs float64 to be exact, which the device lacks"
    return None


def window_refusal(window: layers.Window) -> str | None:
    axes = zip(window.input, window.output, window.kernel, window.strides, window.dilations, window.pads)
    for size, count, kernel, stride, dilation, pads in axes:
        if (max(size, count) + 1) * stride + kernel * dilation + sum(pads) > MAX_ELEMENTS:
            return "its window reaches beyond 32-bit coordinates"
    return "its window is too large" if np.prod(window.kernel, dtype=float) > 1 << 23 else None
