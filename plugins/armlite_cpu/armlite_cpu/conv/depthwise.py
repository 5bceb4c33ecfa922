"""Depthwise convolutions: a window of weights over each channel by itself."""

from __future__ import annotations

import math

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer, derive
from armlite.layers import Window
from armlite.sizes import Dim
from armlite_cpu.conv.pictures import laid_flat
from armlite_cpu.conv.stencil import Filters, add_stencil, interleave
from armlite_cpu.conv.stencil_kernel import UNROLLED_TAPS
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.gemm.product_kernel import LONG_SUM_DEPTH
from armlite_cpu.gemm.weighted import (
    WEIGHTED_TYPES,
    Activations,
    activations,
    centred_weights,
    check_weighted,
    finish_sums,
    initial_sums,
    largest_sum,
)
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.targets.taps import IntegerTaps, Taps


def _check_depthwise(layer: Layer) -> str | None:
    if any(tensor.info.is_open for tensor in layer.inputs[1:]) or isinstance(layer.inputs[0].shape[3], Dim):
        return "its weights or channels have an open size"
    if all(tensor.dtype == np.float32 and tensor.info.size for tensor in layer.inputs):
        return None
    if (reason := check_weighted(layer)) or layer.inputs[0].dtype != np.int16:
        return reason
    largest = largest_sum(centred_weights(layer), (0, 1, 2), initial_sums(layer), 32768)
    return None if largest < 2**31 else "its sums need 64 bits"


@LAYERS.register(layers.DepthwiseConv2d, dtypes=WEIGHTED_TYPES, check=_check_depthwise, open_sizes=True)
def lower_depthwise(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.DepthwiseConv2d)
    if layer.inputs[0].shape[3] != layer.outputs[0].shape[3]:
        _lower_with_multiplier(lowering, layer)
        return
    window, x, epilogue = (
        laid_flat(descriptor.window(layer.input_infos)),
        activations(lowering, layer),
        Epilogue(lowering, layer),
    )
    is_half = layer in lowering.precision.layers and math.prod(window.kernel) <= LONG_SUM_DEPTH
    kind = (lowering.target.layer_taps if is_half else lowering.target.float_taps)() if x.type.kind == "f" else x.type
    recipe = ("stencil", lowering.target.name, layer.inputs[1].info, kind, x.zero_point, x.magnitude, window.kernel)
    if any(tensor.value is None for tensor in layer.inputs[1:]):
        filters = _pack_in_each_run(lowering, layer, window)
    else:
        filters = derive(
            recipe, [t.contents for t in layer.inputs[1:]], lambda: _pack(lowering, layer, window, x, kind)
        )
        lowering.kept.append(filters)
    finish_sums(epilogue.draft, layer, x, epilogue.draft.seed(filters.taps.sums), filters.largest_sum)
    add_stencil(lowering, epilogue, window, x, filters, x.zero_point)


def _lower_with_multiplier(lowering: Lowering, layer: Layer) -> None:
    """Repeat each input channel, so that every filter has one of its own."""
    result, (*picture, channels) = layer.outputs[0].info, layer.inputs[0].info.sizes

    def build(graph: Graph, x: Tensor, *parameters: Tensor) -> Tensor:
        x = graph.apply(layers.Reshape(shape=(-1, 1)), x)
        x = graph.apply(layers.Broadcast(shape=(1, result.sizes[3] // channels)), x)
        x = graph.apply(layers.Reshape(shape=(*picture, result.sizes[3])), x)
        return graph.apply(layer.descriptor, x, *parameters, output=result)

    lower_as(lowering, layer, build)


def _pack_in_each_run(lowering: Lowering, layer: Layer, window: Window) -> Filters:
    """The layout of `interleave`, for float weights that arrive with the data."""
    taps, graph, channels = Taps(lowering.target.lanes), Graph(), layer.inputs[1].info.sizes[3]
    weights, *bias = (graph.input(str(place), tensor.info) for place, tensor in enumerate(layer.inputs[1:]))
    head, as_rows = bias[0] if bias else graph.constant(np.zeros(channels, "f4")), layers.Reshape(shape=(-1, channels))
    rows = graph.apply(layers.Concat(axis=0), graph.apply(as_rows, head), graph.apply(as_rows, weights))
    padded = graph.apply(layers.Pad(pads=((0, 0), (0, -channels % taps.lanes))), rows)
    blocks = graph.apply(layers.Reshape(shape=(rows.info.sizes[0], -1, taps.lanes)), padded)
    graph.output(graph.apply(layers.Transpose(permutation=(1, 0, 2)), blocks))
    (address,) = lowering.inline(layer, graph, [lowering.address(tensor) for tensor in layer.inputs[1:]])
    return Filters(taps, address, 4 * window.kernel[1] * taps.lanes)


def _pack(lowering: Lowering, layer: Layer, window: Window, x: Activations, kind: Taps | Type) -> Filters:
    target, initial = lowering.target, initial_sums(layer)
    weights = centred_weights(layer).reshape(1, *window.kernel, -1)
    if isinstance(kind, Taps):
        return interleave(kind, np.where(np.abs(weights) < 2.0**-126, 0, weights)[0], initial, 0)
    # Stored values are multiplied as they are, so a partial sum can reach twice as far as a whole one.
    largest = int(largest_sum(weights, (0, 1, 2), initial, 2 * x.magnitude))
    if x.type.bits == 8:
        taps = target.byte_taps(x.type, weights[0], math.prod(weights.shape[1:3]) <= UNROLLED_TAPS, largest)
    else:
        taps = Taps(target.lanes) if largest < 1 << 24 else IntegerTaps(target.lanes)
    initial = initial - (x.zero_point - taps.centre(x.type)) * weights.sum(axis=(0, 1, 2), dtype=np.int64)
    return interleave(taps, weights[0], initial, largest)
