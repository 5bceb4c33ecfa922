"""Fully connected layers whose weights are multiplied as they are stored, in blocks of a few bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from armlite import Tensor, TensorInfo, layers
from armlite_cl.kernels import indexing
from armlite_cl.kernels.blocks import BlockMatrix, matrix_refusal
from armlite_cl.kernels.code import Code, Variants, ceil_div
from armlite_cl.kernels.job import Job, write
from armlite_cl.kernels.products import weighted
from armlite_cl.kernels.products.families import product_launches
from armlite_cl.kernels.products.lines import Line
from armlite_cl.kernels.products.product import Extent, Product
from armlite_cl.kernels.rows.team import Team, extreme, in_teams
from armlite_cl.kernels.support import register


class FewBits(Product):
    def __init__(self, job: Job, form: layers.PackedFullyConnected, x: Tensor) -> None:
        self._job, self.label = job, f"fully connected in {form.bits} bits"
        self.operands, self.blocks = (x, job.layer.inputs[1]), BlockMatrix(form, job.layer.inputs[1:4])
        self.extent = Extent(1, math.prod(x.info.sizes[:-1]), self.blocks.rows, 1, form.depth)

    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
        return Line(self.operands[0], f"{row} * {self.extent.depth}", self.extent.depth)

    def right(self, batch: str, tap: str) -> tuple[str, int, int]:
        raise AssertionError("the weights are constant")

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        weighted.finish(self._job, code, f"{row} * {self.extent.columns} + {column}", column, sums)


@register(layers.PackedFullyConnected, check=matrix_refusal)
def fully_connected(job: Job) -> list[Variants]:
    form, x, before = job.layer.descriptor, job.layer.inputs[0], []
    assert isinstance(form, layers.PackedFullyConnected)
    if form.dynamic:
        way = x, min(form.block, form.depth) if form.dynamic == "block" else form.depth, form.dynamic == "asymmetric"
        if way not in job.storage.prepared:
            job.storage.prepared[way] = Tensor("rounded", TensorInfo(x.shape))
            before = _round(job, job.storage.prepared[way], *way)
        x = job.storage.prepared[way]
    return before + product_launches(job, FewBits(job, form, x))


def _round(job: Job, rounded: Tensor, x: Tensor, length: int, is_asymmetric: bool) -> list[Variants]:
    """Move each value to the nearest of the 8-bit steps that span its block of `length`."""
    depth = x.info.sizes[-1]
    blocks = math.prod(x.info.sizes[:-1]), ceil_div(depth, length)

    def body(team: Team) -> None:
        code, (row, block) = team.code, indexing.coordinates(team.row, blocks)

        def index(position: str) -> str:  # a block that is cut short repeats its last value
            return f"{row} * {depth} + min({block} * {length} + {position}, {depth - 1}u)"

        def value(position: str) -> str:
            return code.read(x).load(index(position))

        def reach(form: str) -> str:
            return team.fold("float", "0", extreme("max", is_float=True), lambda at: form.format(value(at)))

        below = reach("-{}") if is_asymmetric else ""
        step = code.let("float", f"({reach('{}')} + {below}) / 255" if below else f"{reach('fabs({})')} / 127", "step")
        code.line(f"if ({step} == 0) {step} = 1;")
        low = code.let("float", f"-clamp(rint({below} / {step}), 0.0f, 255.0f)" if below else "-127", "low")
        with team.each() as position, code.block(f"if ({block} * {length} + {position} < {depth})"):
            steps = code.let("float", f"rint({value(position)} / {step})", "steps")
            high = f"{low} + {255 if below else 254}"
            write(
                rounded,
                code,
                index(position),
                [f"({steps} < {low} ? {low} : {steps} > {high} ? {high} : {steps}) * {step}"],
            )

    return in_teams(job, "rounding to 8 bits", math.prod(blocks), length, True, body)
