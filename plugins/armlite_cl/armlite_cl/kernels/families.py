"""Choosing a family and a tiling for a product."""

from __future__ import annotations

import functools
import math

from armlite_cl.kernels import direct, tiled
from armlite_cl.kernels.code import Kernel, Variants, ceil_div, power_of_two
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.product import Extent, Product
from armlite_cl.kernels.target import Target
from armlite_cl.kernels.tile import VECTOR_BYTES, Tile, Tiling

# Between them these come within a few percent of the best of hundreds, on the layers of ResNets and MobileNetV2 at
# batches of 1 to 32, timed on NVIDIA's Hopper.
_FOR_LARGE_GPUS = [
    Tiling(rows, vectors, down, across, slices, staged)
    for rows, vectors, down, across, slices, staged in [
        (8, 1, 8, 16, 1, 8), (8, 1, 8, 16, 1, 4), (8, 1, 16, 8, 1, 4), (8, 1, 16, 8, 1, 2), (8, 1, 4, 32, 1, 8),
        (4, 1, 16, 4, 1, 8), (2, 1, 16, 4, 1, 8), (8, 1, 4, 16, 2, 4), (8, 1, 4, 8, 2, 2), (8, 1, 2, 8, 4, 4),
        (8, 1, 4, 8, 4, 4), (2, 1, 8, 8, 4, 4), (4, 2, 8, 2, 8, 2), (2, 2, 8, 2, 8, 2), (8, 1, 8, 4, 8, 2),
        (2, 2, 8, 2, 16, 2), (8, 2, 2, 4, 16, 1), (8, 1, 2, 4, 16, 2), (4, 2, 4, 2, 32, 1), (4, 2, 1, 4, 32, 1),
        (4, 2, 2, 4, 32, 1), (4, 1, 2, 2, 64, 0), (2, 1, 2, 2, 64, 0), (1, 1, 1, 2, 64, 0),
    ]
]  # fmt: skip
_TILED_FOR_TIGHT_LIMITS = [Tiling(4, 1, 4, 4, 1, 2), Tiling(2, 1, 2, 2, 1, 1), Tiling(1, 1, 1, 1, 1, 1)]
_DIRECT_TILES = [(4, 2), (4, 1), (2, 2), (2, 1), (1, 2), (1, 1)]
_DIRECT_ITEMS_PER_UNIT = 256


def product_variants(job: Job, product: Product) -> Variants:
    return {str(t): functools.partial(product_kernel, job, product, t) for t in tilings(product.extent, job.target)}


def product_kernel(job: Job, product: Product, tiling: Tiling) -> Kernel:
    code = job.code()
    (tiled if tiling.staged else direct).compute(Tile(code, product, tiling))
    return code.kernel(f"{product.label}, {tiling}", math.prod(tiling.grid(product.extent)), tiling.group_size)


def tilings(extent: Extent, target: Target) -> list[Tiling]:
    """Those that the device allows, the likeliest to be fastest first."""
    if target.family == "direct" or (target.family == "auto" and not target.large):
        found = _direct_tilings(extent, target)
    else:
        found = [tiling for tiling in _FOR_LARGE_GPUS if tiling.staged or target.family == "auto"]
        found = sorted(found, key=lambda tiling: _cycles(tiling, extent, target)) + _TILED_FOR_TIGHT_LIMITS
    # Drivers keep a few bytes of local memory for themselves.
    return [t for t in found if t.group_size <= target.group_size and local_bytes(t) < target.local_bytes]


def local_bytes(tiling: Tiling) -> int:
    return VECTOR_BYTES * (tiled.Stage(tiling).local_vectors if tiling.staged else tiling.partial_sums)


def _direct_tilings(extent: Extent, target: Target) -> list[Tiling]:
    """The largest tile that leaves the device enough work items; if none does, slices of the depth make them up."""
    enough = target.compute_units * _DIRECT_ITEMS_PER_UNIT

    def items(tile: tuple[int, int]) -> int:
        return extent.batches * ceil_div(extent.rows, tile[0]) * ceil_div(extent.vectors, tile[1])

    def grouped(tile: tuple[int, int], size: int) -> Tiling:
        slices = min(power_of_two(min(enough // items(tile), extent.quads // 8)), size)
        down = min(power_of_two(ceil_div(extent.rows, tile[0])), max(size // slices // 4, 1))
        across = min(power_of_two(ceil_div(extent.vectors, tile[1])), size // slices // down)
        down = min(power_of_two(ceil_div(extent.rows, tile[0])), size // slices // across)
        return Tiling(*tile, down, across, slices)

    tiles = [(rows, vectors) for rows, vectors in _DIRECT_TILES if rows <= extent.rows and vectors <= extent.vectors]
    tiles.sort(key=lambda tile: -min(items(tile), enough) * math.prod(tile) ** 0.5)
    found = [grouped(tile, 64) for tile in tiles] + [grouped(tile, size) for size in (128, 32) for tile in tiles[:2]]
    return list(dict.fromkeys([*found, grouped(tiles[0], 8), grouped(tiles[0], 1)]))


def _cycles(tiling: Tiling, extent: Extent, target: Target) -> float:
    """An estimate for the busiest compute unit of a large GPU, with constants fitted to timings on Hopper."""
    groups = ceil_div(math.prod(tiling.grid(extent)), target.compute_units)
    resident = max(min(220_000 // (local_bytes(tiling) + 1024), 2560 // tiling.group_size), 1)
    tile, loads = tiling.rows * tiling.vectors, tiling.rows + 4 * tiling.vectors
    quads_per_turn = tiling.staged or direct.unrolling(tiling)
    turns = ceil_div(extent.quads, tiling.slices * quads_per_turn)
    quads = turns * quads_per_turn if tiling.staged else ceil_div(extent.quads, tiling.slices)
    load_cost, vector_cost, turn_latency = (8.4, 0.63, 644) if tiling.staged else (23.4, 0.5, 1684)

    warps_per_scheduler = max(groups * tiling.group_size / 128, 1.7)
    arithmetic = warps_per_scheduler * (quads * (16 * tile + load_cost * loads) + 44 * tile)
    traffic = groups * (tiling.block_rows + 4 * tiling.block_vectors) * extent.quads * vector_cost
    waiting = ceil_div(groups, resident) * (turns * turn_latency + 458)
    return math.hypot(arithmetic, traffic, waiting)  # they overlap, but not perfectly
