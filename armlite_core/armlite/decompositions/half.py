"""float16 is computed in float32 and rounded once, as the reference does."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.graph import Graph, Layer
from armlite.tensor import Tensor


def in_single_precision(layer: Layer, graph: Graph, *inputs: Tensor) -> list[Tensor] | None:
    descriptor = layer.descriptor
    # Only a plugin knows what its own layer type means by float16.
    is_built_in = type(descriptor) is layers.TYPES.get(layer.type)
    if not is_built_in or isinstance(descriptor, layers.Cast | layers.Bitcast | layers.If | layers.While):
        return None
    if all(tensor.dtype != np.float16 for tensor in inputs):
        return None
    widen = layers.Cast(dtype=np.dtype(np.float32))
    wide = {tensor: graph.apply(widen, tensor) for tensor in dict.fromkeys(inputs) if tensor.dtype == np.float16}
    results = graph.apply_all(descriptor, *(wide.get(tensor, tensor) for tensor in inputs))
    return [
        result if result.dtype == output.dtype else graph.apply(layers.Cast(dtype=output.dtype), result)
        for result, output in zip(results, layer.outputs)
    ]
