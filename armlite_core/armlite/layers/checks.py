"""Shape arithmetic and validation that many layer types share. Unknown sizes are `None`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from armlite.errors import ArmliteError, require
from armlite.tensor import DType, Shape, TensorInfo


def axis_index(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def axis_indices(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """The distinct axes, counted from the front, in order."""
    return tuple(sorted({axis_index(axis, rank) for axis in axes}))


def product(sizes: Sequence[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return math.prod(known) if len(known) == len(sizes) else None


def common_size(a: int | None, b: int | None, what: str) -> int | None:
    """The size that both must have."""
    require(a is None or b is None or a == b, f"{what} differ: {a} and {b}")
    return b if a is None else a


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[int | None] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        wide = {size for size in sizes if size not in (None, 1)}
        if len(wide) > 1:
            raise ArmliteError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(wide.pop() if wide else None if None in sizes else 1)
    return tuple(result)


def require_rank(info: TensorInfo, rank: int, what: str = "the input") -> None:
    if info.rank != rank:
        raise ArmliteError(f"{what} must have rank {rank}, not {info}")


def require_real(info: TensorInfo, what: str = "the input") -> None:
    """Real numbers are floats, or quantised integers."""
    if info.dtype.kind != "f" and not info.quantization:
        raise ArmliteError(f"{what} must be float or quantised, not {info}")


def require_indices(info: TensorInfo, what: str = "the indices") -> None:
    if info.dtype.kind not in "iu" or info.quantization:
        raise ArmliteError(f"{what} must be plain integers, not {info}")


def require_rankable(info: TensorInfo, index_type: DType) -> None:
    """For a layer that orders values and gives their indices."""
    require(info.dtype.kind != "c", f"is not defined for {info.dtype}")
    require(index_type in ("int32", "int64"), f"indices are int32 or int64, not {index_type}")


def require_alike(first: TensorInfo, *others: TensorInfo) -> None:
    for other in others:
        if (other.dtype, other.quantization) != (first.dtype, first.quantization):
            raise ArmliteError(f"the inputs must share a type and quantisation, not {first} and {other}")
