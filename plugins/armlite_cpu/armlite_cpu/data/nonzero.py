"""Finding the values that are not zero: they are counted block by block, and then each block writes its own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from armlite import TensorInfo, layers
from armlite.backends import Layer
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel, ceil_div, in_vectors
from armlite_cpu.ir.types import FLAG, I64, U32, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.operations import Operation, calling, single_call
from armlite_cpu.targets.base import Target

_BLOCK = 4096


def _check(layer: Layer) -> str | None:
    return "no NonZero kernel for complex128" if layer.inputs[0].dtype.itemsize > 8 else None


@LAYERS.register(layers.NonZero, check=_check, open_sizes=True, takes_empty=True)
def lower_non_zero(lowering: Lowering, layer: Layer) -> None:
    (x,), (result,) = layer.inputs, layer.outputs
    source, size, test = lowering.exact_address(x), x.info.size, _Test.of(x.info)
    blocks, cycles = ceil_div(size, _BLOCK), x.info.nbytes // 8
    counts, total = lowering.temporary(8 * blocks + 8), lowering.temporary(8)
    lowering.add(Operation((layer,), "nonzero", blocks, cycles, calling(CountNonZero(test), size, source, counts)))
    lowering.add(single_call(layer, "nonzero", SumCounts(), blocks, counts, total, cycles=blocks))
    lowering.find(layer, layer.finds, total)
    if x.info.rank:
        emit = calling(WriteNonZero(test, x.info.sizes[1:]), size, source, counts, lowering.address(result))
        lowering.add(Operation((layer,), "nonzero", blocks, cycles + result.info.nbytes, emit))


class _Test(Struct, frozen=True):
    """A value of any type is zero if those of its bits that matter are a certain pattern."""

    type: Type
    matter: int
    zero: int

    @classmethod
    def of(cls, info: TensorInfo) -> _Test:
        type = Type("u", 8 * info.dtype.itemsize)
        signs = int((-np.zeros((), info.dtype)).view(type.dtype)) if info.dtype.kind in "fc" else 0
        return cls(type, ~signs, info.zero_point)

    def masks(self, b: Builder, source: Pointer, block: Value, size: Value) -> Iterator[tuple[Value, Value]]:
        """Places in a block, each with a bit for every value from there on that is not zero."""
        for at, lanes in in_vectors(b, block * _BLOCK, ((block + 1) * _BLOCK).min(size), U32.bits):
            flags = ((source + at).load(lanes) & self.matter).differs(self.zero)
            yield at, flags.bitcast(U32) if lanes > 1 else flags.to(U32)


class CountNonZero(Kernel, frozen=True):
    """Its arguments are the first and the end block, the number of values, the source, and each block's count."""

    test: _Test

    def emit(self, b: Builder, target: Target) -> None:
        first, end, size = (b.integer() for _ in range(3))
        source, counts = b.pointer(self.test.type), b.pointer(I64)
        with b.loop(first, end) as block:
            count = b.variable(0)
            for _, mask in self.test.masks(b, source, block, size):
                count.value += mask.intrinsic("ctpop").to(I64)
            (counts + block).store(count.value)


class SumCounts(Kernel, frozen=True):
    """Replaces each count by the sum of those before it. Its arguments are their number, the counts and the total."""

    def emit(self, b: Builder, target: Target) -> None:
        blocks, counts, output, total = b.integer(), b.pointer(I64), b.pointer(I64), b.variable(0)
        with b.loop(0, blocks) as block:
            count = (counts + block).load()
            (counts + block).store(total.value)
            total.value += count
        (counts + blocks).store(total.value)
        output.store(total.value)


class WriteNonZero(Kernel, frozen=True):
    """Its arguments are those of `CountNonZero`, with the counts summed, and then the output."""

    test: _Test
    sizes: tuple[int, ...]
    """Of all axes but the first."""

    def emit(self, b: Builder, target: Target) -> None:
        first, end, size = (b.integer() for _ in range(3))
        source, counts, output = b.pointer(self.test.type), b.pointer(I64), b.pointer(I64)
        with b.loop(first, end) as block:
            row, last = b.variable((counts + block).load()), (counts + block + 1).load()
            with b.when(row.value < last):
                for at, mask in self.test.masks(b, source, block, size):
                    left = b.variable(mask)
                    with b.forever() as done:
                        # The source may be a caller's array, which another thread can change after it was counted.
                        b.leave(done, left.value.equals(0) | row.value.equals(last))
                        lane = b.call("llvm.cttz.i32", U32, left.value, b.constant(FLAG, 1))
                        for axis, coordinate in enumerate(b.unravel(at + lane.to(I64), self.sizes)):
                            (output + row.value * (len(self.sizes) + 1) + axis).store(coordinate)
                        row.value += 1
                        left.value &= left.value - 1
