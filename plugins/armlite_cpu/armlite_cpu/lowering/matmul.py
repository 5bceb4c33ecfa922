"""Products of two tensors that both arrive at run time: batched matrix products, and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite_cpu.ir.types import F32, Type
from armlite_cpu.kernels.attention import AttentionHead
from armlite_cpu.kernels.base import ceil_div
from armlite_cpu.kernels.gemm import Panels
from armlite_cpu.kernels.panels import PackPanels
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.fusion import Epilogue
from armlite_cpu.lowering.packing import Packed, choose_vectors
from armlite_cpu.lowering.product import Product
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.program import Address, Chunk, Operation, constant, spans
from armlite_cpu.targets.dots import Dot, WideDot


def _check_matmul(layer: Layer) -> str | None:
    a, b = layer.input_infos
    if not a.size or not b.size:
        return "it has nothing to sum"
    if a.dtype.kind != "f" and not (a.dtype.itemsize == b.dtype.itemsize == 1 and max(a.sizes[-2:]) < 2**15):
        return f"no kernel for {a.dtype} times {b.dtype} of this size, whose sums need 64 bits"
    output = layer.outputs[0].info
    return (
        f"no kernel for a quantised {output.dtype} output"
        if output.quantization and output.dtype.itemsize > 2
        else None
    )


@LAYERS.register(layers.MatMul, dtypes=("float32", "int8", "uint8", "int16", "int32"), check=_check_matmul)
def lower_matmul(lowering: Lowering, layer: Layer) -> None:
    descriptor, (a, b), output = layer.descriptor, layer.input_infos, layer.outputs[0].info
    assert isinstance(descriptor, layers.MatMul)
    flags = descriptor.transpose_a, descriptor.transpose_b
    left, right = (_matrices(lowering, layer, tensor, flag) for tensor, flag in zip(layer.inputs, flags))
    *batch, rows, columns = output.sizes
    depth = a.sizes[-2 if descriptor.transpose_a else -1]
    dot = plain_dot(lowering, a.dtype.kind == "f")
    epilogue = Epilogue(lowering, layer)
    source = Type.of(a.dtype)
    panels = Panels(dot, depth, columns, choose_vectors(dot, columns))
    draft = epilogue.draft
    sums = draft.seed(dot.sums)
    if output.quantization:
        sums = draft.with_number("mul", draft.convert(sums, F32), descriptor.multiplier([a, b], output))
    draft.terms[layer.outputs[0]] = draft.result(sums, output, layers.numerics.NO_CLAMP)
    layout = Packed(panels, np.empty((1, 0), np.uint8))  # each chunk packs its own weights
    product = Product(lowering.target, layout, source, depth, epilogue.finish(), rows)
    pack = PackPanels(panels, Type.of(b.dtype))
    lefts, rights = _positions(a.sizes[:-2], batch), _positions(b.sizes[:-2], batch)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        staging, product.weights = chunk.local(product.staging_bytes(), panels.nbytes)
        in_place = None
        for matrix, first, end in spans(start, stop, rows):
            if in_place != rights[matrix]:
                in_place = rights[matrix]
                unpacked = right + in_place * depth * columns * b.dtype.itemsize
                chunk.call(pack, unpacked, b.zero_point, a.zero_point, product.weights)
            own = left + (lefts[matrix] * rows + first) * depth * source.itemsize
            product.call(chunk, own, staging, matrix * rows + first, end - first)

    count = len(lefts) * rows
    grain = rows if len(lefts) >= 2 * lowering.threads or rows < 32 else product.rows
    cycles = len(lefts) * (product.cycles + depth * columns / dot.lanes)
    lowering.add(Operation(epilogue.layers, product.name, count, cycles, emit, grain, shares_per_thread=2))


def plain_dot(lowering: Lowering, floats: bool) -> Dot:
    target = lowering.target
    dot = target.float_dot() if floats else target.wide_dot()
    if type(dot).pack is Dot.pack and dot.weight == (F32 if floats else WideDot.weight):
        return dot
    return (Dot if floats else WideDot)(target.lanes, target.registers)


def _matrices(lowering: Lowering, layer: Layer, tensor: Tensor, transposed: bool) -> Address:
    """The tensor, with its last two axes swapped if need be."""
    if not transposed:
        return lowering.address(tensor)
    graph, rank = Graph(), tensor.info.rank
    graph.output(
        graph.apply(layers.Transpose(permutation=(*range(rank - 2), rank - 1, rank - 2)), graph.input("x", tensor.info))
    )
    return lowering.inline(layer, graph, [lowering.address(tensor)])[0]


def _positions(own: Sequence[int], batch: Sequence[int]) -> list[int]:
    """Which of a tensor's matrices each entry of the batch uses."""
    return [int(index) for index in np.broadcast_to(np.arange(math.prod(own)).reshape(own), batch).flat]


def _check_attention(layer: Layer) -> str | None:
    return None if all(tensor.info.size for tensor in layer.inputs) else "it has nothing to attend to"


@LAYERS.register(layers.Attention, dtypes=["float32"], check=_check_attention)
def lower_attention(lowering: Lowering, layer: Layer) -> None:
    descriptor, (query, _, value, *masks) = layer.descriptor, layer.inputs
    assert isinstance(descriptor, layers.Attention)
    batch, queries, key_width = query.info.sizes
    _, keys, value_width = value.info.sizes
    heads = descriptor.heads
    *mask_batch, mask_queries, mask_keys = masks[0].info.sizes if masks else (1, 1, 1, 1)
    if masks and masks[0] not in lowering.shared:  # every block of an encoder has the same mask
        lowering.shared[masks[0]] = _matrices(lowering, layer, masks[0], transposed=True)
    mask = lowering.shared[masks[0]] if masks else constant(np.zeros(1, np.float32))
    dot = plain_dot(lowering, floats=True)
    sizes = (key_width // heads, value_width // heads)
    kernel = AttentionHead(dot, 2, min(dot.max_rows(2), 8, keys), heads, *sizes, mask_queries > 1)
    addresses = [lowering.address(tensor) for tensor in (*layer.inputs[:3], *layer.outputs)]
    extents = [(queries, sizes[0]), (keys, sizes[0]), (keys, sizes[1]), (queries, sizes[1])]
    scale = constant(np.array([descriptor.scale], np.float32))
    mask_of = _positions(mask_batch, (batch, heads))
    blocks = ceil_div(queries, kernel.width)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        (local,) = chunk.local(kernel.local_bytes(keys))
        for index, first, end in spans(start, stop, blocks):
            item, head = divmod(index, heads)
            own = [at + 4 * (item * tokens * heads + head) * size for at, (tokens, size) in zip(addresses, extents)]
            own_mask = mask + 4 * mask_of[index] * mask_queries * mask_keys, mask_queries * (mask_keys > 1)
            chunk.call(
                kernel, first * kernel.width, min(end * kernel.width, queries), keys, *own, scale, *own_mask, local
            )

    lowering.add(Operation((layer,), "attention", batch * heads * blocks, layer.macs / dot.lanes * 0.7, emit))
