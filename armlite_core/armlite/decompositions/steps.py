"""Steps that many decompositions take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np
from msgspec import Struct

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.graph import Graph, Layer
from armlite.layers.elementwise import BinaryOp
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.layers.unary import UnaryOp
from armlite.sizes import Dim
from armlite.tensor import Array, Quantization, Tensor, TensorInfo

Kind = TypeVar("Kind", bound=Descriptor)


def described(layer: Layer, kind: type[Kind]) -> Kind:
    assert isinstance(layer.descriptor, kind)
    return layer.descriptor


def reshaped(graph: Graph, x: Tensor, shape: Sequence[int]) -> Tensor:
    """No layer is added for nothing, as a backend may lack Reshape."""
    return x if x.shape == tuple(shape) else graph.apply(layers.Reshape(shape=tuple(shape)), x)


def as_picture(graph: Graph, x: Tensor, rows: int, width: int, channels: int) -> Tensor:
    """Rows that may be none count as a batch, since a window needs a height."""
    return reshaped(graph, x, (rows, 1, width, channels) if isinstance(rows, Dim) else (1, rows, width, channels))


def sliced(graph: Graph, x: Tensor, axis: int, cut: tuple[int | None, int | None, int]) -> Tensor:
    slices = tuple(cut if index == axis else (None, None, 1) for index in range(x.info.rank))
    return graph.apply(layers.Slice(slices=slices), x)


def as_output(layer: Layer, graph: Graph, descriptor: Descriptor, *inputs: Tensor) -> Tensor:
    """Add a part that gives the values of the layer's output, then bring them into its shape."""
    output = layer.outputs[0].info
    return reshaped(graph, graph.apply(descriptor, *inputs, output=output.replace(ranked=False)), output.sizes)


def clamped(graph: Graph, x: Tensor, clamp: Clamp) -> Tensor:
    return x if clamp == NO_CLAMP else graph.apply(layers.Unary(op="clamp", alpha=clamp[0], beta=clamp[1]), x)


def with_axes_last(graph: Graph, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, layers.Transpose]:
    """The tensor with these axes moved to the end, and the layer that moves them back."""
    order = (*(axis for axis in range(x.info.rank) if axis not in axes), *axes)
    back = layers.Transpose(permutation=tuple(map(order.index, range(len(order)))))
    return graph.apply(layers.Transpose(permutation=order), x), back


def as_weights(graph: Graph, values: Array, source: TensorInfo) -> Tensor:
    """Weights of 0 and 1 that suit an input. Quantised ones have a scale of 1, so they add no rounding."""
    return graph.constant(values.astype(source.dtype), Quantization(1.0) if source.quantization else None)


def rearranged(weights: Tensor, values: Array, channel_axis: int) -> Tensor:
    """Constant weights in another shape. No layer does this, as the axis of their scales moves too."""
    quantization = weights.info.quantization
    if quantization and quantization.axis is not None:
        quantization = quantization.replace(axis=channel_axis)
    return Tensor(weights.name, TensorInfo(values.shape, values.dtype, quantization), values)


class Floats(Struct, frozen=True):
    """Arithmetic on float tensors and numbers, with a layer for each step."""

    graph: Graph

    def unary(self, op: UnaryOp, x: Tensor, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
        return self.graph.apply(layers.Unary(op=op, alpha=alpha, beta=beta), x)

    def binary(self, op: BinaryOp, a: Tensor | float, b: Tensor | float) -> Tensor:
        dtype = next(side.dtype for side in (a, b) if isinstance(side, Tensor))
        with np.errstate(over="ignore"):
            sides = [
                side if isinstance(side, Tensor) else self.graph.constant(np.array(side, dtype)) for side in (a, b)
            ]
        return self.graph.apply(layers.Elementwise(op=op), *sides)

    def reduce(self, op: Literal["sum", "mean", "max"], x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return self.graph.apply(layers.Reduce(op=op, axes=axes, keep_dims=True), x)


def is_wide_float(x: Tensor) -> bool:
    """Whether rounding after each step is harmless. float16 is widened first, and integers are rounded only once."""
    return x.dtype in (np.float32, np.float64)
