"""Layers that move values, as others that do."""

from __future__ import annotations

import itertools

import numpy as np

from armlite import layers
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import described, reshaped, sliced
from armlite.graph import Graph, Layer
from armlite.layers.checks import axis_index
from armlite.layers.shapes import indices_below
from armlite.tensor import Tensor

_MOST_JOINED = 64


@decomposes(layers.OneHot, open_sizes=True)
def one_hot_as_comparison(layer: Layer, graph: Graph, indices: Tensor, on: Tensor, off: Tensor) -> Tensor:
    one_hot, sizes = described(layer, layers.OneHot), indices.info.sizes
    axis = one_hot.axis % (len(sizes) + 1)
    wide = graph.apply(layers.Cast(dtype=np.dtype(np.int64)), indices)
    spread = reshaped(graph, wide, (*sizes[:axis], 1, *sizes[axis:]))
    classes = reshaped(graph, indices_below(graph, one_hot.depth), (one_hot.depth, *[1] * (len(sizes) - axis)))
    return graph.apply(layers.Select(), graph.apply(layers.Elementwise(op="equal"), spread, classes), on, off)


@decomposes(layers.Split, open_sizes=True)
def split_as_slices(layer: Layer, graph: Graph, x: Tensor) -> list[Tensor]:
    split = described(layer, layers.Split)
    axis = axis_index(split.axis, x.info.rank)
    edges = itertools.accumulate(split.sizes(x.info.sizes[axis]), initial=0)
    return [sliced(graph, x, axis, (start, stop, 1)) for start, stop in itertools.pairwise(edges)]


@decomposes(layers.Tile, open_sizes=True)
def tile_as_concat(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    repeats = described(layer, layers.Tile).repeats
    if any(count > _MOST_JOINED for count in repeats):
        return None
    for axis, count in enumerate(repeats):
        x = graph.apply(layers.Concat(axis=axis), *[x] * count) if count > 1 else x
    return x
