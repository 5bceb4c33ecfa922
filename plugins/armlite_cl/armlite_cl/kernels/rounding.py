"""`armlite.layers.numerics` in C: the same steps in the same order, so the same bytes."""

from __future__ import annotations

import math

import numpy as np

from armlite import TensorInfo
from armlite.layers import numerics
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite_cl.kernels.code import c_type, literal, real


def centred(value: str, info: TensorInfo) -> str:
    return f"((int){value} - {info.zero_point})" if info.zero_point else f"((int){value})"


def round_to(steps: str, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> str:
    """The bounds are whole numbers, so clamping before rounding changes nothing, and keeps the conversion defined."""
    low, high = (real(bound - output.zero_point) for bound in numerics.output_bounds(output, clamp))
    return f"({c_type(output.dtype)})(convert_int_rte(fmin(fmax({steps}, {low}), {high})) + {output.zero_point})"


def requantize(total: str, factor: str, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> str:
    return round_to(f"(float)({total}) * {factor}", output, clamp)


def rescale(value: str, source: TensorInfo, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> str:
    return requantize(centred(value, source), real(numerics.multiplier(source.scale / output.scale)), output, clamp)


def to_real(value: str, info: TensorInfo) -> str:
    return f"((float){centred(value, info)} * {real(info.scale)})" if info.quantization else value


def from_real(name: str, output: TensorInfo, clamp: Clamp = NO_CLAMP) -> str:
    """`name` is a variable, as it may be read several times."""
    if output.quantization:
        return round_to(f"{name} / {real(output.scale)}", output, clamp)
    return clamped(name, output, clamp)


def clamped(name: str, info: TensorInfo, clamp: Clamp) -> str:
    """Comparisons rather than fmin and fmax, so that NaN stays NaN."""
    result = name
    for limit, beyond, endless in zip(clamp, "<>", (-math.inf, math.inf)):
        if limit != endless:
            if info.dtype.kind in "iu":
                limit = int(min(max(limit, np.iinfo(info.dtype).min), np.iinfo(info.dtype).max))
            bound = literal(limit, info.dtype)
            result = f"({name} {beyond} {bound} ? {bound} : {result})"
    return result
