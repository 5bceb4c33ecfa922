"""Rearranging weights into the order that layers want, without copying them or hiding their quantisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.importers.onnx.builder import Builder
from armlite.tensor import Tensor


def stored_weights(b: Builder, weights: Tensor) -> Tensor | None:
    """The constant that these weights are, or are dequantised from."""
    source = b.graph.producer(weights)
    stored = source.inputs[0] if source and isinstance(source.descriptor, layers.Dequantize) else weights
    return None if stored.value is None else stored


def arranged(b: Builder, weights: Tensor, order: Sequence[int | None]) -> Tensor:
    """The axes in this order, with a new axis of size 1 for each `None`."""
    permutation = [axis for axis in order if axis is not None]
    added = [position for position, axis in enumerate(order) if axis is None]
    if (stored := stored_weights(b, weights)) is None or list(order) == list(range(weights.info.rank)):
        return b.unsqueeze(b.transpose(weights, permutation), *added)
    quantization = stored.info.quantization
    if quantization and quantization.axis is not None:
        quantization = quantization.replace(axis=order.index(quantization.axis))
    values = np.expand_dims(stored.contents.transpose(permutation), tuple(added))
    moved = b.graph.constant(values, quantization, stored.name)
    return moved if stored is weights else b.apply(layers.Dequantize(), moved)
