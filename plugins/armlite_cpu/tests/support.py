"""What the cpu backend's tests share: stand-in targets, and builders of convolutional networks."""

from dataclasses import dataclass

import numpy as np

import armlite
from armlite import Quantization
from armlite_cpu.backend import TARGETS, GeneratedBackend
from armlite_cpu.ir.types import F16, I8, U8
from armlite_cpu.native import llvm
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.codes import CodeDot, QuadDot
from armlite_cpu.targets.dots import Dot, WideDot
from armlite_cpu.targets.taps import Taps
from armlite_cpu.targets.x86 import Avx2, Avx2Vnni

NATIVE = [kind for kind in TARGETS if llvm.host().features.issuperset(kind.needs)]


@dataclass(frozen=True)
class PlainByteDot(WideDot):
    """What vpdpbusd does, in IR that any CPU runs."""

    source = U8
    weight = I8
    group = 4
    temporaries = 1


class VnniStandIn(Avx2Vnni):
    """Everything of AVX2 with VNNI but the one instruction."""

    name = "vnni_stand_in"
    features = ""
    wide_dot = Avx2.wide_dot

    def code_dot(self):
        return CodeDot(QuadDot(self.lanes, self.registers))

    def byte_dot(self, rows, symmetric):
        return PlainByteDot(self.lanes, self.registers)


class WideStandIn(Target):
    """The shape of AVX-512 with VNNI, so that its tiles, packing and zero points are tested on any machine."""

    name = "wide_stand_in"
    cpu = NATIVE[0].cpu
    lanes = 16
    registers = 32

    def byte_dot(self, rows, symmetric):
        return PlainByteDot(self.lanes, self.registers)


@dataclass(frozen=True)
class PlainHalfDot(Dot):
    name = "fp16"
    source = weight = sums = F16


@dataclass(frozen=True)
class PlainHalfTaps(Taps):
    name = "fp16"
    weight = sums = F16


class HalfStandIn(Target):
    """The shape of Arm with half-precision arithmetic, which LLVM spells out on a CPU that has none."""

    name = "half_stand_in"
    cpu = NATIVE[0].cpu
    has_half = True

    def layer_dot(self):
        return PlainHalfDot(2 * self.lanes, self.registers)

    def layer_taps(self):
        return PlainHalfTaps(2 * self.lanes)


def backend_for(kind, cache_bytes=512 << 10):
    """A backend on this target, with a cache size that does not depend on the machine."""

    class Fixed(GeneratedBackend):
        name = "fixed"
        contract = 1
        target = type(kind.__name__, (kind,), {"cache_bytes": cache_bytes, "__module__": kind.__module__})()

    return Fixed


class Net(armlite.Network):
    """Adds layers with seeded weights, and scales that keep quantised results inside their range."""

    def __init__(self, dtype="float32", seed=0):
        super().__init__()
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(seed)

    def scaled(self, scale):
        return None if self.dtype.kind == "f" else Quantization(scale, int(np.iinfo(self.dtype).min) + 119)

    def picture(self, *shape, name="x"):
        return self.input(name, shape, self.dtype, self.scaled(0.02))

    def conv(self, x, channels, kernel=1, groups=1, **options):
        shape = (channels, *np.broadcast_to(kernel, 2), x.shape[3] // groups)
        return self.conv2d(x, *self._weights(x, shape, 0), groups=groups, **self._options(options))

    def depthwise(self, x, kernel=3, **options):
        weights = self._weights(x, (1, *np.broadcast_to(kernel, 2), x.shape[3]), 3)
        return self.depthwise_conv2d(x, *weights, **self._options(options))

    def sum(self, a, b):
        return self.add(a, b, output=self.scaled(0.04))

    def _options(self, options):
        return {"padding": "same", "output": self.scaled(0.03), **options}

    def _weights(self, x, shape, axis):
        weights, bias = self.rng.normal(size=shape), self.rng.normal(size=shape[axis]) / 4
        spread = np.sqrt(weights.size / shape[axis])
        if self.dtype.kind == "f":
            return weights / spread, bias
        scale, steps = 1 / (40 * spread), np.clip(np.rint(weights * 40), -127, 127)
        if self.dtype == np.uint8:
            stored = self.constant(np.clip(steps + 140, 0, 255).astype(np.uint8), Quantization(scale, 140))
        else:
            scales = scale * self.rng.uniform(0.7, 1.3, shape[axis])
            stored = self.constant(steps.astype(np.int8), Quantization(scales, 0, axis))
        return stored, np.rint(bias / (scale * x.info.scale)).astype(np.int32)


def body(operands, build):
    graph = armlite.Network()
    results = build(graph, *(graph.input(f"in{n}", tensor.info) for n, tensor in enumerate(operands)))
    for number, result in enumerate(results):
        graph.output(result, f"out{number}")
    return graph


def workload(network, backend, threads=1):
    """The one workload that a backend makes of a network."""
    made = []

    class Spy(backend):
        def compile(self, subgraph):
            made.append(super().compile(subgraph))
            return made[-1]

    armlite.optimize(network, [Spy], threads, fallback=False)
    (only,) = made
    return only


def kernels(network, backend, threads=1):
    return [group.kernel for group in workload(network, backend, threads).groups]
