"""Convolutions and fully connected layers as products: a row for each pixel, and a batch for each group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from armlite import layers
from armlite.backends import Array, Layer
from armlite_cl.kernels import indexing, weighted
from armlite_cl.kernels.code import Code, Variants, ceil_div
from armlite_cl.kernels.families import product_variants
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.product import Extent, Product, load_four
from armlite_cl.kernels.support import LAYERS, window_refusal
from armlite_cl.kernels.window import tap_place

_Sliding = layers.Conv2d | layers.Conv3d | layers.TransposeConv2d | layers.DepthwiseConv2d


class Dense(Product):
    """Each row of the input meets the weights. The subclasses find their rows through a window."""

    label = "fully connected"

    def __init__(self, job: Job, groups: int = 1) -> None:
        self.job = job
        self.groups = groups
        self.scalar = weighted.sum_type(job.layer)
        self.x, self.weights = job.layer.inputs[:2]
        self.output = job.layer.outputs[0].info
        filters, *kernel, depth = self.weights.info.sizes
        self.extent = Extent(groups, self.output.size // filters, filters // groups, math.prod(kernel), depth)
        self._filters = self.extent
        if self.weights.value is not None:
            self._packed = weighted.PackedWeights(
                job, self.weights, ("product", groups), partial(_arrange, self.extent)
            )

    def left(self, code: Code, batch: str, row: str, tap: str, depth: str) -> str:
        return self.channels(code, f"{row} * {self.x.info.sizes[-1]}", "1", batch, depth)

    def right(self, code: Code, batch: str, tap: str, depth: str, column: str) -> str:
        sizes = self._filters
        if self.weights.value is None:
            start = f"({batch} * {sizes.columns * sizes.taps} + {tap}) * {sizes.depth} + {depth}"
            valid = f"{depth} < {sizes.depth}"
            return load_four(code, self.weights, start, column, sizes.columns, sizes.taps * sizes.depth, valid)
        line = f"({batch} * {sizes.taps} + {tap}) * {sizes.quads_per_tap * 4} + {depth}"
        return self._packed.load(code, f"({line}) * {sizes.vectors * 4} + {column}", 4)

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        channel = code.let("uint", f"{batch} * {self.extent.columns} + {column}", "channel")
        weighted.finish(self.job, code, f"{row} * {self.output.sizes[-1]} + {channel}", channel, sums)

    def channels(self, code: Code, pixel: str, valid: str, group: str, depth: str) -> str:
        """Four of a group's channels, from the pixel that starts at the given index."""
        each = self.extent.depth
        return load_four(code, self.x, f"{pixel} + {group} * {each}", depth, each, valid=valid)


class Convolution(Dense):
    label = "convolution"

    def __init__(self, job: Job, groups: int, window: layers.Window) -> None:
        super().__init__(job, groups)
        self.window = window

    def left(self, code: Code, batch: str, row: str, tap: str, depth: str) -> str:
        window = self.window
        if self.extent.taps == 1 and window.input == window.output and set(window.strides) == {1}:
            return super().left(code, batch, row, tap, depth)
        picture, *place = indexing.coordinates(row, self.output.sizes[:-1])
        taps = indexing.coordinates(tap, window.kernel)
        return self.channels(code, *tap_place(window, picture, place, taps, self.x.info.sizes[-1]), batch, depth)


class TransposedConvolution(Dense):
    """Outputs that are a whole number of strides apart see the same few taps, so each such phase is a batch."""

    label = "transposed convolution"

    def __init__(self, job: Job, groups: int, window: layers.Window) -> None:
        super().__init__(job, groups)
        self.window = window
        steps = zip(window.strides, window.dilations, window.output)
        self._periods = [stride if dilation == 1 and stride <= size else 1 for stride, dilation, size in steps]
        self._grid = [self.output.sizes[0], *map(ceil_div, window.output, self._periods)]
        self._reach = list(map(ceil_div, window.kernel, self._periods))
        batches = groups * math.prod(self._periods)
        taps = math.prod(self._reach)
        self.extent = Extent(batches, math.prod(self._grid), self.extent.columns, taps, self.extent.depth)

    def left(self, code: Code, batch: str, row: str, tap: str, depth: str) -> str:
        window = self.window
        picture, *places = self._output_place(batch, row)
        positions, tests = [picture], []
        for axis, (place, kernel_place) in enumerate(zip(places, self._kernel_place(batch, tap))):
            stride = window.strides[axis]
            spread = code.let("uint", f"{place} + {window.pads[axis][0]} - {kernel_place} * {window.dilations[axis]}")
            positions.append(f"({spread} / {stride})")
            tests += [f"{kernel_place} < {window.kernel[axis]}", f"{spread} < {window.input[axis] * stride}"]
            tests.append(f"{spread} % {stride} == 0")
        pixel = indexing.dot(positions, indexing.dense_strides(self.x.info.sizes))
        return self.channels(code, pixel, " && ".join(tests), self._split(batch)[0], depth)

    def right(self, code: Code, batch: str, tap: str, depth: str, column: str) -> str:
        kernel = self.window.kernel
        places = [f"min({place}, {size - 1}u)" for place, size in zip(self._kernel_place(batch, tap), kernel)]
        whole_tap = indexing.dot(places, indexing.dense_strides(kernel))
        return super().right(code, self._split(batch)[0], whole_tap, depth, column)

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        places = self._output_place(batch, row)
        sizes = self.output.sizes[:-1]
        with code.block(f"if ({' && '.join(f'{place} < {size}' for place, size in zip(places, sizes))})"):
            pixel = indexing.dot(places, indexing.dense_strides(sizes))
            super().store(code, self._split(batch)[0], pixel, column, sums)

    def _split(self, batch: str) -> list[str]:
        """The group, then the phase on each axis."""
        return indexing.coordinates(batch, (self.groups, *self._periods))

    def _output_place(self, batch: str, row: str) -> list[str]:
        picture, *cells = indexing.coordinates(row, self._grid)
        axes = zip(cells, self._periods, self._split(batch)[1:])
        return [picture, *(f"({cell} * {period} + {phase})" for cell, period, phase in axes)]

    def _kernel_place(self, batch: str, tap: str) -> list[str]:
        axes = zip(indexing.coordinates(tap, self._reach), self._periods, self._split(batch)[1:], self.window.pads)
        return [f"({step} * {period} + ({phase} + {before}) % {period})" for step, period, phase, (before, _) in axes]


def sliding_refusal(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, _Sliding)
    return weighted.format_refusal(layer) or window_refusal(layer.descriptor.window(layer.input_infos))


@LAYERS.register(layers.FullyConnected, dtypes=weighted.WEIGHTED_TYPES, check=weighted.format_refusal)
def fully_connected(job: Job) -> list[Variants]:
    return [product_variants(job, Dense(job))]


@LAYERS.register(
    layers.Conv2d, layers.Conv3d, layers.TransposeConv2d, dtypes=weighted.WEIGHTED_TYPES, check=sliding_refusal
)
def convolution(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    assert isinstance(descriptor, layers.Conv2d | layers.Conv3d | layers.TransposeConv2d)
    kind = TransposedConvolution if isinstance(descriptor, layers.TransposeConv2d) else Convolution
    return [product_variants(job, kind(job, descriptor.groups, descriptor.window(job.layer.input_infos)))]


def _arrange(sizes: Extent, weights: Array) -> Array:
    """Weights in the order `[group, tap, input, output]`, with inputs and outputs padded to fours."""
    ordered = weights.reshape(sizes.batches, sizes.columns, sizes.taps, sizes.depth).transpose(0, 2, 3, 1)
    return np.pad(ordered, [(0, 0), (0, 0), (0, -sizes.depth % 4), (0, -sizes.columns % 4)])
