"""Depthwise convolution. A work item takes four channels of a few neighbouring pixels, which share loads."""

from __future__ import annotations

import functools
import math

from armlite import layers
from armlite.sizes import hint
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Kernel, Variants, ceil_div, vector_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.products import weighted
from armlite_cl.kernels.products.convolution import sliding_refusal
from armlite_cl.kernels.rows.team import SUM, Team, of_size
from armlite_cl.kernels.sizes import usual
from armlite_cl.kernels.support import register
from armlite_cl.kernels.window import tap_place

_ITEMS_PER_UNIT = 1024
_MOST_HALF_TAPS = 49
"""A longer sum would lose too many digits in half arithmetic."""


class _Depthwise:
    def __init__(self, job: Job, window: layers.Window, in_half: bool) -> None:
        self.job = job
        self.window = window
        self.scalar = weighted.sum_type(job.layer)
        self.x, self.weights = job.layer.inputs[:2]
        self.output = job.layer.outputs[0].info
        self.multiplier = self.output.sizes[3] // self.x.info.sizes[3]
        self.width = indexing.vector_width(self.output.sizes[3]) if self.multiplier == 1 else 1
        self.factor = "half" if in_half else self.scalar
        self.vector = vector_type(self.factor, self.width)
        if self.weights.value is not None:
            constant = weighted.Weights([self.weights], "depthwise", lambda array: array.transpose(0, 3, 1, 2))
            self._table = constant.centred(job.target, "taps", lambda array: array.transpose(0, 2, 3, 1), (1, 1))

    def grid(self, pixels: int) -> tuple[int, int, int, int]:
        batch, height, width, channels = self.output.sizes
        return batch, height, ceil_div(width, pixels), channels // self.width

    def items(self, pixels: int) -> int:
        batch, height, runs, vectors = self.grid(pixels)
        return batch * height * runs * vectors

    def variants(self, pixels: int) -> Variants:
        label = f"depthwise, {pixels} px{' in half' * (self.factor == 'half')}"
        return self.job.each(label, self.items(pixels), functools.partial(self._body, pixels))

    def _body(self, pixels: int, code: Code, item: str) -> None:
        if self.factor == "half":
            code.enable("cl_khr_fp16")
        batch, y, run, vector = (code.let("uint", place) for place in indexing.coordinates(item, self.grid(pixels)))
        channel = code.let("uint", f"{vector} * {self.width}", "channel")
        columns = [f"({run} * {pixels} + {pixel})" for pixel in range(pixels)]
        totals = [code.let(self.vector, "0", "total") for _ in columns]
        (rows, taps), (_, height, width, channels) = self.window.kernel, self.output.sizes
        with code.loop("ky", rows, unroll=rows * taps <= 9) as ky, code.loop("kx", taps, unroll=taps <= 7) as kx:
            weight = code.let(self.vector, self._weight(code, f"({ky} * {taps} + {kx}) * {channels} + {channel}"))
            for column, total in zip(columns, totals):
                seen = self._seen(code, batch, (y, column), (ky, kx), channel, spare=width % pixels != 0)
                code.line(weighted.multiply_add(self.factor, total, seen, weight))
        for column, total in zip(columns, totals):
            with code.block(f"if ({column} < {width})" if width % pixels else ""):
                index = f"(({batch} * {height} + {y}) * {width} + {column}) * {channels} + {channel}"
                sums = f"convert_{vector_type(self.scalar, self.width)}({total})"
                weighted.finish(self.job, code, index, channel, code.lanes(self.scalar, sums, self.width))

    def in_teams(self) -> Variants:
        """A team shares the taps of each output. One work item alone would wait for load after load."""
        channels, kernel = self.output.sizes[3], self.window.kernel

        def body(team: Team) -> None:
            code = team.code
            batch, y, x, vector = (code.let("uint", place) for place in indexing.coordinates(team.row, self.grid(1)))
            channel = code.let("uint", f"{vector} * {self.width}", "channel")

            def term(tap: str) -> str:
                ky, kx = indexing.coordinates(tap, kernel)
                seen = self._seen(code, batch, (y, x), (ky, kx), channel, spare=False)
                return f"{seen} * {self._weight(code, f'{tap} * {channels} + {channel}')}"

            sums = code.lanes(self.scalar, team.fold(self.vector, "0", SUM, term), self.width)
            with team.once():
                weighted.finish(self.job, code, f"{team.row} * {self.width}", channel, sums)

        return of_size(self.job, "depthwise in teams", self.items(1), math.prod(kernel), (8, 4, 16), body)

    def _weight(self, code: Code, index: str) -> str:
        if self.weights.value is None:
            return weighted.widened(
                code.read(self.weights), index, self.width, self.factor, self.weights.info.zero_point
            )
        return weighted.widened(self._table.reader(code), index, self.width, self.factor)

    def _seen(
        self, code: Code, batch: str, place: tuple[str, str], tap: tuple[str, str], channel: str, spare: bool
    ) -> str:
        """`spare` says that the place may lie past the end of its row."""
        pixel, inside = tap_place(self.window, batch, place, tap, self.x.info.sizes[3], overhang=spare)
        index = f"{pixel} + {channel} / {self.multiplier}"
        value = weighted.widened(code.read(self.x), index, self.width, self.factor, self.x.info.zero_point)
        return code.let(self.vector, f"{inside} ? {value} : ({self.vector})(0)", "seen")


@register(layers.DepthwiseConv2d, dtypes=weighted.WEIGHTED_TYPES, check=sliding_refusal)
def depthwise(job: Job) -> list[Variants]:
    assert isinstance(job.layer.descriptor, layers.DepthwiseConv2d)
    window = job.layer.descriptor.window(job.layer.input_infos)
    halves = job.target.computes_in_half and weighted.sum_type(job.layer) == "float"
    in_half = halves and math.prod(window.kernel) <= _MOST_HALF_TAPS
    problem = _Depthwise(job, window, in_half)
    runs = [pixels for pixels in (4, 2, 1) if pixels <= usual(problem.output.sizes[2])]
    sharing = [pixels for pixels in runs if pixels * problem.window.strides[1] <= 4]
    enough = job.target.compute_units * _ITEMS_PER_UNIT
    best = next((pixels for pixels in sharing if hint(problem.items(pixels)) >= enough), 1)
    preferred = problem.variants(best)

    def other(problem: _Depthwise, pixels: int) -> Kernel:
        return next(iter(problem.variants(pixels).values()))()

    others = {f"{pixels} px": functools.partial(other, problem, pixels) for pixels in runs if pixels != best}
    if in_half:
        others["in float"] = functools.partial(other, _Depthwise(job, window, in_half=False), best)
    if job.target.large and math.prod(window.kernel) > 9:
        return [{**preferred, **others, **_Depthwise(job, window, in_half=False).in_teams()}]
    return [{**preferred, **others}]
