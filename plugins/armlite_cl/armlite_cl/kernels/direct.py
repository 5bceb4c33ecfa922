"""The direct family: each work item loads its own operands, and the caches share them.

Phone-class GPUs have no local memory that is faster than their caches. With no barrier in the loop, this is also the
quickest way through a small layer on a large GPU.
"""

from __future__ import annotations

from armlite_cl.kernels.tile import Tile, Tiling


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

    if tiling.slices == 1 and extent.quads_per_tap > 1:
        with (
            code.loop("tap", extent.taps, unroll=1) as tap,
            code.loop("depth", 4 * extent.quads_per_tap, step=4, unroll=unroll) as depth,
        ):
            add(tap, depth)
    else:
        with code.loop("turn", extent.quads // tiling.slices, unroll=unroll) as turn:
            add(*tile.locate(f"{turn} * {tiling.slices} + {tile.slice}"))
        if spare := extent.quads % tiling.slices:
            with code.block(f"if ({tile.slice} < {spare})"):
                add(*tile.locate(f"{extent.quads - spare} + {tile.slice}"))
    tile.finish(code.local_array(tile.vector_type, tiling.partial_sums, "shared") if tiling.slices > 1 else "")
