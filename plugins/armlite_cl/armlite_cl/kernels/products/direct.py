"""The direct family: each work item loads its own operands, and the caches share them.

Phone-class GPUs have no local memory that is faster than their caches. With no barrier in the loop, this is also the
quickest way through a small layer on a large GPU.
"""

from __future__ import annotations

from collections.abc import Callable

from armlite_cl.kernels.products.tile import Tile, Tiling

_HALF_QUADS = 8
"""The longest stretch of a sum that is made in half arithmetic."""


def unrolling(tiling: Tiling) -> int:
    """Large tiles have no registers to spare. Small ones, and slices, unroll to keep enough loads in flight."""
    return 4 if tiling.slices > 1 else max(4 // (tiling.rows * tiling.vectors), 1)


def compute(tile: Tile) -> None:
    code, extent, tiling = tile.code, tile.extent, tile.tiling
    unroll = unrolling(tiling)

    def add(tap: str, depth: str) -> None:
        tile.accumulate(
            lambda row: tile.left(row, tap, depth), lambda vector, lane: tile.right(vector, tap, f"({depth} + {lane})")
        )

    def stretches(count: int, step: Callable[[str], None]) -> None:
        whole = count - count % _HALF_QUADS if tiling.arithmetic == "half" else 0
        if whole:
            firsts = code.loop("first", whole, step=_HALF_QUADS, unroll=1)
            with firsts as first, tile.stretch(), code.loop("quad", _HALF_QUADS, unroll=unroll) as quad:
                step(f"({first} + {quad})")
        if count != whole:
            with tile.stretch(), code.loop("quad", count, str(whole), unroll=unroll) as quad:
                step(quad)

    if tiling.slices == 1 and extent.quads_per_tap != 1:
        with code.loop("tap", extent.taps, unroll=1) as tap:
            stretches(extent.quads_per_tap, lambda quad: add(tap, f"({quad} * 4)"))
    else:
        turns, spare = divmod(extent.quads, tiling.slices)
        stretches(turns, lambda turn: add(*tile.locate(f"{turn} * {tiling.slices} + {tile.slice}")))
        if spare:
            with code.block(f"if ({tile.slice} < {spare})"), tile.stretch():
                add(*tile.locate(f"{extent.quads - spare} + {tile.slice}"))
    tile.finish()
