"""Chains of element-by-element layers, each chain in one loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

from armlite.backends import Layer
from armlite_cpu.kernels.elementwise import FlatMap, RowMap
from armlite_cpu.lowering import expression
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.expression import Expression
from armlite_cpu.lowering.fusion import FUSIBLE, followers, write_layers
from armlite_cpu.lowering.pictures import pixelwise_rows
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.tables import lower_table, needs_table, table_chain
from armlite_cpu.program import Chunk, Operation


def _check(layer: Layer) -> str | None:
    return None if needs_table(layer) else expression.refusal(layer)


@LAYERS.register(*FUSIBLE, check=_check)
def lower_elementwise(lowering: Lowering, layer: Layer) -> None:
    if tabulated := table_chain(lowering, layer) or ((layer,) if needs_table(layer) else ()):
        lower_table(lowering, tabulated)
        return
    chain = (layer, *followers(lowering, layer, lambda later: not expression.refusal(later)))
    draft = Expression()
    write_layers(lowering, draft, chain)
    result = chain[-1].outputs[0]
    sizes, (own, *strides) = merge_axes(result.info.sizes, [result.info.sizes, *(s.shape for s in draft.sources)])
    bound = draft.bind(result, lowering.address(result), own, strides)
    width = 4 * lowering.target.lanes
    flat = len(sizes) == 1

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        kernel = FlatMap(bound.formula, min(width, stop - start)) if flat else RowMap(bound.formula, sizes[1:], width)
        chunk.call(kernel, start, stop, *bound.arguments())

    count = sizes[0] if flat else math.prod(sizes[:-1])
    cycles = result.info.size / lowering.target.lanes * (2 + 3 * len(chain))
    main = next((tensor for tensor in layer.inputs if tensor.shape == result.shape and tensor.value is None), None)
    rows = pixelwise_rows(lowering, main, result, bound.output, count, emit) if main else None
    lowering.add(Operation(chain, "elementwise", count, cycles, emit, grain=4 * width if flat else 1, rows=rows))


def merge_axes(full: Sequence[int], shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The fewest axes over which dense tensors of these shapes broadcast to `full`, and each tensor's strides."""
    padded = [(1,) * (len(full) - len(shape)) + tuple(shape) for shape in shapes]
    sizes: list[int] = []
    patterns: list[list[bool]] = []
    for axis, size in enumerate(full):
        pattern = [shape[axis] > 1 for shape in padded]
        if patterns and pattern == patterns[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            patterns.append(pattern)
    if not sizes:
        return (1,), [(1,)] * len(shapes)
    strides = []
    for present in zip(*patterns):
        own = [size if has else 1 for size, has in zip(sizes, present)]
        strides.append(tuple(math.prod(own[axis + 1 :]) * has for axis, has in enumerate(present)))
    return tuple(sizes), strides
