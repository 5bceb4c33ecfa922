"""Packing a matrix that arrives at run time, so that it can stand in for weights."""

from __future__ import annotations

from armlite.sizes import Dim
from armlite_cpu.gemm.product_kernel import Panels
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, ceil_div, in_pieces
from armlite_cpu.ir.types import I16, I32, U8, Type
from armlite_cpu.ir.values import Pointer, join
from armlite_cpu.targets.base import Target


class PackPanels(Kernel, frozen=True):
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

        def panel(column: Index, count: int, start: Pointer) -> None:
            vectors = ceil_div(count, lanes)
            head = start.cast(panels.initial)
            weights = (head + vectors * lanes).cast(dot.weight)
            totals = [b.variable(b.constant(panels.initial.times(lanes), 0)) for _ in range(vectors)]

            def step(row: Index, height: int) -> None:
                for index, total in enumerate(totals):
                    corner = source + row * panels.columns + column + index * lanes
                    rows = [(corner + offset * panels.columns).load(lanes) for offset in range(height)]
                    if floats:
                        rows = [values.to(dot.weight) for values in rows]
                    else:
                        rows = [values.to(I16) - zero_point.to(I16) for values in rows]
                        total.value = sum((values.to(I32) for values in rows), total.value)
                    rows += [rows[0].like(0)] * (dot.group - height)
                    grouped = join(rows).shuffle(k * lanes + lane for lane in range(lanes) for k in range(dot.group))
                    (weights + row * (vectors * lanes) + index * lanes * dot.group).store(grouped)

            if isinstance(panels.depth, Dim):
                with b.loop(0, panels.depth - (dot.group - 1), dot.group) as row:
                    step(row, dot.group)
                for height in range(1, dot.group):
                    with b.when(b.index(panels.depth % dot.group).equals(height)):
                        step(panels.depth - height, height)
            else:
                in_pieces(b, panels.depth, dot.group, step)
            for index, total in enumerate(totals):
                (head + index * lanes).store(total.value if floats else total.value * -other_zero_point.to(I32))

        if panels.span:
            with b.loop(0, panels.count) as index:
                panel(panels.first_column(b, index), panels.span, output + index * panels.panel_bytes)
        else:
            in_pieces(b, panels.columns, panels.width, lambda at, n: panel(at, n, output + at * panels.column_bytes))
