"""Describing operations on pictures by their rows, so that neighbours can run together in bands."""

from __future__ import annotations

import dataclasses

from armlite import Tensor
from armlite.layers import Window
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.program import Address, Emit, Rows


def laid_flat(window: Window) -> Window:
    """A window over a single column as one over a single row, which is the same bytes and can be tiled."""
    if len(window.input) != 2 or (window.input[1], window.output[1], window.kernel[1], window.pads[1][0]) != (
        1,
        1,
        1,
        0,
    ):
        return window
    return Window(*(getattr(window, field.name)[::-1] for field in dataclasses.fields(window)))


def window_rows(
    lowering: Lowering,
    source: Tensor,
    result: Tensor,
    output: Address,
    window: Window,
    emit: Emit,
    weight_bytes: int = 0,
) -> Rows | None:
    """For an operation whose `emit` counts in output rows, over the whole batch."""
    if len(window.input) != 2 or window.input != source.shape[1:3] or window.output != result.shape[1:3]:
        return None
    (height, _), (rows, _) = window.input, window.output
    stride = window.strides[0]
    reach = (window.kernel[0] - 1) * window.dilations[0] + 1
    above, _ = window.pads[0]

    def source_row(row: int, within: int) -> int:
        return row // rows * height + min(max(row % rows * stride - above + within, 0), height)

    def needs(start: int, stop: int) -> tuple[int, int]:
        return source_row(start, 0), source_row(stop - 1, reach)

    return Rows(source, lowering.sole_reader(source) is not None, result, output, needs, emit, weight_bytes)


def pixelwise_rows(
    lowering: Lowering, source: Tensor, result: Tensor, output: Address, count: int, emit: Emit, weight_bytes: int = 0
) -> Rows | None:
    """For an operation whose `count` items lie in the order of the pixels, each reading only its own."""
    if result.info.rank != 4 or source.shape[:3] != result.shape[:3]:
        return None
    batch, *picture, _ = result.info.sizes
    each, rest = divmod(count, batch * picture[0])
    if rest:
        return None
    window = Window(tuple(picture), tuple(picture), (1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))
    return window_rows(
        lowering, source, result, output, window, lambda c, a, b: emit(c, a * each, b * each), weight_bytes
    )
