"""Convolutions over channels-last tensors. One-dimensional ones are two-dimensional with a height of 1."""

from __future__ import annotations

import itertools
import math

import numpy as np

from armlite._limits import STEP_OPERATIONS, limits
from armlite.descriptor import Infos
from armlite.errors import require
from armlite.frozen.fields import Size
from armlite.layers.checks import common_size, divides, is_empty, require_rank
from armlite.layers.weighted import Weighted
from armlite.layers.window import Positive, Sliding, Window, reach
from armlite.sizes import at_least, greatest
from armlite.tensor import Array, Shape, TensorInfo


class Filtering(Weighted, Sliding):
    """The kernel is the inner axes of the weights."""

    def operations(self, inputs: Infos, outputs: Infos) -> int:
        return greatest(self.macs(inputs, outputs), math.prod(inputs[1].sizes[1:-1]) * STEP_OPERATIONS)


class Convolution(Filtering):
    """Weights are `[outputs, *kernel, inputs / groups]`."""

    groups: Positive = 1
    """Each group of outputs reads only its own group of inputs."""

    def output_shape(self, x: TensorInfo, weights: TensorInfo) -> Shape:
        _check_channels(x, weights, self.dimensions, self.groups)
        return (x.shape[0], *self.output_sizes(x.shape[1:-1], weights.shape[1:-1]), weights.shape[0])

    def window(self, inputs: Infos) -> Window:
        """The sizes, steps and padding of the window, all as numbers."""
        return self.window_over(inputs[0].sizes[1:-1], inputs[1].sizes[1:-1])

    def accumulate(self, x: Array, weights: Array, inputs: Infos) -> Array:
        window = self.window(inputs)
        total = np.zeros((len(x), *window.output, len(weights)), x.dtype)
        for tap, seen in window.taps(x, 0):
            total += _grouped_product(seen, np.moveaxis(weights, 0, -2)[tap], self.groups)
        return total

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return outputs[0].size * math.prod(inputs[1].sizes[1:])


class Conv2d(Convolution):
    """Input `[batch, height, width, inputs]`, weights `[outputs, height, width, inputs / groups]`, optional bias."""

    dimensions = 2


class Conv3d(Convolution):
    """As `Conv2d`, with a depth axis before the height."""

    dimensions = 3


class DepthwiseConv2d(Filtering):
    """Weights are `[1, height, width, inputs * multiplier]`; output `c * multiplier + m` reads input `c`."""

    dimensions = 2
    channel_axis = 3

    def output_shape(self, x: TensorInfo, weights: TensorInfo) -> Shape:
        require_rank(x, 4)
        require_rank(weights, 4, "the weights")
        common_size(weights.shape[0], 1, "the first size of the weights and 1")
        given, made = x.shape[3], weights.shape[3]
        if given is not None and made is not None:
            fits = not is_empty(given, made) and divides(given, made)
            require(fits, f"{made} filters do not divide among {given} channels")
        return (x.shape[0], *self.output_sizes(x.shape[1:3], weights.shape[1:3]), made)

    def window(self, inputs: Infos) -> Window:
        """The sizes, steps and padding of the window, all as numbers."""
        return self.window_over(inputs[0].sizes[1:3], inputs[1].sizes[1:3])

    def accumulate(self, x: Array, weights: Array, inputs: Infos) -> Array:
        window = self.window(inputs)
        total = np.zeros((len(x), *window.output, weights.shape[3]), x.dtype)
        for tap, seen in window.taps(np.repeat(x, weights.shape[3] // x.shape[3], axis=3), 0):
            total += seen * weights[(0, *tap)]
        return total

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return outputs[0].size * math.prod(inputs[1].sizes[1:3])


class TransposeConvolution(Filtering):
    """Input position `i` adds tap `k` to output position `i * stride + k * dilation - padding_before`.

    Weights are `[outputs, *kernel, inputs / groups]`. The padding is cropped from the result, and `output_padding`
    then lengthens it at the end; "same" gives `input * stride`.
    """

    groups: Positive = 1
    """Each group of outputs reads only its own group of inputs."""
    output_padding: tuple[Size, ...] = ()

    def output_shape(self, x: TensorInfo, weights: TensorInfo) -> Shape:
        _check_channels(x, weights, self.dimensions, self.groups)
        require(len(self.output_padding) in (0, self.dimensions), f"output_padding needs {self.dimensions} entries")
        self.steps()
        sizes = [
            None if size is None or kernel is None else self._spread(axis, size, kernel)[0]
            for axis, (size, kernel) in enumerate(zip(x.shape[1:-1], weights.shape[1:-1]))
        ]
        return (x.shape[0], *sizes, weights.shape[0])

    def window(self, inputs: Infos) -> Window:
        """The sizes, steps and padding of the window, all as numbers."""
        sizes, kernel = inputs[0].sizes[1:-1], inputs[1].sizes[1:-1]
        output, pads = zip(*(self._spread(axis, *pair) for axis, pair in enumerate(zip(sizes, kernel))))
        uncropped = math.prod(size + sum(pad) for size, pad in zip(output, pads))
        limits.check("tensor_bytes", uncropped * inputs[1].sizes[0], "the uncropped output")
        return Window(sizes, output, kernel, *self.steps(), pads)

    def accumulate(self, x: Array, weights: Array, inputs: Infos) -> Array:
        window = self.window(inputs)
        axes = list(zip(window.input, window.strides, window.dilations))
        kept = [slice(before, before + size) for (before, _), size in zip(window.pads, window.output)]
        full = [max(window.reach(axis, window.input[axis]), crop.stop) for axis, crop in enumerate(kept)]
        shape = (len(x), *full, len(weights))
        limits.check("tensor_bytes", math.prod(size or 1 for size in shape) * x.itemsize, "the uncropped output")
        total = np.zeros(shape, x.dtype)
        for tap in itertools.product(*map(range, window.kernel)):
            region = [slice(t * d, t * d + n * s, s) for t, (n, s, d) in zip(tap, axes)]
            total[(slice(None), *region)] += _grouped_product(x, np.moveaxis(weights, 0, -2)[tap], self.groups)
        return total[(slice(None), *kept)]

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return math.prod(inputs[0].sizes[:-1]) * inputs[1].size

    def _spread(self, axis: int, size: int, kernel: int) -> tuple[int, tuple[int, int]]:
        stride, dilation = (steps[axis] for steps in self.steps())
        require(kernel > 0, "the kernel is empty")
        full = reach(kernel, dilation, size, stride) + (self.output_padding or (0,) * 3)[axis]
        if self.padding in ("same", "same_lower"):
            total = greatest(full - size * stride, 0)
            before = total // 2 if self.padding == "same" else total - total // 2
            return size * stride, (before, total - before)
        before, after = (0, 0) if isinstance(self.padding, str) else self.padding[axis]
        require(at_least(full, before + after + 1), f"a padding of {before + after} leaves nothing of {full} outputs")
        return full - before - after, (before, after)


class TransposeConv2d(TransposeConvolution):
    dimensions = 2


class TransposeConv3d(TransposeConvolution):
    dimensions = 3


def _check_channels(x: TensorInfo, weights: TensorInfo, dimensions: int, groups: int) -> None:
    require_rank(x, dimensions + 2)
    require_rank(weights, dimensions + 2, "the weights")
    made, each = weights.shape[0], weights.shape[-1]
    require(not is_empty(made, each), "the weights are empty")
    common_size(x.shape[-1], each and each * groups, "the channels of the input and of the weights")
    require(divides(groups, made), f"{made} filters do not divide into {groups} groups")


def _grouped_product(x: Array, filters: Array, groups: int) -> Array:
    """`x[..., inputs]` times `filters[outputs, inputs / groups]`, group by group."""
    made, each = filters.shape
    rows = x.reshape(-1, groups, each).transpose(1, 0, 2)
    product = np.ascontiguousarray(rows) @ np.ascontiguousarray(filters.reshape(groups, -1, each).transpose(0, 2, 1))
    return np.asarray(product.transpose(1, 0, 2).reshape(*x.shape[:-1], made))
