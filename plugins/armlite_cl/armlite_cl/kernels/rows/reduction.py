"""Layers that collapse axes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from armlite import TensorInfo, layers
from armlite.backends import Layer
from armlite_cl.kernels import indexing, rounding
from armlite_cl.kernels.code import Computed, Variants, c_type, literal, real
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.rows.team import SUM, Team, extreme, in_teams
from armlite_cl.kernels.support import NUMBERS, needs_long_sums, register


class Rows:
    """A dense tensor, seen as one row along the given axes for each position on the others."""

    def __init__(self, sizes: tuple[int, ...], axes: Iterable[int]) -> None:
        along = sorted({axis % len(sizes) for axis in axes})
        across = [axis for axis in range(len(sizes)) if axis not in along]
        strides = indexing.dense_strides(sizes)
        self._walks = [([sizes[a] for a in chosen], [strides[a] for a in chosen]) for chosen in (across, along)]
        self.count, self.length = (math.prod(walk[0]) for walk in self._walks)
        size, stride = (indexing.merged(*self._walks[1]) or [(1, 1)])[-1]
        self.run = size if stride == 1 else 1
        """How many of a row's values lie side by side."""
        self.along_memory = self.run != 1

    def index(self, row: str, position: str) -> str:
        return " + ".join(indexing.offset(number, *walk) for number, walk in zip((row, position), self._walks))


def extreme_start(op: str, info: TensorInfo) -> str:
    """The value that loses to every other."""
    if info.dtype.kind == "f":
        return real(-math.inf if op == "max" else math.inf)
    low, high = (0, 1) if info.dtype.kind == "b" else (np.iinfo(info.dtype).min, np.iinfo(info.dtype).max)
    return literal(low if op == "max" else high, info.dtype)


def _reduce_refusal(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Reduce)
    if source.quantization and max(source.dtype.itemsize, layer.outputs[0].dtype.itemsize) > 2:
        return "quantised tensors must have at most 16 bits"
    return "a quantised product would not be exact" if source.quantization and descriptor.op == "prod" else None


@register(layers.Reduce, dtypes=NUMBERS, check=_reduce_refusal)
def reduce(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    x = job.layer.inputs[0]
    output = job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Reduce)
    rows, source = Rows(x.info.sizes, descriptor.axes), x.info
    op = {"any": "max", "all": "min"}.get(descriptor.op, descriptor.op)

    def body(team: Team) -> None:
        def value(position: str) -> str:
            return team.code.read(x).load(rows.index(team.row, position))

        if op in ("max", "min"):
            combine = extreme(op, source.dtype.kind == "f")
            result = team.fold(c_type(source.dtype), extreme_start(op, source), combine, value)
            result = rounding.rescale(result, source, output) if source.quantization else result
        elif source.quantization:
            wide = "long" if needs_long_sums(job.layer) else "int"
            total = team.fold(wide, "0", SUM, lambda position: rounding.centred(value(position), source))
            factor = Computed("mean factor", (source.scale / output.scale, rows.length if op == "mean" else 1))
            result = rounding.requantize(total, team.code.computed(factor, np.float32).load("0"), output)
        else:
            signed = "long" if needs_long_sums(job.layer) else "int"
            wide = "float" if source.dtype.kind == "f" else f"u{signed}"
            result = team.fold(wide, *(("1", "{a} * {b}") if op == "prod" else ("0", SUM)), value)
            if op == "mean":
                result = f"({signed if source.dtype.kind == 'i' else wide}){result} / {rows.length}"
        with team.once():
            job.store(team.code, team.row, [result])

    return in_teams(job, "reduce", rows.count, rows.length, rows.along_memory, body)


def _arg_refusal(layer: Layer) -> str | None:
    return "no search among 64-bit values" if layer.inputs[0].dtype.itemsize == 8 else None


@register(layers.ArgReduce, dtypes=NUMBERS, check=_arg_refusal)
def arg_reduce(job: Job) -> list[Variants]:
    """Each value becomes a key, its rank and then its position, so the search is for the greatest key."""
    descriptor, x = job.layer.descriptor, job.layer.inputs[0]
    assert isinstance(descriptor, layers.ArgReduce)
    rows = Rows(x.info.sizes, [descriptor.axis])
    order, tie = "" if descriptor.op == "max" else "~", "" if descriptor.last else "~"

    def body(team: Team) -> None:
        code = team.code

        def key(position: str) -> str:
            value = code.let(c_type(x.dtype), code.read(x).load(rows.index(team.row, position)))
            if x.dtype.kind == "f":
                bits = code.let("uint", f"{value} == 0.0f ? 0u : as_uint({value})")
                rank = f"isnan({value}) ? UINT_MAX : {order}({bits} >> 31 ? ~{bits} : {bits} | 0x80000000u)"
            else:
                rank = f"{order}((uint){value} ^ {'0x80000000u' if x.dtype.kind == 'i' else '0u'})"
            return f"(uint2)({rank}, {tie}{position})"

        best = team.fold("uint2", "0", "{a}.x > {b}.x || ({a}.x == {b}.x && {a}.y > {b}.y) ? {a} : {b}", key)
        with team.once():
            job.store(code, team.row, [f"{tie}{best}.y"])

    return in_teams(job, "search", rows.count, rows.length, rows.along_memory, body)
