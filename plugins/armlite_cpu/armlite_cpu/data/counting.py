"""Range: counting from a start to a limit."""

from __future__ import annotations

import math

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel, in_vectors
from armlite_cpu.ir.types import F64, I64, U64, Type
from armlite_cpu.ir.values import Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.operations import Operation, calling, single_call
from armlite_cpu.targets.base import Target

_TYPES = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
_TOO_MANY = 1 << 48
"""Stands for any greater count. No guard lets it pass."""


@LAYERS.register(layers.Range, dtypes=_TYPES, open_sizes=True, takes_empty=True)
def lower_range(lowering: Lowering, layer: Layer) -> None:
    (result,), (start, limit, step) = layer.outputs, map(lowering.exact_address, layer.inputs)
    type, count = Type.of(result.dtype), result.info.size
    if layer.finds:
        found = lowering.temporary(8)
        lowering.add(measure := single_call(layer, "range", CountSteps(type), start, limit, step, found))
        measure.error = "the step is zero" + (", or the number of steps is not finite" if type.kind == "f" else "")
        lowering.find(layer, layer.finds, found)
    emit = calling(WriteSteps(type), start, step, lowering.address(result))
    lowering.add(Operation((layer,), "range", count, count, emit, grain=64))


class CountSteps(Kernel, frozen=True):
    """Its arguments are the addresses of the start, the limit, the step, and an int64 for the count."""

    type: Type

    def emit(self, b: Builder, target: Target) -> None:
        start, limit, step = (b.pointer(self.type).load() for _ in range(3))
        output = b.pointer(I64)
        with b.when(step.equals(0)):
            b.finish(1)
        output.store((self._of_floats if self.type.kind == "f" else self._of_integers)(b, start, limit, step).to(I64))

    def _of_floats(self, b: Builder, start: Value, limit: Value, step: Value) -> Value:
        steps = (limit.to(F64) - start.to(F64)).to(self.type) / step
        with b.when(~(steps.intrinsic("fabs") < math.inf)):
            b.finish(1)
        steps = steps.max(0.0).min(_TOO_MANY)
        whole = steps.to(I64)
        return whole + (whole.to(self.type) < steps).to(I64)

    def _of_integers(self, b: Builder, start: Value, limit: Value, step: Value) -> Value:
        """Distances are unsigned, as one between two int64s may not fit another."""
        rises = step > 0
        low, high = rises.select(start, limit), rises.select(limit, start)
        distance, stride = high.to(U64) - low.to(U64), rises.select(step.to(U64), -step.to(U64))
        return (low < high).select(((distance - 1) // stride).min(_TOO_MANY) + 1, 0)


class WriteSteps(Kernel, frozen=True):
    """Its arguments are the first and the end item, and the addresses of the start, the step and the output."""

    type: Type

    def emit(self, b: Builder, target: Target) -> None:
        first, end = b.integer(), b.integer()
        wide = F64 if self.type.kind == "f" else self.type
        start, step = (b.pointer(self.type).load().to(wide) for _ in range(2))
        output = b.pointer(self.type)
        for at, lanes in in_vectors(b, first, end, target.lanes):
            numbers = at.to(wide) + b.constant(wide.times(lanes), range(lanes) if lanes > 1 else 0)
            (output + at).store((numbers * step + start).to(self.type))
