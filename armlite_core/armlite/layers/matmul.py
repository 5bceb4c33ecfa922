"""Matrix products."""

from __future__ import annotations

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.layers import numerics
from armlite.layers.checks import broadcast, common_size, require_alike, require_rank
from armlite.layers.weighted import Weighted
from armlite.tensor import Array, Shape, TensorInfo


class FullyConnected(Weighted):
    """Input `[..., inputs]`, weights `[outputs, inputs]` and an optional bias give `[..., outputs]`."""

    def output_shape(self, x: TensorInfo, weights: TensorInfo) -> Shape:
        require(x.rank, "the input cannot be a scalar")
        require_rank(weights, 2, "the weights")
        common_size(x.shape[-1], weights.shape[1], "the last sizes of the input and of the weights")
        return (*x.shape[:-1], weights.shape[0])

    def accumulate(self, x: Array, weights: Array, inputs: Infos) -> Array:
        return np.asarray(x @ weights.T)

    def range_axes(self, rank: int) -> tuple[int, ...]:
        return (rank - 1,)

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return outputs[0].size * inputs[1].sizes[1]


class MatMul(Descriptor):
    """The product of the last two axes, broadcast over the others.

    8- and 16-bit integers give the int32 sum, or requantise it if the output is declared as quantised.
    """

    arity = (2, 2)

    transpose_a: bool = False
    transpose_b: bool = False

    def infer(self, inputs: Infos) -> Infos:
        a, b = inputs
        require(a.rank >= 2 and b.rank >= 2, "both inputs need at least two axes")
        narrow = all(info.dtype.kind in "iu" and info.dtype.itemsize <= 2 for info in inputs)
        if not narrow:
            require_alike(a, b)
            require(a.dtype.kind != "b" and not a.quantization, f"cannot multiply matrices of {a.dtype}")
        rows, depth = a.shape[:-3:-1] if self.transpose_a else a.shape[-2:]
        other_depth, columns = b.shape[:-3:-1] if self.transpose_b else b.shape[-2:]
        common_size(depth, other_depth, "the inner sizes")
        return [TensorInfo((*broadcast(a.shape[:-2], b.shape[:-2]), rows, columns), np.int32 if narrow else a.dtype)]

    def check_output(self, inputs: Infos, inferred: TensorInfo, declared: TensorInfo) -> None:
        quantised = all(info.quantization for info in inputs)
        super().check_output(inputs, inferred, inferred if quantised and _is_per_tensor(declared) else declared)

    @staticmethod
    def multiplier(inputs: Infos, output: TensorInfo) -> Array:
        return numerics.multiplier(inputs[0].scale * inputs[1].scale / output.scale)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        output = outputs[0]
        narrow = inputs[0].dtype.kind in "iu" and inputs[0].dtype.itemsize <= 2
        a, b = (
            numerics.centred(array, info).astype(np.float64) if narrow else numerics.to_real(array, info)
            for array, info in zip(arrays, inputs)
        )
        product = (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)
        if narrow:
            product = product.astype(np.int64)
        if output.quantization:
            return [numerics.requantize(product, self.multiplier(inputs, output), output)]
        return [product.astype(output.dtype)]

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return outputs[0].size * inputs[0].sizes[-2 if self.transpose_a else -1]


class Attention(Descriptor):
    """`softmax(scale * query @ key.T + mask) @ value` for each head.

    Query, key, value and the output are `[batch, tokens, heads * size]`. The optional mask has rank 4 and
    broadcasts to `[batch, heads, query tokens, key tokens]`.
    """

    arity = (3, 4)

    heads: int
    scale: float

    def infer(self, inputs: Infos) -> Infos:
        query, key, value, *mask = inputs
        require_alike(*inputs)
        require(query.dtype.kind == "f", f"the inputs must be float, not {query.dtype}")
        for info in (query, key, value):
            require_rank(info, 3, "query, key and value")
            common_size(query.shape[0], info.shape[0], "the batch sizes")
            require(self.heads > 0 and (info.shape[2] or 0) % self.heads == 0, "the width must divide into the heads")
        common_size(query.shape[2], key.shape[2], "the widths of query and key")
        scores = (query.shape[0], self.heads, query.shape[1], common_size(key.shape[1], value.shape[1], "token counts"))
        for info in mask:
            require_rank(info, 4, "the mask")
            if any(size not in (None, 1, full) and full is not None for size, full in zip(info.shape, scores)):
                raise ArmliteError(f"a mask of {info} does not broadcast to {scores}")
        return [query.with_shape((*query.shape[:2], value.shape[2]))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        query, key, value = (
            numerics.to_real(array, info).reshape(*array.shape[:2], self.heads, array.shape[2] // self.heads)
            for array, info in zip(arrays[:3], inputs)
        )
        scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1) * self.scale + sum(arrays[3:])
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        mixed = weights / weights.sum(-1, keepdims=True) @ value.transpose(0, 2, 1, 3)
        return [mixed.transpose(0, 2, 1, 3).reshape(outputs[0].sizes).astype(outputs[0].dtype)]

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return (inputs[0].size + outputs[0].size) * inputs[1].sizes[1]


def _is_per_tensor(info: TensorInfo) -> bool:
    return info.quantization is not None and info.quantization.axis is None and info.dtype.itemsize <= 4
