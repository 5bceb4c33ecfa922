"""Attention in float32: a work group keeps its queries in local memory, and passes the keys and values through it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from armlite_cl.kernels import indexing
from armlite_cl.kernels.attention.heads import Crew, Heads, Running, greatest
from armlite_cl.kernels.code import Code, ceil_div
from armlite_cl.kernels.products.matmul import Matrices
from armlite_cl.kernels.products.weighted import multiply_add
from armlite_cl.kernels.sizes import may_exceed

CREWS = [
    Crew(*shape)
    for shape in [
        (2, 8, 16), (3, 8, 16), (4, 8, 16), (1, 8, 16), (1, 16, 16), (2, 16, 16), (2, 16, 8), (4, 16, 8), (3, 16, 8),
        (4, 8, 8), (2, 8, 8), (1, 16, 8), (2, 16, 4), (1, 4, 4),
    ]
]  # fmt: skip


class Stage:
    """The layout of local memory, in vectors. Rows have an odd pitch, so that neighbours meet no bank twice."""

    def __init__(self, heads: Heads, crew: Crew) -> None:
        self.count = 4 * crew.across
        """The keys of one turn."""
        self.quads, self.value_quads = ceil_div(heads.size, 4), crew.across * crew.vectors(heads)
        self.pitch, self.weight_pitch = self.quads | 1, crew.across | 1
        self.keys = self.weights = crew.queries * self.pitch  # the weights take the place of the keys that gave them
        self.values = self.keys + max(self.count * self.pitch, crew.queries * self.weight_pitch)
        self.peaks = self.values + self.count * self.value_quads
        self.size = max(self.peaks + crew.queries * crew.across // 4, crew.finishing_vectors(heads))


class _Rows:
    """Rows of a head on their way from global memory, through the work items' registers, to local memory."""

    def __init__(self, running: Running, matrices: Matrices, tokens: int | str, rows: int, quads: int) -> None:
        self._running, self._matrices, self._tokens, self._shape = running, matrices, tokens, (rows, quads)
        self._turns = ceil_div(rows * quads, running.crew.group_size)
        self._held = running.code.array("float4", (self._turns,), "held")

    def fetch(self, first: str) -> None:
        code, tokens, size = self._running.code, self._tokens, self._matrices.sizes[-1]
        with self.shares() as (held, row, quad):
            token = code.let("uint", f"{first} + {row}", "token")
            line = self._matrices.row(self._running.head, token, f"{token} < {tokens} && {quad} * 4 < {size}")
            code.line(f"{held} = {line.four(code, f'({quad} * 4)', 'float')};")

    @contextlib.contextmanager
    def shares(self) -> Iterator[tuple[str, str, str]]:
        """Each vector that falls to this work item: its register, its row and its quad."""
        code, size, count = self._running.code, self._running.crew.group_size, self._shape[0] * self._shape[1]
        with code.loop("turn", self._turns, unroll=True) as turn:
            number = code.let("uint", f"{self._running.item} + {turn} * {size}", "number")
            row, quad = indexing.coordinates(number, self._shape)
            with code.block(f"if ({number} < {count})" if count % size else ""):
                yield f"{self._held}[{turn}]", row, quad


def compute(code: Code, heads: Heads, crew: Crew) -> None:
    running, stage, rows = Running(code, heads, crew), Stage(heads, crew), crew.rows
    x, shared = running.x, code.shared_array("float4", stage.size, "shared")
    queries = _Rows(running, heads.query, heads.queries, crew.queries, stage.quads)
    keys = _Rows(running, heads.key, running.length, stage.count, stage.quads)
    values = _Rows(running, heads.value, running.length, stage.count, stage.value_quads)
    start, stop = running.key_range(stage.count)
    queries.fetch(running.first_query)
    keys.fetch(start)
    values.fetch(start)
    with queries.shares() as (held, row, quad):
        code.line(f"{shared}[{row} * {stage.pitch} + {quad}] = {held};")

    def own_rows(first: int, pitch: int, quad: str) -> str:
        found = code.array("float4", (rows,), "left")
        with code.loop("i", rows, unroll=True) as i:
            code.line(f"{found}[{i}] = {shared}[{first} + {running.row(i)} * {pitch} + {quad}];")
        return found

    with code.loop("first", stop, start, stage.count, unroll=1) as first:
        code.barrier()
        with keys.shares() as (held, row, quad):  # a work item's four keys lie apart, each beside its neighbours'
            code.line(
                f"{shared}[{stage.keys} + ({row} % 4 * {crew.across} + {row} / 4) * {stage.pitch} + {quad}] = {held};"
            )
        with values.shares() as (held, row, quad):
            code.line(f"{shared}[{stage.values} + {row} * {stage.value_quads} + {quad}] = {held};")
        code.barrier()
        if may_exceed(heads.keys, stage.count):
            keys.fetch(f"{first} + {stage.count}")
            values.fetch(f"{first} + {stage.count}")

        scores = code.array("float4", (rows, 1), "scores", "0")
        with code.loop("quad", stage.quads, unroll=min(stage.quads, 8)) as quad:
            left = own_rows(0, stage.pitch, quad)
            places = [f"{stage.keys} + ({lane * crew.across} + {x}) * {stage.pitch} + {quad}" for lane in range(4)]
            right = [code.let("float4", f"{shared}[{place}]", "key") for place in places]
            with code.loop("i", rows, unroll=True) as i:
                for lane in range(4):
                    across = f"(float4)({', '.join(f'{key}.s{lane}' for key in right)})"
                    code.line(multiply_add("float", f"{scores}[{i}][0]", f"(float4)({left}[{i}].s{lane})", across))
        running.mask(scores, [f"({first} + {x} * 4)"], first, stage.count)
        with code.loop("i", rows, unroll=True) as i:
            peak = greatest(f"{scores}[{i}][0]")
            code.line(f"((__local float*)({shared} + {stage.peaks}))[{running.row(i)} * {crew.across} + {x}] = {peak};")
        code.barrier()
        with code.loop("i", rows, unroll=True) as i:
            posted = f"{shared}[{stage.peaks} + {running.row(i)} * {crew.across // 4} + {{}}]"
            peaks = code.let("float4", posted.format(0), "peaks")
            for number in range(1, crew.across // 4):
                code.line(f"{peaks} = fmax({peaks}, {posted.format(number)});")
            running.weigh(i, greatest(peaks), [f"{scores}[{i}][0]"])
            code.line(f"{shared}[{stage.weights} + {running.row(i)} * {stage.weight_pitch} + {x}] = {scores}[{i}][0];")
        code.barrier()

        with code.loop("quad", crew.across, unroll=min(crew.across, 8)) as quad:
            left = own_rows(stage.weights, stage.weight_pitch, quad)
            for lane in range(4):
                with code.loop("j", running.vectors, unroll=True) as j:
                    place = f"{stage.values} + ({quad} * 4 + {lane}) * {stage.value_quads} + {j} * {crew.across} + {x}"
                    value = code.let("float4", f"{shared}[{place}]", "value")
                    with code.loop("i", rows, unroll=True) as i:
                        total = f"{running.sums}[{i}][{j}]"
                        code.line(multiply_add("float", total, f"(float4)({left}[{i}].s{lane})", value))

    running.finish(lambda i, j: (f"{running.sums}[{i}][{j}]", f"{j * crew.across} + {x}"))
