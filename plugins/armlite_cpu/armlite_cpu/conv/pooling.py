"""Maximum and average pools."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Array, Graph, Layer
from armlite.layers import Window, numerics
from armlite.sizes import symbols_in
from armlite_cpu.conv.divisor_kernel import Divisors
from armlite_cpu.conv.pictures import laid_flat
from armlite_cpu.conv.stencil import add_stencil, interleave
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.fusion.expression import Expression
from armlite_cpu.gemm.weighted import (
    Activations,
)
from armlite_cpu.ir.types import F32
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.scheduling.addresses import constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation
from armlite_cpu.targets.taps import IntegerSumTaps, SumTaps

_LONGEST_FLOAT_SUM = 4096
"""The later terms of a longer one would be rounded away."""


def _check_pool(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Pool2d)
    if descriptor.op == "l2":
        return "no kernel for l2 pooling"
    if not source.size:
        return "its input is empty"
    if descriptor.window([source]).dwarfs_input:
        return "its window is far larger than its input"
    overflows = source.dtype.kind != "f" and math.prod(descriptor.kernel) * 256**source.dtype.itemsize >= 2**31
    return "its sums need 64 bits" if overflows and descriptor.op == "average" else None


@LAYERS.register(layers.Pool2d, dtypes=("float32", "int8", "uint8", "int16"), check=_check_pool, open_sizes=True)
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
    x = Activations(*lowering.view(layer.inputs[0]), source.zero_point)
    padding: float
    if descriptor.op == "max":
        taps = lowering.target.max_taps(x.type)
        initial = padding = -math.inf if floats else np.iinfo(source.dtype).min
        value = draft.seed(taps.sums)
        if source.quantization:
            centred = draft.with_number("sub", draft.convert(value, F32), source.zero_point)
            value = draft.with_number("mul", centred, numerics.multiplier(source.scale / output.scale))
        else:
            value = draft.convert(value, x.type)
    else:
        taps = SumTaps(lanes) if floats else IntegerSumTaps(lanes)
        padding, initial = source.zero_point, -source.zero_point * math.prod(window.kernel)
        table = _factors(lowering, layer, window, draft)
        value = draft.apply("div" if floats else "mul", draft.convert(draft.seed(taps.sums), F32), table)
    draft.terms[layer.outputs[0]] = draft.result(value, output, descriptor.clamp)
    filters = interleave(taps, np.zeros((1, 0, taps.lanes)), np.full(taps.lanes, initial), 0)
    add_stencil(lowering, epilogue, window, x, filters, padding)


def _factors(lowering: Lowering, layer: Layer, window: Window, draft: Expression) -> int:
    """The node that turns each window's sum into its average.

    Floats are divided by it, since a reciprocal would miss an average that is a whole number.
    """
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    assert isinstance(descriptor, layers.Pool2d)
    shape, taps = (*output.sizes[:3], 1), math.prod(window.kernel)

    def factors(counts: Array) -> Array:
        return numerics.multiplier(source.scale / output.scale / counts if source.quantization else counts)

    if not symbols_in((shape, window)):
        return draft.table(np.broadcast_to(factors(descriptor.counts([source]))[..., None], shape))
    if not descriptor.ceil_mode and (descriptor.count_padding or set(window.pads) == {(0, 0)}):
        return draft.table(factors(np.array([taps])))
    count, kernel = math.prod(shape), Divisors(window, descriptor.count_padding)
    by_count, table = constant(factors(np.arange(taps + 1).clip(1))), lowering.temporary(4 * count)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, by_count, table)

    lowering.operations.append(Operation((layer,), "divisors", count, 30 * count, emit))
    return draft.read(table, F32, shape)


def _pool_axis_by_axis(descriptor: layers.Pool2d, graph: Graph, x: Tensor) -> Tensor:
    window = descriptor.window([x.info])
    for axis, clamp in enumerate((numerics.NO_CLAMP, descriptor.clamp)):
        kernel, strides, padding = [1, 1], [1, 1], [(0, 0), (0, 0)]
        kernel[axis], strides[axis], padding[axis] = window.kernel[axis], window.strides[axis], window.pads[axis]
        x = graph.apply(descriptor.replace(kernel=kernel, strides=strides, padding=padding, clamp=clamp), x)
    return x
