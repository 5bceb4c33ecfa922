"""Chains of element-by-element layers, each chain in one loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite.backends import Layer
from armlite.sizes import Dim, surely_at_least
from armlite_cpu.conv.pictures import pixelwise_rows
from armlite_cpu.fusion import expression
from armlite_cpu.fusion.elementwise_kernels import FlatMap, LongRowMap, RowMap
from armlite_cpu.fusion.epilogue import FUSIBLE, followers, write_layers
from armlite_cpu.fusion.expression import Expression
from armlite_cpu.fusion.tables import lower_table, needs_table, table_chain
from armlite_cpu.ir.kernel import round_up
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.views import channels_of
from armlite_cpu.scheduling.addresses import constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled

_LONG_ROW = 1 << 14
_LENGTHENED_ROW = 512


def _check(layer: Layer) -> str | None:
    return None if needs_table(layer) else expression.refusal(layer)


@LAYERS.register(*FUSIBLE, check=_check, open_sizes=True)
def lower_elementwise(lowering: Lowering, layer: Layer) -> None:
    if tabulated := table_chain(lowering, layer) or ((layer,) if needs_table(layer) else ()):
        lower_table(lowering, tabulated)
        return
    chain = (layer, *followers(lowering, layer, lambda later: not expression.refusal(later)))
    draft, result, lanes = Expression(), chain[-1].outputs[0], lowering.target.lanes
    channels = channels_of(result)
    # Rows that fill their vectors cost no more among a wider tensor's channels than on their own.
    spaced = channels % (4 * lanes) == 0 if isinstance(channels, Dim) else channels % lanes == 0 or channels > 8 * lanes
    write_layers(lowering, draft, chain, lowering.exact_view if spaced else lowering.dense)
    output = lowering.destination(result, spaced=spaced)
    width = 4 * lanes * (2 if layer in lowering.precision.layers else 1)
    pitches = [None if output.pitch == channels else output.pitch, *(source.pitch for source in draft.sources)]
    is_spaced = any(pitch is not None for pitch in pitches)
    shapes = [result.info.sizes, *(source.shape for source in draft.sources)]
    sizes, dense = merge_axes(result.info.sizes, shapes, keeps_last=is_spaced)
    own, *strides = (_spaced(each, channels, pitch) for each, pitch in zip(dense, pitches))
    by_rows = len(sizes) > 1 and not isinstance(sizes[-1], Dim) and sizes[-1] < _LONG_ROW
    count, inner = math.prod(sizes), sizes[1:]
    if by_rows and not is_spaced and (length := _lengthen_rows(draft, sizes, strides, width)):
        own, strides = (length, 1), [(length if each[0] else 0, *each[1:]) for each in strides]
        by_rows, inner = False, (length,)
    bound = draft.bind(result, output, own, strides)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        if inner:
            kernel = (RowMap if by_rows else LongRowMap)(bound.formula, inner, width)
            chunk.call(kernel, start, stop, *bound.arguments())
            return
        for piece in chunk.fitting(stop - start, width, 1):
            chunk.call(FlatMap(bound.formula, piece), start, stop, *bound.arguments())

    count //= sizes[-1] if by_rows else 1
    cycles = scaled(result.info.size, (2 + 3 * len(chain)) / lowering.target.lanes)
    main = next((tensor for tensor in layer.inputs if tensor.shape == result.shape and tensor.value is None), None)
    rows = pixelwise_rows(lowering, main, result, bound.output, count, emit) if main else None
    lowering.add(Operation(chain, "elementwise", count, cycles, emit, grain=1 if by_rows else 4 * width, rows=rows))


def _spaced(strides: tuple[int, ...], channels: int, pitch: int | None) -> tuple[int, ...]:
    return strides if pitch is None else (*(stride // channels * pitch for stride in strides[:-1]), 1)


def _lengthen_rows(draft: Expression, sizes: Sequence[int], strides: Sequence[tuple[int, ...]], width: int) -> int:
    """Repeat the constants along short rows, so that many rows fill whole vectors. Gives their length, or else 0."""
    if len(sizes) != 2 or sizes[1] > 2 * width or not sizes[1] % width or surely_at_least(2 * width, sizes[0]):
        return 0
    patterns = {index: draft.sources[index] for index, each in enumerate(strides) if each == (0, 1)}
    if (1, 0) in strides or any(at.buffer.constant is None or at.offset for at, *_ in patterns.values()):
        return 0
    length = round_up(_LENGTHENED_ROW, math.lcm(sizes[1], width))
    for index, source in patterns.items():
        values = np.ravel(np.asarray(source.address.buffer.constant)).view(np.uint8)[: sizes[1] * source.type.itemsize]
        draft.sources[index] = source._replace(address=constant(np.tile(values, length // sizes[1])))
    return length


def merge_axes(
    full: Sequence[int], shapes: Sequence[Sequence[int]], keeps_last: bool = False
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The fewest axes over which dense tensors of these shapes broadcast to `full`, and each tensor's strides."""
    padded = [(1,) * (len(full) - len(shape)) + tuple(shape) for shape in shapes]
    sizes: list[int] = []
    patterns: list[list[bool]] = []
    for axis, size in enumerate(full):
        pattern = [shape[axis] != 1 for shape in padded]
        if patterns and pattern == patterns[-1] and not (keeps_last and axis == len(full) - 1):
            sizes[-1] *= size
        elif size != 1:
            sizes.append(size)
            patterns.append(pattern)
    if not sizes:
        return (1,), [(1,)] * len(shapes)
    strides = []
    for present in zip(*patterns):
        own = [size if has else 1 for size, has in zip(sizes, present)]
        strides.append(tuple(math.prod(own[axis + 1 :]) * has for axis, has in enumerate(present)))
    return tuple(sizes), strides
