"""The AArch64 targets: three tiers of integer instructions, each with float32 or with half-precision products."""

from __future__ import annotations

from collections.abc import Sequence

from armlite.backends import Array
from armlite.native import host
from armlite_cpu.generator import (
    F16,
    F32,
    I16,
    I32,
    U8,
    Builder,
    CodeDot,
    Dot,
    Pointer,
    Taps,
    Target,
    Type,
    Value,
    join,
)
from armlite_neon.codes import MatrixCodeDot, PairwiseCodeDot, SignedCodeDot
from armlite_neon.dots import EarlyDot, HalfDot, HalfWeightDot, MatrixDot, PairwiseDot, SignedDot, WideningDot
from armlite_neon.instructions import fcvtns, saturating_narrow, split, table_lookup
from armlite_neon.taps import ByteMaxTaps, ColumnTaps, FloatMaxTaps, HalfMaxTaps, HalfTaps, PairedTaps, WideningTaps


class Neon(Target):
    """What every AArch64 core has. No core is named to LLVM, which would then assume all of that core's features."""

    name = "neon"
    triple = None if host.is_aarch64() else "aarch64-unknown-linux-gnu"
    registers = 32
    lane_register = "w"
    lookup_lanes = 64

    def __init__(self) -> None:
        self.features = ",".join(f"+{feature}" for feature in ("neon", *self.needs))

    def float_dot(self) -> Dot:
        return EarlyDot(self.lanes, self.registers)

    def half_weight_dot(self) -> Dot:
        return HalfWeightDot(self.lanes, self.registers)

    def wide_dot(self) -> Dot:
        return WideningDot(self.lanes, self.registers)

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        return PairwiseDot(self.lanes, self.registers) if symmetric else self.wide_dot()

    def code_dot(self) -> CodeDot:
        return PairwiseCodeDot(PairwiseDot(self.lanes, self.registers), rows=2)

    def float_taps(self) -> Taps:
        return PairedTaps()

    def byte_taps(self, source: Type, weights: Array, unrolled: bool, largest_sum: int) -> Taps:
        return WideningTaps()

    def max_taps(self, source: Type) -> Taps:
        if source.bits == 8:
            return ByteMaxTaps(self.vector_bytes, source)
        return FloatMaxTaps() if source == F32 else super().max_taps(source)

    def narrow(self, steps: Sequence[Value], zero_point: Pointer, output: Type) -> Value:
        whole = [fcvtns(part) for part in steps]
        zero = zero_point.broadcast(8)
        halves = [saturating_narrow(whole[at : at + 2], I16) for at in range(0, len(whole), 2)]
        return saturating_narrow([half.intrinsic("sadd.sat", zero) for half in halves], output)

    def lookup(self, indices: Value, table: Pointer) -> Value:
        quarters = {start: split((table + start).load(64), 16) for start in range(0, 256, 64)}
        results = []
        for part in split(indices.to(U8), 16):
            found = table_lookup(part, quarters[0], None)
            for start in (64, 128, 192):
                found = table_lookup(part ^ start, quarters[start], found)
            results.append(found)
        return join(results)

    def maximum(self, a: Value, b: Value) -> Value:
        return a.intrinsic("maximum", b) if a.type.kind == "f" else a.max(b)

    def minimum(self, a: Value, b: Value) -> Value:
        return a.intrinsic("minimum", b) if a.type.kind == "f" else a.min(b)

    def clamp_below(self, x: Value, bound: Value) -> Value:
        return self.maximum(x, bound)

    def clamp_above(self, x: Value, bound: Value) -> Value:
        return self.minimum(x, bound)

    def at_least(self, x: Value, bound: Value) -> Value:
        return x.intrinsic("maxnum", bound)

    def round_small(self, x: Value) -> Value:
        return x.intrinsic("roundeven")

    def from_half(self, x: Value) -> Value:
        return x.to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16)

    def pause(self, b: Builder) -> None:
        # YIELD takes no time on a core with one thread, so a spin would be over far too soon.
        b.call("llvm.aarch64.isb", None, b.constant(I32, 15))


class DotProduct(Neon):
    name = "dotprod"
    needs: tuple[str, ...] = ("dotprod",)

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        return SignedDot(self.lanes, self.registers)

    def code_dot(self) -> CodeDot:
        return SignedCodeDot(SignedDot(self.lanes, self.registers))

    def byte_taps(self, source: Type, weights: Array, unrolled: bool, largest_sum: int) -> Taps:
        fits = unrolled and len(weights) == 3 and weights.min() >= -128 and weights.max() <= 127
        return ColumnTaps() if fits else WideningTaps()


class I8mm(DotProduct):
    name = "i8mm"
    needs: tuple[str, ...] = (*DotProduct.needs, "i8mm")

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        return MatrixDot(self.lanes, self.registers) if rows > 1 else super().byte_dot(rows, symmetric)

    def code_dot(self) -> CodeDot:
        return MatrixCodeDot(MatrixDot(self.lanes, self.registers))


class NeonHalf(Neon):
    name = "neon, fp16"
    needs: tuple[str, ...] = ("fullfp16",)
    has_half = True

    def layer_dot(self) -> Dot:
        return HalfDot(2 * self.lanes, self.registers)

    def layer_taps(self) -> Taps:
        return HalfTaps()

    def max_taps(self, source: Type) -> Taps:
        return HalfMaxTaps() if source == F16 else super().max_taps(source)


class DotProductHalf(DotProduct, NeonHalf):
    name = "dotprod, fp16"
    needs = (*DotProduct.needs, *NeonHalf.needs)


class I8mmHalf(I8mm, NeonHalf):
    name = "i8mm, fp16"
    needs = (*I8mm.needs, *NeonHalf.needs)


TARGETS: dict[str, dict[str, type[Neon]]] = {
    "i8mm": {"fp32": I8mm, "fp16": I8mmHalf},
    "dotprod": {"fp32": DotProduct, "fp16": DotProductHalf},
    "neon": {"fp32": Neon, "fp16": NeonHalf},
}
"""By tier, best first, and then by precision."""
