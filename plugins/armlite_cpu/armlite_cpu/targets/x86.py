"""The x86-64 targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, I8, I16, I32, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot, WideDot


def _by_width(lanes: int, name: str) -> str:
    """The name of an intrinsic that AVX2 and AVX-512 both have."""
    return f"llvm.x86.avx2.{name}" if lanes == 8 else f"llvm.x86.avx512.{name}.512"


@dataclass(frozen=True)
class PairDot(WideDot):
    """`vpmaddubsw` would take bytes as they are, but it saturates."""

    name = "vpmaddwd"

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        name = _by_width(self.lanes, "pmadd.wd" if self.lanes == 8 else "pmaddw.d")
        # Left free, LLVM regroups the additions of an unrolled loop until they no longer fit the registers.
        return (total + total.code.call(name, total.type, inputs, weights.to(I16))).pinned("v")

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 0.6, (rows + vectors) / 2) + (rows + vectors) / 8


@dataclass(frozen=True)
class ThinPairDot(PairDot):
    """With few rows the weights' size decides the time, so they stay bytes until they are loaded."""

    weight = I8


@dataclass(frozen=True)
class VnniPairDot(WideDot):
    name = "vpdpwssd"
    temporaries = 1

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total.code.call(f"llvm.x86.avx512.vpdpwssd.{self.lanes * 32}", total.type, total, inputs, weights)


@dataclass(frozen=True)
class VnniDot(Dot):
    name = "vpdpbusd"
    source = U8
    weight = I8
    sums = I32
    group = 4

    def multiply(self, total: Value, inputs: Value, weights: Value) -> Value:
        return total.code.call(f"llvm.x86.avx512.vpdpbusd.{self.lanes * 32}", total.type, total, inputs, weights)


class Avx2(Target):
    name = "avx2"
    cpu = "haswell"
    needs: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
    lanes = 8

    def wide_dot(self) -> Dot:
        return PairDot(self.lanes, self.registers)

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        return ThinPairDot(self.lanes, self.registers) if rows == 1 and symmetric else self.wide_dot()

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

    @property
    def lookup_lanes(self) -> int:  # type: ignore[override]
        return self.vector_bytes

    def lookup(self, indices: Value, table: Pointer) -> Value:
        """Sixteen lookups in tables of 16, each of which gives 0 for an index that is not its own."""
        indices, width = indices.to(U8), self.vector_bytes
        result = indices.like(0)
        for start in range(0, 256, 16):
            entries = (table + start).load(16).shuffle(list(range(16)) * (width // 16))
            own = (indices ^ start).intrinsic("uadd.sat", 0x70)
            result = result | indices.code.call(_by_width(self.lanes, "pshuf.b"), indices.type, entries, own)
        return result

    def pause(self, b: Builder) -> None:
        b.call("llvm.x86.sse2.pause", None)


class Avx512(Avx2):
    name = "avx512"
    cpu = "skylake-avx512"
    needs = (*Avx2.needs, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")
    lanes = 16
    registers = 32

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


class Avx2Vnni(_Vnni):
    name = "avx2_vnni"
    features = "+avxvnni"
    needs = (*Avx2.needs, "avxvnni")


class Avx512Vnni(_Vnni, Avx512):
    name = "avx512_vnni"
    features = "+avx512vnni"
    needs = (*Avx512.needs, "avx512vnni")
