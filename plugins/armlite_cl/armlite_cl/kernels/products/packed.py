"""The packed family: halves or bytes go from memory to a `Unit` as they are, and the caches share them.

With no barrier in the loop, the only wait is for loads. So each work item keeps several steps of the depth in its
registers, and loads each again as soon as it has been multiplied.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from armlite.backends import Array
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import ceil_div, pack
from armlite_cl.kernels.products.lines import Line, load_words
from armlite_cl.kernels.products.product import Extent
from armlite_cl.kernels.products.tile import Tile
from armlite_cl.kernels.products.units import Operands, Unit

MOST_BYTE_TERMS = 1 << 15
"""So many products of bytes cannot overflow, which some instructions would answer by saturating."""


def weights_shape(extent: Extent, unit: Unit) -> tuple[int, int]:
    """The chunks of constant weights, as lines that each hold one chunk for every work item along the columns."""
    steps = ceil_div(extent.terms, unit.depth)
    return extent.batches * steps * unit.columns, ceil_div(extent.vectors, unit.across) * unit.lanes


class _Packed:
    def __init__(self, tile: Tile, unit: Unit) -> None:
        self.tile, self.unit, self.code, self.tiling, self.extent = tile, unit, tile.code, tile.tiling, tile.extent
        self.weights = tile.product.weights
        left, right = (operand.info for operand in tile.product.operands)
        self.steps = ceil_div(self.extent.terms, unit.depth)
        self.turns = ceil_div(self.steps, self.tiling.slices)
        self.ahead = min(self.tiling.staged, self.turns)
        self.y, self.x = (
            self.code.let("uint", place)
            for place in indexing.coordinates(f"{tile.item} % {unit.lanes}", (unit.down, unit.across))
        )
        self.left_shift, self.right_shift = _shift(left.dtype, unit.left), _shift(right.dtype, unit.right)
        self.left_zero = left.zero_point + self.left_shift
        zeros = self.weights.zero_points() if self.weights else np.array(right.zero_point)
        self.right_zeros = zeros.astype(np.int32) + self.right_shift
        rows, vectors = self.tiling.rows, self.tiling.vectors
        self.lefts = self.code.array("uint4", (self.ahead, rows), "left")
        self.rights = self.code.array("uint4", (self.ahead, vectors, unit.columns), "right")
        # Zero points are taken out at the end. That takes the sum of each row, and of each column.
        self.pair = 2 if unit.lanes > 1 else 1
        self.row_sums = self.right_zeros.any() and self.code.array("int4", (rows, 1), "row_sums", "0")
        unknown = self.left_zero and not self.weights
        self.column_sums = unknown and self.code.array("int4", (self.pair, vectors), "column_sums", "0")

    def run(self) -> None:
        code, ahead = self.code, self.ahead
        rounds, spare = divmod(self.turns - ahead, ahead)

        def for_slots(start: int, stop: int, multiply: bool, load: str | None) -> None:
            with code.loop("slot", stop, str(start), unroll=True) as slot:
                if multiply:
                    self.multiply(slot)
                if load is not None:
                    self.load(slot, f"({load} + {slot})")

        for_slots(0, ahead, False, "0")
        if rounds:
            with code.loop("turn", (rounds + 1) * ahead, str(ahead), ahead, unroll=1) as turn:
                for_slots(0, ahead, True, turn)
        if spare:
            for_slots(0, spare, True, str((rounds + 1) * ahead))
        for_slots(spare, ahead, True, None)
        if spare:
            for_slots(0, spare, True, None)
        self.take_out_zero_points()

    def load(self, slot: str, turn: str) -> None:
        code, tile, tiling, unit = self.code, self.tile, self.tiling, self.unit
        step = code.let("uint", f"{turn} * {tiling.slices} + {tile.slice}", "step")
        first = code.let("uint", f"{step} * {unit.depth} + {self.x} * {unit.chunk}", "term")
        with code.loop("i", tiling.rows, unroll=True) as i:
            line = partial(tile.product.left, code, tile.batch, tile.clamped_row(tile.row(i)))
            code.line(f"{self.lefts}[{slot}][{i}] = {self.chunk(line, first, self.left_shift)};")
        with code.loop("j", tiling.vectors, unroll=True) as j, code.loop("n", unit.columns, unroll=True) as number:
            team = code.let("uint", f"({tile.first_vector} + {tile.vector(j)}) / {unit.across}", "team")
            if self.weights:
                chunk = self.constant_chunk(step, team, number)
            else:
                column = f"{team} * {4 * unit.across} + {unit.column_in_c(self.y, number)}"
                column = code.let("uint", f"min({column}, {self.extent.columns - 1}u)", "column")
                chunk = self.chunk(partial(self.right_line, column), first, self.right_shift)
            code.line(f"{self.rights}[{slot}][{j}][{number}] = {chunk};")

    def chunk(self, line: Callable[[str], Line], first: str, shift: int) -> str:
        """The taps lie end to end, so a chunk may take its pieces from several."""
        extent = self.extent
        overhangs = extent.terms % (self.unit.depth * self.tiling.slices)

        def locate(offset: int) -> tuple[Line, str, str]:
            term = f"({first} + {offset})"
            tap, depth = indexing.coordinates(term, (extent.taps, extent.depth))
            return line(self.code.let("uint", tap, "tap")), depth, f"{term} < {extent.terms}" if overhangs else "1"

        return pack("uint", load_words(self.code, locate, 4, flip=bool(shift)))

    def right_line(self, column: str, tap: str) -> Line:
        start, by_depth, by_column = self.tile.product.right(self.tile.batch, tap)
        return Line(self.tile.product.operands[1], f"{start} + {column} * {by_column}", self.extent.depth, by_depth)

    def constant_chunk(self, step: str, team: str, number: str) -> str:
        assert self.weights
        unit, shape = self.unit, weights_shape(self.extent, self.unit)
        teams = shape[1] // unit.lanes
        if teams * unit.across % self.tiling.block_vectors:
            team = f"min({team}, {teams - 1}u)"
        line = f"({self.tile.batch} * {self.steps} + {step}) * {unit.columns} + {number}"
        arrange = partial(_arrange, unit, self.right_shift, shape)
        table = self.weights.table(("packed", unit.down, unit.right), arrange, "uint", shape, self.tiling.image)
        chunk = table.load(self.code, line, f"{team} * {unit.lanes} + {self.tile.item} % {unit.lanes}", "uint")
        return f"{step} < {self.steps} ? {chunk} : (uint4)(0)" if self.steps % self.tiling.slices else chunk

    def multiply(self, slot: str) -> None:
        code, unit, rows, vectors = self.code, self.unit, self.tiling.rows, self.tiling.vectors
        left, right, ones = f"{self.lefts}[{slot}]", f"{self.rights}[{slot}]", "(uint4)(0x01010101u)"
        unit.multiply(code, Operands(self.tile.sums, left, right, rows, vectors))
        if self.row_sums:
            unit.multiply(
                code, Operands(self.row_sums, left, code.array("uint4", (1, unit.columns), "ones", ones), rows, 1)
            )
        if self.column_sums:
            unit.multiply(
                code,
                Operands(self.column_sums, code.array("uint4", (self.pair,), "ones", ones), right, self.pair, vectors),
            )

    def take_out_zero_points(self) -> None:
        """The sum of (a - p)(b - q) is that of ab, less q times that of a, less p times that of b - q."""
        if not self.left_zero and not self.row_sums:
            return
        code, tile, extent = self.code, self.tile, self.extent
        with code.loop("j", self.tiling.vectors, unroll=True) as j:
            place = f"({tile.batch} * {extent.vectors} + {tile.clamped_vector(tile.vector(j))}) * 4"
            zero, offset = f"(int4)({self.right_zeros.flat[0]})", "0"
            if np.ptp(self.right_zeros):
                zero = code.table("zero points", lambda: _in_fours(self.right_zeros)).load(place, 4)
            if self.column_sums:
                offset = f"{self.column_sums}[0][{j}] - ({tile.slice} == 0) * {extent.terms} * {zero}"
            elif self.left_zero and self.weights:
                shape = (extent.batches, extent.vectors)
                sums = self.weights.table(
                    "sums", lambda w, q: _in_fours(w.sum((2, 3)) - q * w[0, 0].size), "int", shape
                )
                offset = f"({tile.slice} == 0) * {sums.load(code, '0', f'{place} / 4', 'int')}"
            zero, offset = code.let("int4", zero), code.let("uint4", f"as_uint4((int4)({offset}) * {self.left_zero})")
            with code.loop("i", self.tiling.rows, unroll=True) as i:
                total = f"{tile.sums}[{i}][{j}]"
                by_row = f" - as_uint4({zero} * {self.row_sums}[{i}][0].x)" if self.row_sums else ""
                code.line(f"{total} = as_int4(as_uint4({total}) - {offset}{by_row});")


def compute(tile: Tile, unit: Unit) -> None:
    _Packed(tile, unit).run()
    tile.finish()


def _shift(stored: np.dtype[np.generic], wanted: np.dtype[np.generic]) -> int:
    return {"iu": 128, "ui": -128}.get(stored.kind + wanted.kind, 0)


def _in_fours(by_column: Array) -> Array:
    return np.pad(by_column.astype(np.int32), [(0, 0), (0, -by_column.shape[1] % 4)])


def _arrange(unit: Unit, shift: int, shape: tuple[int, int], weights: Array, zero_points: Array) -> Array:
    """Weights in the order `[batch, step, number, team, y, x]` of their chunks, so that a team loads in one piece."""
    batches, columns = weights.shape[:2]
    stored = (weights.view(np.uint8) ^ 128 if shift else weights).astype(unit.right).reshape(batches, columns, -1)
    stored = np.pad(stored, [(0, 0), (0, -columns % (4 * unit.across)), (0, -stored.shape[2] % unit.depth)])
    chunks = stored.reshape(batches, -1, 4 * unit.across, stored.shape[2] // unit.depth, unit.depth)
    held = chunks[:, :, unit.column(np.arange(unit.down), np.arange(unit.columns)[:, None])]
    return np.ascontiguousarray(held.transpose(0, 4, 2, 1, 3, 5)).view(np.uint32)
