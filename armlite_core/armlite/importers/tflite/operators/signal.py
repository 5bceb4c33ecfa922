"""Fourier transforms."""

from __future__ import annotations

from armlite import layers
from armlite.importers.tflite.lowering import Call, lowers
from armlite.tensor import Tensor


@lowers("RFFT2D")
def rfft2d(call: Call) -> Tensor:
    return call.apply(layers.Fft(lengths=tuple(call.sizes(1, 2)), real=True), call[0])
