"""Layers that only read the same bytes in another way."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS


@LAYERS.register(layers.Reshape, layers.Bitcast)
def lower_view(lowering: Lowering, layer: Layer) -> None:
    lowering.alias(layer.outputs[0], lowering.address(layer.inputs[0]))
