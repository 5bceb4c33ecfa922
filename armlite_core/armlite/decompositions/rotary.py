"""Rotary embedding in plain layers."""

from __future__ import annotations

from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import described, reshaped
from armlite.graph import Graph, Layer
from armlite.layers import Concat, Elementwise, Rotary, Slice, Unary
from armlite.tensor import Tensor

_ALL = (None, None, 1)


@decomposes(Rotary, open_sizes=True)
def rotary_as_arithmetic(layer: Layer, graph: Graph, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (*leading, size), turned = x.info.sizes, cos.info.sizes[3]

    def cut(start: int, stop: int, step: int = 1) -> Tensor:
        return (
            x
            if stop - start == size and step == 1
            else graph.apply(Slice(slices=(*[_ALL] * 3, (start, stop, step))), x)
        )

    if described(layer, Rotary).interleaved:
        first, second = (reshaped(graph, cut(start, turned, 2), (*leading, turned // 2, 1)) for start in (0, 1))
    else:
        first, second = cut(0, turned // 2), cut(turned // 2, turned)
    partners = graph.apply(Concat(axis=-1), graph.apply(Unary(op="neg"), second), first)
    terms = (cut(0, turned), cos), (reshaped(graph, partners, (*leading, turned)), sin)
    y = graph.apply(Elementwise(op="add"), *(graph.apply(Elementwise(op="mul"), *factors) for factors in terms))
    return y if turned == size else graph.apply(Concat(axis=3), y, cut(turned, size))
