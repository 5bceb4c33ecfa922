"""Sharing a matrix product among threads, by rows and by panels of columns at once."""

from __future__ import annotations

from collections.abc import Callable

from armlite.backends import Layer
from armlite_cpu.kernels.base import ceil_div
from armlite_cpu.lowering.packing import Packed
from armlite_cpu.program import Chunk, Operation

_FETCH_CYCLES_PER_BYTE = 0.06
_CELL_CYCLES = 1500

Compute = Callable[[Chunk, int, int, range], None]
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
    tiles, panels = max(rows // grain, 1), packed.panels.count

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
    edges = [*(tiles * share // down * grain for share in range(down)), rows]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        if stop - start == down * across:
            compute(chunk, 0, rows, range(panels))
            return
        for y, x in (divmod(cell, across) for cell in range(start, stop)):
            compute(chunk, edges[y], edges[y + 1], range(panels * x // across, panels * (x + 1) // across))

    return Operation(layers, kernel, down * across, cycles, emit)
