"""Softmax and normalisation: a team of work items reads each row for its statistics, and again to scale it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from armlite import TensorInfo, layers
from armlite.backends import Layer
from armlite_cl.kernels import indexing, rounding
from armlite_cl.kernels.code import Variants, c_type, real
from armlite_cl.kernels.job import Job, broadcast
from armlite_cl.kernels.rows.reduction import Rows
from armlite_cl.kernels.rows.team import SUM, Team, extreme, in_teams
from armlite_cl.kernels.sizes import usual
from armlite_cl.kernels.support import REALS, register

Element = Callable[[str], str]
"""The value at a position in a team's row."""


def _softmax_refusal(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.Softmax)
    inexact = layer.descriptor.log and layer.inputs[0].info.quantization
    return "a quantised log softmax would not be exact" if inexact else None


@register(layers.Softmax, dtypes=REALS, check=_softmax_refusal)
def softmax(job: Job) -> list[Variants]:
    descriptor, (x,), output = job.layer.descriptor, job.layer.inputs, job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Softmax)
    rows = Rows(x.info.sizes, [descriptor.axis])

    def body(team: Team) -> None:
        def value(position: str) -> str:
            return team.code.read(x).load(rows.index(team.row, position))

        if x.info.quantization:
            result = _integer_softmax(team, descriptor, value, x.info, output)
        else:
            result = _float_softmax(team, descriptor, value)
        with team.each() as position:
            job.store(team.code, rows.index(team.row, position), [result(position)])

    return in_teams(job, "softmax", rows.count, rows.length, rows.along_memory, body)


def _float_softmax(team: Team, descriptor: layers.Softmax, value: Element) -> Element:
    peak = team.fold("float", real(-math.inf), extreme("max", is_float=True), value)

    def shifted(position: str) -> str:
        return f"({value(position)} - {peak}) * {real(descriptor.beta)}"

    total = team.fold("float", "0", SUM, lambda position: f"exp({shifted(position)})")
    if descriptor.log:
        logarithm = team.code.let("float", f"log({total})")
        return lambda position: f"{shifted(position)} - {logarithm}"
    share = team.code.let("float", f"1.0f / {total}")
    return lambda position: f"exp({shifted(position)}) * {share}"


def _integer_softmax(
    team: Team, descriptor: layers.Softmax, value: Element, source: TensorInfo, output: TensorInfo
) -> Element:
    peak = team.fold("int", "INT_MIN", extreme("max", is_float=False), value)
    table = team.code.table("exponentials", lambda: descriptor.table(source))

    def weight(position: str) -> str:
        return table.load(f"{peak} - {value(position)}")

    total = team.fold("long", "0", SUM, weight)
    factor = team.code.let("float", f"convert_float_rte((1L << 62) / {total}) * {real(descriptor.multiplier(output))}")
    return lambda position: rounding.requantize(weight(position), factor, output)


def _normalize_refusal(layer: Layer) -> str | None:
    for info in layer.input_infos[1:]:
        if info.dtype != np.float32 and not (info.quantization and info.dtype.itemsize <= 2):
            return f"no scale or offset of {info.dtype}"
    return None


@register(layers.Normalize, dtypes=REALS, check=_normalize_refusal)
def normalize(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    x, *affine = job.layer.inputs
    output = job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Normalize)
    rows = Rows(x.info.sizes, descriptor.axes)
    # The reference computes in float64, and only the same gives a quantised output its bytes.
    wide = "double" if output.quantization else "float"
    epsilon = f"({wide})" + (repr(descriptor.epsilon) if output.quantization else real(descriptor.epsilon))
    rounder = descriptor.rounder(x.info, output)
    width = indexing.vector_width(rows.run)

    def body(team: Team) -> None:
        code = team.code

        def place(position: str) -> str:
            return code.let("uint", rows.index(team.row, f"{position} * {width}"), "index")

        def values(index: str) -> list[str]:
            stored = code.lanes(c_type(x.dtype), code.read(x).load(index, width), width)
            return [f"({wide}){rounding.to_real(value, x.info)}" for value in stored]

        def add_up(term: Element) -> str:
            return team.fold(wide, "0", SUM, lambda position: " + ".join(map(term, values(place(position)))))

        def square(value: str) -> str:
            product = "{0} * {0}".format(code.let(wide, f"{value} - {mean}"))
            return f"({product} + {rounder!r} - {rounder!r})" if rounder else product

        mean = "0"
        if descriptor.op == "layer":
            mean = code.let(wide, f"{add_up(str)} / {rows.length}", "mean")
        squares = add_up(square)
        if descriptor.op == "l2":
            spread = code.let(wide, extreme("max", is_float=True).format(a=f"sqrt({squares})", b=epsilon))
        else:
            spread = code.let(wide, f"sqrt({squares} / {rows.length} + {epsilon})")
        # One division for the row is as good, unless the reference's bytes are at stake.
        scaling = (
            f"/ {spread}" if output.quantization or descriptor.op == "l2" else f"* {code.let(wide, f'1 / {spread}')}"
        )
        with team.each() as position:
            index = place(position)
            results = [code.let(wide, f"({value} - {mean}) {scaling}") for value in values(index)]
            for operator, operand in zip("*+", affine):
                for result, stored in zip(results, broadcast(code, operand, x.info.sizes, index, width)):
                    code.line(f"{result} {operator}= {rounding.to_real(stored, operand.info)};")
            job.store(
                code, index, [_quantised(result, output) if output.quantization else result for result in results]
            )

    along_memory = usual(rows.run) >= min(usual(rows.length), 8 * width)
    return in_teams(job, f"{descriptor.op} norm", rows.count, rows.length // width, along_memory, body)


def _quantised(double: str, output: TensorInfo) -> str:
    return rounding.round_to(f"(float)rint({double} / {real(output.scale)})", output)
