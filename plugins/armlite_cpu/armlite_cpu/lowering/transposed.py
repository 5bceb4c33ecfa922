"""Transposed convolutions, as ordinary ones whose output channels are then spread over space.

Along an axis, output `turn * stride + phase - padding` sums the taps that fall on its phase, times the inputs a fixed
distance before `turn`. Neighbouring phases with the same distances share one convolution, so no zero is multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from armlite import Quantization, Tensor, layers
from armlite.backends import Array, Graph, Layer, derive
from armlite.layers import Window
from armlite_cpu.kernels.base import ceil_div
from armlite_cpu.kernels.movement import Axis
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.strided import Copy, add_copies, byte_strides, dense_strides
from armlite_cpu.lowering.weighted import WEIGHTED_TYPES, check_weighted
from armlite_cpu.program import Address

Transposed = layers.TransposeConv2d | layers.TransposeConv3d

_MAX_CONVOLUTIONS = 64
_MAX_STRIDE = 1 << 16


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, and the convolution that computes them."""

    taps: tuple[tuple[int, ...], ...]
    """For each phase, the layer's taps in the order in which the convolution meets them."""
    dilation: int
    pads: tuple[int, int]
    stride: int
    origin: int
    """Where the first phase of the convolution's first result falls in the output, or would if it were not cropped."""
    size: int
    """Of the output."""

    def pieces(self) -> Iterator[tuple[range, range]]:
        """Ranges of results and of phases that together cover all that is not cropped."""

        def kept(turn: int) -> range:
            start = self.origin + turn * self.stride
            return range(max(-start, 0), min(self.size - start, len(self.taps)))

        for phases, same in itertools.groupby(range(ceil_div(self.size - self.origin, self.stride)), kept):
            if phases:
                turns = list(same)
                yield range(turns[0], turns[-1] + 1), phases


def _phases(window: Window, axis: int) -> list[_Phases]:
    stride, dilation = window.strides[axis], window.dilations[axis]
    (cropped, _), size = window.pads[axis], window.output[axis]
    by_phase: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(window.kernel[axis])):
        by_phase[tap * dilation % stride].append(tap)
    found, first = [], 0
    for distances, same in itertools.groupby(by_phase, lambda taps: [tap * dilation // stride for tap in taps]):
        taps = tuple(map(tuple, same))
        if not distances:  # no tap falls on these phases
            first += len(taps)
            continue
        start = (cropped - first - len(taps)) // stride + 1
        last = (cropped + size - 1 - first) // stride
        start = min(start, distances[0])
        pads = distances[0] - start, max(last - distances[-1] - (window.input[axis] - 1), start - last, 0)
        origin = start * stride + first - cropped
        found.append(_Phases(taps, dilation // math.gcd(dilation, stride), pads, stride, origin, size))
        first += len(taps)
    return found


def _check(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, Transposed)
    window = layer.descriptor.window(layer.input_infos)
    if max(window.strides) > _MAX_STRIDE:
        return f"its stride is over {_MAX_STRIDE}"
    if math.prod(len(_phases(window, axis)) for axis in range(len(window.kernel))) > _MAX_CONVOLUTIONS:
        return "its dilation makes too many different sums"
    return check_weighted(layer)


@LAYERS.register(layers.TransposeConv2d, layers.TransposeConv3d, dtypes=WEIGHTED_TYPES, check=_check)
def lower_transposed(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    x = layer.inputs[0]
    (result,) = layer.outputs
    assert isinstance(descriptor, Transposed)
    window, graph = descriptor.window(layer.input_infos), Graph()
    parts = list(itertools.product(*(_phases(window, axis) for axis in range(descriptor.dimensions))))
    source = graph.input("x", x.info)
    for number, part in enumerate(parts):
        convolution = (layers.Conv2d if descriptor.dimensions == 2 else layers.Conv3d)(
            padding=tuple(phases.pads for phases in part),
            dilations=tuple(phases.dilation for phases in part),
            groups=descriptor.groups,
            clamp=descriptor.clamp,
            dynamic=descriptor.dynamic,
        )
        operands = _operands(graph, layer, part, descriptor.groups)
        graph.output(graph.apply(convolution, source, *operands, output=result.info.replace(ranked=False)), str(number))
    if sum(math.prod(len(phases.taps) for phases in part) for part in parts) < math.prod(window.strides):
        _fill_with_bias(lowering, layer)
    copies: list[Copy] = []
    for part, sums, address in zip(parts, graph.results, lowering.inline(layer, graph, [lowering.address(x)])):
        copies += _spread(part, sums, address, result, lowering.address(result), descriptor.groups)
    add_copies(lowering, layer, "depth to space", copies)


def _fill_with_bias(lowering: Lowering, layer: Layer) -> None:
    """Set every pixel to what the layer gives where no tap falls."""
    (x, weights, *bias), (result,), descriptor = layer.inputs, layer.outputs, layer.descriptor
    assert isinstance(descriptor, Transposed)
    graph = Graph(folding="all")
    channels = result.info.sizes[-1]
    itemsize = result.dtype.itemsize
    zero = graph.constant(np.full(1, x.info.zero_point, x.dtype), x.info.quantization)
    column = graph.constant(np.zeros((channels, 1), weights.dtype), weights.info.quantization)
    empty_sum = layers.FullyConnected(clamp=descriptor.clamp)
    pixel = graph.apply(empty_sum, zero, column, *bias, output=result.info.replace(ranked=False))
    axes = Axis(result.info.size // channels, 0, channels * itemsize), Axis(channels, itemsize, itemsize)
    add_copies(lowering, layer, "fill", [Copy(lowering.address(pixel), lowering.address(result), axes, itemsize)])


def _operands(graph: Graph, layer: Layer, part: Sequence[_Phases], groups: int) -> list[Tensor]:
    """The weights and the bias of one convolution, whose channels are `[group, *phases, channel of the group]`."""
    _, weights, *bias = layer.inputs
    taps = tuple(phases.taps for phases in part)
    combinations = list(itertools.product(*taps))

    def ordered(each: Sequence[Array]) -> Array:
        shape = each[0].shape[1:]
        return np.stack([array.reshape(groups, -1, *shape) for array in each], 1).reshape(-1, *shape)

    def repeated(values: Sequence[float] | Array) -> Array:
        return ordered([np.asarray(values)] * len(combinations))

    def pick_taps() -> Array:
        every_output = range(len(weights.contents))
        return ordered([weights.contents[np.ix_(every_output, *own)] for own in combinations])

    quantization = weights.info.quantization
    if quantization and quantization.axis is not None:
        quantization = Quantization(repeated(quantization.scale), repeated(quantization.zero_point), 0)
    picked = derive(("phases", taps, groups), [weights.contents], pick_taps)
    filters = Tensor(weights.name, weights.info.replace(shape=picked.shape, quantization=quantization), picked)
    return [filters, *(graph.constant(repeated(tensor.contents)) for tensor in bias)]


def _spread(
    part: Sequence[_Phases], sums: Tensor, source: Address, result: Tensor, output: Address, groups: int
) -> Iterator[Copy]:
    """The copies that put one convolution's results in their places."""
    itemsize = result.dtype.itemsize
    channels = result.info.sizes[-1] // groups
    reads, writes = byte_strides(sums), byte_strides(result)
    group, *phase_strides, _ = dense_strides([groups, *(len(phases.taps) for phases in part), channels], itemsize)
    batch = Axis(result.info.sizes[0], reads[0], writes[0])
    for box in itertools.product(*(phases.pieces() for phases in part)):
        axes = [batch, Axis(groups, group, channels * itemsize), Axis(channels, itemsize, itemsize)]
        at = 0
        to = 0
        for (turns, kept), phases, read, step, write in zip(box, part, reads[1:], phase_strides, writes[1:]):
            axes += Axis(len(turns), read, phases.stride * write), Axis(len(kept), step, write)
            at += turns.start * read + kept.start * step
            to += (phases.origin + turns.start * phases.stride + kept.start) * write
        yield Copy(source + at, output + to, axes, itemsize)
