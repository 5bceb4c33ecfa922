"""Layers with numbers in place of their open sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from armlite.graph import Layer
from armlite.layers.control import ControlFlow
from armlite.sizes import Dim, hint, mapped
from armlite.tensor import Tensor


def with_numbers(
    layer: Layer, number: Callable[[Dim], int] = hint, copies: dict[Tensor, Tensor] | None = None
) -> Layer:
    """By default for the sizes at hand. `copies` keeps the new tensors, so that several layers can share them."""
    copies = {} if copies is None else copies
    for tensor in layer.inputs + layer.outputs:
        if tensor.value is None and tensor not in copies:
            copies[tensor] = replace(
                tensor, info=mapped(tensor.info, number), entries=None, finds=(), is_prefilled=False
            )
    inputs, outputs = (tuple(copies.get(t, t) for t in tensors) for tensors in (layer.inputs, layer.outputs))
    return Layer(layer.name, mapped(layer.descriptor, number), inputs, outputs, layer.origins)


def follows_from_shapes(layer: Layer) -> bool:
    """Whether it has open sizes, and the shapes of the model's inputs settle them all."""
    if not layer.is_open or layer.finds or isinstance(layer.descriptor, ControlFlow):
        return False
    return not any(symbol.from_data for symbol in layer.symbols)
