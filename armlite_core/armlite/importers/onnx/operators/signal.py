"""Fourier transforms. ONNX keeps a complex number as a last axis of size 2."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, integer, known, number, one_size, unknown
from armlite.importers.onnx.dtypes import Type, numpy_type
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import axis_index
from armlite.sizes import at_least
from armlite.tensor import Tensor


@operator("DFT", moved=("axis",))
def fourier(
    b: Builder,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> Tensor:
    b.expect(unknown(x.info.rank))
    index = axis_index(integer(axis) if axis else 1 if b.opset < 20 else -2, x.info.rank)
    require(
        index < x.info.rank - 1 and int(known(x.shape[-1])) in (1, 2),
        "the last axis is for the real and imaginary parts",
    )
    parts = b.move_axis(x, index, -2)
    signal = b.gather(parts, 0, -1)
    if known(x.shape[-1]) > 1:
        both = np.result_type(x.dtype, np.complex64)
        signal = b.add(b.cast(signal, both), b.mul(b.cast(b.gather(parts, 1, -1), both), np.array(1j)))
    to_real = bool(inverse and onesided)
    count = one_size(length) if length else 2 * known(x.shape[index]) - 2 if to_real else known(x.shape[index])
    y = b.apply(layers.Fft(lengths=(count,), real=bool(onesided), inverse=bool(inverse)), signal)
    results = [y] if to_real else [b.unary("real", y), b.unary("imag", y)]
    return b.move_axis(b.cast(b.concat([b.unsqueeze(part, -1) for part in results], -1), x.dtype), -2, index)


@operator("STFT")
def short_time_fourier(
    b: Builder,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: Flag = 1,
) -> Tensor:
    require(x.info.rank in (2, 3), f"the signal must have rank 3, not {x.info}")
    b.expect((x.shape[0], None, None, 2))
    x = b.unsqueeze(x, -1) if x.info.rank == 2 else x
    samples, hop = known(x.shape[1]), one_size(step)
    size = one_size(length) if length else window.info.size if window else samples
    fits = hop > 0 and size > 0 and at_least(samples, size)
    require(fits, f"cannot cut {samples} samples into frames of {size}, every {hop}")
    starts = b.mul(b.count_to((samples - size) // hop + 1), hop)
    frames = b.gather(x, b.add(b.along(starts, 0, 2), b.count_to(size)), 1)
    return b.onnx("DFT", b.mul(frames, b.along(window, 0, 2)) if window else frames, onesided=onesided)


def _weight_type(_: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Type:
    return numpy_type(attributes.get("output_datatype", 1))


@operator("MelWeightMatrix", gives=(_weight_type,))
def mel_weights(
    b: Builder,
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    b.expect(unknown(2))
    count, bins = integer(bands), integer(length) // 2 + 1
    require(count > 0 and bins > 0, f"cannot make {count} bands of {bins} frequencies")
    limits.check("tensor_bytes", count * bins * 8, "the matrix")
    with np.errstate(all="ignore"):
        low, high = (2595 * np.log10(1 + number(edge) / 700) for edge in (lowest, highest))
        hertz = 700 * (10 ** (np.linspace(low, high, count + 2, endpoint=False) / 2595) - 1)
        corners = (integer(length) + 1) * hertz // number(rate)
        rows = np.arange(bins)[:, None]
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        slopes = np.where(rows < peak, (rows - left) / (peak - left), (right - rows) / (right - peak))
    return b.constant(np.where(rows == peak, 1, np.fmax(slopes, 0)), numpy_type(output_datatype))
