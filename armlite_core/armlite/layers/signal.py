"""Fourier transforms."""

from __future__ import annotations

from typing import Annotated

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import OR_OPEN, Within
from armlite.layers.checks import is_empty
from armlite.layers.window import Positive
from armlite.tensor import TensorInfo


class Fft(Descriptor):
    """The discrete Fourier transform over the last `len(lengths)` axes, each first cut or zero-padded to its length.

    With `real`, the signal is real and only the first `length // 2 + 1` frequencies of the last axis are stored: in
    the output or, for the `inverse`, in the input. The inverse divides by the lengths.
    """

    lengths: Annotated[tuple[Annotated[Positive, OR_OPEN], ...], Within(min_length=1)]
    real: bool = False
    inverse: bool = False

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require(x.rank >= len(self.lengths), f"{x} has fewer than {len(self.lengths)} axes")
        require(not is_empty(*self.lengths), "a length is 0")
        halves = self.real and not self.inverse
        require(x.dtype.kind in ("f" if halves else "fc"), f"is not defined for {x.dtype}")
        spectrum = np.result_type(x.dtype, np.complex64)
        last = self.lengths[-1] // 2 + 1 if halves else self.lengths[-1]
        shape = (*x.shape[: -len(self.lengths)], *self.lengths[:-1], last)
        return [TensorInfo(shape, np.finfo(spectrum).dtype if self.real and self.inverse else spectrum)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, output = arrays[0], outputs[0]
        if not x.size:
            return [np.zeros(output.sizes, output.dtype)]
        transform = getattr(np.fft, "i" * self.inverse + "r" * self.real + "fftn")
        wide = x.astype(np.result_type(x.dtype, np.float32))
        return [transform(wide, self.lengths, range(-len(self.lengths), 0)).astype(output.dtype)]
