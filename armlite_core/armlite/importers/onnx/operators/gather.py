"""Operators that read or write at indices."""

from __future__ import annotations

from armlite import layers
from armlite.importers.onnx.builder import Builder, integers, known
from armlite.importers.onnx.operators.shapes import entries
from armlite.importers.onnx.registry import operator
from armlite.layers.checks import axis_index
from armlite.tensor import Tensor


@operator("Gather")
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, source = axis_index(axis, x.info.rank), b.graph.producer(x)
    if source and isinstance(source.descriptor, layers.ShapeOf) and indices.value is not None and indices.info.rank < 2:
        # One size of a shape may be known though the others are not.
        sizes = entries(b.graph, x)
        picked = [sizes[axis_index(index, len(sizes))] for index in integers(indices)]
        if None not in picked:
            return b.reshape(b.constant(list(map(known, picked))), indices.shape)
    return b.gather(x, indices, axis)


@operator("GatherND")
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return b.apply(layers.GatherNd(batch_dims=batch_dims), x, indices)
