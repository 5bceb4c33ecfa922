"""Matrix products."""

from __future__ import annotations

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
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
        """The float32 factor that requantises the integer sum."""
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


def _is_per_tensor(info: TensorInfo) -> bool:
    return info.quantization is not None and info.quantization.axis is None and info.dtype.itemsize <= 4
