"""The portable target, in plain LLVM IR, from which the others derive."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from armlite.native import host
from armlite_cpu.ir import half
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.functions import round_small
from armlite_cpu.ir.types import F16, I32, U8, U16, Type
from armlite_cpu.ir.values import Pointer, Value, join, vector
from armlite_cpu.targets.codes import CodeDot, QuadDot
from armlite_cpu.targets.dots import Dot, FoldedDot, WideDot
from armlite_cpu.targets.taps import IntegerMaxTaps, IntegerTaps, MaxTaps, Taps, maximum, minimum


class Target:
    """Kernels ask a target for whatever a CPU has a better way to do. Its `name` must settle the code."""

    name = "portable"
    triple: str | None = None
    """LLVM's name for the architecture, if it is not the running process's."""
    cpu = "generic"
    features = ""
    needs: tuple[str, ...] = ()
    """The features, by LLVM's names, that the host must have."""
    lanes = 4
    """Of float32 or int32, in one vector."""
    registers = 16
    lane_register: str | None = None
    """LLVM's name for the vector registers, if a multiplication can take one of their lanes at no cost."""
    has_half = False
    """Whether float32 layers may compute in half precision, and keep their tensors in it."""
    prefetches_tiles = False
    """Whether it is known to pay that a product asks early for the lines of a large output."""
    folds = False
    """Whether large float32 products use `folded_dot`. It changes which kernels are asked for, but none's code."""

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @functools.cached_property
    def cache_bytes(self) -> int:
        """The size of one core's second-level cache."""
        return host.cache_bytes()

    def float_dot(self) -> Dot:
        return Dot(self.lanes, self.registers)

    def layer_dot(self) -> Dot:
        """For a float product that may compute in half precision."""
        return self.float_dot()

    def half_weight_dot(self) -> Dot:
        """As `float_dot`, for weights that float16 holds exactly. They stay so if widening them is one instruction."""
        return self.float_dot()

    def folded_dot(self) -> FoldedDot:
        return FoldedDot(self.lanes, self.registers)

    def wide_dot(self) -> Dot:
        """For 16-bit inputs and weights: the way that suits every integer layer."""
        return WideDot(self.lanes, self.registers)

    def byte_dot(self, rows: int, symmetric: bool) -> Dot:
        """For 8-bit inputs and weights. Unless `symmetric`, weights less their zero point may not fit a byte."""
        return self.wide_dot()

    def small_weight_dot(self) -> Dot | None:
        """For 8-bit inputs and weights from -64 to 64, if there is a quicker way for those."""
        return None

    def code_dot(self) -> CodeDot:
        """For 8-bit inputs and packed weights."""
        return CodeDot(QuadDot(self.lanes, self.registers), rows=2)

    def float_taps(self) -> Taps:
        return Taps(self.lanes)

    def layer_taps(self) -> Taps:
        """For a float depthwise convolution that may compute in half precision."""
        return self.float_taps()

    def byte_taps(self, source: Type, weights: np.ndarray, unrolled: bool, largest_sum: int) -> Taps:
        """For a depthwise convolution of 8-bit inputs, whose weights are given less their zero point."""
        return Taps(self.lanes) if largest_sum < 1 << 24 else IntegerTaps(self.lanes)

    def max_taps(self, source: Type) -> Taps:
        return MaxTaps(self.lanes) if source.kind == "f" else IntegerMaxTaps(self.lanes)

    def narrow(self, steps: Sequence[Value], zero_point: Pointer, output: Type) -> Value:
        """`saturate(round_half_even(steps) + zero_point)` for one to four vectors, as bytes, end to end.

        The steps lie within int32's range. `zero_point` points at an int16, repeated to fill eight bytes.
        """
        bounds, zero = np.iinfo(output.dtype), zero_point.load().to(I32)
        rounded = [round_small(part.max(-512.0).min(512.0)).to(I32) + zero for part in steps]
        return join([part.max(bounds.min).min(bounds.max) for part in rounded]).to(output)

    lookup_lanes = 8

    def lookup(self, indices: Value, table: Pointer) -> Value:
        """`table[indices]` for `lookup_lanes` bytes and a table of 256."""
        return vector([(table + indices.to(U8).lane(lane)).load() for lane in range(indices.type.lanes)])

    def maximum(self, a: Value, b: Value) -> Value:
        """The greater, or NaN if either is; `minimum` likewise."""
        return maximum(a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return minimum(a, b)

    def clamp_below(self, x: Value, bound: Value) -> Value:
        """As `maximum`, for a bound that is not NaN; `clamp_above` likewise."""
        return x.max(bound)

    def clamp_above(self, x: Value, bound: Value) -> Value:
        return x.min(bound)

    def at_least(self, x: Value, bound: Value) -> Value:
        """As `clamp_below`, but NaN becomes the bound."""
        return (x > bound).select(x, bound)

    def round_small(self, x: Value) -> Value:
        """Round half to even, for magnitudes under 2**22."""
        return round_small(x)

    def from_half(self, x: Value) -> Value:
        return half.from_half(x.bitcast(U16))

    def to_half(self, x: Value) -> Value:
        return half.to_half(x).bitcast(F16)

    def pause(self, b: Builder) -> None:
        """Tell the core that it is in a spin loop."""
