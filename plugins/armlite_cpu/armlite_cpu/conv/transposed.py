"""Transposed convolutions, as ordinary ones whose output channels are then spread over space.

Along an axis, output `turn * stride + phase - padding` sums the taps that fall on its phase, times the inputs a fixed
distance before `turn`. Neighbouring phases with the same distances share one convolution, so no zero is multiplied.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from armlite import Quantization, Tensor, layers
from armlite.backends import Array, Graph, Layer, derive
from armlite.layers import Window
from armlite.sizes import Dim, greatest, least
from armlite_cpu.gemm.weighted import WEIGHTED_TYPES, check_weighted
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.views import View
from armlite_cpu.movement.strided import Copy, add_copies, dense_strides
from armlite_cpu.movement.strided_kernel import Axis
from armlite_cpu.scheduling.addresses import constant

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

    def pieces(self) -> Iterator[tuple[int, int, int, int]]:
        """The first and the end result, and the first and the end phase, of boxes that cover what is not cropped."""
        count, whole = len(self.taps), max(ceil_div(-self.origin, self.stride), 0)
        end = (self.size - self.origin - count) // self.stride + 1
        yield whole, greatest(end, whole), 0, count
        for turn, exists in ((whole - 1, min(whole, 1)), (end, least(greatest(end - whole + 1, 0), 1))):
            start = self.origin + turn * self.stride
            first = greatest(-start, 0) if turn == whole - 1 else 0
            yield turn, turn + exists, first, greatest(least(self.size - start, count), first)


def _phases(window: Window, axis: int, by_turns: bool = False) -> list[_Phases]:
    """With `by_turns`, no neighbours lie on both sides of a multiple of the stride in the output."""
    stride, dilation = window.strides[axis], window.dilations[axis]
    (cropped, _), size = window.pads[axis], window.output[axis]
    by_phase: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(window.kernel[axis])):
        by_phase[tap * dilation % stride].append(tap)

    def kind(phase: int) -> tuple[list[int], bool]:
        return [tap * dilation // stride for tap in by_phase[phase]], by_turns and phase < cropped % stride

    found = []
    for (distances, _), same in itertools.groupby(range(stride), kind):
        phases = list(same)
        if not distances:  # no tap falls on these phases
            continue
        start = min((cropped - phases[-1] - 1) // stride + 1, distances[0])
        last = (cropped + size - 1 - phases[0]) // stride
        # There is a result for each input, even if all are cropped.
        after = greatest(last - distances[-1] - (window.input[axis] - 1), start - distances[-1], 0)
        taps, origin = tuple(tuple(by_phase[phase]) for phase in phases), start * stride + phases[0] - cropped
        pads = distances[0] - start, after
        found.append(_Phases(taps, dilation // math.gcd(dilation, stride), pads, stride, origin, size))
    return found


def _check(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, Transposed)
    window = layer.descriptor.window(layer.input_infos)
    if any(isinstance(size, Dim) for size in (*window.kernel, *(before for before, _ in window.pads))):
        return "its kernel or padding has an open size"
    if max(window.strides) > _MAX_STRIDE:
        return f"its stride is over {_MAX_STRIDE}"
    if math.prod(len(_phases(window, axis)) for axis in range(len(window.kernel))) > _MAX_CONVOLUTIONS:
        return "its dilation makes too many different sums"
    return check_weighted(layer) or ("its input is empty" if any(size < 1 for size in window.input) else None)


@LAYERS.register(layers.TransposeConv2d, layers.TransposeConv3d, dtypes=WEIGHTED_TYPES, check=_check, open_sizes=True)
def lower_transposed(lowering: Lowering, layer: Layer) -> None:
    descriptor, (result,) = layer.descriptor, layer.outputs
    assert isinstance(descriptor, Transposed)
    window = descriptor.window(layer.input_infos)
    if descriptor.groups == 1 and _lower_side_by_side(lowering, layer, window):
        return
    parts = list(itertools.product(*(_phases(window, axis) for axis in range(descriptor.dimensions))))
    graph, results = _convolutions(layer, parts)
    for number, sums in enumerate(results):
        graph.output(sums, str(number))
    output = lowering.destination(result, spaced=False)
    if sum(math.prod(len(phases.taps) for phases in part) for part in parts) < math.prod(window.strides):
        _fill_with_bias(lowering, layer, output)
    copies: list[Copy] = []
    for part, sums, view in zip(parts, graph.results, _inline(lowering, layer, graph)):
        copies += _spread(part, sums, view, result, output, descriptor.groups)
    add_copies(lowering, layer, "depth to space", copies)


def _inline(lowering: Lowering, layer: Layer, graph: Graph) -> list[View]:
    is_half = layer.outputs[0] in lowering.precision.tensors
    return lowering.inline_views(layer, graph, [lowering.view(layer.inputs[0])], is_half)


def _lower_side_by_side(lowering: Lowering, layer: Layer, window: Window) -> bool:
    """Try to have the convolutions write the output in place, as they can if it is spread along its last axis alone.

    A stride's worth of output pixels is then the channels of all of them, one after the other.
    """
    (result,), axes = layer.outputs, range(len(window.kernel))
    last = max((axis for axis in axes if window.output[axis] != 1), default=0)
    if any(window.strides[axis] != 1 for axis in axes if axis != last):
        return False
    by_axis = [sorted(_phases(window, axis, by_turns=True), key=lambda phases: phases.origin) for axis in axes]
    for same in by_axis:
        edges = list(itertools.accumulate((len(phases.taps) for phases in same), initial=0))
        if edges != [*(phases.origin for phases in same), same[0].stride]:
            return False
    narrowest = min(len(phases.taps) for phases in by_axis[last]) * result.info.sizes[-1]
    if len(by_axis[last]) > 1 and narrowest < 2 * lowering.target.lanes:
        return False
    graph, results = _convolutions(layer, list(itertools.product(*by_axis)))
    if any(tuple(map(operator.mul, sums.info.sizes[1:-1], window.strides)) != window.output for sums in results):
        return False
    graph.output(graph.apply(layers.Concat(axis=-1), *results) if len(results) > 1 else results[0])
    ((address, type, _),) = _inline(lowering, layer, graph)
    lowering.alias(result, View.dense(result, address, type))
    return True


def _convolutions(layer: Layer, parts: Sequence[Sequence[_Phases]]) -> tuple[Graph, list[Tensor]]:
    """A graph with no outputs yet, and the result of its convolution for each part."""
    descriptor, graph, results = layer.descriptor, Graph(), []
    assert isinstance(descriptor, Transposed)
    source, output = graph.input("x", layer.inputs[0].info), layer.outputs[0].info.replace(ranked=False)
    for part in parts:
        convolution = (layers.Conv2d if descriptor.dimensions == 2 else layers.Conv3d)(
            padding=tuple(phases.pads for phases in part),
            dilations=tuple(phases.dilation for phases in part),
            groups=descriptor.groups,
            clamp=descriptor.clamp,
            dynamic=descriptor.dynamic,
        )
        results.append(
            graph.apply(convolution, source, *_operands(graph, layer, part, descriptor.groups), output=output)
        )
    return graph, results


def _fill_with_bias(lowering: Lowering, layer: Layer, output: View) -> None:
    """Set every pixel to what the layer gives where no tap falls."""
    (x, weights, *bias), (result,), descriptor = layer.inputs, layer.outputs, layer.descriptor
    assert isinstance(descriptor, Transposed)
    graph = Graph(folding="all")
    channels = result.info.sizes[-1]
    itemsize = output.type.itemsize
    zero = graph.constant(np.full(1, x.info.zero_point, x.dtype), x.info.quantization)
    column = graph.constant(np.zeros((channels, 1), weights.dtype), weights.info.quantization)
    empty_sum = layers.FullyConnected(clamp=descriptor.clamp)
    pixel = graph.apply(empty_sum, zero, column, *bias, output=result.info.replace(ranked=False))
    axes = Axis(result.info.size // channels, 0, channels * itemsize), Axis(channels, itemsize, itemsize)
    values = constant(pixel.contents.astype(output.type.dtype))
    add_copies(lowering, layer, "fill", [Copy(values, output.address, axes, itemsize)])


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
    picked = derive(("phases", taps, groups), [weights.contents], pick_taps, interim=True)
    filters = Tensor(weights.name, weights.info.replace(shape=picked.shape, quantization=quantization), picked)
    return [filters, *(graph.constant(repeated(tensor.contents)) for tensor in bias)]


def _spread(
    part: Sequence[_Phases], sums: Tensor, source: View, result: Tensor, output: View, groups: int
) -> Iterator[Copy]:
    """The copies that put one convolution's results in their places."""
    itemsize = output.type.itemsize
    channels = result.info.sizes[-1] // groups
    reads, writes = source.strides(sums.info.sizes), output.strides(result.info.sizes)
    group, *phase_strides, _ = dense_strides([groups, *(len(phases.taps) for phases in part), channels], itemsize)
    batch = Axis(result.info.sizes[0], reads[0], writes[0])
    for box in itertools.product(*(phases.pieces() for phases in part)):
        axes = [batch, Axis(groups, group, channels * itemsize), Axis(channels, itemsize, itemsize)]
        at = 0
        to = 0
        for (turn, end_turn, phase, end), phases, read, step, write in zip(
            box, part, reads[1:], phase_strides, writes[1:]
        ):
            axes += Axis(end_turn - turn, read, phases.stride * write), Axis(end - phase, step, write)
            at += turn * read + phase * step
            to += (phases.origin + turn * phases.stride + phase) * write
        yield Copy(source.address + at, output.address + to, axes, itemsize)
