"""Attention on tensor cores. The scores come out of one product in the registers from which the next takes them."""

from __future__ import annotations

from armlite_cl.kernels.attention.heads import Crew, Heads, Running, greatest
from armlite_cl.kernels.code import Code, ceil_div, pack
from armlite_cl.kernels.products.lines import line_words
from armlite_cl.kernels.products.units import Operands, Unit, from_neighbour
from armlite_cl.kernels.sizes import may_exceed

KEYS = 32
"""That a team meets at a time: the depth of one multiplication, and so two vectors for each work item."""
CREWS = [
    Crew(rows, 8 * teams, 4, slices)
    for rows, teams, slices in [
        (2, 1, 4), (2, 1, 8), (2, 1, 2), (2, 2, 2), (2, 2, 4), (2, 3, 2), (2, 4, 1), (4, 1, 4), (4, 2, 2), (4, 1, 2),
        (2, 1, 1),
    ]
]  # fmt: skip


def registers(heads: Heads, crew: Crew) -> int:
    return 4 * (ceil_div(heads.size, KEYS) * (crew.rows + 4) + crew.vectors(heads) * (crew.rows + 2) + 2 * crew.rows)


def compute(code: Code, heads: Heads, crew: Crew, unit: Unit) -> None:
    running, rows = Running(code, heads, crew), crew.rows
    head, x, y, vectors = running.head, running.x, f"({running.y} % {unit.down})", running.vectors
    steps, stride = ceil_div(heads.size, unit.depth), KEYS * crew.slices
    shallow = heads.size % unit.depth != 0

    queries = code.array("uint4", (steps, rows), "queries")
    with code.loop("i", rows, unroll=True) as i, code.loop("step", steps, unroll=True) as step:
        line, at = heads.query.row(head, running.query(running.row(i))), f"({step} * {unit.depth} + {x} * {unit.chunk})"
        code.line(f"{queries}[{step}][{i}] = {pack('uint', line_words(code, line, at, 4, shallow))};")

    keys = code.array("uint4", (steps, 2, unit.columns), "keys")

    def load_keys(first: str) -> None:
        with code.loop("j", 2, unroll=True) as j, code.loop("n", unit.columns, unroll=True) as number:
            key = code.let("uint", f"min({first} + {j} * 16 + {unit.column_in_c(y, number)}, {heads.keys - 1}u)", "key")
            with code.loop("step", steps, unroll=True) as step:
                at = f"({step} * {unit.depth} + {x} * {unit.chunk})"
                words = line_words(code, heads.key.row(head, key), at, 4, shallow)
                code.line(f"{keys}[{step}][{j}][{number}] = {pack('uint', words)};")

    held = code.array("uint", (8, vectors), "held")

    def own_key(first: str, number: int) -> str:
        """One of the eight whose scores the work item gets."""
        return f"{first} + {number // 4 * 16 + number % 4} + {x} * 4"

    def load_values(first: str) -> None:
        """Of each value, the run that falls to the work item's height."""
        for number in range(8):
            line = heads.value.row(head, f"min({own_key(first, number)}, {heads.keys - 1}u)")
            words = line_words(code, line, f"({y} * {2 * vectors})", vectors, heads.value_size != 16 * vectors)
            code.line(" ".join(f"{held}[{number}][{j}] = {word};" for j, word in enumerate(words)))

    start, stop = running.key_range(stride)
    load_keys(f"{start} + {running.slice} * {KEYS}")
    load_values(f"{start} + {running.slice} * {KEYS}")
    with code.loop("turn", stop, start, stride, unroll=1) as turn:
        first = code.let("uint", f"{turn} + {running.slice} * {KEYS}", "first")
        scores = code.array("float4", (rows, 2), "scores", "0")
        with code.loop("step", steps, unroll=True) as step:
            unit.multiply(code, Operands(scores, f"{queries}[{step}]", f"{keys}[{step}]", rows, 2))
        if may_exceed(heads.keys, stride):
            load_keys(f"{first} + {stride}")
        running.mask(scores, [f"({own_key(first, number)})" for number in (0, 4)], turn, stride)
        weights = code.array("uint4", (rows,), "weights")
        with code.loop("i", rows, unroll=True) as i:
            mine = [f"{scores}[{i}][{j}]" for j in range(2)]
            peak = code.let("float", "fmax({}, {})".format(*map(greatest, mine)), "peak")
            for distance in (1, 2):
                code.line(f"{peak} = fmax({peak}, {from_neighbour(code, peak, distance)});")
            running.weigh(i, peak, mine)
            words = [f"pack_halves({vector}.{part})" for vector in mine for part in ("lo", "hi")]
            code.line(f"{weights}[{i}] = {pack('uint', words)};")
        if heads.overhang(stride):  # a weight of zero would not cancel an infinity
            with code.block(f"if ({turn} + {stride} > {running.length})"), code.loop("j", vectors, unroll=True) as j:
                for number in range(8):
                    code.line(f"if ({own_key(first, number)} >= {running.length}) {held}[{number}][{j}] = 0;")
        values = code.array("uint4", (vectors, unit.columns), "values")
        with code.loop("j", vectors, unroll=True) as j:  # a chunk runs along the keys, so the values are transposed
            for number, part in enumerate(("low", "high")):
                words = [f"{part}_halves({held}[{key}][{j}], {held}[{key + 1}][{j}])" for key in range(0, 8, 2)]
                code.line(f"{values}[{j}][{number}] = {pack('uint', words)};")
        if may_exceed(heads.keys, stride):
            load_values(f"{first} + {stride}")
        unit.multiply(code, Operands(running.sums, weights, values, rows, vectors))

    def share(i: str, j: int) -> tuple[str, str]:
        """A work item has the sums of the runs that two heights brought, lane by lane in turns."""
        places = [divmod(4 * j + lane, 2 * vectors) for lane in range(4)]
        lanes = [f"{running.sums}[{i}][{at // 2}].s{at % 2 * 2 + height}" for height, at in places]
        return pack("float", lanes), f"{x} * {vectors} + {j}"

    running.finish(share)
