"""Layers that collapse axes."""

from __future__ import annotations

from functools import partial

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite.sizes import Dim, surely_at_least
from armlite_cpu.fusion.expression import PLAIN_TYPES
from armlite_cpu.ir.types import F32, F64, I32, I64, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.rows.lines import LineWork, add_lines, axes_last, extent_along, extent_of, last_axes
from armlite_cpu.rows.reduction_kernels import EXTREMES, FindExtreme, ReduceLines
from armlite_cpu.scheduling.addresses import constant


def _check_reduce(layer: Layer) -> str | None:
    descriptor = layer.descriptor
    infos = (layer.inputs[0].info, layer.outputs[0].info)
    assert isinstance(descriptor, layers.Reduce)
    if infos[0].quantization and (descriptor.op == "prod" or max(info.dtype.itemsize for info in infos) > 2):
        return f"no kernel for {descriptor.label} of quantised {infos[0].dtype}"
    return None


@LAYERS.register(layers.Reduce, dtypes=PLAIN_TYPES, check=_check_reduce, open_sizes=True, takes_empty=True)
def lower_reduce(lowering: Lowering, layer: Layer) -> None:
    descriptor, source, output = layer.descriptor, layer.inputs[0].info, layer.outputs[0].info
    assert isinstance(descriptor, layers.Reduce)
    if (extent := extent_of(source.sizes, descriptor.axes)) is None:

        def build(graph: Graph, x: Tensor) -> Tensor:
            moved = graph.apply(layers.Transpose(permutation=axes_last(source.rank, descriptor.axes)), x)
            trailing = descriptor.replace(axes=last_axes(source.rank, descriptor.axes))
            return graph.apply(trailing, moved, output=output.replace(ranked=False))

        lower_as(lowering, layer, build)
        return
    op, sums = descriptor.op, Type.of(source.dtype)
    terms = 1 if op in EXTREMES else extent.length
    if source.quantization:
        sums = I32 if surely_at_least((1 << 31 - sums.bits) - 1, terms) else I64
    elif op not in EXTREMES:
        sums = F32 if sums == F32 and op != "prod" else F64 if sums.kind == "f" else Type(sums.kind, 64)
    arguments = terms * source.zero_point, constant(np.array([source.scale / output.scale, output.zero_point]))
    kernel = partial(ReduceLines, op=op, sums=sums, requantizes=source.quantization is not None)
    lanes = lowering.target.lanes * (4 if sums.bits <= 32 or source.quantization else 2)
    add_lines(lowering, layer, LineWork("reduce", extent, kernel, arguments, lanes, 0.2, short=lanes // 2))


@LAYERS.register(layers.ArgReduce, dtypes=PLAIN_TYPES, open_sizes=True)
def lower_arg_reduce(lowering: Lowering, layer: Layer) -> None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.ArgReduce)
    extent = extent_along(layer.inputs[0], descriptor.axis)
    needed = 8 if isinstance(extent.length, Dim) else np.min_scalar_type(extent.length - 1).itemsize
    counter = Type("u", 8 * max(source.dtype.itemsize, needed))
    kernel = partial(FindExtreme, op=descriptor.op, last=descriptor.last, counter=counter)
    lanes = min(4 * lowering.target.vector_bytes // counter.itemsize, 64)
    add_lines(
        lowering, layer, LineWork("arg reduce", extent, kernel, (), lanes, 0.1 + 0.1 * counter.itemsize, short=64)
    )
