"""Convolutions whose groups are too narrow to fill a vector, as depthwise ones.

Each row becomes as many rows as a group has inputs. Row `j` holds, for every output channel, input `j` of that
channel's group, so a kernel that is that much taller and steps that much further sums the same products.
"""

from __future__ import annotations

from armlite import Quantization, Tensor, layers
from armlite.backends import Graph, Layer, derive
from armlite_cpu.kernels.movement import Axis
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.strided import Copy, add_copies, dense_strides

_MOST_INPUTS = 4


def has_narrow_groups(lowering: Lowering, layer: Layer) -> bool:
    descriptor, (made, *_, taken) = layer.descriptor, layer.inputs[1].info.sizes
    if not isinstance(descriptor, layers.Conv2d) or descriptor.groups == 1 or taken > _MOST_INPUTS:
        return False
    _, (dilation, _) = descriptor.steps()
    if dilation > 1 or layer.inputs[0].dtype.itemsize == 2:  # depthwise sums have only 32 bits
        return False
    return 2 * made // descriptor.groups <= lowering.target.lanes <= made


def lower_narrow_groups(lowering: Lowering, layer: Layer) -> None:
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
        "inputs as rows", [stored], lambda: stored.transpose(1, 3, 2, 0).copy().reshape(1, -1, width, made)
    )
    if quantization and quantization.axis is not None:
        quantization = Quantization(quantization.scale, quantization.zero_point, 3)
    return Tensor(weights.name, weights.info.replace(shape=filters.shape, quantization=quantization), filters)
