"""The x86-64 targets."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from armlite.backends import Array
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F16, F32, I8, I16, I32, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.codes import CodeDot, Step
from armlite_cpu.targets.dots import Dot, FoldedDot, Tile, WideDot
from armlite_cpu.targets.taps import Pixels, Taps


def _by_width(lanes: int, name: str) -> str:
    """The name of an intrinsic that AVX2 and AVX-512 both have."""
    return f"llvm.x86.avx2.{name}" if lanes == 8 else f"llvm.x86.avx512.{name}.512"


def _byte_pairs(unsigned: Value, signed: Value) -> Value:
    lanes = signed.type.lanes // 4
    name = _by_width(lanes, "pmadd.ub.sw" if lanes == 8 else "pmaddubs.w")
    return signed.code.call(name, I16.times(2 * lanes), unsigned, signed)


def _word_pairs(a: Value, b: Value) -> Value:
    lanes = a.type.lanes // 2
    return a.code.call(_by_width(lanes, "pmadd.wd" if lanes == 8 else "pmaddw.d"), I32.times(lanes), a, b)


class HalfWeightDot(Dot):
    name = "fma, float16 weights"
    weight = F16

    def load_weights(self, weights: Pointer) -> Value:
        return super().load_weights(weights).to(F32)


class ZenFoldedDot(FoldedDot):
    def load_inputs(self, row: Pointer) -> Value:
        """`vbroadcastss`, which LLVM would choose, takes a turn on the arithmetic units."""
        return row.read_by("vpbroadcastd $1, $0", "v", self.lanes)

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        # Left free, LLVM puts off the multiplications until their operands no longer fit the registers.
        return total.updated_by("vfmadd231ps $2, $3, $0", "v", inputs, weights)


class PairDot(WideDot):
    """`vpmaddubsw` would take bytes as they are, but it saturates."""

    name = "vpmaddwd"

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        # Left free, LLVM regroups the additions of an unrolled loop until they no longer fit the registers.
        return total.updated_by("vpaddd $2, $0, $0", "v", _word_pairs(inputs, weights.to(I16)))

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 0.6, (rows + vectors) / 2) + (rows + vectors) / 8


class ThinPairDot(PairDot):
    """With few rows the weights' size decides the time, so they stay bytes until they are loaded."""

    weight = I8


class SmallWeightDot(Dot):
    """Two products of a byte and a weight from -64 to 64 cannot saturate 16 bits."""

    name = "vpmaddubsw"
    source = U8
    weight = I8
    sums = I32
    group = 4
    temporaries = 3

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        pairs = _byte_pairs(inputs, weights)
        return PairDot(self.lanes, self.registers).multiply(total, pairs, pairs.like(1))

    def cycles(self, rows: int, vectors: int) -> float:
        return rows * vectors + (rows + vectors) / 8


class NibbleDot(CodeDot):
    """Sixteen products of a byte and a nibble fit 16 bits, so sums are widened only once.

    Codes of 8 bits take the steps twice: for their low nibbles, and then for their high ones.
    """

    def steps(self, codes: Pointer, bits: int, count: int, rows: int) -> Iterator[Step]:
        for shift in range(0, bits, 4):
            for step in super().steps(codes, bits, count, rows):
                yield [self.field(vector, shift, 4) for vector in step] if bits == 8 else step

    def step_count(self, bits: int, count: int) -> int:
        return count // (2 if bits == 8 else 4)

    def advance(self, sums: Tile, rows: Sequence[Pointer], steps: Iterable[Step], bits: int, count: int) -> Tile:
        steps = iter(steps)
        for shift in range(0, bits, 4):
            halves: Tile = [[] for _ in rows]
            for index, columns in enumerate(itertools.islice(steps, count // 4)):
                for y, row in enumerate(rows):
                    inputs = self.quad(row, index)
                    pairs = (_byte_pairs(column, inputs) for column in columns)
                    halves[y] = [a.updated_by("vpaddw $2, $0, $0", "v", b) for a, b in zip(halves[y], pairs)] or [
                        *pairs
                    ]
            sums = [[a + _word_pairs(b, b.like(1 << shift)) for a, b in zip(*own)] for own in zip(sums, halves)]
        return sums


class VnniPairDot(WideDot):
    name = "vpdpwssd"
    temporaries = 1

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total.code.call(f"llvm.x86.avx512.vpdpwssd.{self.lanes * 32}", total.type, total, inputs, weights)


class VnniDot(Dot):
    name = "vpdpbusd"
    source = U8
    weight = I8
    sums = I32
    group = 4

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total.code.call(f"llvm.x86.avx512.vpdpbusd.{self.lanes * 32}", total.type, total, inputs, weights)


@dataclass(frozen=True)
class ColumnTaps(Taps):
    """Puts each channel's bytes from up to four kernel rows side by side, so that one dot product takes a column."""

    dot: Dot
    pieces: int
    """Weights that do not fit a signed byte are the sum of two that do."""

    name = "vpdpbusd"
    weight = I8
    sums = I32

    def max_pixels(self, registers: int, kernel_width: int) -> int:
        return max(min(registers - kernel_width * self.pieces - 6, 14), 1)

    def pack(self, weights: Array) -> Array:
        blocks, height = weights.shape[:2]
        columns = np.pad(weights, ((0, 0), (0, 4 - height), (0, 0), (0, 0))).transpose(0, 2, 3, 1)
        first = np.clip(columns, -128, 127)
        packed = np.stack([first, columns - first][: self.pieces], axis=2).astype(np.int8).reshape(blocks, -1)
        return np.pad(packed, ((0, 0), (0, -packed.shape[1] % (height * 4 * self.lanes))))

    def centre(self, source: Type) -> int:
        return -128 if source.kind == "i" else 0

    def advance(
        self, sums: list[Value], pixels: Pixels, weights: Pointer, rows: int, columns: Sequence[Sequence[int]]
    ) -> list[Value]:
        sums, size = list(sums), 4 * self.lanes
        factors = [(weights + index * size).load(size) for index in range(len(columns[0]) * self.pieces)]
        for column in sorted({column for taps in columns for column in taps}):
            inputs = functools.reduce(operator.or_, (self._spread(pixels(row, column), row) for row in range(rows)))
            inputs = inputs ^ 0x80 if pixels(0, column).type.kind == "i" else inputs
            for pixel, taps in enumerate(columns):
                for index, factor in enumerate(factors):
                    if taps[index // self.pieces] == column:
                        sums[pixel] = self.dot.multiply(sums[pixel], inputs, factor)
        return sums

    def _spread(self, channels: Pointer, row: int) -> Value:
        """Each channel in its own lane, at this row's byte, with zeros around it."""
        code, size = channels.code, 4 * self.lanes
        picks = [index // 4 if index % 4 == row else 0x80 for index in range(size)]
        repeated = channels.cast(U8).load(16).shuffle(list(range(16)) * (size // 16))
        return code.call(_by_width(self.lanes, "pshuf.b"), repeated.type, repeated, code.constant(repeated.type, picks))


class Avx2(Target):
    name = "avx2"
    cpu = "haswell"
    needs: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
    lanes = 8
    lookup_lanes = 32
    prefetches_tiles = True

    def half_weight_dot(self) -> Dot:
        return HalfWeightDot(self.lanes, self.registers)

    def wide_dot(self) -> Dot:
        return PairDot(self.lanes, self.registers)

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        return ThinPairDot(self.lanes, self.registers) if rows == 1 and symmetric else self.wide_dot()

    def small_weight_dot(self) -> Dot | None:
        return SmallWeightDot(self.lanes, self.registers)

    def code_dot(self) -> CodeDot:
        return NibbleDot(SmallWeightDot(self.lanes, self.registers))

    def narrow(self, steps: Sequence[Value], zero_point: Pointer, output: Type) -> Value:
        code, lanes = zero_point.code, self.lanes
        zero = zero_point.cast(I32).broadcast(lanes).bitcast(I16)
        whole = [self._round(part) for part in steps]
        halves = [
            code.call(_by_width(lanes, "packssdw"), I16.times(2 * lanes), a, b).intrinsic("sadd.sat", zero)
            for a, b in zip(whole[::2], [*whole[1::2], whole[-1]])
        ]
        pack = _by_width(lanes, "packuswb" if output.kind == "u" else "packsswb")
        packed = code.call(pack, output.times(4 * lanes), halves[0], halves[-1])
        # Packing works within each 128 bits, and so interleaves the vectors in fours.
        order = [block * 4 + part for part in range(4) for block in range(lanes // 4)]
        return packed.bitcast(I32).shuffle(order).bitcast(output)

    def _round(self, steps: Value) -> Value:
        return steps.code.call("llvm.x86.avx.cvt.ps2dq.256", I32.times(8), steps)

    def lookup(self, indices: Value, table: Pointer) -> Value:
        """Sixteen lookups in tables of 16, each of which gives 0 for an index that is not its own."""
        indices, width = indices.to(U8), self.vector_bytes
        result = indices.like(0)
        for start in range(0, 256, 16):
            entries = (table + start).load(16).shuffle(list(range(16)) * (width // 16))
            own = (indices ^ start).intrinsic("uadd.sat", 0x70)
            result = result | indices.code.call(_by_width(self.lanes, "pshuf.b"), indices.type, entries, own)
        return result

    def from_half(self, x: Value) -> Value:
        return x.to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16)

    def pause(self, b: Builder) -> None:
        b.call("llvm.x86.sse2.pause", None)


class Avx512(Avx2):
    name = "avx512"
    cpu = "skylake-avx512"
    needs = (*Avx2.needs, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")
    lanes = 16
    lookup_lanes = 64
    registers = 32

    def folded_dot(self) -> FoldedDot:
        return ZenFoldedDot(self.lanes, self.registers)

    def _round(self, steps: Value) -> Value:
        code, result = steps.code, I32.times(16)
        every_lane, current_rounding = code.constant(I16, -1), code.constant(I32, 4)
        name = "llvm.x86.avx512.mask.cvtps2dq.512"
        return code.call(name, result, steps.to(F32), code.constant(result, 0), every_lane, current_rounding)


class _Vnni(Avx2):
    def wide_dot(self) -> Dot:
        return VnniPairDot(self.lanes, self.registers)

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        return VnniDot(self.lanes, self.registers)

    def small_weight_dot(self) -> Dot | None:
        return None

    def code_dot(self) -> CodeDot:
        return CodeDot(self.byte_dot(2, True))

    def byte_taps(self, source: Type, weights: Array, unrolled: bool, largest_sum: int) -> Taps:
        if not unrolled or len(weights) not in (3, 4) or weights.max() > 254:
            return super().byte_taps(source, weights, unrolled, largest_sum)
        pieces = 1 if weights.min() >= -128 and weights.max() <= 127 else 2
        return ColumnTaps(self.lanes, self.byte_dot(2, True), pieces)


class Avx2Vnni(_Vnni):
    name = "avx2_vnni"
    features = "+avxvnni"
    needs = (*Avx2.needs, "avxvnni")


class Avx512Vnni(_Vnni, Avx512):
    name = "avx512_vnni"
    features = "+avx512vnni"
    needs = (*Avx512.needs, "avx512vnni")
