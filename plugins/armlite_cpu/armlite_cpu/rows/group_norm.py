"""Normalising groups of channels over all the pixels of a channels-last picture, which is read in its own order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from armlite import TensorInfo, layers
from armlite.backends import Graph, Layer
from armlite.sizes import Dim
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, ceil_div, in_pieces
from armlite_cpu.ir.types import F32, F64
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import constant
from armlite_cpu.scheduling.operations import Operation, calling, scaled
from armlite_cpu.targets.base import Target

_SLAB = 128
"""The pixels whose moments are found together. They are read twice, and summed in float32."""
_PLANES = 3


class Groups(NamedTuple):
    """A tensor as `[batch, pixels, number, size]`, which is normalised over the second axis and the last."""

    batch: int
    pixels: int
    number: int
    size: int


def groups_of(descriptor: layers.Normalize, sizes: Sequence[int]) -> Groups | None:
    own = {axis % len(sizes) for axis in descriptor.axes}
    wide = (axis for axis, size in enumerate(sizes) if size != 1)
    runs = [(key, math.prod(sizes[axis] for axis in axes)) for key, axes in itertools.groupby(wide, own.__contains__)]
    if descriptor.op != "layer" or len(runs) not in (3, 4) or not runs[-1][0]:
        return None
    groups = Groups(*[1, *(count for _, count in runs)][-4:])
    return None if isinstance(groups.number * groups.size, Dim) else groups


def lower_groups(lowering: Lowering, layer: Layer, groups: Groups) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Normalize)
    batch, pixels, number, size = groups
    channels, slabs, source = number * size, batch * ceil_div(pixels, _SLAB), lowering.address(x)
    moments = lowering.temporary(4 * _PLANES * slabs * channels)
    terms = [lowering.temporary(4 * batch * channels) for _ in range(3)]
    measure = calling(SlabMoments(channels), pixels, source, moments)
    settle = calling(GroupTerms(number, size), pixels, moments, constant(np.array([descriptor.epsilon], float)), *terms)
    lowering.operations += (
        Operation((layer,), "moments", slabs, scaled(x.info.size, 3 / lowering.target.lanes), measure),
        Operation((layer,), "moments", batch * number, 6 * slabs * channels, settle),
    )
    graph = Graph()
    y = graph.input("x", TensorInfo((batch, pixels, channels)))
    for step in (layers.Elementwise(op=op) for op in ("sub", "mul", "add")):
        y = graph.apply(step, y, graph.input(step.op, TensorInfo((batch, 1, channels))))
    graph.output(y)
    lowering.alias(result, *lowering.inline(layer, graph, [source, *terms]))


class SlabMoments(Kernel, frozen=True):
    """An item is a slab. By channel, it stores the first value, the mean less that, and the squares about the mean.

    Counting from the first value keeps a mean far above the spread from drowning it. The arguments are the first and
    the end item, the pixels in a picture, the source and the moments.
    """

    channels: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, pixels = (b.integer() for _ in range(3))
        source, moments, slabs = b.pointer(F32), b.pointer(F32), (pixels + (_SLAB - 1)) // _SLAB
        with b.loop(first, end) as item:
            start = item % slabs * _SLAB
            slab, count = source + (item // slabs * pixels + start) * self.channels, (pixels - start).min(_SLAB)

            def piece(channel: Index, used: int) -> None:
                width = max(1 << (used - 1).bit_length(), 2)
                origin = (slab + channel).load(width)

                def total(term: Callable[[Value], Value]) -> Value:
                    sums = b.variable(origin.like(0))
                    with b.loop(0, count) as pixel:
                        sums.value += term((slab + channel + pixel * self.channels).load(width) - origin)
                    return sums.value

                mean = total(lambda x: x) / count.to(F32)
                for plane, values in enumerate((origin, mean, total(lambda x: (x - mean) * (x - mean)))):
                    (moments + (item * _PLANES + plane) * self.channels + channel).store(values, used)

            in_pieces(b, self.channels, 4 * target.lanes, piece)


class GroupTerms(Kernel, frozen=True):
    """An item is a group of one picture. By channel, it stores the terms of `(x - centre) * factor + rest`.

    The arguments are the first and the end item, the pixels in a picture, the moments, a float64 epsilon, and those.
    """

    number: int
    size: int

    def emit(self, b: Builder, target: Target) -> None:
        first, end, pixels = (b.integer() for _ in range(3))
        moments, epsilon, terms = b.pointer(F32), b.pointer(F64).load(), [b.pointer(F32) for _ in range(3)]
        channels, slabs = self.number * self.size, (pixels + (_SLAB - 1)) // _SLAB
        with b.loop(first, end) as item:
            own = moments + item // self.number * slabs * (_PLANES * channels) + item % self.number * self.size

            def average(term: Callable[[Value, Value, Value], Value]) -> Value:
                """Of a function of each slab's count, mean and squares, for each value of the group."""
                total = b.variable(b.constant(F64, 0))
                with b.loop(0, slabs) as slab, b.loop(0, self.size) as channel:
                    origin, mean, squares = _planes(own + slab * (_PLANES * channels) + channel, channels)
                    total.value += term((pixels - slab * _SLAB).min(_SLAB).to(F64), origin + mean, squares)
                return total.value / (pixels * self.size).to(F64)

            centre = average(lambda count, mean, _: count * mean)
            variance = average(lambda count, mean, squares: squares + count * (mean - centre) * (mean - centre))
            factor = 1.0 / (variance + epsilon).intrinsic("sqrt")
            rest = (centre.to(F32).to(F64) - centre) * factor
            with b.loop(0, self.size) as channel:
                for term, value in zip(terms, (centre, factor, rest)):
                    (term + item * self.size + channel).store(value.to(F32))


def _planes(first: Pointer, pitch: int) -> list[Value]:
    return [(first + plane * pitch).load().to(F64) for plane in range(_PLANES)]
