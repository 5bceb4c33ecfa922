"""Attention in which a work item has a whole query, and loads its share of the keys straight from memory.

With slices, a work group spreads one query over a long cache, which is what decoding needs.
"""

from __future__ import annotations

from armlite_cl.kernels.attention.heads import Crew, Heads, Running, greatest
from armlite_cl.kernels.code import Code, ceil_div, pack
from armlite_cl.kernels.products.weighted import multiply_add

FOR_FEW_QUERIES = [Crew(1, 1, 1, slices) for slices in (64, 32, 16, 128, 8, 4, 1)]
FOR_MANY_QUERIES = [Crew(1, down, 1) for down in (32, 64, 16, 8, 1)]


def compute(code: Code, heads: Heads, crew: Crew) -> None:
    running, step = Running(code, heads, crew), 4 * crew.slices
    head, query = running.head, heads.query.row(running.head, running.query(running.row("0")))
    start, stop = running.key_range(step)
    with code.loop("turn", stop, start, step, unroll=1) as turn:
        first = code.let("uint", f"{turn} + {running.slice} * 4", "first")
        with code.block(f"if ({first} < {stop})"):
            keys = [code.let("uint", f"min({first} + {lane}, {running.length} - 1u)", "key") for lane in range(4)]
            products = [code.let("float4", "0", "product") for _ in keys]
            with code.loop("at", 4 * ceil_div(heads.size, 4), step=4, unroll=4) as at:
                left = code.let("float4", query.four(code, at, "float"), "query")
                for key, product in zip(keys, products):
                    code.line(multiply_add("float", product, left, heads.key.row(head, key).four(code, at, "float")))
            sums = pack("float", [f"({each}.x + {each}.y) + ({each}.z + {each}.w)" for each in products])
            scores = code.array("float4", (1, 1), "scores", sums)
            running.mask(scores, [first], first, 4)
            running.weigh("0", greatest(f"{scores}[0][0]"), [f"{scores}[0][0]"])
            with code.loop("j", running.vectors, unroll=True) as j:
                for lane, key in enumerate(keys):
                    value = heads.value.row(head, key, f"{first} + {lane} < {running.length}")
                    factors = f"(float4)({scores}[0][0].s{lane})", value.four(code, f"({j} * 4)", "float")
                    code.line(multiply_add("float", f"{running.sums}[0][{j}]", *factors))
    running.finish(lambda i, j: (f"{running.sums}[{i}][{j}]", str(j)))
