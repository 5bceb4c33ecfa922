"""Layers that only read the same bytes in another way."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.views import View


@LAYERS.register(layers.Reshape, layers.Bitcast, open_sizes=True, takes_empty=True)
def lower_view(lowering: Lowering, layer: Layer) -> None:
    (x,), (result,) = layer.inputs, layer.outputs
    if isinstance(layer.descriptor, layers.Bitcast):
        lowering.alias(result, lowering.exact_address(x))
    else:
        address, type, _ = lowering.dense(x)
        lowering.alias(result, View.dense(result, address, type))
