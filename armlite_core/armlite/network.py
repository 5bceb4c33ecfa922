"""`Network`: a graph, with shorthand for building one by hand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.graph import Graph, Layer
from armlite.layers.checks import axis_index, axis_indices
from armlite.tensor import Quantization, Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Layer", "Network"]

Pair = int | Sequence[int]


class Network(Graph):
    """A model before it is optimised: what `armlite.load` returns, or one built layer by layer.

    `apply` adds a layer of any type in `armlite.layers`; the other methods are shorthand for the common ones. They
    take arrays and numbers for constants, `name` for the layer, `output` for the quantisation of its result, and
    any further field of the descriptor.
    """

    def conv2d(
        self, x: Tensor, weights: Tensor | ArrayLike, bias: Tensor | ArrayLike | None = None, **options: Any
    ) -> Tensor:
        return self._layer(layers.Conv2d, x, weights, bias, **options)

    def depthwise_conv2d(
        self, x: Tensor, weights: Tensor | ArrayLike, bias: Tensor | ArrayLike | None = None, **options: Any
    ) -> Tensor:
        return self._layer(layers.DepthwiseConv2d, x, weights, bias, **options)

    def fully_connected(
        self, x: Tensor, weights: Tensor | ArrayLike, bias: Tensor | ArrayLike | None = None, **options: Any
    ) -> Tensor:
        return self._layer(layers.FullyConnected, x, weights, bias, **options)

    def max_pool(self, x: Tensor, kernel: Pair, **options: Any) -> Tensor:
        """The strides default to the kernel's size, here and in `average_pool`."""
        return self._layer(layers.Pool2d, x, op="max", kernel=kernel, **{"strides": kernel, **options})

    def average_pool(self, x: Tensor, kernel: Pair, **options: Any) -> Tensor:
        return self._layer(layers.Pool2d, x, op="average", kernel=kernel, **{"strides": kernel, **options})

    def mean(self, x: Tensor, axes: Pair, **options: Any) -> Tensor:
        return self._layer(layers.Reduce, x, op="mean", axes=_several(axes), **options)

    def add(self, a: Tensor, b: Tensor | ArrayLike, **options: Any) -> Tensor:
        return self._layer(layers.Elementwise, a, b, op="add", **options)

    def sub(self, a: Tensor, b: Tensor | ArrayLike, **options: Any) -> Tensor:
        return self._layer(layers.Elementwise, a, b, op="sub", **options)

    def mul(self, a: Tensor, b: Tensor | ArrayLike, **options: Any) -> Tensor:
        return self._layer(layers.Elementwise, a, b, op="mul", **options)

    def relu(self, x: Tensor, limit: float = math.inf, **options: Any) -> Tensor:
        return self._layer(layers.Unary, x, op="clamp", alpha=0, beta=limit, **options)

    def logistic(self, x: Tensor, **options: Any) -> Tensor:
        return self._layer(layers.Unary, x, op="logistic", **options)

    def tanh(self, x: Tensor, **options: Any) -> Tensor:
        return self._layer(layers.Unary, x, op="tanh", **options)

    def softmax(self, x: Tensor, axis: int = -1, **options: Any) -> Tensor:
        return self._layer(layers.Softmax, x, axis=axis, **options)

    def quantize(self, x: Tensor, dtype: DTypeLike, quantization: Quantization, **options: Any) -> Tensor:
        return self._layer(layers.Quantize, x, dtype=dtype, quantization=quantization, **options)

    def dequantize(self, x: Tensor, **options: Any) -> Tensor:
        return self._layer(layers.Dequantize, x, **options)

    def concat(
        self, parts: Sequence[Tensor], axis: int, *, output: Quantization | None = None, name: str | None = None
    ) -> Tensor:
        """Quantised parts are first brought to the `output` quantisation, by default that of the first."""
        self._require_own(parts)
        require(parts, "there is nothing to concatenate")
        if common := output or parts[0].info.quantization:
            parts = [p if p.info.quantization in (None, common) else self.quantize(p, p.dtype, common) for p in parts]
        return self._layer(layers.Concat, *parts, axis=axis, name=name)

    def pad(self, x: Tensor, pads: Sequence[tuple[int, int]], **options: Any) -> Tensor:
        return self._layer(layers.Pad, x, pads=pads, **options)

    def split(self, x: Tensor, parts: Pair, axis: int, *, name: str | None = None) -> tuple[Tensor, ...]:
        return self.apply_all(layers.Split(axis=axis, parts=parts), x, name=name)  # type: ignore[arg-type]

    def reshape(self, x: Tensor, shape: Pair, **options: Any) -> Tensor:
        return self._layer(layers.Reshape, x, shape=_several(shape), **options)

    def squeeze(self, x: Tensor, axes: Pair | None = None, **options: Any) -> Tensor:
        ones = [axis for axis, size in enumerate(x.shape) if size == 1]
        dropped = ones if axes is None else axis_indices(_several(axes), x.info.rank)
        require(set(dropped) <= set(ones), f"only axes of size 1 can be squeezed from {x.info}")
        return self.reshape(x, [n for axis, n in enumerate(_with_rest(x)) if axis not in dropped], **options)

    def expand_dims(self, x: Tensor, axis: int, **options: Any) -> Tensor:
        shape = _with_rest(x)
        shape.insert(axis_index(axis, len(shape) + 1), 1)
        return self.reshape(x, shape, **options)

    def transpose(self, x: Tensor, permutation: Sequence[int], **options: Any) -> Tensor:
        return self._layer(
            layers.Transpose, x, permutation=[axis_index(a, x.info.rank) for a in permutation], **options
        )

    def _layer(
        self,
        kind: type[layers.Descriptor],
        *inputs: Tensor | ArrayLike | None,
        name: str | None = None,
        output: Quantization | None = None,
        **fields: Any,
    ) -> Tensor:
        for field in ("kernel", "strides", "dilations"):
            if isinstance(fields.get(field), int):
                fields[field] = (fields[field],) * 2
        first = inputs[0]
        self._require_own([first])
        assert isinstance(first, Tensor)
        tensors = [self._operand(value, first) for value in inputs if value is not None]
        return self.apply(kind(**fields), *tensors, name=name, output=output)

    def _operand(self, value: Tensor | ArrayLike, partner: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value)
        # Python's own numbers, and NumPy's default float64, follow the tensor that they meet.
        loose = not isinstance(value, np.ndarray) or array.dtype == np.float64
        follows = loose and not partner.info.quantization and np.can_cast(array.dtype, partner.dtype, "same_kind")
        return self.constant(array.astype(partner.dtype) if follows else array)


def _several(values: Pair) -> Sequence[int]:
    return [values] if isinstance(values, int) else values


def _with_rest(x: Tensor) -> list[int]:
    return [-1 if size is None else size for size in x.shape]
