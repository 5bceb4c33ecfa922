"""Products of two tensors that both arrive at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite.sizes import Dim, least, surely_at_least
from armlite_cpu.attention.few_rows import add_few_rows
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.gemm.packing import Packed, choose_vectors
from armlite_cpu.gemm.panel_kernel import PackPanels
from armlite_cpu.gemm.product import Product
from armlite_cpu.gemm.product_kernel import Panels, half_stretch
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.ir.types import F16, F32
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.views import View
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, filled
from armlite_cpu.targets.dots import Dot, WideDot


def _check_matmul(layer: Layer) -> str | None:
    a, b = layer.input_infos
    assert isinstance(layer.descriptor, layers.MatMul)
    depth = a.sizes[-2 if layer.descriptor.transpose_a else -1]
    if not a.size or not b.size:
        return "it has nothing to sum"
    if a.dtype.kind != "f" and not (a.dtype.itemsize == b.dtype.itemsize == 1 and depth < 2**15):
        return f"no kernel for {a.dtype} times {b.dtype} of this size, whose sums need 64 bits"
    output = layer.outputs[0].info
    return (
        f"no kernel for a quantised {output.dtype} output"
        if output.quantization and output.dtype.itemsize > 2
        else None
    )


@LAYERS.register(
    layers.MatMul,
    dtypes=("float32", "int8", "uint8", "int16", "int32"),
    check=_check_matmul,
    open_sizes=True,
    takes_empty=True,
)
def lower_matmul(lowering: Lowering, layer: Layer) -> None:
    if add_few_rows(lowering, layer):
        return
    descriptor, (a, b), output = layer.descriptor, layer.input_infos, layer.outputs[0].info
    assert isinstance(descriptor, layers.MatMul)
    flags = descriptor.transpose_a, descriptor.transpose_b
    (left, source, _), right = (_matrices(lowering, layer, tensor, flag) for tensor, flag in zip(layer.inputs, flags))
    *batch, rows, columns = output.sizes
    depth = a.sizes[-2 if descriptor.transpose_a else -1]
    dot = lowering.target.layer_dot() if layer in lowering.precision.layers else plain_dot(lowering, source.kind == "f")
    layouts = _layouts(dot, depth, columns)
    epilogue = Epilogue(lowering, layer)
    draft = epilogue.draft
    sums = draft.seed(layouts[0].result)
    if output.quantization:
        sums = draft.with_number("mul", draft.convert(sums, F32), descriptor.multiplier([a, b], output))
    draft.terms[layer.outputs[0]] = draft.result(sums, output, layers.numerics.NO_CLAMP)
    bound, count = epilogue.finish(), math.prod(batch) * rows
    # Each chunk packs its own weights.
    products = {
        panels.span: Product(lowering.target, Packed(panels, np.empty((1, 0), np.uint8)), source, depth, bound, rows)
        for panels in layouts
    }

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for span in chunk.fitting(columns, *products) if isinstance(columns, Dim) else products:
            multiply(chunk, products[span], start, stop)

    def multiply(chunk: Chunk, product: Product, start: int, stop: int) -> None:
        panels = product.packed.panels
        room = columns if product is widest else least(columns, widest.packed.panels.span)
        staging, product.weights = chunk.local(product.staging_bytes(), replace(panels, columns=room).nbytes)

        def pack(position: int) -> None:
            unpacked = right.moved(position * depth * columns).address
            chunk.call(PackPanels(panels, right.type), unpacked, b.zero_point, a.zero_point, product.weights)

        if is_shared := math.prod(b.sizes[:-2]) == 1:
            pack(0)
        for matrix, first, end in chunk.spans(start, stop, rows):
            if not is_shared:
                pack(_position(matrix, b.sizes[:-2], batch))
            own = left + (_position(matrix, a.sizes[:-2], batch) * rows + first) * depth * source.itemsize
            product.call(chunk, own, staging, matrix * rows + first, end - first)

    widest = next(iter(products.values()))
    is_whole = not isinstance(rows, Dim) and (surely_at_least(math.prod(batch), 2 * lowering.threads) or rows < 32)
    cycles = math.prod(batch) * (widest.cycles + depth * columns // dot.lanes)
    operation = Operation(epilogue.layers, widest.name, count, cycles, emit, rows if is_whole else widest.rows, 2)
    operation.needed = filled(columns)
    lowering.add(operation)


def _layouts(dot: Dot, depth: int, columns: int) -> list[Panels]:
    """An open number of columns may be less than a panel's, or than a vector's."""
    if not isinstance(columns, Dim):
        return [Panels(dot, depth, columns, choose_vectors(dot, columns), half_stretch(dot, depth))]
    vectors = choose_vectors(dot, 60 * dot.lanes)
    spans = vectors * dot.lanes, dot.lanes, 1
    return [Panels(dot, depth, columns, ceil_div(n, dot.lanes), half_stretch(dot, depth), n) for n in spans]


def plain_dot(lowering: Lowering, floats: bool) -> Dot:
    target = lowering.target
    dot = target.float_dot() if floats else target.wide_dot()
    if type(dot).pack is Dot.pack and dot.weight == (F32 if floats else WideDot.weight):
        return dot
    return (Dot if floats else WideDot)(target.lanes, target.registers)


def matrices(lowering: Lowering, layer: Layer, tensor: Tensor, transposed: bool) -> Address:
    """The tensor, with its last two axes swapped if need be."""
    if not transposed:
        return lowering.address(tensor)
    return lowering.inline(layer, _swapping(tensor), [lowering.exact_address(tensor)])[0]


def _matrices(lowering: Lowering, layer: Layer, tensor: Tensor, transposed: bool) -> View:
    """The same, in whichever precision it has."""
    if not transposed:
        return lowering.readable(lowering.dense(tensor))
    view = lowering.exact_view(tensor)
    return lowering.inline_views(layer, _swapping(tensor), [view], half_results=view.type == F16)[0]


def _swapping(tensor: Tensor) -> Graph:
    graph, rank = Graph(), tensor.info.rank
    graph.output(
        graph.apply(layers.Transpose(permutation=(*range(rank - 2), rank - 1, rank - 2)), graph.input("x", tensor.info))
    )
    return graph


def _position(entry: int, own: Sequence[int], batch: Sequence[int]) -> int:
    """Which of a tensor's matrices an entry of the batch uses."""
    if tuple(own) == tuple(batch):
        return entry
    position, stride = 0, 1
    for size, full in zip(own[::-1], batch[::-1]):
        entry, index = divmod(entry, full)
        position, stride = position + (0 if size == 1 else index * stride), stride * size
    return position
