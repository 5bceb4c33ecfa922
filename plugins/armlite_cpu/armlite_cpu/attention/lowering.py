"""Attention as one operation."""

from __future__ import annotations

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite_cpu.attention.kernel import Attend
from armlite_cpu.attention.problem import Form, Layout, MaskForm
from armlite_cpu.gemm.matmul import matrices, plain_dot
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.ir.types import F16, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.addresses import Argument, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled

_FEATURES = (
    *("heads first", "grouped heads", "soft cap", "boolean mask", "several masks", "reach", "lengths", "guard", "room"),
)
_CYCLES_TO_READ_A_FLOAT = 0.7


def _check(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.Attention)
    return (
        None
        if layer.descriptor.keys != 0 and all(tensor.info.size for tensor in layer.inputs)
        else "it has nothing to attend to"
    )


@LAYERS.register(
    layers.Attention, dtypes=["float32"], check=_check, features=_FEATURES, open_sizes=True, takes_empty=True
)
def lower_attention(lowering: Lowering, layer: Layer) -> None:
    op, (query, key, *_) = layer.descriptor, layer.input_infos
    assert isinstance(op, layers.Attention)
    kernel = Attend(_form(lowering, layer, op))
    batch, queries, room = query.sizes[0], query.sizes[-2], key.sizes[-2]
    keys = room if op.keys is None else op.keys
    with np.errstate(over="ignore"):
        numbers = constant(np.array([op.scale / (op.soft_cap or 1), op.soft_cap or 1, op.fill], np.float32))
    # Keys and values are read in whole vectors, and so can be the caller's own cache if a head is made of those.
    is_exact = not (kernel.form.key.size % kernel.form.dot.lanes or kernel.form.value.size % kernel.form.dot.lanes)
    tensors = [lowering.readable(lowering.dense(layer.inputs[0], kernel.form.block_dot.source)).address]
    for cache in layer.inputs[1:3]:
        view = lowering.dense(cache, kernel.form.cached)
        tensors.append((view if is_exact or cache in lowering.in_place else lowering.readable(view)).address)
    tensors.append(lowering.destination(layer.outputs[0], spaced=False).address)
    optional = [argument for mask in op.masks(layer.inputs) for argument in _mask_arguments(lowering, layer, mask)]
    if lengths := op.lengths(layer.inputs):
        optional.append(lowering.address(lengths))

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        (local,) = chunk.local(kernel.local_bytes(keys))
        chunk.call(kernel, start, stop, queries, keys, room, *op.reach, *tensors, numbers, local, *optional)

    count = batch * op.heads * ceil_div(queries, kernel.form.width)
    cached = batch * keys * kernel.form.key.heads * (kernel.form.key.size + kernel.form.value.size)
    cycles = scaled(layer.macs, 0.7 / kernel.form.block_dot.lanes) + scaled(cached, _CYCLES_TO_READ_A_FLOAT)
    name = "attention fp16" if layer in lowering.precision.layers else "attention"
    lowering.add(Operation((layer,), name, count, cycles, emit, grain=kernel.form.heads_at_once))


def _form(lowering: Lowering, layer: Layer, op: layers.Attention) -> Form:
    infos = layer.input_infos
    query, key, value = (
        Layout(int(heads or 0), int(size or 0), info.rank == 4)
        for (_, heads, _, size), info in zip(op.by_head(infos), infos)
    )
    features, dot = op.features(infos), plain_dot(lowering, floats=True)
    block_dot = lowering.target.layer_dot() if layer in lowering.precision.layers else dot
    return Form(
        dot,
        block_dot,
        lowering.target.lane_register is not None,
        lowering.destination(layer.outputs[0], spaced=False).type,
        query,
        key,
        value,
        masks=tuple(MaskForm(Type.of(mask.dtype), mask.sizes[2] != 1) for mask in op.masks(infos)),
        has_lengths="lengths" in features,
        has_reach="reach" in features,
        align_end=op.align == "end",
        capped="soft cap" in features,
        guard=op.guard,
        cached=F16 if all(lowering.exact_view(each).type == F16 for each in layer.inputs[1:3]) else block_dot.source,
    )


def _mask_arguments(lowering: Lowering, layer: Layer, mask: Tensor) -> list[Argument]:
    """The mask by key and then query, with its strides."""
    batch, heads, queries, keys = mask.info.sizes
    if mask not in lowering.shared:  # every block of a model has the same mask
        lowering.shared[mask] = matrices(lowering, layer, mask, transposed=queries != 1)
    strides = heads * keys * queries, keys * queries, queries
    return [lowering.shared[mask], *(0 if size == 1 else step for size, step in zip((batch, heads, keys), strides))]
