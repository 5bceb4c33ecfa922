"""Products of two tensors, and attention, which is two of them around a softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from armlite import Tensor, TensorInfo, layers
from armlite.backends import Layer
from armlite_cl.kernels import indexing, rounding, weighted
from armlite_cl.kernels.code import Code, Variants, real
from armlite_cl.kernels.families import product_variants
from armlite_cl.kernels.job import Job, Store, broadcast, write
from armlite_cl.kernels.normalization import softmax_of
from armlite_cl.kernels.product import Extent, Product, load_four
from armlite_cl.kernels.support import LAYERS, MAX_ELEMENTS

_MAX_INTEGER_DEPTH = (1 << 31) // (255 * 255)


@dataclass(frozen=True)
class Matrices:
    """A tensor seen as a batch of matrices: a size and a stride for each batch axis, the rows and the columns."""

    tensor: Tensor
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, batch: tuple[int, ...]) -> Matrices:
        sizes = (*batch, *tensor.info.sizes[-2:])
        return cls(tensor, sizes, (*indexing.broadcast_strides(tensor.info.sizes, sizes)[:-2], sizes[-1], 1))

    @classmethod
    def by_head(cls, tensor: Tensor, heads: int) -> Matrices:
        batch, tokens, width = tensor.info.sizes
        return cls(tensor, (batch, heads, tokens, width // heads), (tokens * width, width // heads, width, 1))

    def transposed(self, wanted: bool = True) -> Matrices:
        sizes, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.sizes, self.strides))
        return Matrices(self.tensor, sizes, strides) if wanted else self

    def row_start(self, batch: str, row: str) -> str:
        return f"{indexing.offset(batch, self.sizes[:-2], self.strides[:-2])} + {row} * {self.strides[-2]}"

    def load(self, code: Code, batch: str, row: str, column: str, valid: str = "1") -> str:
        return load_four(code, self.tensor, self.row_start(batch, row), column, self.sizes[-1], self.strides[-1], valid)


class MatrixProduct(Product):
    label = "matrix product"

    def __init__(self, a: Matrices, b: Matrices, result: Matrices, store: Store) -> None:
        self._a, self._b, self._result, self._store = a, b, result, store
        self.scalar = "float" if a.tensor.dtype.kind == "f" else "int"
        self.extent = Extent(math.prod(result.sizes[:-2]), result.sizes[-2], result.sizes[-1], 1, a.sizes[-1])

    def left(self, code: Code, batch: str, row: str, tap: str, depth: str) -> str:
        return self._a.load(code, batch, row, depth)

    def right(self, code: Code, batch: str, tap: str, depth: str, column: str) -> str:
        valid = f"{depth} < {self.extent.depth}" if self.extent.depth % 4 else "1"
        return self._b.load(code, batch, depth, column, valid)

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        self._store(code, code.let("uint", f"{self._result.row_start(batch, row)} + {column}", "index"), sums)


def _matmul_refusal(layer: Layer) -> str | None:
    if layer.inputs[0].dtype.kind != "f" and layer.macs > layer.outputs[0].info.size * _MAX_INTEGER_DEPTH:
        return "its sums could overflow 32 bits"
    return weighted.format_refusal(layer)


@LAYERS.register(layers.MatMul, dtypes=weighted.WEIGHTED_TYPES, check=_matmul_refusal)
def matmul(job: Job) -> list[Variants]:
    descriptor, output = job.layer.descriptor, job.layer.outputs[0].info
    assert isinstance(descriptor, layers.MatMul)
    a, b, result = (Matrices.of(tensor, output.sizes[:-2]) for tensor in job.layer.inputs + job.layer.outputs)

    def store(code: Code, index: str, sums: Sequence[str]) -> None:
        if output.quantization:
            factor = real(descriptor.multiplier(job.layer.input_infos, output))
            sums = [rounding.requantize(total, factor, output) for total in sums]
        job.store(code, index, sums)

    product = MatrixProduct(a.transposed(descriptor.transpose_a), b.transposed(descriptor.transpose_b), result, store)
    return [product_variants(job, product)]


def _scores(layer: Layer) -> TensorInfo:
    assert isinstance(layer.descriptor, layers.Attention)
    (batch, queries, _), (_, keys, _) = (info.sizes for info in layer.input_infos[:2])
    return TensorInfo((batch, layer.descriptor.heads, queries, keys))


def _attention_refusal(layer: Layer) -> str | None:
    return "its scores are too many to index" if _scores(layer).size > MAX_ELEMENTS else None


@LAYERS.register(layers.Attention, dtypes=["float32"], check=_attention_refusal)
def attention(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    layer = job.layer
    info = _scores(job.layer)
    assert isinstance(descriptor, layers.Attention)
    query, key, value, result = (Matrices.by_head(t, descriptor.heads) for t in layer.inputs[:3] + layer.outputs)
    scores, shares = (Matrices.of(Tensor(name, info), info.sizes[:2]) for name in ("scores", "shares"))

    def store_scores(code: Code, index: str, sums: Sequence[str]) -> None:
        scaled = [f"{total} * {real(descriptor.scale)}" for total in sums]
        for mask in layer.inputs[3:]:
            scaled = [" + ".join(pair) for pair in zip(scaled, broadcast(code, mask, info.sizes, index, len(sums)))]
        write(scores.tensor, code, index, scaled)

    return [
        product_variants(job, MatrixProduct(query, key.transposed(), scores, store_scores)),
        softmax_of(job, layers.Softmax(), scores.tensor, info, functools.partial(write, shares.tensor)),
        product_variants(job, MatrixProduct(shares, value, result, job.store)),
    ]
