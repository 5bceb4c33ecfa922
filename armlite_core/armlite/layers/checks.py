"""Shape arithmetic and validation that many layer types share. Unknown sizes are `None`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from armlite.errors import ArmliteError, require
from armlite.frozen.fields import DType
from armlite.sizes import Dim, agree
from armlite.tensor import Shape, TensorInfo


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
    if a is None or b is None:
        return b if a is None else a
    if not agree(a, b):
        raise ArmliteError(f"{what} differ: {a} and {b}")
    return b if isinstance(a, Dim) and not isinstance(b, Dim) else a


def same_sizes(a: Sequence[int | None], b: Sequence[int | None]) -> bool:
    """Whether two shapes are equal wherever both are known."""
    return len(a) == len(b) and all(x is None or y is None or agree(x, y) for x, y in zip(a, b))


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[int | None] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        wide = list(dict.fromkeys(size for size in sizes if size is not None and size != 1))
        while len(wide) > 1:
            if (both := _broadcast_pair(wide.pop(), wide.pop())) is None:
                raise ArmliteError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
            wide.append(both)
        result.append(wide[0] if wide else None if None in sizes else 1)
    return tuple(result)


def _broadcast_pair(a: int, b: int) -> int | None:
    """For sizes that are not plainly equal or 1, which only open ones can turn out to be."""
    if agree(a, b):
        return common_size(b, a, "the sizes")
    return b if _spreads(a) else a if _spreads(b) else None


def broadcasts_to(size: int | None, full: int | None) -> bool:
    return size is None or full is None or size == 1 or agree(size, full) or _spreads(size)


def _spreads(size: int) -> bool:
    """Whether an open size is 1, and so broadcasts."""
    if not (isinstance(size, Dim) and agree(size, 1)):
        return False
    size.witness.take_as_one(size)
    return True


def divides(part: int, whole: int | None) -> bool:
    return whole is None or agree(whole % part, 0)


def is_empty(*sizes: int | None) -> bool:
    """Whether any of the sizes is 0."""
    return any(size is not None and size < 1 for size in sizes)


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
