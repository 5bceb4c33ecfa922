"""A suppression's picks as one list, the way ONNX gives them, without filling in and searching their padding."""

from __future__ import annotations

from typing import NamedTuple

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite_cpu.data.nonzero import SumCounts
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I32, I64
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.operations import Operation, calling, single_call
from armlite_cpu.targets.base import Target


class Listers(NamedTuple):
    """The layers of `places = nonzero(picks >= 0)` and `picks[places]`."""

    test: Layer
    search: Layer
    gather: Layer


def listers_of(lowering: Lowering, picks: Tensor) -> Listers | None:
    """If nothing else sees the picks."""
    if picks in lowering.results or len(lowering.readers[picks]) != 2:
        return None
    test, gather = lowering.readers[picks]
    if test.descriptor != layers.Elementwise(op="greater_equal") or gather.descriptor != layers.GatherNd():
        return None
    bound, search = test.inputs[1], lowering.sole_reader(test.outputs[0])
    if bound.value is None or bound.value.any() or test.outputs[0].shape != picks.shape:
        return None
    if not search or not isinstance(search.descriptor, layers.NonZero) or gather.inputs != (picks, *search.outputs):
        return None
    return Listers(test, search, gather)


def add_list(lowering: Lowering, listers: Listers, items: int, counts: Address) -> None:
    """`counts` has the number of each item's picks, and room for one more."""
    picks, places = listers.gather.inputs
    _, classes, limit = picks.info.sizes
    total = lowering.temporary(8)
    lowering.add(single_call(listers.search, "pick list", SumCounts(), items, counts, total, cycles=items))
    lowering.find(listers.search, listers.search.finds, total)
    addresses = map(lowering.address, (picks, places, *listers.gather.outputs))
    emit = calling(ListPicks(), classes, limit, counts, *addresses)
    lowering.add(Operation(tuple(listers), "pick list", items, 10 * items + places.info.size, emit))


class ListPicks(Kernel, frozen=True):
    """Its arguments are the first and the end item, `classes`, `limit`, the summed counts, the picks and both lists."""

    def emit(self, b: Builder, target: Target) -> None:
        first, end, classes, limit = (b.integer() for _ in range(4))
        counts, picks, places, chosen = map(b.pointer, (I64, I32, I64, I32))
        with b.loop(first, end) as item:
            start, owner = (counts + item).load(), (item // classes, item % classes)
            with b.loop(start, (counts + item + 1).load()) as row:
                for axis, coordinate in enumerate((*owner, row - start)):
                    (places + row * 3 + axis).store(coordinate)
                (chosen + row).store((picks + item * limit + (row - start)).load())
