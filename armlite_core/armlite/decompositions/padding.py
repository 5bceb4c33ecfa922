"""Pad, as the padding of a window or as a concatenation.

Every window here is one pixel of one channel. A weight of zero would turn a neighbour's infinity into NaN.
"""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import as_output, as_picture, as_weights, described, reshaped, sliced
from armlite.graph import Graph, Layer
from armlite.tensor import Tensor

Pads = tuple[tuple[int, int], ...]

_MOST_WEIGHTS = 1 << 22


def _zeros_added(layer: Layer) -> Pads | None:
    """The pads, if they are filled with real zeros."""
    pad, source = described(layer, layers.Pad), layer.inputs[0].info
    is_real = source.dtype.kind == "f" or source.quantization
    is_exact = source.dtype.kind == "f" or source.dtype.itemsize == 1  # wider integers may be requantised a step off
    return (
        pad.pads if pad.mode == "constant" and is_real and is_exact and pad.fill(source) == source.zero_point else None
    )


def _around_picture(pads: Pads | None) -> Pads | None:
    return pads[1:3] if pads and len(pads) == 4 and pads[0] == pads[3] == (0, 0) else None


@decomposes(layers.Pad, open_sizes=True)
def pad_as_depthwise(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    if not (padding := _around_picture(_zeros_added(layer))):
        return None
    ones = as_weights(graph, np.ones((1, 1, 1, x.info.sizes[3])), x.info)
    return as_output(layer, graph, layers.DepthwiseConv2d(padding=padding), x, ones)


@decomposes(layers.Pad, open_sizes=True)
def pad_as_pool(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    if not (padding := _around_picture(_zeros_added(layer))):
        return None
    return graph.apply(layers.Pool2d(op="average", kernel=(1, 1), padding=padding, count_padding=True), x)


@decomposes(layers.Pad, open_sizes=True)
def pad_as_concat(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    pad = described(layer, layers.Pad)
    for axis, (before, after) in enumerate(pad.pads):
        if before or after:
            size = x.info.sizes[axis]
            if pad.mode in ("reflect", "symmetric", "wrap") and max(before, after) > size - (pad.mode == "reflect"):
                return None  # the border would go round more than once
            first = [_border(graph, pad, x, axis, before, at_end=False)] if before else []
            last = [_border(graph, pad, x, axis, after, at_end=True)] if after else []
            x = graph.apply(layers.Concat(axis=axis), *first, x, *last)
    return x


def _border(graph: Graph, pad: layers.Pad, x: Tensor, axis: int, width: int, at_end: bool) -> Tensor:
    sizes, size = x.info.sizes, x.info.sizes[axis]
    spread = layers.Broadcast(shape=(*sizes[:axis], width, *sizes[axis + 1 :]))
    if pad.mode == "constant":
        return graph.apply(spread, graph.constant(pad.fill(x.info), x.info.quantization))
    if pad.mode == "edge":
        edge = sliced(graph, x, axis, (-1, None, 1) if at_end else (0, 1, 1))
        return edge if width == 1 else graph.apply(spread, edge)
    if pad.mode == "wrap":
        return sliced(graph, x, axis, (0, width, 1) if at_end else (size - width, None, 1))
    skip = int(pad.mode == "reflect")
    low = size - skip - width if at_end else skip
    return sliced(graph, x, axis, (low + width - 1, low - 1 if low else None, -1))


@decomposes(layers.Pad, open_sizes=True)
def pad_channels_as_convolution(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    """Integers have no infinity, so for them weights of zero are safe."""
    pads = _zeros_added(layer)
    if not pads or len(pads) != 4 or pads[0] != (0, 0) or not x.info.quantization:
        return None
    made, given = layer.outputs[0].info.sizes[3], x.info.sizes[3]
    if made * given > _MOST_WEIGHTS:
        return None
    weights = as_weights(graph, np.eye(made, given, -pads[3][0], np.int8)[:, None, None], x.info)
    return as_output(layer, graph, layers.Conv2d(padding=pads[1:3]), x, weights)


@decomposes(layers.Pad, open_sizes=True)
def pad_as_pictures(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    """Any axis, with those after it, is the width of a picture of one channel."""
    if not (pads := _zeros_added(layer)):
        return None
    sizes = list(x.info.sizes)
    for axis, (before, after) in enumerate(pads):
        if before or after:
            inner = math.prod(sizes[axis + 1 :])
            picture = as_picture(graph, x, math.prod(sizes[:axis]), sizes[axis] * inner, 1)
            x = graph.apply(layers.Pad(pads=((0, 0), (0, 0), (before * inner, after * inner), (0, 0))), picture)
            sizes[axis] += before + after
    return reshaped(graph, x, sizes)
