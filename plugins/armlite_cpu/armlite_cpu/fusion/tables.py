"""Functions of one narrow integer, however many layers spell them out, as a lookup in a table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Array, Graph, Layer, derive
from armlite.layers import numerics
from armlite_cpu.conv.pictures import pixelwise_rows
from armlite_cpu.fusion.elementwise_kernels import Lookup
from armlite_cpu.fusion.epilogue import followers
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import constant, padded_copy
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation


def needs_table(layer: Layer) -> bool:
    source = layer.inputs[0].info
    quantised = isinstance(layer.descriptor, layers.Unary) and source.quantization is not None
    return quantised and source.dtype.itemsize <= 2


def table_chain(lowering: Lowering, head: Layer) -> tuple[Layer, ...]:
    """The layers from `head` on that are best done by one lookup; none if arithmetic is quicker."""
    sources = _variables(head)
    if len(sources) != 1 or sources[0].shape != head.outputs[0].shape or sources[0].dtype not in (np.int8, np.uint8):
        return ()
    known = {sources[0], *head.outputs}

    def accepts(layer: Layer) -> bool:
        fits = known.issuperset(_variables(layer))
        known.update(layer.outputs if fits else ())
        return fits

    chain = (head, *followers(lowering, head, accepts))
    return chain if len(chain) > 1 and chain[-1].outputs[0].dtype.itemsize == 1 else ()


def lower_table(lowering: Lowering, chain: Sequence[Layer]) -> None:
    (source,) = _variables(chain[0]) or chain[0].inputs
    result = chain[-1].outputs[0]
    tensors = [tensor for layer in chain for tensor in layer.inputs + layer.outputs]
    recipe = (
        *(layer.descriptor for layer in chain),
        *((tensors.index(tensor), tensor is source, tensor.dtype, tensor.info.quantization) for tensor in tensors),
    )
    scalars = [tensor.value for tensor in tensors if tensor.value is not None]
    table = constant(derive(recipe, scalars, lambda: padded_copy(_tabulate(chain, source))), copy=False)
    index, entry = (Type("u", 8 * tensor.dtype.itemsize) for tensor in (source, result))
    addresses = (lowering.exact_address(source), table, lowering.address(result))
    count = result.info.size
    widest = lowering.target.lookup_lanes if index.bits == entry.bits == 8 else 4

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for width in chunk.fitting(stop - start, widest, 1):
            chunk.call(Lookup(index, entry, widest if width == widest else 1), start, stop, *addresses)

    rows = pixelwise_rows(lowering, source, result, addresses[2], count, emit)
    lowering.add(Operation(tuple(chain), "table", count, count // 2, emit, grain=256, rows=rows))


def _variables(layer: Layer) -> list[Tensor]:
    """The distinct inputs that are not scalar constants."""
    return list(dict.fromkeys(tensor for tensor in layer.inputs if tensor.value is None or tensor.value.size > 1))


def _tabulate(chain: Sequence[Layer], source: Tensor) -> Array:
    """The reference answer for every value of the source."""
    graph = Graph(folding="all")
    values = {source: graph.constant(numerics.table(np.copy, source.info), source.info.quantization)}
    for layer in chain:
        inputs = [values.get(t) or graph.constant(t.contents.reshape(()), t.info.quantization) for t in layer.inputs]
        declared = layer.outputs[0].info.replace(ranked=False)
        values[layer.outputs[0]] = graph.apply(layer.descriptor, *inputs, output=declared)
    return values[chain[-1].outputs[0]].contents
