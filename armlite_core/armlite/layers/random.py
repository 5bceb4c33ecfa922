"""Noise."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import DType, Within
from armlite.tensor import Array, TensorInfo


class Random(Descriptor):
    """Standard normal values, or uniform ones from 0 to 1, in the shape of the input, whose values do not matter.

    Each run, and each turn of a loop, gives new values. With a `seed`, every model gives the same sequence of them.
    The optimizer then adds a second input, an int64 scalar that numbers the draw; without it, this is draw 0.

    The bits are those of Philox4x64-10, whose key is the seed and whose counters are `(1, 0, 0, draw)`,
    `(2, 0, 0, draw)` and so on. Each value takes 32 of them, the low half of a word first, or 64 for float64.
    """

    arity = (1, 2)
    takes_unranked = True

    op: Literal["normal", "uniform"]
    dtype: DType = np.dtype(np.float32)
    seed: Annotated[int, Within(ge=0, lt=1 << 128)] | None = None

    @property
    def is_repeatable(self) -> bool:
        return False

    def infer(self, inputs: Infos) -> Infos:
        like, *draw = inputs
        require(self.dtype.kind == "f", f"gives floats, not {self.dtype}")
        require(draw in ([], [TensorInfo((), np.int64)]), "the number of the draw must be an int64 scalar")
        return [TensorInfo(like.shape, self.dtype, ranked=like.ranked)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        like, *draw = arrays
        counter = np.array([0, 0, 0, int(draw[0]) if draw else 0], np.int64).view(np.uint64)
        real = np.promote_types(self.dtype, np.float32)
        pairs = -(-like.size // 2)
        words = np.random.Philox(key=self.seed, counter=counter).random_raw(pairs * real.itemsize // 4)
        bits = words.view(f"u{real.itemsize}")
        values = _fractions(bits, self.dtype) if self.op == "uniform" else _normal(_fractions(bits, real)).astype(real)
        return [values[: like.size].astype(self.dtype).reshape(like.shape)]


def _fractions(bits: Array, dtype: DType) -> Array:
    """As many of the leading bits as the type holds exactly, so that none rounds up to 1."""
    digits = np.finfo(dtype).nmant + 1
    return np.asarray((bits >> (8 * bits.itemsize - digits)).astype(dtype) * dtype.type(2.0**-digits))


def _normal(fractions: Array) -> Array:
    """The Box-Muller transform of each pair. In float64, so that backends agree once it is rounded to float32."""
    fractions = fractions.astype(np.float64)
    radius, angle = np.sqrt(-2 * np.log(1 - fractions[::2])), 2 * np.pi * fractions[1::2]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()
