"""Layers on packed weights, for a backend that needs a whole number or a float for each weight."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.constants import derive
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import Floats, as_output, described, reshaped, sliced
from armlite.graph import Graph, Layer
from armlite.layers.codes import unpack_codes
from armlite.layers.packed import Packed
from armlite.tensor import Quantization, Tensor


@decomposes(layers.PackedGather, open_sizes=True)
def gather_unpacked(layer: Layer, graph: Graph, *inputs: Tensor) -> Tensor:
    return graph.apply(layers.Gather(), _floats(graph, described(layer, Packed), *inputs[:3]), inputs[3])


@decomposes(layers.PackedFullyConnected, open_sizes=True)
def multiply_unpacked(layer: Layer, graph: Graph, x: Tensor, *others: Tensor) -> Tensor:
    product, matrix, bias = described(layer, layers.PackedFullyConnected), others[:3], others[3:]
    dense = layers.FullyConnected(clamp=product.clamp)
    x = _rounded(graph, product, x) if product.dynamic else x
    return as_output(layer, graph, dense, x, _floats(graph, product, *matrix), *bias)


@decomposes(layers.PackedFullyConnected, open_sizes=True)
def multiply_bytes(layer: Layer, graph: Graph, x: Tensor, *others: Tensor) -> Tensor | None:
    """A dynamic range meets 8-bit weights with a scale for each row, where those can hold the matrix."""
    form, (codes, scales, zeros) = described(layer, layers.PackedFullyConnected), (t.value for t in others[:3])
    if codes is None or scales is None or zeros is None or form.blocks > 1 or form.dynamic in (None, "block"):
        return None
    if zeros.dtype != (np.int8 if form.signed else np.uint8) or not (np.isfinite(scales) & (scales > 0)).all():
        return None
    recipe = "codes as bytes", form.bits, form.signed
    wide = derive(recipe, [codes], lambda: unpack_codes(codes, form.bits, form.signed), interim=True)
    weights = graph.constant(wide[:, : form.depth], Quantization(scales.ravel(), zeros.ravel(), 0), others[0].name)
    return graph.apply(layers.FullyConnected(clamp=form.clamp, dynamic=form.dynamic), x, weights, *others[3:])


def _floats(graph: Graph, form: Packed, *matrix: Tensor) -> Tensor:
    weights = graph.apply(form.format_as(layers.Unpack), *matrix)
    if any(tensor.value is None for tensor in matrix):
        return weights
    layer = graph.layers[-1]
    graph.truncate(len(graph.layers) - 1)
    return graph.fold(layer)[0]


def _rounded(graph: Graph, product: layers.PackedFullyConnected, x: Tensor) -> Tensor:
    """The rows of the input, each value moved to the nearest step of its range."""
    f, depth, rows = Floats(graph), product.depth, math.prod(x.info.sizes[:-1])
    length = min(product.block, depth) if product.dynamic == "block" else depth
    x, spare = reshaped(graph, x, (rows, depth)), -depth % length
    x = graph.apply(layers.Pad(pads=((0, 0), (0, spare))), x) if spare else x
    x = reshaped(graph, x, (rows * ((depth + spare) // length), length))
    if product.dynamic == "asymmetric":
        below, above = (f.binary("maximum", f.reduce("max", side, (1,)), 0) for side in (f.unary("neg", x), x))
        scale = f.binary("div", f.binary("add", above, below), 255)
    else:
        scale = f.binary("div", f.reduce("max", f.unary("abs", x), (1,)), 127)
    divisor = graph.apply(layers.Select(), f.binary("equal", scale, 0), graph.constant(np.float32(1)), scale)
    steps = f.unary("round", f.binary("div", x, divisor))
    if product.dynamic == "asymmetric":  # both ends of the range may round outwards
        steps = f.binary("minimum", steps, f.binary("sub", 255, f.unary("round", f.binary("div", below, divisor))))
    x = reshaped(graph, f.binary("mul", steps, scale), (rows, depth + spare))
    return sliced(graph, x, 1, (0, depth, 1)) if spare else x
