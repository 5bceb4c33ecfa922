"""What layers that multiply by weights have in common: their number formats, their weights and their last steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from armlite import Tensor
from armlite.backends import Array, Layer
from armlite.layers import numerics
from armlite.layers.weighted import Weighted
from armlite_cl.kernels import rounding
from armlite_cl.kernels.code import Code, Constant, Pointer, c_type, real, vector_type
from armlite_cl.kernels.job import Job

WEIGHTED_TYPES = ("float32", "int8", "uint8", "int32")
"""Integers that are not requantised give their int32 sum."""


def format_refusal(layer: Layer) -> str | None:
    x, weights, output = layer.inputs[0].info, layer.inputs[1].info, layer.outputs[0].info
    if x.dtype == np.float32:
        return None if weights.dtype == np.float32 else "no kernel for float inputs with integer weights"
    if x.dtype.itemsize > 1 or weights.dtype.itemsize > 1:
        return "integer inputs and weights must have 8 bits"
    if output.quantization and output.dtype.itemsize > 1:
        return "a quantised output must have 8 bits"
    if weights.quantization and len(set(weights.quantization.zero_point)) > 1 and layer.inputs[1].value is None:
        return "weights with a zero point for each channel must be constant"
    return None


def sum_type(layer: Layer) -> str:
    return "float" if layer.inputs[0].dtype.kind == "f" else "int"


def multiply_add(scalar: str, total: str, a: str, b: str) -> str:
    """`a`, `b` and `total` have one type. 8-bit values fit the 24 bits that GPUs multiply fastest."""
    return f"{total} = {'mad' if scalar == 'float' else 'mad24'}({a}, {b}, {total});"


def widened(pointer: Pointer, index: str, width: int, zero_point: int) -> str:
    """Stored values as floats, or as integers less their zero point."""
    loaded = pointer.load(index, width)
    return loaded if pointer.ctype == "float" else f"(convert_{vector_type('int', width)}({loaded}) - {zero_point})"


class PackedWeights:
    """Constant weights in the order that a kernel reads them, less their zero points."""

    def __init__(self, job: Job, weights: Tensor, layout: Hashable, arrange: Callable[[Array], Array]) -> None:
        info, contents = weights.info, weights.contents
        zero_points = numerics.parameters(info)[1]
        self._half = info.dtype.kind == "f" and job.target.half_storage
        self._dtype = np.dtype(np.int16) if zero_points.any() else info.dtype
        stored = np.dtype(np.float16) if self._half else self._dtype

        def make() -> Array:
            with np.errstate(over="ignore"):
                return arrange(contents.astype(stored) - zero_points.astype(stored))

        self._constant = Constant((layout, stored, zero_points.shape, zero_points.tobytes()), (contents,), make)

    def load(self, code: Code, index: str, width: int) -> str:
        return widened(code.argument(self._constant, c_type(self._dtype), half=self._half), index, width, 0)


def finish(job: Job, code: Code, index: str, channel: str, sums: Sequence[str]) -> None:
    """Add the bias to the sums of neighbouring channels, requantise or clamp them, and store them."""
    layer, width = job.layer, len(sums)
    descriptor = layer.descriptor
    output = layer.outputs[0].info
    scalar = sum_type(layer)
    assert isinstance(descriptor, Weighted)
    for bias in layer.inputs[2:]:
        offsets = code.lanes(c_type(bias.dtype), code.read(bias).load(channel, width), width)
        add = "{} + {}" if scalar == "float" else "(int)((uint){} + (uint){})"
        sums = [code.let(scalar, add.format(*pair)) for pair in zip(sums, offsets)]
    if not output.quantization:
        job.store(code, index, [rounding.clamped(total, output, descriptor.clamp) for total in sums])
        return
    multipliers = descriptor.multipliers(layer.input_infos, output)
    factors = [real(multipliers[0])] * width
    if multipliers.size > 1:
        factors = code.lanes("float", code.table("multipliers", lambda: multipliers).load(channel, width), width)
    job.store(code, index, [rounding.requantize(*pair, output, descriptor.clamp) for pair in zip(sums, factors)])
