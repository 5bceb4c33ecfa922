"""What a target with half-precision arithmetic computes and keeps in it, decided by the kinds of layers.

Products multiply in half. Their results stay in half on the way to later products, through layers that neither sum nor
stretch the range. What goes anywhere else is float32 from its last product on: so are sums, norms, softmax, a
transformer's residual stream and the arithmetic on a detector's coordinates.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Layer, release

_LARGEST = 65504.0
_LEAST_WEIGHT = 2.0**-10
"""If the largest is less, the smaller weights lose their digits to underflow."""
_LEAST_NORMAL = 2.0**-14
_FEW_COLUMNS = 4

_PRODUCTS = (
    *(layers.Conv2d, layers.Conv3d, layers.DepthwiseConv2d, layers.TransposeConv2d, layers.TransposeConv3d),
    *(layers.FullyConnected, layers.MatMul),
)
_MOVES = (
    *(layers.Concat, layers.Slice, layers.Split, layers.Transpose, layers.Reshape, layers.Broadcast, layers.Tile),
    *(layers.Pad, layers.Resize, layers.Pool2d),
)
_IN_HALF = (
    *("add", "sub", "mul", "div", "maximum", "minimum", "prelu"),
    *("clamp", "leaky_relu", "hard_sigmoid", "hard_swish", "abs", "neg", "silu", "logistic"),
)
_IN_REGISTERS = ("tanh", "gelu", "gelu_tanh", "erf", "mish", "elu", "selu", "softplus", "softsign")
"""These are widened as they are loaded, and narrowed as they are stored."""


class Precision:
    """With no layers, everything is float32."""

    def __init__(
        self,
        order: Sequence[Layer],
        readers: Mapping[Tensor, Sequence[Layer]],
        results: Set[Tensor],
        half_sources: Iterable[Tensor] = (),
    ) -> None:
        """`results` must be float32."""
        self.layers = {layer for layer in order if _multiplies_in_half(layer)}
        """Those that compute in half."""
        self.tensors: set[Tensor] = set()
        """Those that are best kept in half."""
        carriers = {layer for layer in order if _carries_half(layer)}
        rounded = set(half_sources)
        for layer in order:
            if _attends_in_half(layer, rounded):
                self.layers.add(layer)
            follows = layer in carriers and rounded.issuperset(t for t in layer.inputs if t.value is None)
            if layer in self.layers or follows or _casts(layer, np.float16, np.float32):
                rounded.update(layer.outputs)

        def takes_half(reader: Layer) -> bool:
            passes_it_on = reader in carriers and self.tensors.issuperset(reader.outputs)
            return passes_it_on or reader in self.layers or _casts(reader, np.float32, np.float16)

        for layer in reversed(order):
            for tensor in layer.outputs:
                if tensor in rounded and tensor not in results and all(map(takes_half, readers.get(tensor, ()))):
                    self.tensors.add(tensor)
            if layer in carriers and _op(layer) in _IN_HALF and layer.outputs[0] in self.tensors:
                self.layers.add(layer)
        self.layers -= {layer for layer in order if layer in self.layers and self._gains_nothing(layer)}

    def _gains_nothing(self, layer: Layer) -> bool:
        """A few weighted sums between float32 tensors, such as a detector takes its distances from."""
        if not isinstance(layer.descriptor, layers.Conv2d | layers.FullyConnected):
            return False
        is_wide = self.tensors.isdisjoint((layer.inputs[0], *layer.outputs))
        return is_wide and layer.inputs[1].info.sizes[0] <= _FEW_COLUMNS


def _op(layer: Layer) -> str | None:
    return layer.descriptor.op if isinstance(layer.descriptor, layers.Elementwise | layers.Unary) else None


def _casts(layer: Layer, source: type, result: type) -> bool:
    is_cast = isinstance(layer.descriptor, layers.Cast)
    return is_cast and layer.inputs[0].dtype == source and layer.outputs[0].dtype == result


def _is_float32(layer: Layer) -> bool:
    return all(tensor.dtype == np.float32 for tensor in layer.inputs + layer.outputs)


def _multiplies_in_half(layer: Layer) -> bool:
    if not isinstance(layer.descriptor, _PRODUCTS) or not _is_float32(layer):
        return False
    factors, bias = layer.inputs[:2], layer.inputs[2:]
    if not isinstance(layer.descriptor, layers.MatMul) and any(tensor.value is None for tensor in layer.inputs[1:]):
        return False
    return all(_fits(tensor, _LEAST_WEIGHT) for tensor in factors) and all(_fits(tensor, 0) for tensor in bias)


def _attends_in_half(layer: Layer, rounded: Set[Tensor]) -> bool:
    """Only to what products have just given. A cache would have to be converted anew for every token."""
    return isinstance(layer.descriptor, layers.Attention) and all(tensor in rounded for tensor in layer.inputs[:3])


def _carries_half(layer: Layer) -> bool:
    descriptor, op = layer.descriptor, _op(layer)
    if not (isinstance(descriptor, _MOVES) or op in (*_IN_HALF, *_IN_REGISTERS)) or not _is_float32(layer):
        return False
    if op == "div" and layer.inputs[1].value is None:
        return False
    if isinstance(descriptor, layers.Pad) and abs(descriptor.fill(layer.inputs[0].info)) > _LARGEST:
        return False
    return all(_fits(tensor, _LEAST_NORMAL) for tensor in layer.inputs)


def _fits(tensor: Tensor, least: float) -> bool:
    """Whether a constant's largest magnitude is within half's range, and is 0 or at least `least`."""
    if (values := tensor.value) is None:
        return True
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    release(values)
    return largest == 0 or least <= largest <= _LARGEST
