"""Activations and arithmetic, as commoner steps. A quantised activation is one table, which no steps can match."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from armlite import layers
from armlite.decompositions.search import decomposes
from armlite.decompositions.steps import Floats, as_output, clamped, described, is_wide_float
from armlite.graph import Graph, Layer
from armlite.layers import numerics
from armlite.layers.numerics import NO_CLAMP
from armlite.tensor import Tensor


def _clamp(f: Floats, x: Tensor, unary: layers.Unary) -> Tensor:
    above = x if unary.alpha == -math.inf else f.binary("maximum", x, unary.alpha)
    return above if unary.beta == math.inf else f.binary("minimum", above, unary.beta)


def _hard_sigmoid(f: Floats, x: Tensor, unary: layers.Unary) -> Tensor:
    return f.unary("clamp", f.binary("add", f.binary("mul", x, unary.alpha), unary.beta), 0, 1)


def _gelu(f: Floats, x: Tensor, _: layers.Unary) -> Tensor:
    twice_the_gate = f.binary("add", f.unary("erf", f.binary("mul", x, math.sqrt(0.5))), 1)
    return f.binary("mul", f.binary("mul", x, 0.5), twice_the_gate)


def _gelu_tanh(f: Floats, x: Tensor, _: layers.Unary) -> Tensor:
    slope = math.sqrt(2 / math.pi)
    factor = f.binary("add", f.binary("mul", f.binary("mul", x, x), 0.044715 * slope), slope)
    twice_the_gate = f.binary("add", f.unary("tanh", f.binary("mul", x, factor)), 1)
    return f.binary("mul", f.binary("mul", x, 0.5), twice_the_gate)


_STEPS: dict[str, Callable[[Floats, Tensor, layers.Unary], Tensor]] = {
    "clamp": _clamp,
    "hard_sigmoid": _hard_sigmoid,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "leaky_relu": lambda f, x, unary: f.binary("prelu", x, unary.alpha),
    "selu": lambda f, x, unary: f.binary("mul", f.unary("elu", x, unary.alpha), unary.beta),
    "logistic": lambda f, x, _: f.unary("reciprocal", f.binary("add", f.unary("exp", f.unary("neg", x)), 1)),
    "hard_swish": lambda f, x, _: f.binary("mul", x, f.unary("hard_sigmoid", x, 1 / 6, 0.5)),
    "silu": lambda f, x, _: f.binary("mul", x, f.unary("logistic", x)),
    "mish": lambda f, x, _: f.binary("mul", x, f.unary("tanh", f.unary("softplus", x))),
    "softsign": lambda f, x, _: f.binary("div", x, f.binary("add", f.unary("abs", x), 1)),
    "rsqrt": lambda f, x, _: f.unary("reciprocal", f.unary("sqrt", x)),
    "reciprocal": lambda f, x, _: f.binary("div", 1, x),
    "square": lambda f, x, _: f.binary("mul", x, x),
    "neg": lambda f, x, _: f.binary("mul", x, -1),
}


def _unary_in_steps(op: str) -> None:
    """Each is a decomposition of its own, so that its steps can be decomposed by the others."""

    @decomposes(layers.Unary, open_sizes=True)
    def unary_in_steps(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
        unary = described(layer, layers.Unary)
        return _STEPS[op](Floats(graph), x, unary) if unary.op == op and is_wide_float(x) else None


for _op in _STEPS:
    _unary_in_steps(_op)


@decomposes(layers.Elementwise, open_sizes=True)
def arithmetic_in_steps(layer: Layer, graph: Graph, a: Tensor, b: Tensor) -> Tensor | None:
    binary, f = described(layer, layers.Elementwise), Floats(graph)
    if not is_wide_float(a):
        return None
    if binary.op == "sub":
        result = f.binary("add", a, f.unary("neg", b))
    elif binary.op == "squared_difference":
        result = f.unary("square", f.binary("sub", a, b))
    elif binary.op == "prelu" and b.value is not None and np.isfinite(b.value).all():  # the slope meets zeros too
        below = f.binary("mul", f.unary("clamp", a, -math.inf, 0), b)
        result = f.binary("add", f.unary("clamp", a, 0, math.inf), below)
    else:
        return None
    return clamped(graph, result, binary.clamp)


@decomposes(layers.Dequantize, open_sizes=True)
def dequantize_in_steps(layer: Layer, graph: Graph, x: Tensor) -> Tensor | None:
    if x.dtype.itemsize > 2:
        return None  # float32 would round it before the zero point is taken off
    scale, zero_point = (graph.constant(values.astype(np.float32)) for values in numerics.parameters(x.info))
    stored, f = graph.apply(layers.Cast(dtype=np.dtype(np.float32)), x), Floats(graph)
    return f.binary("mul", f.binary("sub", stored, zero_point), scale)


@decomposes(
    layers.Conv2d,
    layers.Conv3d,
    layers.DepthwiseConv2d,
    layers.TransposeConv2d,
    layers.TransposeConv3d,
    open_sizes=True,
)
@decomposes(layers.FullyConnected, layers.Pool2d, layers.Pool3d, layers.Elementwise, open_sizes=True)
def clamp_apart(layer: Layer, graph: Graph, *inputs: Tensor) -> Tensor | None:
    """Rounding keeps the order of values, so a clamp gives the same after it as before."""
    clamp = vars(layer.descriptor)["clamp"]
    if clamp == NO_CLAMP:
        return None
    return clamped(graph, as_output(layer, graph, layer.descriptor.replace(clamp=NO_CLAMP), *inputs), clamp)
