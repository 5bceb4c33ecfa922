"""Attention as a batch of heads, and the softmax that runs along with the keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from armlite import Tensor, layers
from armlite.sizes import hint
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, ceil_div, pack, real
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.products.matmul import Matrices
from armlite_cl.kernels.sizes import usual

HIDDEN = real(-math.inf)
LEAST = real(np.finfo(np.float32).min)
"""Where the search for the greatest score starts. From minus infinity, a hidden key would give NaN."""


class Heads:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.layer.descriptor, layers.Attention)
        self.job, self.op = job, job.layer.descriptor
        query, key, value = job.layer.inputs[:3]
        self.query, self.result = self.by_head(query), self.by_head(job.layer.outputs[0])
        self.key, self.value = (
            self.by_head(tensor, self.op.heads // self.op.group, self.op.keys) for tensor in (key, value)
        )
        self.count = math.prod(self.query.sizes[:-2])
        self.queries, self.size = self.query.sizes[-2:]
        self.keys, self.value_size = self.value.sizes[-2:]
        self.lengths = self.op.lengths(job.layer.inputs)
        self.scores = (self.count // self.op.heads, self.op.heads, self.queries, self.keys)
        self._has_reach = "reach" in self.op.features(job.layer.input_infos)

    def by_head(self, tensor: Tensor, heads: int | None = None, used: int | None = None) -> Matrices:
        """A matrix for each query head, by batch, key head and place in the group.

        The tensor has `heads` heads. Only `used` of its tokens count, where the rest is room to grow.
        """
        op, heads = self.op, heads or self.op.heads
        batch, *_, tokens, width = tensor.info.sizes
        size = width if tensor.info.rank == 4 else width // heads
        head, token = (tokens * size, size) if tensor.info.rank == 4 else (size, width)
        by_group = (head * op.group, head) if heads == op.heads else (head, 0)
        sizes = (batch, op.heads // op.group, op.group, tokens if used is None else used, size)
        return Matrices(tensor, sizes, (heads * tokens * size, *by_group, token, 1))

    def length(self, code: Code, head: str) -> str:
        """How many of the keys a head reads, as an int."""
        if self.lengths is None:
            return str(self.keys)
        return code.let("int", f"clamp({code.read(self.lengths).load(f'{head} / {self.op.heads}')}, 0, {self.keys})")

    def overhang(self, step: int) -> bool:
        """Whether the last of the turns of so many keys may reach past the length."""
        return self.lengths is not None or self.keys % step != 0

    def masked(self, code: Code, head: str, query: str, key: str, sums: Sequence[str], overhangs: bool) -> list[str]:
        """The scores of neighbouring keys, from their products. `overhangs` says that they may be past the last."""
        op, width = self.op, len(sums)
        scores = [f"({total} * {real(op.scale / (op.soft_cap or 1))})" for total in sums]
        if op.soft_cap:
            scores = [f"(tanh{score} * {real(op.soft_cap)})" for score in scores]
        for mask in op.masks(self.job.layer.inputs):
            *strides, by_key = indexing.broadcast_strides(mask.info.sizes, self.scores)
            start = indexing.dot([*indexing.coordinates(head, self.scores[:2]), query], strides)
            reader, run = code.read(mask), width if by_key and self.keys % width == 0 else 1
            values = []
            for lane in range(0, width, run):
                at = f"min({key} + {lane}, {self.keys - run}u)" if overhangs else f"({key} + {lane})"
                values += code.lanes(reader.ctype, reader.load(f"{start} + {at} * {by_key}", run), run)
            form = f"({{1}} ? {{0}} : {real(op.fill)})" if mask.dtype == bool else "({0} + {1})"
            scores = [form.format(*pair) for pair in zip(scores, values)]
        if not self._has_reach:
            return scores
        before, after = op.reach
        into_reach = code.let("uint", f"{key} - {query} + {before} - {self._shift(code, head)}")
        return [
            f"({into_reach} + {lane} <= {before + after} ? {score} : {HIDDEN})" for lane, score in enumerate(scores)
        ]

    def key_range(self, code: Code, head: str, first_query: str, queries: int, step: int) -> tuple[str, str]:
        """The keys that a run of queries can reach, from a multiple of the step."""
        length = self.length(code, head)
        if not self._has_reach:
            return "0", length
        (before, after), position = self.op.reach, f"(int){first_query} + {self._shift(code, head)}"
        start = code.let("uint", f"max({position} - {before}, 0) / {step} * {step}", "start")
        return start, code.let("uint", f"clamp({position} + {queries + after}, 0, {length})", "stop")

    def _shift(self, code: Code, head: str) -> str:
        """The position of the first query."""
        return f"({self.length(code, head)} - {self.queries})" if self.op.align == "end" else "0"


class Crew(NamedTuple):
    """Who computes what. A work group takes `rows * down` queries of one head."""

    rows: int
    """The queries of one work item."""
    down: int
    across: int
    """The work items that share each query."""
    slices: int = 1
    """Each takes a share of the keys."""

    @property
    def group_size(self) -> int:
        return self.down * self.across * self.slices

    @property
    def queries(self) -> int:
        return self.rows * self.down

    def groups(self, heads: Heads) -> int:
        return heads.count * ceil_div(heads.queries, self.queries)

    def usual_groups(self, heads: Heads) -> int:
        return max(hint(heads.count), 1) * ceil_div(usual(heads.queries), self.queries)

    def vectors(self, heads: Heads) -> int:
        """A work item's share of each query's result, in fours."""
        return ceil_div(heads.value_size, 4 * self.across)

    def finishing_vectors(self, heads: Heads) -> int:
        """The local memory in which the work items' shares meet."""
        return self.slices * self.queries * (self.across * self.vectors(heads) + ceil_div(self.across + 1, 4))

    def __str__(self) -> str:
        sliced = f" in {self.slices} slices" if self.slices > 1 else ""
        return f"{self.rows} of {self.queries} queries by {self.across}{sliced}"


class Running:
    """A work item's share of a softmax that meets the keys a few at a time.

    Weights are relative to the greatest score so far. When that grows, all that was added up shrinks to match.
    """

    def __init__(self, code: Code, heads: Heads, crew: Crew) -> None:
        self.code, self.heads, self.crew, self.vectors = code, heads, crew, crew.vectors(heads)
        head, block = indexing.coordinates(
            "(uint)get_group_id(0)", (heads.count, ceil_div(heads.queries, crew.queries))
        )
        self.head = code.let("uint", head, "head")
        self.length = heads.length(code, self.head)
        self.first_query = code.let("uint", f"{block} * {crew.queries}", "first_query")
        self.item = code.let("uint", "get_local_id(0)", "item")
        places = indexing.coordinates(self.item, (crew.slices, crew.down, crew.across))
        self.slice, self.y, self.x = (code.let("uint", *pair) for pair in zip(places, ("slice", "y", "x")))
        self.sums = code.array("float4", (crew.rows, self.vectors), "sums", "0")
        self._peaks = code.array("float", (crew.rows,), "peaks", LEAST)
        self._totals = code.array("float", (crew.rows,), "totals", "0")
        self._exp = "rough_exp" if code.target.half_storage else "exp"

    def key_range(self, step: int) -> tuple[str, str]:
        return self.heads.key_range(self.code, self.head, self.first_query, self.crew.queries, step)

    def row(self, i: str) -> str:
        """Where among the group's queries the work item's own lies."""
        return f"({self.y} + {i} * {self.crew.down})"

    def query(self, row: str) -> str:
        """Rows past the last query repeat it."""
        return self.code.let("uint", f"min({self.first_query} + {row}, {self.heads.queries - 1}u)", "query")

    def mask(self, scores: str, keys: Sequence[str], first: str, step: int) -> None:
        """Turn `scores[row][vector]` from products into scores. Each vector has four keys, from one of `keys` on.

        The group is at the `step` keys from `first` on, and only its last turn can overhang.
        """
        code, heads, overhangs = self.code, self.heads, self.heads.overhang(step)
        with code.loop("i", self.crew.rows, unroll=True) as i:
            for j, key in enumerate(keys):
                sums = code.lanes("float", f"{scores}[{i}][{j}]", 4)
                found = heads.masked(code, self.head, self.query(self.row(i)), key, sums, overhangs)
                code.line(f"{scores}[{i}][{j}] = {pack('float', found)};")
        if overhangs:
            with code.block(f"if ({first} + {step} > {self.length})"), code.loop("i", self.crew.rows, unroll=True) as i:
                for j, lane in np.ndindex(len(keys), 4):
                    score = f"{scores}[{i}][{j}].s{lane}"
                    code.line(f"{score} = {keys[j]} + {lane} < {self.length} ? {score} : {HIDDEN};")

    def weigh(self, i: str, peak: str, vectors: Sequence[str], copies: int = 1) -> None:
        """Turn vectors of scores into weights. `peak` is the greatest new score of all who share the query.

        `copies` is how many of them hold these very scores. Only the first then counts them.
        """
        code, old, total = self.code, f"{self._peaks}[{i}]", f"{self._totals}[{i}]"
        peak = code.let("float", f"fmax({old}, {peak})", "peak")
        shrink = self._factor(old, peak)
        code.line(f"{old} = {peak}; {total} *= {shrink};")
        with code.loop("j", self.vectors, unroll=True) as j:
            code.line(f"{self.sums}[{i}][{j}] *= {shrink};")
        for vector in vectors:
            weights = [f"{self._exp}({vector}.s{lane} - {peak})" for lane in range(4)]
            code.line(f"{vector} = {pack('float', weights)};")
            counts = f"if ({self.x} == 0) " if copies > 1 else ""
            code.line(f"{counts}{total} += ({vector}.x + {vector}.y) + ({vector}.z + {vector}.w);")
            if self.heads.op.guard == "nan":  # only the total need remember it
                code.line(f"{vector} = fmax({vector}, 0.0f);")

    def finish(self, share: Callable[[str, int], tuple[str, str]]) -> None:
        """Add up the shares, and store them. `share` gives a vector of the sums of a row, and its place in a result."""
        code, heads, crew = self.code, self.heads, self.crew
        shared = code.shared_array("float4", crew.finishing_vectors(heads), "shared")
        pitch, width = crew.finishing_vectors(heads) // (crew.slices * crew.queries), crew.across * self.vectors

        def record(number: str, row: str) -> tuple[str, str]:
            """A row's vectors, and its floats: the peak, then each work item's total."""
            vectors = code.let("__local float4*", f"{shared} + ({number} * {crew.queries} + {row}) * {pitch}")
            return vectors, code.let("__local float*", f"(__local float*)({vectors} + {width})")

        code.barrier()
        with code.loop("i", crew.rows, unroll=True) as i:
            vectors, floats = record(self.slice, self.row(i))
            for j in range(self.vectors):
                value, place = share(i, j)
                code.line(f"{vectors}[{place}] = {value};")
            code.line(f"if ({self.x} == 0) {floats}[0] = {self._peaks}[{i}];")
            code.line(f"{floats}[1 + {self.x}] = {self._totals}[{i}];")
        code.barrier()
        sizes = (crew.queries, ceil_div(heads.value_size, 4))
        with code.loop("place", math.prod(sizes), self.item, crew.group_size) as place:
            row, vector = indexing.coordinates(place, sizes)
            peak, total, value = code.let("float", LEAST), code.let("float", "0"), code.let("float4", "0")
            with code.loop("s", crew.slices, unroll=True) as number:
                code.line(f"{peak} = fmax({peak}, {record(number, row)[1]}[0]);")
            with code.loop("s", crew.slices, unroll=True) as number:
                vectors, floats = record(number, row)
                shrink = self._factor(f"{floats}[0]", peak)
                code.line(f"{value} += {vectors}[{vector}] * {shrink};")
                code.line(f"{total} += ({' + '.join(f'{floats}[{1 + x}]' for x in range(crew.across))}) * {shrink};")
            code.line(f"{value} *= {kept(heads.op, total)} ? 1.0f / {total} : 0.0f;")
            with code.block(f"if ({self.first_query} + {row} < {heads.queries})"):
                self._store(f"({self.first_query} + {row})", f"({vector} * 4)", code.lanes("float", value, 4))

    def _factor(self, old: str, new: str) -> str:
        return self.code.let("float", f"{old} == {new} ? 1.0f : {self._exp}({old} - {new})", "shrink")

    def _store(self, query: str, column: str, lanes: Sequence[str]) -> None:
        code, heads = self.code, self.heads
        start = f"{heads.result.row_start(self.head, query)} + {column}"
        if heads.value_size % 4 == 0:
            heads.job.store(code, start, lanes)
            return
        for number, lane in enumerate(lanes):
            with code.block(f"if ({column} + {number} < {heads.value_size})"):
                heads.job.store(code, f"{start} + {number}", [lane])


def greatest(vector: str) -> str:
    return f"fmax(fmax({vector}.x, {vector}.y), fmax({vector}.z, {vector}.w))"


def kept(op: layers.Attention, total: str) -> str:
    """The test for a query's weights being what the softmax says, rather than the zeros of a guard."""
    return {None: "1", "hidden": f"{total} != 0", "nan": f"{total} > 0"}[op.guard]
