"""Depthwise convolutions and pools: a window over each channel by itself."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Array, Graph, Layer, derive
from armlite.layers import Window, numerics
from armlite_cpu.ir.types import F32, Type
from armlite_cpu.kernels.base import ceil_div, round_up
from armlite_cpu.kernels.stencil import UNROLLED_TAPS, UNROLLED_WIDTH, Stencil
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.fusion import Epilogue
from armlite_cpu.lowering.pictures import laid_flat, window_rows
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.lowering.weighted import (
    WEIGHTED_TYPES,
    Activations,
    activations,
    centred_weights,
    check_weighted,
    finish_sums,
    initial_sums,
    largest_sum,
)
from armlite_cpu.program import Address, Chunk, Operation, constant, padded_copy
from armlite_cpu.targets.taps import IntegerSumTaps, IntegerTaps, SumTaps, Taps

_LONGEST_FLOAT_SUM = 4096
"""The later terms of a longer one would be rounded away."""


@dataclass(frozen=True, eq=False)
class Filters:
    """Weights as `Stencil` reads them."""

    taps: Taps
    data: Array | Address
    row_bytes: int
    largest_sum: float = 0


def _check_depthwise(layer: Layer) -> str | None:
    if all(tensor.dtype == np.float32 and tensor.info.size for tensor in layer.inputs):
        return None
    if (reason := check_weighted(layer)) or layer.inputs[0].dtype != np.int16:
        return reason
    largest = largest_sum(centred_weights(layer), (0, 1, 2), initial_sums(layer), 32768)
    return None if largest < 2**31 else "its sums need 64 bits"


@LAYERS.register(layers.DepthwiseConv2d, dtypes=WEIGHTED_TYPES, check=_check_depthwise)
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
    recipe = ("stencil", lowering.target.name, layer.inputs[1].info, x.type, x.zero_point, x.magnitude, window.kernel)
    if any(tensor.value is None for tensor in layer.inputs[1:]):
        filters = _pack_in_each_run(lowering, layer, window)
    else:
        filters = derive(recipe, [t.contents for t in layer.inputs[1:]], lambda: _pack(lowering, layer, window, x))
        lowering.kept.append(filters)
    finish_sums(epilogue.draft, layer, x, epilogue.draft.seed(filters.taps.sums), filters.largest_sum)
    _add_stencil(lowering, epilogue, window, x, filters, x.zero_point)


def _lower_with_multiplier(lowering: Lowering, layer: Layer) -> None:
    """Repeat each input channel, so that every filter has one of its own."""
    result, (*picture, channels) = layer.outputs[0].info, layer.inputs[0].info.sizes

    def build(graph: Graph, x: Tensor, *parameters: Tensor) -> Tensor:
        x = graph.apply(layers.Reshape(shape=(-1, 1)), x)
        x = graph.apply(layers.Broadcast(shape=(1, result.sizes[3] // channels)), x)
        x = graph.apply(layers.Reshape(shape=(*picture, -1)), x)
        return graph.apply(layer.descriptor, x, *parameters, output=result)

    lower_as(lowering, layer, build)


def _pack_in_each_run(lowering: Lowering, layer: Layer, window: Window) -> Filters:
    """The layout of `_interleave`, for float weights that arrive with the data."""
    taps, graph, channels = Taps(lowering.target.lanes), Graph(), layer.inputs[1].info.sizes[3]
    weights, *bias = (graph.input(str(place), tensor.info) for place, tensor in enumerate(layer.inputs[1:]))
    head, as_rows = bias[0] if bias else graph.constant(np.zeros(channels, "f4")), layers.Reshape(shape=(-1, channels))
    rows = graph.apply(layers.Concat(axis=0), graph.apply(as_rows, head), graph.apply(as_rows, weights))
    padded = graph.apply(layers.Pad(pads=((0, 0), (0, -channels % taps.lanes))), rows)
    blocks = graph.apply(layers.Reshape(shape=(rows.info.sizes[0], -1, taps.lanes)), padded)
    graph.output(graph.apply(layers.Transpose(permutation=(1, 0, 2)), blocks))
    (address,) = lowering.inline(layer, graph, [lowering.address(tensor) for tensor in layer.inputs[1:]])
    return Filters(taps, address, 4 * window.kernel[1] * taps.lanes)


def _pack(lowering: Lowering, layer: Layer, window: Window, x: Activations) -> Filters:
    target, initial = lowering.target, initial_sums(layer)
    weights = centred_weights(layer).reshape(1, *window.kernel, -1)
    if x.type == F32:
        return _interleave(target.float_taps(), np.where(np.abs(weights) < 2.0**-126, 0, weights)[0], initial, 0)
    # Stored values are multiplied as they are, so a partial sum can reach twice as far as a whole one.
    largest = int(largest_sum(weights, (0, 1, 2), initial, 2 * x.magnitude))
    if x.type.bits == 8:
        taps = target.byte_taps(x.type, weights[0], math.prod(weights.shape[1:3]) <= UNROLLED_TAPS, largest)
    else:
        taps = Taps(target.lanes) if largest < 1 << 24 else IntegerTaps(target.lanes)
    initial = initial - (x.zero_point - taps.centre(x.type)) * weights.sum(axis=(0, 1, 2), dtype=np.int64)
    return _interleave(taps, weights[0], initial, largest)


def _interleave(taps: Taps, weights: Array, initial: Array, largest: float) -> Filters:
    """`weights` is `[height, width, channels]`; a pool's has no width."""
    height, width, channels = weights.shape
    blocks, extra = ceil_div(channels, taps.lanes), -channels % taps.lanes
    heads = np.pad(initial.astype(taps.sums.dtype), (0, extra)).reshape(blocks, -1).view(np.uint8)
    by_block = np.pad(weights, ((0, 0), (0, 0), (0, extra))).reshape(height, width, blocks, taps.lanes)
    packed = np.ascontiguousarray(taps.pack(by_block.transpose(2, 0, 1, 3)))
    body = np.frombuffer(packed.tobytes(), np.uint8).reshape(blocks, packed.nbytes // blocks)
    body = np.pad(body, ((0, 0), (0, -body.shape[1] % (height * taps.lanes))))  # for taps that pack whole columns
    return Filters(taps, padded_copy(np.concatenate([heads, body], axis=1)), body.shape[1] // height, largest)


def _check_pool(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Pool2d)
    if descriptor.op == "l2":
        return "no kernel for l2 pooling"
    if not source.size:
        return "its input is empty"
    overflows = source.dtype.kind != "f" and math.prod(descriptor.kernel) * 256**source.dtype.itemsize >= 2**31
    return "its sums need 64 bits" if overflows and descriptor.op == "average" else None


@LAYERS.register(layers.Pool2d, dtypes=("float32", "int8", "uint8", "int16"), check=_check_pool)
def lower_pool(lowering: Lowering, layer: Layer) -> None:
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    assert isinstance(descriptor, layers.Pool2d)
    sums_floats = descriptor.op == "average" and source.dtype.kind == "f"
    if sums_floats and min(descriptor.kernel) > 1 and math.prod(descriptor.kernel) > _LONGEST_FLOAT_SUM:
        lower_as(lowering, layer, partial(_pool_axis_by_axis, descriptor))
        return
    window, epilogue, floats = (
        laid_flat(descriptor.window([source])),
        Epilogue(lowering, layer),
        source.dtype.kind == "f",
    )
    draft, lanes = epilogue.draft, lowering.target.lanes
    padding: float
    if descriptor.op == "max":
        taps = lowering.target.max_taps(Type.of(source.dtype))
        initial = padding = -math.inf if floats else np.iinfo(source.dtype).min
        value = draft.seed(taps.sums)
        if source.quantization:
            centred = draft.with_number("sub", draft.convert(value, F32), source.zero_point)
            value = draft.with_number("mul", centred, numerics.multiplier(source.scale / output.scale))
        else:
            value = draft.convert(value, Type.of(source.dtype))
    else:
        taps = SumTaps(lanes) if floats else IntegerSumTaps(lanes)
        padding, initial = source.zero_point, -source.zero_point * math.prod(window.kernel)
        factors = np.broadcast_to(descriptor.multipliers([source], output)[..., None], (*output.sizes[:3], 1))
        value = draft.apply("mul", draft.convert(draft.seed(taps.sums), F32), draft.table(factors))
    draft.terms[layer.outputs[0]] = draft.result(value, output, descriptor.clamp)
    channels = source.sizes[3]
    filters = _interleave(taps, np.zeros((1, 0, channels)), np.full(channels, initial), 0)
    x = Activations(lowering.address(layer.inputs[0]), Type.of(source.dtype), source.zero_point)
    _add_stencil(lowering, epilogue, window, x, filters, padding)


def _pool_axis_by_axis(descriptor: layers.Pool2d, graph: Graph, x: Tensor) -> Tensor:
    window = descriptor.window([x.info])
    for axis, clamp in enumerate((numerics.NO_CLAMP, descriptor.clamp)):
        kernel, strides, padding = [1, 1], [1, 1], [(0, 0), (0, 0)]
        kernel[axis], strides[axis], padding[axis] = window.kernel[axis], window.strides[axis], window.pads[axis]
        x = graph.apply(descriptor.replace(kernel=kernel, strides=strides, padding=padding, clamp=clamp), x)
    return x


def _add_stencil(
    lowering: Lowering, epilogue: Epilogue, window: Window, x: Activations, filters: Filters, fill: float
) -> None:
    source, bound, taps = epilogue.layers[0].inputs[0], epilogue.finish(), filters.taps
    (batch, *_, channels), (height, width), kernel_width = epilogue.result.info.sizes, window.output, window.kernel[1]
    most = taps.max_pixels(lowering.target.registers, kernel_width) if kernel_width <= UNROLLED_WIDTH else 4
    # A tile costs its pixels, and about two more for its weights and the columns that it shares with the next.
    pixels = min(range(min(most, width), 0, -1), key=lambda pixels: ceil_div(width, pixels) * (pixels + 1.5))
    kernel = Stencil(taps, window, channels, x.type, pixels, filters.row_bytes, bound.formula)
    padding = constant(np.full(kernel.padding_size, fill, x.type.dtype))
    weights = filters.data if isinstance(filters.data, Address) else constant(filters.data, copy=False)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, x.address, padding, weights, *bound.arguments())

    vectors = batch * height * width * round_up(channels, taps.lanes) / lowering.target.lanes
    operation = Operation(
        epilogue.layers, f"stencil {taps.name}", batch * height, vectors * (2 + math.prod(window.kernel) / 2), emit
    )
    if not x.ranges and not isinstance(filters.data, Address):
        operation.rows = window_rows(lowering, source, epilogue.result, bound.output, window, emit, filters.data.nbytes)
    lowering.add(operation)
