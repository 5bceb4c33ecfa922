"""Depthwise convolution. A work item takes four channels of a few neighbouring pixels, which share loads."""

from __future__ import annotations

import functools

from armlite import layers
from armlite_cl.kernels import indexing, weighted
from armlite_cl.kernels.code import Code, Kernel, Variants, ceil_div, vector_type
from armlite_cl.kernels.convolution import sliding_refusal
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.support import LAYERS
from armlite_cl.kernels.window import tap_place

_ITEMS_PER_UNIT = 1024


class _Depthwise:
    def __init__(self, job: Job, window: layers.Window) -> None:
        self.job = job
        self.window = window
        self.scalar = weighted.sum_type(job.layer)
        self.x, self.weights = job.layer.inputs[:2]
        self.output = job.layer.outputs[0].info
        self.multiplier = self.output.sizes[3] // self.x.info.sizes[3]
        self.width = indexing.vector_width(self.output.sizes[3]) if self.multiplier == 1 else 1
        self.vector = vector_type(self.scalar, self.width)
        if self.weights.value is not None:
            self._packed = weighted.PackedWeights(job, self.weights, "depthwise", lambda weights: weights)

    def grid(self, pixels: int) -> tuple[int, int, int, int]:
        batch, height, width, channels = self.output.sizes
        return batch, height, ceil_div(width, pixels), channels // self.width

    def items(self, pixels: int) -> int:
        batch, height, runs, vectors = self.grid(pixels)
        return batch * height * runs * vectors

    def variants(self, pixels: int) -> Variants:
        return self.job.each(f"depthwise, {pixels} px", self.items(pixels), functools.partial(self._body, pixels))

    def _body(self, pixels: int, code: Code, item: str) -> None:
        batch, y, run, vector = (code.let("uint", place) for place in indexing.coordinates(item, self.grid(pixels)))
        channel = code.let("uint", f"{vector} * {self.width}", "channel")
        columns = [f"({run} * {pixels} + {pixel})" for pixel in range(pixels)]
        totals = [code.let(self.vector, "0", "total") for _ in columns]
        (rows, taps), (_, height, width, channels) = self.window.kernel, self.output.sizes
        with code.loop("ky", rows, unroll=rows * taps <= 9) as ky, code.loop("kx", taps, unroll=taps <= 7) as kx:
            weight = code.let(self.vector, self._weight(code, f"({ky} * {taps} + {kx}) * {channels} + {channel}"))
            for column, total in zip(columns, totals):
                seen = self._seen(code, batch, (y, column), (ky, kx), channel, spare=width % pixels != 0)
                code.line(weighted.multiply_add(self.scalar, total, seen, weight))
        for column, total in zip(columns, totals):
            with code.block(f"if ({column} < {width})" if width % pixels else ""):
                index = f"(({batch} * {height} + {y}) * {width} + {column}) * {channels} + {channel}"
                weighted.finish(self.job, code, index, channel, code.lanes(self.scalar, total, self.width))

    def _weight(self, code: Code, index: str) -> str:
        if self.weights.value is None:
            return weighted.widened(code.read(self.weights), index, self.width, self.weights.info.zero_point)
        return self._packed.load(code, index, self.width)

    def _seen(
        self, code: Code, batch: str, place: tuple[str, str], tap: tuple[str, str], channel: str, spare: bool
    ) -> str:
        """`spare` says that the place may lie past the end of its row."""
        pixel, inside = tap_place(self.window, batch, place, tap, self.x.info.sizes[3], overhang=spare)
        index = f"{pixel} + {channel} / {self.multiplier}"
        value = weighted.widened(code.read(self.x), index, self.width, self.x.info.zero_point)
        return code.let(self.vector, f"{inside} ? {value} : ({self.vector})(0)", "seen")


@LAYERS.register(layers.DepthwiseConv2d, dtypes=weighted.WEIGHTED_TYPES, check=sliding_refusal)
def depthwise(job: Job) -> list[Variants]:
    assert isinstance(job.layer.descriptor, layers.DepthwiseConv2d)
    problem = _Depthwise(job, job.layer.descriptor.window(job.layer.input_infos))
    runs = [pixels for pixels in (4, 2, 1) if pixels <= problem.output.sizes[2]]
    sharing = [pixels for pixels in runs if pixels * problem.window.strides[1] <= 4]
    enough = job.target.compute_units * _ITEMS_PER_UNIT
    best = next((pixels for pixels in sharing if problem.items(pixels) >= enough), 1)
    preferred = problem.variants(best)

    def other(pixels: int) -> Kernel:
        return next(iter(problem.variants(pixels).values()))()

    return [{**preferred, **{f"{pixels} px": functools.partial(other, pixels) for pixels in runs if pixels != best}}]
