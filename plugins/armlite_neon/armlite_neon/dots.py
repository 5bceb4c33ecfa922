"""The inner loops of matrix products.

Arm multiplies by one lane of a register at no extra cost. So each row of a tile loads a whole vector of inputs, which
then lasts for several steps, and the weights stream past in pairs of registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armlite.backends import Array
from armlite_cpu.generator import F16, F32, I8, I16, I32, I64, Dot, Pointer, Tile, Value
from armlite_neon.instructions import hidden, interleave, pin, sadalp, sdot, smmla, smull, split, spread

_TALLEST = 10


def _half_vectors(weights: Pointer, step: int, width: int) -> list[Value]:
    """A step's 16-bit weights, in fours."""
    start, count = weights + step * width * 4, width * 4
    return [part for at in range(0, count, 8) for part in split((start + at).load(min(8, count - at)), 4)]


class LaneDot(Dot):
    """Products by lane, by default of float32."""

    name = "fmla"
    temporaries = 4
    """The registers that hold weights and partial results."""

    @property
    def reach(self) -> int:
        """The steps that use up one vector of inputs."""
        return 128 // (self.source.bits * self.group)

    def max_rows(self, vectors: int) -> int:
        return min((self.registers - self.temporaries) // (vectors + 1), _TALLEST)

    def cycles(self, rows: int, vectors: int) -> float:
        # A little core cannot issue a vector load beside a multiplication, so loads count in full.
        return (max(rows * vectors, 8) + 0.75 * vectors + (rows + 2) / self.reach) / 2

    def load_initial(self, initial: Pointer, rows: int, vectors: int) -> Tile:
        """Each row loads its own, in pairs. That is fewer instructions than copying, and keeps the multipliers free."""
        load = super().load_initial
        return [load(initial := hidden(initial), 1, vectors)[0] for _ in range(rows)]

    def advance(self, sums: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
        sums, width = [list(totals) for totals in sums], len(sums[0])
        inputs = [row.load(128 // self.source.bits) for row in rows]
        for step in range(steps):
            factors = [self.select(vector, step) for vector in inputs]
            for column, vector in enumerate(self.load_step(weights, step, width)):
                for totals, factor in zip(sums, factors):
                    totals[column] = self.multiply(totals[column], factor, vector)
        return sums

    def finish(self, sums: Tile, rows: int) -> Tile:
        return [[pin(total) for total in row] for row in sums]

    def select(self, inputs: Value, step: int) -> Value:
        """What `multiply` takes of a row's inputs in this step."""
        return spread(inputs, step, self.source.bits * self.group)

    def load_step(self, weights: Pointer, step: int, width: int) -> list[Value]:
        """The weights for each of `width` vectors of sums."""
        count = 128 // self.weight.bits
        return [(weights + (step * width + column) * count).load(count) for column in range(width)]

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return weights.intrinsic("fma", inputs, total)


class EarlyDot(LaneDot):
    """Loads each pair of weights while the pair before is multiplied, or a core that runs in order would wait."""

    unroll = 8

    def advance(self, sums: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
        sums, width, lanes = [list(totals) for totals in sums], len(sums[0]), 128 // self.weight.bits
        pairs = [range(first, min(first + 2, steps * width)) for first in range(0, steps * width, 2)]
        coming = [(weights + index * lanes).load(lanes) for index in pairs[0]]
        for pair, following in zip(pairs, [*pairs[1:], range(0)]):
            loaded, coming = coming, [(weights + index * lanes).load(lanes) for index in following]
            for index, vector in zip(pair, [pin(each, 31 - n % 4) for n, each in zip(pair, loaded)]):
                step, column = divmod(index, width)
                if not column and not step % self.reach:
                    inputs = self._inputs([row + step * self.group for row in rows])
                for totals, row in zip(sums, inputs):
                    totals[column] = pin(self.multiply(totals[column], self.select(row, step % self.reach), vector))
        return sums

    def _inputs(self, rows: Sequence[Pointer]) -> list[Value]:
        """In the first registers, as lanes of 16 bits must be. Left to choose, LLVM spills a tile that fills all."""
        loaded = [row.load(128 // self.source.bits) for row in rows]
        return [pin(vector, index) for index, vector in enumerate(loaded)]


class HalfWeightDot(LaneDot):
    """Float32 by FMLA, with weights that are widened as they are loaded."""

    name = "fmla, float16 weights"
    weight = F16
    temporaries = 6

    def cycles(self, rows: int, vectors: int) -> float:
        return super().cycles(rows, vectors) + vectors / 2

    def load_step(self, weights: Pointer, step: int, width: int) -> list[Value]:
        return [part.to(F32) for part in _half_vectors(weights, step, width)]


class HalfDot(EarlyDot):
    """Half-precision products and sums, eight to a vector."""

    name = "fmla fp16"
    source = F16
    weight = F16
    sums = F16


class WideningDot(LaneDot):
    """16-bit inputs and weights by SMLAL, which suits every integer layer."""

    name = "smlal"
    source = I16
    weight = I16
    sums = I32
    unroll = 8

    def select(self, inputs: Value, step: int) -> Value:
        return spread(inputs, step, 16, width=64)

    def load_step(self, weights: Pointer, step: int, width: int) -> list[Value]:
        return _half_vectors(weights, step, width)

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total + smull(weights, inputs)


class ByteDot(LaneDot):
    """Signed bytes, four of them to a step."""

    source = I8
    weight = I8
    sums = I32
    group = 4
    temporaries = 6

    def cycles(self, rows: int, vectors: int) -> float:
        # Results are narrowed and stored sixteen or eight bytes at a time.
        return super().cycles(rows, vectors) * (1.1 if vectors % 2 else 1)


class PairwiseDot(ByteDot):
    """Bytes without a dot product: SMULL and SMLAL2 sum two products in 16 bits, and SADALP widens pairs of those.

    That is 16 products in two multiplications, where `WideningDot` needs four.
    """

    name = "smull sadalp"
    least_weight = -127  # twice -128 * -128 would overflow
    temporaries = 11

    def cycles(self, rows: int, vectors: int) -> float:
        return super().cycles(rows, vectors) + rows * (vectors + 1)

    def pack(self, weights: Array) -> Array:
        """A vector has the first two weights of each of four columns, and then their other two."""
        panels, columns, depth = weights.shape
        pairs = np.ascontiguousarray(weights).view(np.int16).reshape(panels, columns // 4, 4, depth // 4, 2)
        return pairs.transpose(0, 3, 1, 4, 2)

    def advance(self, sums: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
        sums, inputs = list(sums), [row.load(16) for row in rows]
        for step in range(steps):
            columns = [split(vector, 8) for vector in self.load_step(weights, step, len(sums[0]))]
            for row, vector in enumerate(inputs):
                # These instructions have no by-lane form, so each pair of inputs is copied to every lane.
                first, second = (pin(spread(vector, 2 * step + pair, 16)) for pair in (0, 1))
                products = [smull(low, first.part(0, 8)) + smull(high, second.part(8, 8)) for low, high in columns]
                sums[row] = [pin(sadalp(total, product)) for total, product in zip(sums[row], products)]
        return sums


@dataclass(frozen=True)
class SignedDot(ByteDot, EarlyDot):
    name = "sdot"

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return sdot(total, weights, inputs)


class MatrixDot(ByteDot):
    """SMMLA, for which each register of sums holds two rows by two columns. An odd last row is paired with itself."""

    name = "smmla"
    group = 8
    unroll = 2

    def max_rows(self, vectors: int) -> int:
        return super().max_rows(vectors) // 2 * 2 or 1

    def cycles(self, rows: int, vectors: int) -> float:
        return super().cycles(rows + rows % 2, vectors) + vectors / 2

    def load_initial(self, initial: Pointer, rows: int, vectors: int) -> Tile:
        return Dot.load_initial(self, initial, rows, vectors)  # rows that are the same are interleaved only once

    def start(self, initial: Tile) -> Tile:
        pairs = zip(initial[::2], [*initial[1::2], initial[-1]])
        return [[square for a, b in zip(*pair) for square in interleave(a, b, 64)] for pair in pairs]

    def finish(self, sums: Tile, rows: int) -> Tile:
        sums = super().finish(sums, rows)
        pairs = [[interleave(a, b, 64) for a, b in zip(squares[::2], squares[1::2])] for squares in sums]
        return [[both[row % 2] for both in pairs[row // 2]] for row in range(rows)]

    def advance(self, sums: Tile, rows: Sequence[Pointer], weights: Pointer, steps: int) -> Tile:
        sums = [list(squares) for squares in sums]
        loaded = [pin(row.cast(I64).load(2)) for row in rows]
        pairs = zip(loaded[::2], [*loaded[1::2], loaded[-1]])
        inputs = [[pin(half).bitcast(I8) for half in interleave(a, b, 64)] for a, b in pairs]
        for step in range(steps):
            for column, vector in enumerate(self.load_step(weights, step, len(sums[0]))):
                for squares, pair in zip(sums, inputs):
                    squares[column] = smmla(squares[column], pair[step], vector)
        return sums

    def sum_inputs(self, row: Pointer, count: int) -> Value:
        return SignedDot(self.lanes, self.registers).sum_inputs(row, count)
