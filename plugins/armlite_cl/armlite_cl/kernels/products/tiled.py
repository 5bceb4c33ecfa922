"""The tiled family, for large GPUs: a work group brings a stage of both operands into local memory, and shares it.

The next stage is fetched into registers while the present one is multiplied. Stages take turns in two halves of
local memory, so one barrier a stage is enough.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import ceil_div
from armlite_cl.kernels.products.tile import Tile, Tiling

_BANKS = 8
"""The vectors that local memory serves at once."""


class Stage:
    """The layout of a stage, in vectors: the left operand as `[quad, row]`, then the right as `[depth, vector]`."""

    def __init__(self, tiling: Tiling) -> None:
        self.quads = tiling.staged * tiling.slices
        self.pitch = tiling.block_rows + max(_BANKS // self.quads, 1)  # padded, so that stores meet no bank twice
        self.right_start = self.quads * self.pitch
        self.size = self.right_start + 4 * self.quads * tiling.block_vectors
        self.local_vectors = max(2 * self.size, tiling.partial_sums)


class _Fetcher:
    """One operand's way from global memory, through the work items' registers, to local memory."""

    def __init__(self, tile: Tile, stage: Stage, is_left: bool) -> None:
        self._tile = tile
        self._stage = stage
        self._is_left = is_left
        tiling = tile.tiling
        self._shape = (tiling.block_rows, stage.quads) if is_left else (4 * stage.quads, tiling.block_vectors)
        self._count = self._shape[0] * self._shape[1]
        self._turns = ceil_div(self._count, tiling.group_size)
        self._held = tile.code.name("held")
        tile.code.line(f"{tile.vector_type} {self._held}[{self._turns}];")

    def fetch(self, first_quad: str) -> None:
        tile, code = self._tile, self._tile.code
        with self._shares() as (held, outer, inner):
            if self._is_left:
                quad = code.let("uint", f"{first_quad} + {inner}", "quad")
                value = tile.left(outer, *tile.locate(quad))
            else:
                quad = code.let("uint", f"{first_quad} + {outer} / 4", "quad")
                tap, depth = tile.locate(quad)
                value = tile.right(inner, tap, f"({depth} + {outer} % 4)")
            if tile.extent.quads % self._stage.quads:
                value = f"{quad} < {tile.extent.quads} ? {value} : ({tile.vector_type})(0)"
            code.line(f"{held} = {value};")

    def deposit(self, half: str) -> None:
        stage = self._stage
        with self._shares() as (held, outer, inner):
            if self._is_left:
                place = f"{inner} * {stage.pitch} + {outer}"
            else:
                place = f"{stage.right_start} + {outer} * {self._shape[1]} + {inner}"
            self._tile.code.line(f"{half}[{place}] = {held};")

    @contextlib.contextmanager
    def _shares(self) -> Iterator[tuple[str, str, str]]:
        """Each vector that falls to this work item: its register, and its two coordinates in the stage."""
        code = self._tile.code
        item = self._tile.item
        size = self._tile.tiling.group_size
        length = self._shape[1]
        with code.loop("turn", self._turns, unroll=True) as turn:
            number = code.let("uint", f"{item} + {turn} * {size}", "number")
            outer, inner = indexing.coordinates(number, self._shape)
            if size % length == 0:  # spelled out, so that what the turns have in common is computed once
                outer, inner = f"({item} / {length} + {turn} * {size // length})", f"({item} % {length})"
            with code.block(f"if ({number} < {self._count})" if self._count % size else ""):
                yield f"{self._held}[{turn}]", outer, inner


def compute(tile: Tile) -> None:
    code, tiling, stage = tile.code, tile.tiling, Stage(tile.tiling)
    stages = ceil_div(tile.extent.quads, stage.quads)
    shared = code.shared_array(tile.vector_type, stage.local_vectors, "shared")
    fetchers = [_Fetcher(tile, stage, is_left) for is_left in (True, False)]
    for fetcher in fetchers:
        fetcher.fetch("0")
    with code.loop("stage", stages, unroll=1) as number:
        half = code.let(f"__local {tile.vector_type}*", f"{shared} + {number} % 2 * {stage.size}", "part")
        for fetcher in fetchers:
            fetcher.deposit(half)
        code.barrier()
        with code.block(f"if ({number} + 1 < {stages})"):
            for fetcher in fetchers:
                fetcher.fetch(f"({number} + 1) * {stage.quads}")
        with code.loop("step", tiling.staged, unroll=True) as step:
            quad = code.let("uint", f"{tile.slice} * {tiling.staged} + {step}", "quad")
            right = f"{stage.right_start} + {quad} * {4 * tiling.block_vectors}"
            tile.accumulate(
                lambda row: f"{half}[{quad} * {stage.pitch} + {row}]",
                lambda vector, lane: f"{half}[{right} + {lane * tiling.block_vectors} + {vector}]",
            )
    if tiling.slices > 1:
        code.barrier()
    tile.finish()
