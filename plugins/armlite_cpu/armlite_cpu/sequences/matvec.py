"""One row times a constant matrix, inside a kernel that does it at every step of a sequence."""

from __future__ import annotations

from typing import Literal

import numpy as np
from msgspec import Struct

from armlite.backends import Array
from armlite_cpu.gemm.range_kernels import find_range
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import ceil_div, in_pieces, round_up
from armlite_cpu.ir.types import F32, I8, I16, I32, U8
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.dots import Dot

Arithmetic = Literal["float", "symmetric", "asymmetric", "integer"]
"""Floats; floats that are quantised over their range to meet int8 weights; or int16 with int8 weights."""

_PANEL_VECTORS = 8


class MatVec(Struct, frozen=True):
    """The columns are `gates` groups of `units`, each padded to whole vectors. A row must be padded with zeros.

    The packed matrix is a float32 scale for each column, and then panels of columns, step by step along the depth.
    """

    dot: Dot
    arithmetic: Arithmetic
    depth: int
    gates: int
    units: int

    @property
    def pitch(self) -> int:
        """From one gate's sums to the next's."""
        return round_up(self.units, self.dot.lanes)

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.dot.group)

    @property
    def cycles(self) -> float:
        return self.steps * max(self.gates * self.pitch / self.dot.lanes, 4)

    def pack(self, weights: Array, scales: Array) -> Array:
        """`weights` is `[gates * units, depth]`."""
        columns = self.gates * self.pitch
        width = _PANEL_VECTORS * self.dot.lanes
        group = self.dot.group
        grown = np.zeros((self.gates, self.pitch, self.steps * group), weights.dtype)
        factors = np.zeros((self.gates, self.pitch), "f4")
        grown[:, : self.units, : self.depth] = weights.reshape(self.gates, self.units, self.depth)
        factors[:, : self.units] = np.broadcast_to(scales, len(weights)).reshape(self.gates, self.units)
        by_column = grown.reshape(columns, self.steps, group)
        panels = [by_column[start : start + width].swapaxes(0, 1) for start in range(0, columns, width)]
        return np.concatenate([np.ravel(part).view(np.uint8) for part in (factors, *panels)])

    def emit(self, b: Builder, row: Pointer, matrix: Pointer, sums: Pointer, staging: Pointer) -> None:
        """Write float32 sums or, in integers, int32 ones. `staging` holds the row once it is quantised."""
        dot = self.dot
        lanes = self.dot.lanes
        columns = self.gates * self.pitch
        scale = None
        if self.arithmetic in ("symmetric", "asymmetric"):
            length, symmetric = round_up(self.depth, lanes), self.arithmetic == "symmetric"
            row, scale = staging.cast(I16), _quantize_row(b, row, length, staging.cast(I16), lanes, symmetric)
        weights = (matrix.cast(U8) + 4 * columns).cast(F32 if self.arithmetic == "float" else I8)

        def panel(start: Index, width: int) -> None:
            totals = [b.variable(b.constant(dot.sums.times(lanes), 0)) for _ in range(width // lanes)]
            own = weights + start * (self.steps * dot.group)
            with b.loop(0, self.steps) as step:
                inputs = dot.load_inputs(row + step * dot.group)
                line = own + step * (width * dot.group)
                for index, total in enumerate(totals):
                    column = (line + index * lanes * dot.group).load(lanes * dot.group).to(dot.weight)
                    total.value = dot.multiply(total.value, inputs, column)
            for index, total in enumerate(totals):
                at, result = start + index * lanes, total.value
                if scale is not None:
                    result = result.to(F32) * ((matrix.cast(F32) + at).load(lanes) * scale)
                (sums + at).store(result)

        in_pieces(b, columns, _PANEL_VECTORS * lanes, panel)


def _quantize_row(b: Builder, row: Pointer, length: int, output: Pointer, lanes: int, symmetric: bool) -> Value:
    """Write the steps from the zero point, and give the size of one."""
    scale, _, to_steps = find_range(b, row, b.index(length), lanes, symmetric)
    with b.loop(0, length, lanes) as at:
        steps = to_steps((row + at).load(lanes))
        (output + at).store(steps.equals(steps).select(steps, 0.0).to(I32).to(I16))
    return scale
