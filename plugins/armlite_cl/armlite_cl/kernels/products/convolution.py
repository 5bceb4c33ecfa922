"""Convolutions and fully connected layers as products: a row for each pixel, and a batch for each group."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from armlite import layers
from armlite.backends import Array, Layer
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Variants, ceil_div
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.products import weighted, winograd
from armlite_cl.kernels.products.families import product_launches, product_variants
from armlite_cl.kernels.products.lines import Line
from armlite_cl.kernels.products.product import Extent, Product
from armlite_cl.kernels.sizes import usual
from armlite_cl.kernels.support import register, window_refusal
from armlite_cl.kernels.window import tap_place

_Sliding = layers.Conv2d | layers.Conv3d | layers.TransposeConv2d | layers.DepthwiseConv2d


class Dense(Product):
    """Each row of the input meets the weights. The subclasses find their rows through a window."""

    label = "fully connected"

    def __init__(self, job: Job, groups: int = 1) -> None:
        self.job = job
        self.groups = groups
        self.x, weights = self.operands = job.layer.inputs[0], job.layer.inputs[1]
        self.output = job.layer.outputs[0].info
        filters, *kernel, depth = weights.info.sizes
        self.extent = Extent(groups, self.output.size // filters, filters // groups, math.prod(kernel), depth)
        self.filter_sizes = sizes = (groups, filters // groups, math.prod(kernel), depth)
        if weights.value is not None:
            self.weights = weighted.Weights([weights], ("product", groups), lambda array: array.reshape(sizes))

    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
        return self.channels(f"{row} * {self.x.info.sizes[-1]}", "1", batch)

    def right(self, batch: str, tap: str) -> tuple[str, int, int]:
        by_group, by_column, by_tap, _ = indexing.dense_strides(self.filter_sizes)
        return f"{batch} * {by_group} + {tap} * {by_tap}", 1, by_column

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        channel = code.let("uint", f"{batch} * {self.extent.columns} + {column}", "channel")
        weighted.finish(self.job, code, f"{row} * {self.output.sizes[-1]} + {channel}", channel, sums)

    def channels(self, pixel: str, valid: str, group: str) -> Line:
        """A group's channels, in the pixel that starts at the given index."""
        return Line(self.x, f"{pixel} + {group} * {self.extent.depth}", self.extent.depth, valid=valid)


class Siblings(Dense):
    """Fully connected layers of one shape that read one input, as attention's three do. Each is a batch."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__(jobs[0])
        self._members = [Dense(job) for job in jobs]
        self.extent = dataclasses.replace(self.extent, batches=len(jobs))
        sizes = (len(jobs), *self.filter_sizes[1:])
        self.weights = weighted.Weights(
            [job.layer.inputs[1] for job in jobs], "siblings", lambda array: array.reshape(sizes)
        )

    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
        return super().left(code, "0u", row, tap)

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        for number, member in enumerate(self._members):
            with code.block(f"if ({batch} == {number})"):
                member.store(code, "0u", row, column, sums)


class Convolution(Dense):
    label = "convolution"

    def __init__(self, job: Job, groups: int, window: layers.Window) -> None:
        super().__init__(job, groups)
        self.window = window

    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
        window = self.window
        if self.extent.taps == 1 and window.input == window.output and set(window.strides) == {1}:
            return super().left(code, batch, row, tap)
        picture, *place = indexing.coordinates(row, self.output.sizes[:-1])
        taps = indexing.coordinates(tap, window.kernel)
        return self.channels(*tap_place(window, picture, place, taps, self.x.info.sizes[-1]), batch)


class TransposedConvolution(Dense):
    """Outputs that are a whole number of strides apart see the same few taps, so each such phase is a batch."""

    label = "transposed convolution"

    def __init__(self, job: Job, groups: int, window: layers.Window) -> None:
        super().__init__(job, groups)
        self.window = window
        steps = zip(window.strides, window.dilations, window.output)
        self._periods = [stride if dilation == 1 and stride <= usual(size) else 1 for stride, dilation, size in steps]
        self._grid = [self.output.sizes[0], *map(ceil_div, window.output, self._periods)]
        self._reach = list(map(ceil_div, window.kernel, self._periods))
        batches = groups * math.prod(self._periods)
        taps = math.prod(self._reach)
        self.extent = Extent(batches, math.prod(self._grid), self.extent.columns, taps, self.extent.depth)
        if self.weights:
            whole_taps = self._whole_taps()
            order = partial(_by_phase, self.filter_sizes, whole_taps)
            self.weights = weighted.Weights(self.operands[1:], ("phases", groups, str(whole_taps.tolist())), order)

    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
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
        return self.channels(pixel, " && ".join(tests), self._split(batch)[0])

    def right(self, batch: str, tap: str) -> tuple[str, int, int]:
        kernel = self.window.kernel
        places = [f"min({place}, {size - 1}u)" for place, size in zip(self._kernel_place(batch, tap), kernel)]
        whole_tap = indexing.dot(places, indexing.dense_strides(kernel))
        return super().right(self._split(batch)[0], whole_tap)

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        places = self._output_place(batch, row)
        sizes = self.output.sizes[:-1]
        with code.block(f"if ({' && '.join(f'{place} < {size}' for place, size in zip(places, sizes))})"):
            pixel = indexing.dot(places, indexing.dense_strides(sizes))
            super().store(code, self._split(batch)[0], pixel, column, sums)

    def _whole_taps(self) -> Array:
        """For each phase, the tap of the kernel that each of its own taps is. Those beyond it meet only zeros."""
        taps = np.zeros((1, 1), int)
        for size, period, reach, (before, _) in zip(self.window.kernel, self._periods, self._reach, self.window.pads):
            places = np.minimum(np.arange(reach) * period + (np.arange(period)[:, None] + before) % period, size - 1)
            taps = (taps[:, None, :, None] * size + places[:, None]).reshape(len(taps) * period, -1)
        return taps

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


@register(layers.FullyConnected, dtypes=weighted.WEIGHTED_TYPES, check=weighted.format_refusal)
def fully_connected(job: Job) -> list[Variants]:
    return product_launches(job, Dense(job))


@register(layers.Conv2d, layers.Conv3d, layers.TransposeConv2d, dtypes=weighted.WEIGHTED_TYPES, check=sliding_refusal)
def convolution(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    assert isinstance(descriptor, layers.Conv2d | layers.Conv3d | layers.TransposeConv2d)
    window = descriptor.window(job.layer.input_infos)
    if isinstance(descriptor, layers.Conv2d) and winograd.pays(job, window, descriptor.groups):
        return winograd.launches(job, window)
    kind = TransposedConvolution if isinstance(descriptor, layers.TransposeConv2d) else Convolution
    return [product_variants(job, kind(job, descriptor.groups, window))]


def siblings(jobs: Sequence[Job]) -> list[Variants]:
    return product_launches(jobs[0], Siblings(jobs))


def _by_phase(sizes: tuple[int, int, int, int], taps: Array, weights: Array) -> Array:
    return weights.reshape(sizes)[:, :, taps].swapaxes(1, 2).reshape(-1, sizes[1], taps.shape[1], sizes[3])
