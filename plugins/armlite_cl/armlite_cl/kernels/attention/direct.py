"""Attention that loads its share of the keys straight from memory, with a work item or a few for each query.

With slices, a work group spreads one query over a long cache, which is what decoding needs.
"""

from __future__ import annotations

from armlite_cl.kernels.attention.heads import Crew, Heads, Running, greatest
from armlite_cl.kernels.code import Code, ceil_div, pack
from armlite_cl.kernels.products.units import from_neighbour
from armlite_cl.kernels.products.weighted import multiply_add

FOR_FEW_QUERIES = [Crew(1, 1, 1, slices) for slices in (64, 32, 16, 128, 8, 4, 1)]
WITH_SHUFFLES = [Crew(1, 1, 8, 32), Crew(1, 1, 4, 64), Crew(1, 1, 4, 32)]
"""Neighbours share each key, so that they load whole cache lines, and few of them in turn."""
FOR_MANY_QUERIES = [Crew(1, down, 1) for down in (32, 64, 16, 8, 1)]


def compute(code: Code, heads: Heads, crew: Crew) -> None:
    running, step = Running(code, heads, crew), 4 * crew.slices
    head, query = running.head, heads.query.row(running.head, running.query(running.row("0")))
    start, stop = running.key_range(step)

    def share(number: str, size: int) -> tuple[str, str]:
        """Where one of the work item's fours lies in a head, and the test for there being one."""
        at = code.let("uint", f"({number} * {crew.across} + {running.x}) * 4", "at")
        return at, f"{at} < {size}" if ceil_div(size, 4) % crew.across else "1"

    with code.loop("turn", stop, start, step, unroll=1) as turn:
        first = code.let("uint", f"{turn} + {running.slice} * 4", "first")
        # Every work item must come to a shuffle, even one whose keys will all be hidden.
        with code.block(f"if ({first} < {stop})" if crew.across == 1 else ""):
            keys = [code.let("uint", f"min({first} + {lane}, {running.length} - 1u)", "key") for lane in range(4)]
            products = [code.let("float4", "0", "product") for _ in keys]
            with code.loop("quad", ceil_div(heads.size, 4 * crew.across), unroll=4) as quad:
                at, exists = share(quad, heads.size)
                with code.block(f"if ({exists})"):
                    left = code.let("float4", query.four(code, at, "float"), "query")
                    for key, product in zip(keys, products):
                        right = heads.key.row(head, key).four(code, at, "float")
                        code.line(multiply_add("float", product, left, right))
            sums = [code.let("float", f"({each}.x + {each}.y) + ({each}.z + {each}.w)") for each in products]
            for level in range(crew.across.bit_length() - 1):
                sums = [code.let("float", f"{each} + {from_neighbour(code, each, 1 << level)}") for each in sums]
            scores = code.array("float4", (1, 1), "scores", pack("float", sums))
            running.mask(scores, [first], *((first, 4) if crew.across == 1 else (turn, step)))
            running.weigh("0", greatest(f"{scores}[0][0]"), [f"{scores}[0][0]"], copies=crew.across)
            with code.loop("j", running.vectors, unroll=True) as j:
                at, exists = share(j, heads.value_size)
                for lane, key in enumerate(keys):
                    value = heads.value.row(head, key, f"{first} + {lane} < {stop} && {exists}")
                    factors = f"(float4)({scores}[0][0].s{lane})", value.four(code, at, "float")
                    code.line(multiply_add("float", f"{running.sums}[0][{j}]", *factors))
    running.finish(lambda i, j: (f"{running.sums}[{i}][{j}]", f"{j * crew.across} + {running.x}"))
