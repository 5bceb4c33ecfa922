"""What both families of product kernels share: a work item's tile of sums, and how those are stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, ceil_div
from armlite_cl.kernels.product import Extent, Product
from armlite_cl.kernels.weighted import multiply_add

VECTOR_BYTES = 16


class Tiling(NamedTuple):
    """Who computes what. A work group is `down` by `across` by `slices` work items."""

    rows: int
    """Of one work item; its `vectors` are columns in fours."""
    vectors: int
    down: int
    across: int
    slices: int
    """Each takes a share of the depth, for outputs that are too few to keep the device busy."""
    staged: int = 0
    """The quads of depth that each slice takes through local memory at a time; 0 in the direct family."""

    @property
    def group_size(self) -> int:
        return self.down * self.across * self.slices

    @property
    def block_rows(self) -> int:
        return self.rows * self.down

    @property
    def block_vectors(self) -> int:
        return self.vectors * self.across

    @property
    def partial_sums(self) -> int:
        """The vectors of local memory in which the slices meet."""
        return 0 if self.slices == 1 else self.slices * self.block_rows * self.block_vectors

    def grid(self, extent: Extent) -> tuple[int, int, int]:
        return extent.batches, ceil_div(extent.rows, self.block_rows), ceil_div(extent.vectors, self.block_vectors)

    def __str__(self) -> str:
        family = f"tiled {4 * self.staged}-deep" if self.staged else "direct"
        sliced = f" in {self.slices} slices" if self.slices > 1 else ""
        return f"{family} {self.rows}x{4 * self.vectors} of {self.block_rows}x{4 * self.block_vectors}{sliced}"


class Tile:
    """A work item's sums. Its rows and vectors interleave with its neighbours', so that their accesses coalesce."""

    def __init__(self, code: Code, product: Product, tiling: Tiling) -> None:
        self.code = code
        self.product = product
        self.tiling = tiling
        self.extent = product.extent
        self.vector_type = f"{product.scalar}4"
        group = code.let("uint", "get_group_id(0)", "group")
        batch, block_row, block_column = indexing.coordinates(group, tiling.grid(self.extent))
        self.batch = code.let("uint", batch, "batch")
        self._first_row = code.let("uint", f"{block_row} * {tiling.block_rows}", "first_row")
        self._first_vector = code.let("uint", f"{block_column} * {tiling.block_vectors}", "first_vector")
        self.item = code.let("uint", "get_local_id(0)", "item")
        places = indexing.coordinates(self.item, (tiling.slices, tiling.down, tiling.across))
        self.slice, self._down, self._across = (code.let("uint", p, n) for p, n in zip(places, ("slice", "y", "x")))
        self._sums = code.name("sums")
        code.line(f"{self.vector_type} {self._sums}[{tiling.rows}][{tiling.vectors}];")
        self._each_sum(lambda total, row, vector: code.line(f"{total} = 0;"))

    def left(self, row: str, tap: str, depth: str) -> str:
        """Load for a row of the block. Rows past the last repeat it, which saves a test at every load."""
        row = self._within(f"{self._first_row} + {row}", self.extent.rows, self.tiling.block_rows)
        return self.product.left(self.code, self.batch, row, tap, depth)

    def right(self, vector: str, tap: str, depth: str) -> str:
        vector = self._within(f"{self._first_vector} + {vector}", self.extent.vectors, self.tiling.block_vectors)
        return self.product.right(self.code, self.batch, tap, depth, f"({vector} * 4)")

    def locate(self, quad: str) -> tuple[str, str]:
        """The tap that a quad belongs to, and the depth at which it starts."""
        tap, within = indexing.coordinates(quad, (self.extent.taps, self.extent.quads_per_tap))
        return self.code.let("uint", tap, "tap"), self.code.let("uint", f"{within} * 4", "depth")

    def accumulate(self, left: Callable[[str], str], right: Callable[[str, int], str]) -> None:
        """Add one quad of depth. `left` loads for a row of the block, and `right` for a vector and a lane."""
        code = self.code
        tiling = self.tiling
        lefts = self.code.name("left")
        code.line(f"{self.vector_type} {lefts}[{tiling.rows}];")
        with code.loop("i", tiling.rows, unroll=True) as i:
            code.line(f"{lefts}[{i}] = {left(self._row(i))};")
        for lane in range(4):
            with code.loop("j", tiling.vectors, unroll=True) as j:
                weights = code.let(self.vector_type, right(self._vector(j), lane), "right")
                with code.loop("i", tiling.rows, unroll=True) as i:
                    value = f"({self.vector_type})({lefts}[{i}].s{lane})"
                    code.line(multiply_add(self.product.scalar, f"{self._sums}[{i}][{j}]", value, weights))

    def finish(self, shared: str) -> None:
        """Store the sums. Slices first add theirs up in `shared`, always in the same order."""
        code, tiling = self.code, self.tiling
        if tiling.slices == 1:
            self._each_sum(self._store)
            return
        block = tiling.block_rows * tiling.block_vectors
        mine = f"{shared}[{self.slice} * {block} + {{}} * {tiling.block_vectors} + {{}}]"
        self._each_sum(lambda total, row, vector: code.line(f"{mine.format(row, vector)} = {total};"))
        code.barrier()
        with code.loop("place", block, self.item, tiling.group_size) as place:
            total = code.let(self.vector_type, "0", "total")
            with code.loop("s", tiling.slices, unroll=min(tiling.slices, 8)) as number:
                code.line(f"{total} += {shared}[{number} * {block} + {place}];")
            self._store(total, *indexing.coordinates(place, (tiling.block_rows, tiling.block_vectors)))

    def _store(self, total: str, row: str, vector: str) -> None:
        code, extent = self.code, self.extent
        row = code.let("uint", f"{self._first_row} + {row}", "row")
        column = code.let("uint", f"({self._first_vector} + {vector}) * 4", "column")
        # Without a test, a compiler is free to start the loads of every store at once.
        tests = [f"{row} < {extent.rows}"] if extent.rows % self.tiling.block_rows else []
        tests += [f"{column} < {extent.columns}"] if extent.vectors % self.tiling.block_vectors else []
        with code.block(f"if ({' && '.join(tests)})" if tests else ""):
            lanes = code.lanes(self.product.scalar, total, 4)
            if extent.columns % 4 == 0:
                self.product.store(code, self.batch, row, column, lanes)
                return
            with code.loop("lane", 4) as lane, code.block(f"if ({column} + {lane} < {extent.columns})"):
                chosen = "".join(f"{lane} == {number} ? {lanes[number]} : " for number in range(3)) + lanes[3]
                value = code.let(self.product.scalar, chosen)
                self.product.store(code, self.batch, row, f"({column} + {lane})", [value])

    def _each_sum(self, act: Callable[[str, str, str], None]) -> None:
        code, tiling = self.code, self.tiling
        with code.loop("i", tiling.rows, unroll=True) as i, code.loop("j", tiling.vectors, unroll=True) as j:
            act(f"{self._sums}[{i}][{j}]", self._row(i), self._vector(j))

    def _row(self, i: str) -> str:
        return f"({self._down} + {i} * {self.tiling.down})"

    def _vector(self, j: str) -> str:
        return f"({self._across} + {j} * {self.tiling.across})"

    def _within(self, position: str, count: int, block: int) -> str:
        return self.code.let("uint", f"min({position}, {count - 1}u)" if count % block else position)
