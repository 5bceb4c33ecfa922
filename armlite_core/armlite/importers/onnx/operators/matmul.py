"""Matrix products."""

from __future__ import annotations

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.operators.weights import arranged, stored_weights
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import require_rank
from armlite.tensor import Tensor, TensorInfo


def are_weights(b: Builder, x: Tensor, y: Tensor) -> bool:
    """Whether `x @ y` is a fully connected layer."""
    return y.info.rank == 2 and (x.dtype.kind == "f" or x.dtype.itemsize <= 2) and stored_weights(b, y) is not None


def multiply(b: Builder, x: Tensor, y: Tensor, output: TensorInfo | None = None) -> Tensor:
    """`x @ y` as NumPy has it, in any number format."""
    require(x.info.rank and y.info.rank, "cannot multiply a scalar")
    if are_weights(b, x, y):
        return b.apply(layers.FullyConnected(), x, arranged(b, y, (1, 0)), output=output)
    rows, columns = [-2] * (x.info.rank == 1), [-1] * (y.info.rank == 1)
    product = b.apply(layers.MatMul(), b.unsqueeze(x, *rows), b.unsqueeze(y, *columns), output=output)
    return b.squeeze(product, *rows, *columns)


@operator("MatMul")
def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require(
        x.dtype == y.dtype and (x.dtype.kind == "f" or x.dtype.itemsize > 2), f"cannot take {x.dtype} and {y.dtype}"
    )
    return multiply(b, x, y)


@operator("Gemm")
def gemm(
    b: Builder,
    x: Tensor,
    y: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Tensor:
    require_rank(y.info, 2, "the second factor")
    require(x.dtype.kind == "f" or alpha % 1 == beta % 1 == 0, "integer matrices need a whole alpha and beta")
    addend = b.mul(addend, beta) if addend and beta else None
    x = b.move_axis(x, -1, -2) if transA and x.info.rank > 1 else x
    if not are_weights(b, x, y):
        return b.add(b.mul(multiply(b, x, b.transpose(y, (1, 0)) if transB else y), alpha), addend)
    weights = y if transB else arranged(b, y, (1, 0))
    if addend and alpha == 1 and addend.shape in (weights.shape[:1], (1, weights.shape[0])):
        return b.apply(layers.FullyConnected(), x, weights, b.reshape(addend, weights.shape[:1]))
    return b.add(b.mul(b.apply(layers.FullyConnected(), x, weights), alpha), addend)
