"""Sharing a matrix product among threads, by rows and by panels of columns at once."""

from __future__ import annotations

from collections.abc import Callable

from armlite.backends import Layer
from armlite.sizes import Dim, greatest, least
from armlite_cpu.gemm.packing import Packed
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation
from armlite_cpu.scheduling.shares import SLICE_CYCLES

_FETCH_CYCLES_PER_BYTE = 0.06
_CELL_CYCLES = 1500

Compute = Callable[[Chunk, int, int, tuple[int, int]], None]
"""Adds the calls for a range of rows and a range of panels."""


def grid_operation(
    layers: tuple[Layer, ...],
    kernel: str,
    compute: Compute,
    *,
    threads: int,
    cycles: float,
    packed: Packed,
    rows: int,
    grain: int,
    row_cycles: float,
) -> Operation:
    """Every cut of the rows reads the weights again, and every cut of the columns spends `row_cycles` again on
    fetching and preparing each row. Rows are cut at multiples of `grain`."""
    tiles, panels = greatest(rows // grain, 1), packed.panels.count
    least_rows = 1 if isinstance(rows, Dim) else min(grain, rows)

    def compute_cell(chunk: Chunk, first: int, end: int, columns: tuple[int, int]) -> None:
        """The last tile also has the rows that are left over."""
        for stretch in chunk.stretch(first * grain, end * grain + end // tiles * (rows - tiles * grain), least_rows):
            compute(chunk, *stretch, columns)

    if threads == 1 or isinstance(rows, Dim) or cycles > threads * SLICE_CYCLES:
        few = int(packed.data.nbytes * _FETCH_CYCLES_PER_BYTE / row_cycles) if panels >= 2 * threads > 2 else 0
        by_rows = least(greatest(rows - few, 0), 1) if few else 1

        def emit_strip(chunk: Chunk, start: int, stop: int) -> None:
            """A run cuts the rows or else the panels, whichever repeats less work."""
            first, end = start * by_rows, tiles + (stop - tiles) * by_rows
            compute_cell(chunk, first, end, (start - first, stop + (panels - stop) * by_rows))

        return Operation(layers, kernel, panels + (tiles - panels) * by_rows, cycles, emit_strip, shares_per_thread=2)

    def slowest_thread(grid: tuple[int, int]) -> float:
        down, across = grid
        height = ceil_div(tiles, down) / tiles
        width = min(ceil_div(panels, across) * packed.panels.width / packed.panels.columns, 1)
        cell = (
            cycles * height * width + packed.data.nbytes * width * _FETCH_CYCLES_PER_BYTE + rows * height * row_cycles
        )
        # Smaller cells let a quick thread take over from a slow one.
        return (cell + _CELL_CYCLES) * (ceil_div(down * across, threads) + 0.08)

    counts = (1,) if threads == 1 else (1, threads, 2 * threads, 4 * threads)
    grids = {(min(count // across, tiles), across) for count in counts for across in range(1, min(count, panels) + 1)}
    down, across = min(sorted(grids), key=slowest_thread)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for cell in chunk.loop(start, stop):
            y, x = divmod(cell, across)
            columns = panels * x // across, panels * (x + 1) // across
            compute_cell(chunk, tiles * y // down, tiles * (y + 1) // down, columns)

    return Operation(layers, kernel, down * across, cycles, emit)
