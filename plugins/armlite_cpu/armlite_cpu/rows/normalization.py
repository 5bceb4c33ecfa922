"""Softmax, and the normalisations."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from armlite import Tensor, TensorInfo, layers
from armlite.backends import Graph, Layer
from armlite.layers import numerics
from armlite.sizes import Dim, surely_at_least
from armlite_cpu.ir.types import I32, I64
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.rows.group_norm import groups_of, lower_groups
from armlite_cpu.rows.lines import Extent, LineWork, add_lines, axes_last, extent_along, extent_of, last_axes
from armlite_cpu.rows.normalization_kernels import LocalResponseLines, NormalizeLines, SoftmaxLines, TableSoftmaxLines
from armlite_cpu.scheduling.addresses import Address, constant

_TYPES = ("float32", "int8", "uint8", "int16")
_MAX_NEIGHBOURS = 32
_MAX_EXACT_SUM = 1 << 21


def _floats(*numbers: float) -> Address:
    with np.errstate(over="ignore"):
        return constant(np.array(numbers, np.float32))


def _formats(source: TensorInfo, output: TensorInfo, *more: float) -> Address:
    return _floats(source.scale, source.zero_point, output.scale, output.zero_point, *more)


def _check_softmax(layer: Layer) -> str | None:
    if numerics.is_8bit(layer.outputs[0].info) and not numerics.is_8bit(layer.inputs[0].info):
        return "its 8-bit result depends on how NumPy rounds exp"
    return None


@LAYERS.register(layers.Softmax, dtypes=_TYPES, check=_check_softmax, open_sizes=True)
def lower_softmax(lowering: Lowering, layer: Layer) -> None:
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    assert isinstance(descriptor, layers.Softmax)
    extent = extent_along(layer.inputs[0], descriptor.axis)
    lanes = lowering.target.lanes
    if descriptor.uses_table(source, output):
        by_table = partial(
            TableSoftmaxLines, sums=I32 if surely_at_least(255, extent.length) else I64, log=descriptor.log
        )
        factor = descriptor.slope(source) if descriptor.log else descriptor.multiplier(output)
        arguments = constant(descriptor.table(source)), _floats(float(factor), output.zero_point, output.scale)
        work = LineWork("softmax", extent, by_table, arguments, lanes, 3, short=lanes, staged=extent.length)
    else:
        kernel = partial(SoftmaxLines, log=descriptor.log)
        formats = _formats(source, output, descriptor.beta)
        work = LineWork(
            "softmax", extent, kernel, [formats], 2 * lanes, 12 / lanes, short=4 * lanes, staged=extent.length
        )
    add_lines(lowering, layer, work)


def _lane_shape(layer: Layer) -> tuple[Extent, tuple[int, ...]] | None:
    """The lines, and the trailing sizes that lanes run over, if the scale and the offset vary only with those."""
    descriptor, sizes = layer.descriptor, layer.inputs[0].info.sizes
    assert isinstance(descriptor, layers.Normalize)
    if (extent := extent_of(sizes, descriptor.axes)) is None:
        return None
    count = extent.length if extent.inner == 1 else extent.inner
    shape = next(sizes[axis:] for axis in range(len(sizes) + 1) if math.prod(sizes[axis:]) == count)
    for operand in layer.inputs[1:]:
        if math.prod(operand.info.sizes[: -len(shape) or None]) != 1:
            return None
        if operand.value is not None and isinstance(count, Dim):
            return None
        if operand.value is None and (operand.info.size != count or operand.dtype != np.float32):
            return None
    return extent, shape


def _check_normalize(layer: Layer) -> str | None:
    if all(tensor.dtype == np.float32 for tensor in layer.inputs):
        return None
    if any(tensor.dtype == np.float64 for tensor in layer.inputs) or not layer.outputs[0].info.size:
        return "no kernel for a float64 operand or an empty input"
    if (found := _lane_shape(layer)) is None:
        return "only float32 has a kernel for these axes and operands"
    is_exact = not numerics.is_8bit(layer.outputs[0].info) or found[0].length <= _MAX_EXACT_SUM
    return None if is_exact else "its 8-bit result would depend on the order of so long a sum"


@LAYERS.register(layers.Normalize, dtypes=_TYPES, check=_check_normalize, open_sizes=True)
def lower_normalize(lowering: Lowering, layer: Layer) -> None:
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    assert isinstance(descriptor, layers.Normalize)
    if len(layer.inputs) == 1 and (groups := groups_of(descriptor, source.sizes)):
        lower_groups(lowering, layer, groups)
        return
    if (found := _lane_shape(layer)) is None:
        lower_as(lowering, layer, partial(_normalize_in_steps, descriptor))
        return
    extent, shape = found

    def spread(operand: Tensor) -> Address:
        if operand.value is None:
            return lowering.address(operand)
        real = numerics.to_real(operand.value, operand.info)
        return constant(np.broadcast_to(real, np.broadcast_shapes(real.shape, shape)))

    doubles = constant(np.array([descriptor.epsilon, descriptor.greatest_square(source, output)]))
    arguments = _formats(source, output), doubles, *map(spread, layer.inputs[1:])
    kernel = partial(NormalizeLines, op=descriptor.op, operands=len(layer.inputs) - 1)
    lanes = lowering.target.lanes * (1 if numerics.is_8bit(output) else 4)
    add_lines(lowering, layer, LineWork("normalize", extent, kernel, arguments, lanes, 16 / lanes))


def _normalize_in_steps(descriptor: layers.Normalize, graph: Graph, x: Tensor, *operands: Tensor) -> Tensor:
    if extent_of(x.info.sizes, descriptor.axes) or groups_of(descriptor, x.info.sizes):
        x = graph.apply(descriptor, x)
    else:
        order = axes_last(x.info.rank, descriptor.axes)
        x = graph.apply(layers.Transpose(permutation=order), x)
        x = graph.apply(descriptor.replace(axes=last_axes(x.info.rank, descriptor.axes)), x)
        x = graph.apply(layers.Transpose(permutation=tuple(map(order.index, range(len(order))))), x)
    for step, operand in zip((layers.Elementwise(op="mul"), layers.Elementwise(op="add")), operands):
        x = graph.apply(step, x, operand)
    return x


def _check_local_response(layer: Layer) -> str | None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.LocalResponseNorm)
    if descriptor.before + descriptor.after > _MAX_NEIGHBOURS:
        return f"it sums more than {_MAX_NEIGHBOURS} neighbours"
    is_usual = min(descriptor.bias, descriptor.alpha) >= 0 and descriptor.beta > 0
    return None if is_usual else "its base may be negative, or its power is not positive"


@LAYERS.register(layers.LocalResponseNorm, dtypes=("float32",), check=_check_local_response, open_sizes=True)
def lower_local_response(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    *leading, channels = layer.inputs[0].info.sizes
    lanes = lowering.target.lanes
    assert isinstance(descriptor, layers.LocalResponseNorm)
    kernel = partial(LocalResponseLines, before=descriptor.before, after=descriptor.after)
    numbers = _floats(descriptor.bias, descriptor.alpha, -descriptor.beta)
    extent = Extent(math.prod(leading), channels, 1)
    staged = channels + descriptor.before + descriptor.after
    add_lines(lowering, layer, LineWork("local response", extent, kernel, [numbers], lanes, 30 / lanes, staged=staged))
