"""The inner loops of products with packed weights. Codes are signed, so the usual zero point needs no correction."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from armlite_cpu.generator import CELL, I8, CodeDot, Pointer, Step, Tile, Value
from armlite_neon.instructions import add_quads, interleave, pin, sdot, smmla, smull, split, spread


class PairwiseCodeDot(CodeDot):
    """Without a dot product, SMLAL sums in 16 bits for as long as that cannot overflow."""

    signed = True

    def field(self, codes: Value, shift: int, bits: int) -> Value:
        return codes.to(I8) << 8 - bits - shift >> 8 - bits

    def advance(self, sums: Tile, rows: Sequence[Pointer], steps: Iterable[Step], bits: int, count: int) -> Tile:
        halves: Tile = [[] for _ in rows]
        for index, step in enumerate(steps):
            columns = [half for vector in step for half in split(pin(vector), 8)]
            for y, row in enumerate(rows):
                products = list(map(smull, columns, split(pin(self.quad(row, index)), 8) * self.vectors))
                halves[y] = [pin(a + b) for a, b in zip(halves[y], products)] or products
            if bits == 8 or index == count // 4 - 1:
                sums, halves = list(map(_widened, sums, halves)), [[] for _ in rows]
        return sums


def _widened(totals: list[Value], halves: list[Value]) -> list[Value]:
    """Each of `halves` has four int16 for each of two columns."""
    return [pin(total + add_quads(a, b)) for total, a, b in zip(totals, halves[::2], halves[1::2])]


class SignedCodeDot(CodeDot):
    """SDOT by lane. A code is moved to the top of its byte, which for a nibble is one instruction."""

    signed = True

    def gain(self, bits: int) -> int:
        return 1 << 8 - bits

    def field(self, codes: Value, shift: int, bits: int) -> Value:
        moved = codes.to(I8) << 8 - bits - shift
        return moved & -self.gain(bits) if shift else moved

    def advance(self, sums: Tile, rows: Sequence[Pointer], steps: Iterable[Step], bits: int, count: int) -> Tile:
        for index, columns in enumerate(steps):
            load, lane = divmod(index, 4 // self.interleaved)
            if lane == 0:
                inputs = [(row + load * 2 * CELL).load(2 * CELL) for row in rows]
            factors = [spread(vector, lane, 32) for vector in inputs]
            sums = [[sdot(*pair, x) for pair in zip(totals, columns)] for totals, x in zip(sums, factors)]
        return sums


class MatrixCodeDot(SignedCodeDot):
    """SMMLA, for which each register of sums holds two rows by two columns. A single row goes by SDOT.

    For several rows, the two steps of a cell have all its weights for the first two columns of each vector, and then
    for the other two.
    """

    interleaved = 2

    def arranged(self, tile: Tile) -> Tile:
        if len(tile) == 1:
            return tile
        pairs = [[interleave(a, b, 64) for a, b in zip(*pair)] for pair in zip(tile[::2], tile[1::2])]
        return [[both[half] for both in pair] for pair in pairs for half in (0, 1)]

    def steps(self, codes: Pointer, bits: int, count: int, rows: int) -> Iterator[Step]:
        steps = super().steps(codes, bits, count, rows)
        if rows == 1:
            yield from steps
        for first, second in zip(steps, steps):
            yield from map(list, zip(*(interleave(a, b, 32) for a, b in zip(first, second))))

    def advance(self, sums: Tile, rows: Sequence[Pointer], steps: Iterable[Step], bits: int, count: int) -> Tile:
        if len(rows) == 1:
            return super().advance(sums, rows, steps, bits, count)
        sums = list(sums)
        for index, columns in enumerate(steps):
            cell, half = divmod(index, 2)
            if half == 0:
                inputs = [(row + cell * 2 * CELL).load(2 * CELL) for row in rows[::2]]
            for y, cells in zip(range(half, len(rows), 2), inputs):
                sums[y] = [pin(smmla(total, cells, column)) for total, column in zip(sums[y], columns)]
        return sums
