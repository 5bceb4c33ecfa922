"""Choosing a family and a tiling for a product."""

from __future__ import annotations

import dataclasses
import functools
import math

from armlite.sizes import Dim
from armlite_cl.kernels import relay
from armlite_cl.kernels.code import Kernel, Variants, ceil_div, only_when, power_of_two
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.products import direct, normalised, packed, tiled
from armlite_cl.kernels.products.product import Extent, Product
from armlite_cl.kernels.products.tile import VECTOR_BYTES, Tile, Tiling, weights_shape
from armlite_cl.kernels.products.units import Unit, find_unit
from armlite_cl.kernels.sizes import beyond_few
from armlite_cl.kernels.target import Target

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
_FOR_TENSOR_CORES = [
    Tiling(rows, vectors, 8 * down, 4 * across, slices, ahead, "tensor cores")
    for rows, vectors, ahead, groups in [
        (2, 1, 4, [(1, 1, 8), (1, 1, 4), (2, 1, 2), (4, 1, 1), (2, 2, 1), (1, 2, 4)]),
        (2, 2, 4, [(1, 1, 8), (1, 1, 4), (2, 1, 2), (2, 1, 4), (4, 1, 1), (2, 2, 1)]),
        (2, 2, 2, [(4, 1, 1), (4, 2, 1)]),
        (2, 3, 3, [(2, 2, 1), (4, 1, 1)]),
        (2, 4, 2, [(4, 1, 1), (2, 1, 2)]),
        (2, 4, 3, [(4, 1, 1), (2, 2, 1)]),
        (4, 2, 3, [(1, 1, 8), (1, 1, 4), (2, 1, 2), (2, 2, 1), (4, 1, 1)]),
        (4, 2, 2, [(2, 2, 1), (4, 2, 1)]),
        (4, 3, 2, [(2, 2, 1), (1, 1, 4), (2, 1, 2)]),
        (4, 4, 2, [(2, 1, 2), (2, 2, 1), (4, 1, 1)]),
    ]
    for down, across, slices in groups
]
_BEFORE_PLAIN = 6
_MOST_MACS_TO_FIT = 25e6
"""A larger product loses more by a tiling that suits a relay than by a launch of its own."""

_DIRECT_TILES = [(4, 2), (4, 1), (2, 2), (2, 1), (1, 2), (1, 1)]
_DIRECT_ITEMS_PER_UNIT = 256


def product_launches(job: Job, product: Product) -> list[Variants]:
    """An open number of rows gets one launch for a few and one for more, of which a run takes one."""
    rows, extent = product.extent.rows, product.extent.usual
    if not isinstance(many := beyond_few(rows), Dim):
        return [product_variants(job, product)]
    for_one = product_variants(job, product, dataclasses.replace(extent, rows=1))
    return only_when(1 - many, [for_one]) + only_when(many, [product_variants(job, product)])


def product_variants(job: Job, product: Product, fitted_to: Extent | None = None) -> Variants:
    target = job.target
    normalises = isinstance(job.code().read(product.operands[0]), normalised.Normalised)
    if normalises:
        target = dataclasses.replace(target, local_bytes=target.local_bytes - normalised.LOCAL_BYTES)
    found = choices(product, fitted_to or product.extent.usual, target, normalises)
    return {str(tiling): functools.partial(product_kernel, job, product, tiling) for tiling in found}


def product_kernel(job: Job, product: Product, tiling: Tiling) -> Kernel:
    code = job.code()
    if tiling.packed:
        unit = _unit(product, job.target)
        assert unit
        packed.compute(Tile(code, product, tiling, (unit.down, unit.across)), unit)
    else:
        (tiled if tiling.staged else direct).compute(Tile(code, product, tiling))
    kernel = code.kernel(f"{product.label}, {tiling}", math.prod(tiling.grid(product.extent)), tiling.group_size)
    macs = tiling.block_rows * 4 * tiling.block_vectors * product.extent.usual.terms
    return dataclasses.replace(kernel, macs=macs * (2 if product.blocks else 1))  # unpacking costs as much again


def choices(product: Product, extent: Extent, target: Target, normalises: bool) -> list[Tiling]:
    """What the device's own instructions offer comes first, with a plain tiling early enough for the tuner to try."""
    unit = _unit(product, target)
    plain, special = tilings(extent, target), []
    if product.blocks and plain[0][:2] == _DIRECT_TILES[0]:  # more rows then share the work of unpacking
        plain.insert(0, plain[0]._replace(rows=8, vectors=1))
    if unit and unit.lanes > 1:
        special = sorted(_FOR_TENSOR_CORES, key=lambda tiling: _packed_cycles(tiling, extent, unit, target, normalises))
    elif unit:
        special = [tiling._replace(staged=1, arithmetic="dot product") for tiling in _direct_tilings(extent, target, 4)]
    elif target.computes_in_half and product.scalar == "float" and extent.terms > 1:
        special = [tiling._replace(arithmetic="half") for tiling in plain if not tiling.staged]
    special = [tiling for tiling in special if _allowed(tiling, target)]
    found = special[:_BEFORE_PLAIN] + plain[:1] + special[_BEFORE_PLAIN:] + plain[1:]
    if special and target.large and unit is None:  # half arithmetic gains less than staging does
        found = plain[:_BEFORE_PLAIN] + found
    images = [tiling._replace(image=True) for tiling in found[:3] if _fits_an_image(tiling, product, target)]
    place = 0 if target.prefers_images else 2
    return list(dict.fromkeys(found[:place] + images + found[place:]))


def tilings(extent: Extent, target: Target) -> list[Tiling]:
    """Those in plain arithmetic that the device allows, the likeliest to be fastest first."""
    if target.family == "direct" or (target.family == "auto" and not target.large):
        found = _direct_tilings(extent, target)
    else:
        found = [tiling for tiling in _FOR_LARGE_GPUS if tiling.staged or target.family == "auto"]
        found = sorted(found, key=lambda tiling: _cycles(tiling, extent, target)) + _TILED_FOR_TIGHT_LIMITS
    return [tiling for tiling in found if _allowed(tiling, target)]


def local_bytes(tiling: Tiling) -> int:
    staged = tiling.staged and not tiling.packed
    return VECTOR_BYTES * (tiled.Stage(tiling).local_vectors if staged else tiling.partial_sums)


def _allowed(tiling: Tiling, target: Target) -> bool:
    # Drivers keep a few bytes of local memory for themselves.
    return tiling.group_size <= target.group_size and local_bytes(tiling) < target.local_bytes


def _unit(product: Product, target: Target) -> Unit | None:
    terms = product.extent.terms
    if product.blocks or isinstance(terms, Dim):  # their steps are laid out for a known depth of whole elements
        return None
    if terms == 1 and product.scalar == "float":  # nothing is gained, and a rotary embedding's angles would be lost
        return None
    if target.family == "tiled" or (product.scalar == "int" and terms > packed.MOST_BYTE_TERMS):
        return None
    unit = find_unit(target, *(operand.dtype for operand in product.operands))
    return None if unit and unit.lanes > 1 and target.family == "direct" else unit


def _fits_an_image(tiling: Tiling, product: Product, target: Target) -> bool:
    if not product.weights or target.large:
        return False
    unit = _unit(product, target) if tiling.packed else None
    height, width = packed.weights_shape(product.extent, unit) if unit else weights_shape(product.extent)
    readable = tiling.packed or product.scalar == "float"
    return readable and width <= target.image_size[0] and height <= target.image_size[1]


def _direct_tilings(extent: Extent, target: Target, quads_per_step: int = 1) -> list[Tiling]:
    """The largest tile that leaves the device enough work items; if none does, slices of the depth make them up."""
    enough = target.compute_units * _DIRECT_ITEMS_PER_UNIT

    def items(tile: tuple[int, int]) -> int:
        return extent.batches * ceil_div(extent.rows, tile[0]) * ceil_div(extent.vectors, tile[1])

    def grouped(tile: tuple[int, int], size: int) -> Tiling:
        slices = min(power_of_two(min(enough // items(tile), extent.quads // quads_per_step // 8)), size)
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
    return math.hypot(arithmetic, traffic, waiting) * _as_leg(tiling, extent, target)  # they overlap, but not wholly


def _packed_cycles(tiling: Tiling, extent: Extent, unit: Unit, target: Target, normalises: bool) -> float:
    """As `_cycles`, for tensor cores."""
    rows, vectors = tiling.rows, tiling.vectors
    groups = ceil_div(math.prod(tiling.grid(extent)), target.compute_units)
    turns = ceil_div(extent.terms, unit.depth * tiling.slices)
    ahead = min(tiling.staged, turns)
    registers = 4 * (rows * vectors + ahead * (rows + 2 * vectors)) + 32
    resident = max(65536 // (registers * tiling.group_size), 1)
    loads = rows * (unit.chunk // math.gcd(extent.depth, unit.chunk) + 2.25 * normalises)
    tile = rows * vectors * (2.1 if tiling.slices > 1 else 1)

    warps = groups * tiling.group_size / 32
    work = warps * (turns * (5.6 * loads + 1.4 * vectors + 1.5 * rows * vectors) + 5.7 * tile)
    traffic = groups * (tiling.block_rows + 4 * tiling.block_vectors) * turns * tiling.slices * 1.24
    fetching = min(turns, 2 * ahead) * (loads + vectors) * 56  # instructions that run once come from far caches
    latency = ceil_div(turns, ahead) * 600 + turns * (20 * rows * vectors + 9.5 * loads) + 300 + 33 * tile
    moments = normalises * tiling.block_rows * extent.depth / tiling.group_size * (27 + 4.2 * warps)
    alone = math.hypot(work, traffic, ceil_div(groups, resident) * latency + fetching) + moments
    return alone * _as_leg(tiling, extent, target)


def _as_leg(tiling: Tiling, extent: Extent, target: Target) -> float:
    """How many times as long a small product takes in a relay, which holds fewer work groups at a time."""
    if not target.relay or extent.batches * extent.rows * extent.columns * extent.terms > _MOST_MACS_TO_FIT:
        return 1.0
    teams = max(relay.teams_that_fit(tiling.group_size, local_bytes(tiling), target), 1)
    return math.pow(ceil_div(math.prod(tiling.grid(extent)), teams * target.compute_units), 0.7)
