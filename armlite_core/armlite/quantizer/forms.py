"""The forms that a layer's weights can take, and which layers can take which."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping

import numpy as np

from armlite import layers
from armlite.graph import Graph, Layer
from armlite.layers.checks import axis_index
from armlite.layers.control import ControlFlow, inner_graphs
from armlite.storage import release
from armlite.tensor import Tensor

_SMALLEST_TABLE = 1 << 14
_SMALLEST_ROW = 32


class Form(enum.Enum):
    WEIGHTS_4 = "4-bit weights"
    INT8 = "int8"
    WEIGHTS_8 = "8-bit weights"
    FLOAT = "float"


Recipe = Mapping[Layer, Form]
"""A form for each layer that has weights."""


def weights_of(layer: Layer) -> list[Tensor]:
    """The float weights that it has, or that its bodies have, if they can be quantised."""
    match op := layer.descriptor:
        case ControlFlow():
            return [tensor for body in op.bodies for inner in body.layers for tensor in weights_of(inner)]
        case layers.Weighted() if _is_plain(weights := layer.inputs[1]):
            # Weights that count or take differences are not trained to bear noise.
            return [] if op.can_be_exact(weights.contents) else [weights]
        case layers.Recurrent():
            return [tensor for tensor in layer.inputs[1:3] if _is_plain(tensor)]
        case layers.Gather(batch_dims=0) if _is_table(table := layer.inputs[0]):
            return [table] if axis_index(op.axis, 2) == 0 and _is_plain(table) else []
    return []


def can_be_integer(layer: Layer) -> bool:
    """Whether a layer with weights has an integer form: one that takes bytes and gives bytes."""
    is_biased_by_constant = all(_is_plain(bias) for bias in layer.inputs[2:])
    return isinstance(layer.descriptor, layers.Weighted) and layer.inputs[0].value is None and is_biased_by_constant


def can_be_packed(layer: Layer) -> bool:
    """Whether its weights are a matrix that a kernel can read in blocks."""
    if isinstance(layer.descriptor, ControlFlow):
        return any(can_be_packed(inner) for body in layer.descriptor.bodies for inner in body.layers)
    is_matrix = isinstance(layer.descriptor, layers.FullyConnected | layers.Gather)
    return is_matrix and any(tensor.info.sizes[1] >= _SMALLEST_ROW for tensor in weights_of(layer))


def is_quantised(graph: Graph) -> bool:
    """Whether it has weights that are integers already."""
    return any(
        isinstance(layer.descriptor, layers.Packed | layers.DynamicQuantize)
        or any(_is_quantised_matrix(tensor, layer) for tensor in layer.inputs)
        for layer in all_layers(graph)
    )


def all_layers(graph: Graph) -> Iterator[Layer]:
    return (layer for each in (graph, *inner_graphs(graph)) for layer in each.layers)


def _is_quantised_matrix(tensor: Tensor, reader: Layer) -> bool:
    if tensor.value is None or tensor.value.ndim < 2 or tensor.dtype.kind not in "iu":
        return False
    return bool(tensor.info.quantization) or isinstance(reader.descriptor, layers.Weighted)


def _is_table(tensor: Tensor) -> bool:
    """A table of embeddings, rather than one of sizes or coordinates."""
    value = tensor.value
    return value is not None and value.ndim == 2 and value.size >= _SMALLEST_TABLE and value.shape[1] >= _SMALLEST_ROW


def _is_plain(tensor: Tensor) -> bool:
    if tensor.value is None or tensor.dtype != np.float32 or not tensor.value.size:
        return False
    is_finite = np.isfinite([tensor.value.min(), tensor.value.max()]).all()
    release(tensor.value)
    return bool(is_finite)
