"""Noise."""

from __future__ import annotations

from typing import Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.tensor import DType, Size, TensorInfo


class Random(Descriptor):
    """Standard normal values, or uniform ones from 0 to 1, in the shape of the input, whose values do not matter.

    Each run gives new values, unless there is a `seed`.
    """

    op: Literal["normal", "uniform"]
    dtype: DType = np.dtype(np.float32)
    seed: Size | None = None

    @property
    def is_repeatable(self) -> bool:
        return self.seed is not None

    def infer(self, inputs: Infos) -> Infos:
        require(self.dtype.kind == "f", f"gives floats, not {self.dtype}")
        return [TensorInfo(inputs[0].shape, self.dtype)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        generator = np.random.default_rng(self.seed)
        if self.op == "normal":
            return [np.asarray(generator.standard_normal(arrays[0].shape), self.dtype)]
        below_one = np.nextafter(self.dtype.type(1), self.dtype.type(0))  # rounding must not reach 1
        return [np.minimum(np.asarray(generator.random(arrays[0].shape), self.dtype), below_one)]
