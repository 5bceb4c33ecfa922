"""Tensors, and what is known about them before a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from armlite._limits import limits
from armlite.errors import ArmliteError, NotYetKnown, SizesWanted
from armlite.sizes import Dim, Symbol, agree, at_least, greatest
from armlite.sizes.values import Validated

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

MAX_RANK = 8

Array = np.ndarray[Any, Any]
Shape = tuple[int | None, ...]


def number_type(value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError("not a NumPy type") from None
    if value is None or dtype.kind not in "biufc":
        raise ValueError("only bool and NumPy's number types are allowed")
    return _canonical(dtype.kind, dtype.itemsize)


@cache
def _bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@cache
def _canonical(kind: str, itemsize: int) -> np.dtype[Any]:
    """One spelling for each type, in native byte order."""
    return np.dtype(f"{kind}{itemsize}")


def _whole(value: Any, subject: str) -> int:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    is_number = isinstance(value, Real | np.bool_)
    if not (is_number and math.isfinite(value) and int(value) == value):
        raise ValueError(f"{subject} must be a whole number, not {value!r:.60}")
    return int(value)


def _size(value: Any, subject: str) -> int:
    if type(value) is Dim and at_least(value, 0):
        return value
    if (size := _whole(int(value) if type(value) is Dim else value, subject)) < 0:
        raise ValueError(f"{subject} must be 0 or more, not {size}")
    return size


def _shape(sizes: Any) -> Shape:
    if type(sizes) is not tuple and (isinstance(sizes, str | bytes | dict) or not np.iterable(sizes)):
        raise ValueError(f"the shape must be a list of sizes, not {sizes!r:.60}")
    shape = tuple([n if n is None or (type(n) is int and n >= 0) else _size(n, "a size of the shape") for n in sizes])
    if len(shape) > MAX_RANK:
        raise ValueError(f"the shape can have at most {MAX_RANK} axes, not {len(shape)}")
    return shape


# These two are validated by hand, so that a compiled file can describe its tensors with NumPy alone.
class Quantization(Validated):
    """`real = scale * (stored - zero_point)`, for the whole tensor or for each index along `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> None:
        try:
            with np.errstate(all="ignore"):  # files hold float32, and equal scales must compare equal
                scales, zeros = np.asarray(scale, np.float32).ravel(), np.ravel(zero_point)
        except (TypeError, ValueError):
            raise ArmliteError("invalid Quantization: scale and zero_point must be numbers") from None
        try:
            self._fill(scales, zeros, axis)
        except ValueError as problem:
            raise ArmliteError(f"invalid Quantization: {problem}") from None

    def _fill(self, scales: Array, zeros: Array, axis: Any) -> None:
        if not len(scales):
            raise ValueError("it needs a scale")
        if not (scales.min() > 0 and scales.max() < np.inf):
            bad = scales[~((scales > 0) & (scales < np.inf))][0]
            raise ValueError(f"a scale must be finite and greater than 0, not {bad}")
        points: Iterable[int] = zeros.tolist()
        points = tuple(points if zeros.dtype.kind in "iu" else (_whole(each, "a zero point") for each in points))
        points = points * len(scales) if len(points) == 1 else points
        if len(scales) != len(points):
            raise ValueError(f"{len(scales)} scales need as many zero points, not {len(points)}")
        if len(scales) > 1 and axis is None:
            raise ValueError("several scales need the axis that they run along")
        axis = _size(axis, "the axis") if len(scales) > 1 else None
        vars(self).update(scale=tuple(scales.tolist()), zero_point=points, axis=axis)

    def __repr__(self) -> str:
        return f"Quantization(scale={self.scale}, zero_point={self.zero_point}, axis={self.axis})"

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale[0]:.6g}, zero point {self.zero_point[0]}"
        return f"{len(self.scale)} scales along axis {self.axis}"


class TensorInfo(Validated):
    """A tensor's shape, type and quantisation. `None` in the shape is a size that is not known yet.

    In a graph that is compiled for all sizes at once, an open size stands in its place. That counts as known.
    """

    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None
    ranked: bool
    """False when even the number of axes depends on data; the shape is then `(None,)`."""

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
        *,
        ranked: bool = True,
    ) -> None:
        try:
            sizes = _shape(shape) if ranked else (None,)
            vars(self).update(shape=sizes, dtype=number_type(dtype), quantization=quantization, ranked=bool(ranked))
            self._check()
        except ValueError as problem:
            raise ArmliteError(f"invalid TensorInfo: {problem}") from None

    def _check(self) -> None:
        if not isinstance(self.quantization, Quantization | None):
            raise ValueError(f"quantization must be a Quantization or None, not {self.quantization!r:.60}")
        # No array can be this large, and arithmetic on such sizes would overflow.
        if not self.is_open and self.extent >= 1 << 63:
            limits.check("tensor_bytes", self.extent, f"a tensor of {self}")
        if (quantization := self.quantization) is None:
            return
        if self.dtype.kind not in "iu":
            raise ValueError(f"only integer tensors can be quantised, not {self.dtype}")
        bounds, points = _bounds(self.dtype), quantization.zero_point
        if any(points) and (min(points) < bounds[0] or max(points) > bounds[1]):
            raise ValueError(f"a zero point lies outside the range of {self.dtype}")
        axis, count = quantization.axis, len(quantization.scale)
        if axis is not None and self.ranked and (axis >= self.rank or self.shape[axis] not in (None, count)):
            raise ValueError(f"{count} scales along axis {axis} do not fit the shape {self.shape}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    @property
    def is_open(self) -> bool:
        """Whether a size is an expression, whose value differs from run to run."""
        return Dim in map(type, self.shape)

    @property
    def is_fixed(self) -> bool:
        """Whether every size is a number."""
        return None not in self.shape and Dim not in map(type, self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, for code that needs every size to be known."""
        if None in self.shape:
            raise NotYetKnown(f"the shape {self.shape} is not fully known; pass shapes= to armlite.load")
        return cast("tuple[int, ...]", self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes that limits count. An empty axis counts as 1, as the others still set strides and loop counts."""
        return math.prod(greatest(n, 1) if type(n) is Dim else n or 1 for n in self.shape) * self.dtype.itemsize

    @property
    def scale(self) -> float:
        """The per-tensor scale; 1 when not quantised."""
        return self.quantization.scale[0] if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        """The per-tensor zero point; 0 when not quantised."""
        return self.quantization.zero_point[0] if self.quantization else 0

    def with_shape(self, shape: Sequence[int | None]) -> TensorInfo:
        return self if self.ranked and self.shape == shape else TensorInfo(shape, self.dtype, self.quantization)

    def admits(self, shape: Sequence[int | None]) -> bool:
        """Whether `shape` agrees with this one wherever both are known."""
        if not self.ranked:
            return True
        pairs = zip(self.shape, shape)
        return len(shape) == self.rank and all(a is None or b is None or a == b or agree(a, b) for a, b in pairs)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape) if self.ranked else "..."
        return f"{self.dtype}[{sizes}]" + (f" ({self.quantization})" if self.quantization else "")

    def __repr__(self) -> str:
        return f"TensorInfo({self})"


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """An edge of a graph. Tensors compare by identity; names are for people and need not be unique."""

    name: str
    info: TensorInfo
    value: Array | None = None
    """The read-only contents of a constant. It may be a strided view."""
    index: int | None = None
    """Its index in the model file."""
    stored_shape: tuple[int, ...] | None = None
    """The sizes that the file was saved with, where it also lets them vary."""
    axis_names: tuple[str | None, ...] = ()
    """What the file calls the sizes of an input."""
    entries: Array | None = None
    """For a small tensor that is computed from open sizes: its values, as an array of expressions."""
    finds: tuple[tuple[int, Symbol], ...] = ()
    """Each symbol that is first known when this tensor is, with its axis, or its place among the `entries`."""
    spare: Symbol | None = None
    """For a carried cache: how many of its tokens are only room to grow. The `Append` that reads it may write to it."""
    dropped: int = 0
    """For one with a `spare`: how many tokens at its start a run leaves behind, as they are out of its window."""
    is_prefilled: bool = False
    """For the result of an `Append`: whether, as an output of a subgraph, it holds the old cache when a run starts."""
    is_carried: bool = False
    """While a graph is specialised: whether it is a cache, of any length, that the run before has left."""

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    @property
    def contents(self) -> Array:
        """The value, for code that needs a constant."""
        if self.value is not None:
            return self.value
        if self.entries is None:
            raise NotYetKnown(f"tensor {self.name!r} is not a constant")
        return np.array([int(size) for size in self.entries.flat], self.dtype).reshape(self.entries.shape)

    @property
    def as_sizes(self) -> list[int]:
        """The integers in it, for code that computes with them as it does with a shape: any may be an open size."""
        values = self.entries if self.value is None else self.value
        if values is None:
            raise SizesWanted(f"tensor {self.name!r} is not a constant", self)
        return list(values.ravel().tolist())

    @property
    def unfound(self) -> TensorInfo:
        """Its `info`, with `None` for the sizes that it `finds`."""
        if not self.finds or self.entries is not None:
            return self.info
        return self.info.with_shape([None if axis in dict(self.finds) else n for axis, n in enumerate(self.shape)])

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for field, value in state[1].items():
            setattr(self, field, value)
        if self.value is not None:
            self.value.flags.writeable = False  # pickle forgets this, and shared packed weights rely on it

    def __repr__(self) -> str:
        return f"<{'Tensor' if self.value is None else 'constant'} {self.name!r} {self.info}>"
