"""Describing operations on pictures by their rows, so that neighbours can run together in bands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from armlite import Tensor
from armlite.layers import Window
from armlite.sizes import Dim, greatest, least
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Emit, Rows


def laid_flat(window: Window) -> Window:
    """A window over a single column as one over a single row, which is the same bytes and can be tiled."""
    if not _is_thin(window, 1):
        return window
    return Window(*(getattr(window, field.name)[::-1] for field in dataclasses.fields(window)))


def is_signal(window: Window) -> bool:
    """Whether it moves along a single row. That may be very long, so work on it counts in pixels."""
    return _is_thin(window, 0)


def _is_thin(window: Window, axis: int) -> bool:
    sizes = window.input[axis], window.output[axis], window.kernel[axis]
    return len(window.input) == 2 and sizes == (1, 1, 1) and window.pads[axis][0] == 0


def by_picture(chunk: Chunk, batch: int, start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Each picture that has some of these items, `length` of which make one, and the range within it."""
    return iter([(0, start, stop)]) if batch == 1 else chunk.spans(start, stop, length)


def sized(rows: Rows, lowering: Lowering) -> Rows:
    """Rows that are kept in half precision take half the room."""
    rows.row_bytes //= rows.result.dtype.itemsize // lowering.exact_view(rows.result).type.itemsize
    return rows


def window_rows(
    lowering: Lowering,
    source: Tensor,
    result: Tensor,
    output: Address,
    window: Window,
    emit: Emit,
    weight_bytes: int = 0,
) -> Rows | None:
    """For an operation whose `emit` counts in output rows, or in pixels of a signal, over the whole batch."""
    if len(window.input) != 2:
        return None
    axis, batch = int(is_signal(window)), source.info.sizes[0]
    height, rows, stride, reach = window.input[axis], window.output[axis], window.strides[axis], window.reach(axis)
    above, _ = window.pads[axis]

    def source_row(row: int, within: int) -> int:
        picture = 0 if batch == 1 else row // rows
        return picture * height + least(greatest((row - picture * rows) * stride - above + within, 0), height)

    def needs(start: int, stop: int) -> tuple[int, int]:
        return source_row(start, 0), source_row(stop - 1, reach)

    def most(count: int) -> int:
        crossings = 0 if batch == 1 else (count + rows - 2) // rows
        skipped = greatest(height - rows * stride, 0) + above
        return least((count - 1) * stride + reach + crossings * skipped, batch * height)

    is_private, by_pixel = lowering.sole_reader(source) is not None, is_signal(window) and source.shape[1] == 1
    return sized(Rows(source, is_private, result, output, needs, most, emit, weight_bytes, by_pixel=by_pixel), lowering)


def pixelwise_rows(
    lowering: Lowering, source: Tensor, result: Tensor, output: Address, count: int, emit: Emit, weight_bytes: int = 0
) -> Rows | None:
    """For an operation whose `count` items lie in the order of the pixels, each reading only its own."""
    if result.info.rank != 4 or source.shape[:3] != result.shape[:3]:
        return None
    batch, height, width, _ = result.info.sizes
    each, rest = divmod(count, batch * (width if height == 1 else height))
    if rest:
        return None

    def emit_rows(chunk: Chunk, start: int, stop: int) -> None:
        for items in chunk.stretch(start * each, stop * each, at_least=1 if isinstance(each, Dim) else each):
            emit(chunk, *items)

    is_private = lowering.sole_reader(source) is not None

    def needs(start: int, stop: int) -> tuple[int, int]:
        return start, stop

    rows = Rows(source, is_private, result, output, needs, lambda n: n, emit_rows, weight_bytes, by_pixel=height == 1)
    return sized(rows, lowering)
