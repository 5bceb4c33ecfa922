"""Pooling over channels-last tensors."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from armlite._limits import STEP_OPERATIONS
from armlite.descriptor import Arrays, Infos
from armlite.errors import require
from armlite.layers import numerics
from armlite.layers.checks import require_rank, require_real
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.layers.window import Positive, Sliding, Window
from armlite.sizes import greatest, least
from armlite.tensor import Array, TensorInfo


class Pooling(Sliding):
    """Padding never wins a maximum, and counts in an average only with `count_padding`. "l2" is the root mean square.

    A quantised average requantises the integer sum of `stored - zero_point` by `multipliers`.
    """

    rescales = True

    op: Literal["max", "average", "l2"]
    kernel: tuple[Positive, ...]
    count_padding: bool = False
    ceil_mode: bool = False
    """Keep a last window that hangs over the end of the padded input."""
    clamp: Clamp = NO_CLAMP
    """The least and the greatest real value of the result: a fused ReLU is `(0, inf)`."""

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, self.dimensions + 2)
        require(len(self.kernel) == self.dimensions, f"the kernel needs {self.dimensions} sizes")
        require(self.clamp[0] <= self.clamp[1], f"the clamp {self.clamp} is empty")
        if self.op != "max" or x.dtype.kind not in "iu":
            require_real(x)
        return [x.with_shape((x.shape[0], *self.output_sizes(x.shape[1:-1], self.kernel, self.ceil_mode), x.shape[-1]))]

    def window(self, inputs: Infos) -> Window:
        """The sizes, steps and padding of the window, all as numbers."""
        return self.window_over(inputs[0].sizes[1:-1], self.kernel, self.ceil_mode)

    def operations(self, inputs: Infos, outputs: Infos) -> int:
        per_tap = outputs[0].size * 16  # a pass over memory is that much slower than a matrix product
        return math.prod(map(least, self.kernel, inputs[0].sizes[1:-1])) * greatest(per_tap, STEP_OPERATIONS)

    def counts(self, inputs: Infos) -> Array:
        """What an average divides by, for each spatial position of the output."""
        window = self.window(inputs)
        along = [window.coverage(axis, self.count_padding) for axis in range(self.dimensions)]
        return np.asarray(np.maximum(functools.reduce(np.multiply.outer, along), 1))

    def multipliers(self, inputs: Infos, output: TensorInfo) -> Array:
        """The float32 factor that turns a sum into an average, for each spatial position of the output."""
        return numerics.multiplier(inputs[0].scale / output.scale / self.counts(inputs))

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        (x,) = arrays
        (source,) = inputs
        (output,) = outputs
        window = self.window(inputs)
        if self.op == "max":
            lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
            peak = _combine(np.maximum, window, x, lowest)
            if source.quantization:
                return [numerics.rescale(peak, source, output, self.clamp)]
            return [numerics.clamped(peak, self.clamp)]
        if self.op == "average" and source.quantization:
            total = _combine(np.add, window, numerics.centred(x, source), 0)
            return [numerics.requantize(total, self.multipliers(inputs, output)[..., None], output, self.clamp)]
        real = numerics.to_real(x, source).astype(np.float64)
        mean = (
            _combine(np.add, window, real if self.op == "average" else real * real, 0) / self.counts(inputs)[..., None]
        )
        return [numerics.from_real(mean if self.op == "average" else np.sqrt(mean), output, self.clamp)]


class Pool2d(Pooling):
    """Pools `[batch, height, width, channels]`."""

    dimensions = 2


class Pool3d(Pooling):
    """Pools `[batch, depth, height, width, channels]`."""

    dimensions = 3


def _combine(function: np.ufunc, window: Window, x: Array, neutral: float) -> Array:
    """Each window's values in one, an axis at a time. Those that shrink go first, to keep the steps small."""
    for axis in sorted(range(len(window.input)), key=lambda axis: window.output[axis] > window.input[axis]):
        pads = [(0, int(each == axis + 1)) for each in range(x.ndim)]
        take = functools.partial(np.pad(x, pads, constant_values=neutral).take, axis=axis + 1)  # -1 reads the neutral
        x = functools.reduce(function, map(take, window.positions(axis)))
    return x
