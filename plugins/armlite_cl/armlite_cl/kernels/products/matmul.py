"""Products of two tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite_cl.kernels import indexing, rounding
from armlite_cl.kernels.code import Code, Variants, real
from armlite_cl.kernels.job import Job, Store
from armlite_cl.kernels.products import weighted
from armlite_cl.kernels.products.families import product_launches
from armlite_cl.kernels.products.lines import Line
from armlite_cl.kernels.products.product import Extent, Product
from armlite_cl.kernels.support import register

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

    def transposed(self, wanted: bool = True) -> Matrices:
        sizes, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.sizes, self.strides))
        return Matrices(self.tensor, sizes, strides) if wanted else self

    def row_start(self, batch: str, row: str) -> str:
        return f"{indexing.offset(batch, self.sizes[:-2], self.strides[:-2])} + {row} * {self.strides[-2]}"

    def row(self, batch: str, row: str, valid: str = "1") -> Line:
        return Line(self.tensor, self.row_start(batch, row), self.sizes[-1], self.strides[-1], valid)


class MatrixProduct(Product):
    label = "matrix product"

    def __init__(self, a: Matrices, b: Matrices, result: Matrices, store: Store) -> None:
        self._a, self._b, self._result, self._store = a, b, result, store
        self.operands = a.tensor, b.tensor
        self.extent = Extent(math.prod(result.sizes[:-2]), result.sizes[-2], result.sizes[-1], 1, a.sizes[-1])

    def left(self, code: Code, batch: str, row: str, tap: str) -> Line:
        return self._a.row(batch, row)

    def right(self, batch: str, tap: str) -> tuple[str, int, int]:
        return self._b.row_start(batch, "0u"), self._b.strides[-2], self._b.strides[-1]

    def store(self, code: Code, batch: str, row: str, column: str, sums: Sequence[str]) -> None:
        self._store(code, code.let("uint", f"{self._result.row_start(batch, row)} + {column}", "index"), sums)


def _matmul_refusal(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.MatMul)
    depth = layer.inputs[0].info.sizes[-2 if layer.descriptor.transpose_a else -1]
    if layer.inputs[0].dtype.kind != "f" and depth > _MAX_INTEGER_DEPTH:
        return "its sums could overflow 32 bits"
    return weighted.format_refusal(layer)


@register(layers.MatMul, dtypes=weighted.WEIGHTED_TYPES, check=_matmul_refusal)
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
    return product_launches(job, product)
