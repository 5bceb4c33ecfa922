"""Index arithmetic over dense tensors, as C expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from armlite_cl.kernels.sizes import common_factor


def dense_strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def broadcast_strides(sizes: Sequence[int], wider: Sequence[int]) -> list[int]:
    """The strides with which a tensor is read along each axis of a shape that it broadcasts to."""
    padded = (1,) * (len(wider) - len(sizes)) + tuple(sizes)
    return [0 if size == 1 else stride for size, stride in zip(padded, dense_strides(padded))]


def coordinates(index: str, sizes: Sequence[int]) -> list[str]:
    """Where an unsigned index lies along each axis."""
    found, total = [], math.prod(sizes)
    for size, stride in zip(sizes, dense_strides(sizes)):
        quotient = f"({index})" if stride == 1 else f"(({index}) / {stride})"
        found.append("0u" if size == 1 else quotient if size * stride == total else f"({quotient} % {size})")
    return found


def dot(positions: Sequence[str], strides: Sequence[int]) -> str:
    terms = [p if s == 1 else f"{p} * {s}" for p, s in zip(positions, strides) if s and p != "0u"]
    return f"({' + '.join(terms)})" if terms else "0u"


def merged(sizes: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The same walk through memory with the fewest axes, as pairs of size and stride."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size != 1:
            axes.append((size, stride))
    return axes


def offset(index: str, sizes: Sequence[int], strides: Sequence[int]) -> str:
    """Where the element that is number `index` in a walk over `sizes` lies."""
    axes = merged(sizes, strides)
    return dot(coordinates(index, [size for size, _ in axes]), [stride for _, stride in axes])


def runs_in(width: int, sizes: Sequence[int], strides: Sequence[int], start: int = 0) -> bool:
    """Whether each `width` elements of the walk are one aligned vector in memory."""
    *outer, (size, stride) = merged(sizes, strides) or [(1, 1)]
    return stride == 1 and common_factor(size, start, *(step for _, step in outer)) % width == 0


def vector_width(*sizes: int) -> int:
    """How many elements a work item can take at once from runs of these sizes."""
    return 1 if any(size % 4 for size in sizes) else 4
