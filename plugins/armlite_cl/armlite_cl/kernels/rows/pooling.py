"""Pooling."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite.layers import numerics
from armlite_cl.kernels import indexing, rounding
from armlite_cl.kernels.code import Code, Variants, c_type, real, vector_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.rows.reduction import extreme_start
from armlite_cl.kernels.rows.team import SUM, Team, extreme, in_teams
from armlite_cl.kernels.sizes import may_exceed
from armlite_cl.kernels.support import REALS, register, window_refusal
from armlite_cl.kernels.window import tap_place


def _refusal(layer: Layer) -> str | None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.Pool2d | layers.Pool3d)
    if descriptor.op == "l2" and layer.inputs[0].info.quantization:
        return "a quantised l2 pool would not be exact"
    window = descriptor.window(layer.input_infos)
    return "its window is far larger than its input" if window.dwarfs_input else window_refusal(window)


@register(layers.Pool2d, layers.Pool3d, dtypes=REALS, check=_refusal)
def pool(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    x = job.layer.inputs[0]
    output = job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Pool2d | layers.Pool3d)
    source = x.info
    window = descriptor.window([x.info])
    channels = output.sizes[-1]
    width, op = indexing.vector_width(channels), descriptor.op
    scalar = c_type(source.dtype) if op == "max" else "int" if source.quantization else "float"
    vector = vector_type(scalar, width)
    start = f"({vector})({extreme_start('max', source) if op == 'max' else '0'})"

    def factor(code: Code, pixel: str) -> str:
        """What a quantised sum is multiplied by, or a float one divided by: a reciprocal would miss whole numbers."""
        _, *place = indexing.coordinates(pixel, output.sizes[:-1])
        counts = [_taps_counted(window, axis, at, descriptor.count_padding) for axis, at in enumerate(place)]
        taps, ratio = math.prod(window.kernel), source.scale / output.scale
        if counts == list(map(str, window.kernel)):
            return real(numerics.multiplier(ratio / taps) if source.quantization else taps)
        count = code.let("int", f"max({' * '.join(counts)}, 1)", "count")
        if not source.quantization:
            return f"(float){count}"
        return code.table("factors", lambda: numerics.multiplier(ratio / np.arange(1, taps + 1))).load(f"{count} - 1")

    def finish(code: Code, total: str, pixel: str) -> str:
        if op == "max" and source.quantization:
            return rounding.rescale(total, source, output, descriptor.clamp)
        if source.quantization:
            return rounding.requantize(total, factor(code, pixel), output, descriptor.clamp)
        if op != "max":
            total = code.let("float", f"{'sqrt' if op == 'l2' else ''}({total} / {factor(code, pixel)})")
        return rounding.clamped(total, output, descriptor.clamp)

    def body(team: Team) -> None:
        code = team.code
        index = code.let("uint", f"{team.row} * {width}", "first")
        pixel, channel = indexing.coordinates(index, (output.size // channels, channels))

        def value(tap: str) -> str:
            batch, *place = indexing.coordinates(pixel, output.sizes[:-1])
            seen, inside = tap_place(window, batch, place, indexing.coordinates(tap, window.kernel), channels)
            loaded = f"convert_{vector}({code.read(x).load(f'{seen} + {channel}', width)})"
            if op == "average" and source.zero_point:
                loaded = f"{loaded} - {source.zero_point}"
            found = code.let(vector, f"{inside} ? {loaded} : {start}")
            return f"{found} * {found}" if op == "l2" else found

        total = team.fold(vector, start, extreme("max", source.dtype == np.float32) if op == "max" else SUM, value)
        with team.once():
            job.store(code, index, [finish(code, lane, pixel) for lane in code.lanes(scalar, total, width)])

    return in_teams(job, f"{op} pool", output.size // width, math.prod(window.kernel), False, body)


def _taps_counted(window: layers.Window, axis: int, place: str, padding_counts: bool) -> str:
    """How many taps along an axis an average divides by, at an output position."""
    (before, after), kernel, dilation = window.pads[axis], window.kernel[axis], window.dilations[axis]
    low, high = (0, before + window.input[axis] + after) if padding_counts else (before, before + window.input[axis])
    if low == 0 and not may_exceed(window.reach(axis, window.output[axis]), high):
        return str(kernel)
    first, last = (
        f"clamp(({edge + dilation - 1} - (int){place} * {window.strides[axis]}) / {dilation}, 0, {kernel})"
        for edge in (low, high)
    )
    return f"({last} - {first})"
