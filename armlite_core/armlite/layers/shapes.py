"""Layers that turn sizes into values, and values into sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import DType, Position, Size
from armlite.graph import Graph, Provisional
from armlite.layers.checks import require_indices
from armlite.layers.indexing import Range
from armlite.sizes import Dim, Symbol
from armlite.tensor import Tensor, TensorInfo


class ShapeOf(Provisional):
    """The input's shape, as int64."""

    def infer(self, inputs: Infos) -> Infos:
        return [TensorInfo((inputs[0].rank,), np.int64)]

    def simplify(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor] | Descriptor:
        if len(inputs) == 1 and inputs[0].info.is_static:
            return [size_tensor(graph, inputs[0].info.sizes)]
        return self

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.array(arrays[0].shape, np.int64)]


class SizeList(Descriptor):
    """A small tensor of whole numbers, some of them open sizes. It takes no input."""

    arity = (0, 0)

    values: tuple[Position, ...]
    shape: tuple[Size, ...]
    dtype: DType = np.dtype(np.int64)

    def infer(self, inputs: Infos) -> Infos:
        require(len(self.values) == math.prod(self.shape), f"{len(self.values)} values do not fill {self.shape}")
        require(self.dtype.kind in "iuf", f"gives numbers, not {self.dtype}")
        return [TensorInfo(self.shape, self.dtype)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.array(self.values, np.int64).astype(self.dtype).reshape(self.shape)]


class ReadSizes(Descriptor):
    """Gives its integer input as it is, and makes each of the values a symbol that later layers use as a size."""

    gives_views = True

    def infer(self, inputs: Infos) -> Infos:
        require_indices(inputs[0], "sizes")
        return inputs

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return arrays

    def found(self, outputs: Sequence[Tensor], results: Arrays) -> list[tuple[Symbol, int]]:
        return [(symbol, int(results[0].flat[index])) for index, symbol in outputs[0].finds]


def size_tensor(
    graph: Graph, values: Sequence[int], shape: Sequence[int] | None = None, dtype: np.typing.DTypeLike = np.int64
) -> Tensor:
    """A constant, or a `SizeList` if any of the values is open."""
    shape = (len(values),) if shape is None else tuple(shape)
    if not any(isinstance(value, Dim) for value in values):
        return graph.constant(np.array(values, dtype).reshape(shape))
    tensor = graph.apply(SizeList(values=tuple(values), shape=shape, dtype=np.dtype(dtype)))
    tensor.entries = np.array(values, object).reshape(shape)
    return tensor


def indices_below(graph: Graph, count: int, dtype: np.typing.DTypeLike = np.int64) -> Tensor:
    """0, 1, 2 and so on, for a count that may be open."""
    indices = graph.apply(Range(), *(size_tensor(graph, [number], (), dtype) for number in (0, count, 1)))
    indices.info = indices.info.with_shape((count,))
    return indices
