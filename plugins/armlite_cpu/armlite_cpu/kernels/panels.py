"""Packing a matrix that arrives at run time, so that it can stand in for weights."""

from __future__ import annotations

from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.types import I16, I32, U8, Type
from armlite_cpu.ir.values import join
from armlite_cpu.kernels.base import Kernel, ceil_div, in_pieces
from armlite_cpu.kernels.gemm import Panels
from armlite_cpu.targets.base import Target


@dataclass(frozen=True)
class PackPanels(Kernel):
    """From `[depth, columns]`, for a dot with the usual order of weights.

    Its arguments are the source, its zero point, the zero point of the rows that will meet it, and the output.
    """

    panels: Panels
    source: Type

    def emit(self, b: Builder, target: Target) -> None:
        panels, dot, lanes = self.panels, self.panels.dot, self.panels.dot.lanes
        source = b.pointer(self.source)
        zero_point = b.integer()
        other_zero_point = b.integer()
        output = b.pointer(U8)
        floats = self.source.kind == "f"

        def panel(column: Index, count: int) -> None:
            vectors = ceil_div(count, lanes)
            head = (output + column * panels.column_bytes).cast(dot.sums)
            weights = (head + vectors * lanes).cast(dot.weight)
            totals = [b.variable(b.constant(dot.sums.times(lanes), 0)) for _ in range(vectors)]

            def step(row: Index, height: int) -> None:
                for index, total in enumerate(totals):
                    corner = source + row * panels.columns + column + index * lanes
                    rows = [(corner + offset * panels.columns).load(lanes) for offset in range(height)]
                    if not floats:
                        rows = [values.to(I16) - zero_point.to(I16) for values in rows]
                        total.value = sum((values.to(I32) for values in rows), total.value)
                    rows += [rows[0].like(0)] * (dot.group - height)
                    grouped = join(rows).shuffle(k * lanes + lane for lane in range(lanes) for k in range(dot.group))
                    (weights + row * (vectors * lanes) + index * lanes * dot.group).store(grouped)

            in_pieces(b, panels.depth, dot.group, step)
            for index, total in enumerate(totals):
                (head + index * lanes).store(total.value if floats else total.value * -other_zero_point.to(I32))

        in_pieces(b, panels.columns, panels.width, panel)
