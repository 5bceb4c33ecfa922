"""Convolutions whose groups are no wider than a vector, on the kernel for depthwise ones."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from armlite import Quantization, Tensor, layers
from armlite.backends import Graph, Layer, derive
from armlite.layers import Window
from armlite.sizes import Dim
from armlite_cpu.conv.pictures import laid_flat
from armlite_cpu.conv.stencil import Filters, add_stencil, interleave
from armlite_cpu.conv.stencil_kernel import UNROLLED_TAPS, UNROLLED_WIDTH
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.gemm.weighted import activations, finish_sums, initial_sums
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.movement.strided import Copy, add_copies, dense_strides
from armlite_cpu.movement.strided_kernel import Axis
from armlite_cpu.scheduling.operations import scaled
from armlite_cpu.targets.taps import Pixels, Taps

_MOST_INPUTS = 4
_MOST_WAITING = 48
"""Vectors of input for one tile."""
_OPEN_PIXELS = 7
"""A row that is shorter than a tile goes pixel by pixel, and most networks end on rows of this length."""


@dataclass(frozen=True)
class GroupTaps(Taps):
    """The sums go round the lanes of their group, and at each stop take in the input channel that lies there."""

    size: int
    most_pixels: int

    name = "fma, grouped"

    def max_pixels(self, registers: int, kernel_width: int) -> int:
        return min(super().max_pixels(registers, kernel_width), self.most_pixels)

    def advance(
        self, sums: list[Value], pixels: Pixels, weights: Pointer, rows: int, columns: Sequence[Sequence[int]]
    ) -> list[Value]:
        b, width, used = weights.code, len(columns[0]), sorted({column for taps in columns for column in taps})
        assert isinstance(b, Builder)
        places = {(row, column): pixels(row, column) for row in range(rows) for column in used}
        # The channels of pixels that lie far apart would crowd one set of the cache, so they wait on the stack.
        early = {key: self.load_inputs(places[key]) for key in places} if len(used) >= len(columns) + width else {}
        totals = [b.variable(total) for total in sums]
        with b.loop(0, self.size) as stop:
            own = weights + stop * (width * self.lanes)
            for total in totals:
                total.value = total.value.shuffle(_ahead(self.lanes, self.size, 1))
            for (row, column), place in places.items():
                values = early[row, column] if early else self.load_inputs(place)
                for total, taps in zip(totals, columns):
                    if column in taps:
                        factors = self.load_weights(own + (row * self.size * width + taps.index(column)) * self.lanes)
                        total.value = self.take(total.value, values, factors)
        return [total.value for total in totals]


def _ahead(channels: int, size: int, steps: int) -> list[int]:
    """For each channel, the one that many further on in its group."""
    return [each - each % size + (each + steps) % size for each in range(channels)]


def has_narrow_groups(lowering: Lowering, layer: Layer) -> bool:
    return _can_circulate(lowering, layer) or _can_spread(lowering, layer)


def lower_narrow_groups(lowering: Lowering, layer: Layer) -> None:
    (_circulate if _can_circulate(lowering, layer) else _spread)(lowering, layer)


def _can_circulate(lowering: Lowering, layer: Layer) -> bool:
    """Whether whole groups fill a vector of floats, of the input and of the output alike."""
    descriptor, sizes, lanes = layer.descriptor, layer.inputs[1].info.sizes, lowering.target.lanes
    if not isinstance(descriptor, layers.Conv2d) or any(tensor.dtype != np.float32 for tensor in layer.inputs):
        return False
    made, height, width, taken = sizes
    if width > UNROLLED_WIDTH or (taken == lanes and height * width == 1):  # that one is a plain product
        return False
    return descriptor.groups > 1 and made == descriptor.groups * taken and not lanes % taken


def _circulate(lowering: Lowering, layer: Layer) -> None:
    descriptor, weights = layer.descriptor, layer.inputs[1].contents
    assert isinstance(descriptor, layers.Conv2d)
    window = laid_flat(descriptor.window(layer.input_infos))
    taps = GroupTaps(lowering.target.lanes, weights.shape[3], _most_pixels(window))
    x, epilogue = activations(lowering, layer), Epilogue(lowering, layer)

    def pack() -> Filters:
        made, height, _, size = weights.shape
        stops = [weights[_ahead(made, size, stop + 1), :, :, np.arange(made) % size] for stop in range(size)]
        rows = np.stack(stops).transpose(2, 0, 3, 1).reshape(height, -1, made)
        return interleave(taps, np.where(np.abs(rows) < 2.0**-126, 0, rows), initial_sums(layer), 0)

    filters = derive(taps, [tensor.contents for tensor in layer.inputs[1:]], pack)
    lowering.kept.append(filters)
    finish_sums(epilogue.draft, layer, x, epilogue.draft.seed(taps.sums), 0)
    # The stencil's window moves as that of a depthwise layer with the same padding does.
    alike, first = copy.copy(epilogue), len(lowering.operations)
    alike.layers = replace(layer, descriptor=layers.DepthwiseConv2d(padding=descriptor.padding)), *epilogue.layers[1:]
    add_stencil(lowering, alike, window, x, filters, 0)
    for operation in lowering.operations[first:]:
        operation.layers = tuple(layer if each is alike.layers[0] else each for each in operation.layers)
    lowering.operations[-1].cycles = scaled(layer.macs, 0.6 / taps.lanes)


def _most_pixels(window: Window) -> int:
    height, width = window.kernel
    columns = _MOST_WAITING // (height if height * width <= UNROLLED_TAPS else 1)
    most = _OPEN_PIXELS if isinstance(window.output[1], Dim) else columns
    return max(count for count in range(1, most + 1) if min(window.reach(1, count), count * width) <= columns)


def _can_spread(lowering: Lowering, layer: Layer) -> bool:
    descriptor, (made, *_, taken) = layer.descriptor, layer.inputs[1].info.sizes
    if not isinstance(descriptor, layers.Conv2d) or descriptor.groups == 1 or taken > _MOST_INPUTS:
        return False
    _, (dilation, _) = descriptor.steps()
    if dilation > 1 or layer.inputs[0].dtype.itemsize == 2:  # depthwise sums have only 32 bits
        return False
    return 2 * made // descriptor.groups <= lowering.target.lanes <= made


def _spread(lowering: Lowering, layer: Layer) -> None:
    """Each row becomes as many rows as a group has inputs.

    Row `j` holds, for every output channel, input `j` of that channel's group, so a depthwise kernel that is that much
    taller and steps that much further sums the same products.
    """
    descriptor, (x, weights, *bias), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Conv2d)
    (batch, height, width, channels), (made, *_, taken) = x.info.sizes, weights.info.sizes
    window = descriptor.window(layer.input_infos)
    graph = Graph()
    itemsize = x.dtype.itemsize
    rows = graph.input("x", x.info.with_shape((batch, height * taken, width, made)))
    sizes = batch * height, taken, width, descriptor.groups, made // descriptor.groups
    reads = (step * itemsize for step in (width * channels, 1, channels, taken, 0))
    axes = list(map(Axis, sizes, reads, dense_strides(sizes, itemsize)))
    spread = lowering.temporary(rows.info.nbytes)
    add_copies(lowering, layer, "spread groups", [Copy(lowering.address(x), spread, axes, itemsize)])
    (top, bottom), sides = window.pads
    depthwise = layers.DepthwiseConv2d(
        strides=(window.strides[0] * taken, window.strides[1]),
        dilations=window.dilations,
        padding=((top * taken, bottom * taken), sides),
        clamp=descriptor.clamp,
        dynamic=descriptor.dynamic,
    )
    graph.output(graph.apply(depthwise, rows, _filters(weights), *bias, output=result.info))
    lowering.alias(result, *lowering.inline(layer, graph, [spread]))


def _filters(weights: Tensor) -> Tensor:
    stored, quantization = weights.contents, weights.info.quantization
    made, _, width, _ = stored.shape
    filters = derive(
        "inputs as rows",
        [stored],
        lambda: stored.transpose(1, 3, 2, 0).copy().reshape(1, -1, width, made),
        interim=True,
    )
    if quantization and quantization.axis is not None:
        quantization = Quantization(quantization.scale, quantization.zero_point, 3)
    return Tensor(weights.name, weights.info.replace(shape=filters.shape, quantization=quantization), filters)
