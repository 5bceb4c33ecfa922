"""Attention for one head and a few vectors of queries at a time, without the scores ever leaving the cache.

Queries lie along the lanes. The softmax then runs down columns, and keys and values are read where they are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder, Index, Variable
from armlite_cpu.ir.functions import exp_of_negative
from armlite_cpu.ir.shuffles import load_columns
from armlite_cpu.ir.types import F32
from armlite_cpu.ir.values import Pointer, Value, join
from armlite_cpu.kernels.base import Kernel, ceil_div, in_pieces
from armlite_cpu.kernels.gemm import multiply_tile
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

_TURN = 4  # columns that are turned into rows at a time


@dataclass(frozen=True)
class AttentionHead(Kernel):
    """Its arguments are the first and the end query; the number of keys, at least `key_rows`; this head's query, key,
    value and output; the scale; the mask by key and then query, with its stride; and `local_bytes` of memory."""

    dot: Dot
    vectors: int
    key_rows: int
    heads: int
    key_size: int
    value_size: int
    mask_by_query: bool

    @property
    def width(self) -> int:
        return self.vectors * self.dot.lanes

    def local_bytes(self, keys: int) -> int:
        return 4 * self.width * (self._turned_rows + keys)

    @property
    def _turned_rows(self) -> int:
        return max(self.key_size, self.value_size) + self.dot.lanes

    def emit(self, b: Builder, target: Target) -> None:
        first, end, keys = b.integer(), b.integer(), b.integer()
        query, key, value, output, scale, mask = (b.pointer(F32) for _ in range(6))
        mask_stride, turned = b.integer(), b.pointer(F32)
        scores = turned + self._turned_rows * self.width
        with b.loop(first, end, self.width) as start:
            self._turn_queries(b, query, start, end, scale, turned)
            peaks = self._score(b, key, keys, turned, mask + start if self.mask_by_query else mask, mask_stride, scores)
            shares = self._exponentiate(b, keys, peaks, scores)
            self._mix(b, value, keys, scores, shares, turned)
            self._store(b, turned, start, end, output)

    def _turn_queries(
        self, b: Builder, query: Pointer, start: Value, end: Value, scale: Pointer, turned: Pointer
    ) -> None:
        lanes = self.dot.lanes
        with b.loop(0, self.width, lanes) as lane:
            rows = [query + (start + lane + row).min(end - 1) * (self.heads * self.key_size) for row in range(lanes)]
            with b.loop(0, self.key_size, _TURN) as column:
                own = turned + column * self.width + lane
                for index, values in enumerate(load_columns([row + column for row in rows], _TURN)):
                    (own + index * self.width).store(values * scale.load())

    def _score(
        self, b: Builder, key: Pointer, keys: Value, turned: Pointer, mask: Pointer, stride: Value, scores: Pointer
    ) -> list[Value]:
        """Fill in the scores, and give each query's greatest."""
        lanes, pitch = self.dot.lanes, self.heads * self.key_size
        peaks = self._variables(b, -math.inf)
        zeros = [b.constant(F32.times(lanes), 0)] * self.vectors
        with b.loop(0, keys, self.key_rows) as tile_start:
            top = tile_start.min(keys - self.key_rows)
            corner, own = key + top * pitch, scores + top * self.width
            rows = [corner + row * pitch for row in range(self.key_rows)]
            for row, totals in enumerate(multiply_tile(b, self.dot, [zeros] * len(rows), rows, turned, self.key_size)):
                terms = mask + (top + row) * stride
                for index, (total, peak) in enumerate(zip(totals, peaks)):
                    score = total + ((terms + index * lanes).load(lanes) if self.mask_by_query else terms.load())
                    (own + (row * self.width + index * lanes)).store(score)
                    peak.value = peak.value.max(score)
        return [peak.value for peak in peaks]

    def _exponentiate(self, b: Builder, keys: Value, peaks: list[Value], scores: Pointer) -> list[Value]:
        """Turn scores into weights, and give what each query's must be multiplied by to sum to 1."""
        lanes, peak = self.dot.lanes, join(peaks)
        total = b.variable(peak.like(0.0))
        paired = keys & -2
        for start, stop, rows in ((0, paired, 2), (paired, keys, 1)):  # two rows at once hide the latency
            with b.loop(start, stop, rows) as row:
                own = scores + row * self.width
                weights = exp_of_negative(own.load(rows * self.width) - join([peak] * rows))
                own.store(weights)
                total.value = sum((weights.part(at * self.width, self.width) for at in range(rows)), total.value)
        shares = 1.0 / total.value
        return [shares.part(at, lanes) for at in range(0, self.width, lanes)]

    def _mix(
        self, b: Builder, value: Pointer, keys: Value, weights: Pointer, shares: list[Value], mixed: Pointer
    ) -> None:
        lanes, pitch = self.dot.lanes, self.heads * self.value_size

        def tile(column: Index, height: int) -> None:
            sums = [self._variables(b, 0) for _ in range(height)]
            with b.loop(0, keys) as row:
                own = value + column + row * pitch
                factors = [(weights + row * self.width + index * lanes).load(lanes) for index in range(self.vectors)]
                for offset, totals in enumerate(sums):
                    spread = (own + offset).broadcast(lanes)
                    for total, factor in zip(totals, factors):
                        total.value = spread.mul_add(factor, total.value)
            for offset, totals in enumerate(sums):
                for index, (total, share) in enumerate(zip(totals, shares)):
                    (mixed + column * self.width + (offset * self.width + index * lanes)).store(total.value * share)

        tiles = ceil_div(self.value_size, self.dot.max_rows(self.vectors))
        in_pieces(b, self.value_size, ceil_div(self.value_size, tiles), tile)

    def _store(self, b: Builder, mixed: Pointer, start: Value, end: Value, output: Pointer) -> None:
        lanes = self.dot.lanes
        with b.loop(0, (end - start).min(self.width), _TURN) as lane:

            def block(column: Index, count: int) -> None:
                own = mixed + column * self.width + lane
                rows = load_columns([own + index * self.width for index in range(lanes)], _TURN)
                # Queries past the end land on the last one, before its own result does.
                for row in reversed(range(_TURN)):
                    at = (start + lane + row).min(end - 1) * (self.heads * self.value_size)
                    (output + at + column).store(rows[row], count)

            in_pieces(b, self.value_size, lanes, block)

    def _variables(self, b: Builder, initial: float) -> list[Variable]:
        return [b.variable(b.constant(F32.times(self.dot.lanes), initial)) for _ in range(self.vectors)]
