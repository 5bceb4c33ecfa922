"""What the families of product kernels share: a work item's tile of sums, and how those are stored."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from armlite.backends import Array
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, ceil_div
from armlite_cl.kernels.products.lines import Line
from armlite_cl.kernels.products.product import Extent, Product
from armlite_cl.kernels.products.weighted import multiply_add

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
    """The quads of depth that each slice takes through local memory at a time, or in the packed family the steps
    that it loads ahead; 0 in the direct family."""
    arithmetic: Literal["plain", "half", "dot product", "tensor cores"] = "plain"
    """The last two are the packed family's."""
    image: bool = False
    """Whether the weights are read from an image."""

    @property
    def packed(self) -> bool:
        return self.arithmetic in ("dot product", "tensor cores")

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
        if self.arithmetic != "plain":
            family = f"{self.arithmetic} {self.staged} ahead" if self.packed else f"{family} half"
        sliced = f" in {self.slices} slices" if self.slices > 1 else ""
        shape = f"{self.rows}x{4 * self.vectors} of {self.block_rows}x{4 * self.block_vectors}"
        return f"{family} {shape}{sliced}{' from an image' * self.image}"


class Tile:
    """A work item's sums. Its rows and vectors interleave with its neighbours', so that their accesses coalesce."""

    def __init__(self, code: Code, product: Product, tiling: Tiling, team: tuple[int, int] = (1, 1)) -> None:
        """`team` is the height and width of the patches that neighbouring work items fill."""
        self.code = code
        self.product = product
        self.tiling = tiling
        self.extent = product.extent
        self.vector_type = f"{product.scalar}4"
        self._factor = "half" if tiling.arithmetic == "half" else product.scalar
        group = code.let("uint", "get_group_id(0)", "group")
        batch, block_row, block_column = indexing.coordinates(group, tiling.grid(self.extent))
        self.batch = code.let("uint", batch, "batch")
        self._first_row = code.let("uint", f"{block_row} * {tiling.block_rows}", "first_row")
        self.first_vector = code.let("uint", f"{block_column} * {tiling.block_vectors}", "first_vector")
        self.item = code.let("uint", "get_local_id(0)", "item")
        teams = (tiling.down // team[0], tiling.across // team[1])
        number, *places = indexing.coordinates(self.item, (tiling.slices, *teams, *team))
        self.slice = code.let("uint", number, "slice")
        self._down, self._across = (
            code.let("uint", indexing.dot(places[axis::2], (team[axis], 1)), "yx"[axis]) for axis in range(2)
        )
        code.read(product.operands[0]).prepare(self._first_row, tiling.block_rows, tiling.group_size)
        self.sums = self._running = code.array(self.vector_type, (tiling.rows, tiling.vectors), "sums", "0")

    def row(self, i: str) -> str:
        """Where in the block the work item's row lies."""
        return f"({self._down} + {i} * {self.tiling.down})"

    def vector(self, j: str) -> str:
        return f"({self._across} + {j} * {self.tiling.across})"

    def clamped_row(self, row: str) -> str:
        """From a row of the block to one of the product. Those past the last repeat it, which saves tests."""
        return self._within(f"{self._first_row} + {row}", self.extent.rows, self.tiling.block_rows)

    def clamped_vector(self, vector: str) -> str:
        return self._within(f"{self.first_vector} + {vector}", self.extent.vectors, self.tiling.block_vectors)

    def left(self, row: str, tap: str, depth: str) -> str:
        """Four values of a row of the block, from a depth that is a multiple of four."""
        return self.product.left(self.code, self.batch, self.clamped_row(row), tap).four(self.code, depth, self._factor)

    def right(self, vector: str, tap: str, depth: str) -> str:
        """A vector of the block. `depth` may be past the last by up to three."""
        code, extent, product, vector = self.code, self.extent, self.product, self.clamped_vector(vector)
        if product.blocks:
            return f"convert_{self._factor}4({product.blocks.load(code, f'{vector} * 4', depth, 4)})"
        if product.weights:
            table = product.weights.centred(code.target, "vectors", _arrange, weights_shape(extent), self.tiling.image)
            line = f"({self.batch} * {extent.taps} + {tap}) * {4 * extent.quads_per_tap} + {depth}"
            return table.load(code, line, vector, self._factor)
        start, by_depth, by_column = product.right(self.batch, tap)
        valid = f"{depth} < {extent.depth}" if extent.depth % 4 else "1"
        across = Line(product.operands[1], f"{start} + {depth} * {by_depth}", extent.columns, by_column, valid)
        return across.four(code, f"({vector} * 4)", self._factor)

    @contextlib.contextmanager
    def stretch(self) -> Iterator[None]:
        """A stretch of the depth. In half arithmetic it has sums of its own, as long ones would lose digits."""
        if self._factor != "half":
            yield
            return
        code, tiling = self.code, self.tiling
        code.enable("cl_khr_fp16")
        self._running = code.array("half4", (tiling.rows, tiling.vectors), "running", "0")
        yield
        with code.loop("i", tiling.rows, unroll=True) as i, code.loop("j", tiling.vectors, unroll=True) as j:
            code.line(f"{self.sums}[{i}][{j}] += convert_float4({self._running}[{i}][{j}]);")

    def locate(self, quad: str) -> tuple[str, str]:
        """The tap that a quad belongs to, and the depth at which it starts."""
        tap, within = indexing.coordinates(quad, (self.extent.taps, self.extent.quads_per_tap))
        return self.code.let("uint", tap, "tap"), self.code.let("uint", f"{within} * 4", "depth")

    def accumulate(self, left: Callable[[str], str], right: Callable[[str, int], str]) -> None:
        """Add one quad of depth. `left` loads for a row of the block, and `right` for a vector and a lane."""
        code, tiling, factors = self.code, self.tiling, f"{self._factor}4"
        lefts = code.array(factors, (tiling.rows,), "left")
        with code.loop("i", tiling.rows, unroll=True) as i:
            code.line(f"{lefts}[{i}] = {left(self.row(i))};")
        for lane in range(4):
            with code.loop("j", tiling.vectors, unroll=True) as j:
                weights = code.let(factors, right(self.vector(j), lane), "right")
                with code.loop("i", tiling.rows, unroll=True) as i:
                    value = f"({factors})({lefts}[{i}].s{lane})"
                    code.line(multiply_add(self._factor, f"{self._running}[{i}][{j}]", value, weights))

    def finish(self) -> None:
        """Store the sums. Slices first add theirs up in local memory, always in the same order."""
        code, tiling = self.code, self.tiling
        if tiling.slices == 1:
            self._each_sum(self._store)
            return
        shared = code.shared_array(self.vector_type, tiling.partial_sums, "shared")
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
        column = code.let("uint", f"({self.first_vector} + {vector}) * 4", "column")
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
            act(f"{self.sums}[{i}][{j}]", self.row(i), self.vector(j))

    def _within(self, position: str, count: int, block: int) -> str:
        return self.code.let("uint", f"min({position}, {count - 1}u)" if count % block else position)


def weights_shape(extent: Extent) -> tuple[int, int]:
    """Of constant weights: a line of vectors for each depth."""
    return extent.batches * 4 * extent.quads, extent.vectors


def _arrange(weights: Array) -> Array:
    """Weights in the order `[batch, tap, depth, column]`, with the last two padded to fours."""
    ordered = weights.transpose(0, 2, 3, 1)
    return np.pad(ordered, [(0, 0), (0, 0), *((0, -size % 4) for size in ordered.shape[2:])])
