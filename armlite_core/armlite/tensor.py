"""Tensors, and what is known about them before a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import numpy as np
from pydantic import Field, PlainValidator, model_validator

from armlite._limits import limits
from armlite.errors import ArmliteError, NotYetKnown
from armlite.frozen import Frozen

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

MAX_RANK = 8

Array = np.ndarray[Any, Any]
Shape = tuple[int | None, ...]


def _number_type(value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError("not a NumPy type") from None
    if value is None or dtype.kind not in "biufc":
        raise ValueError("only bool and NumPy's number types are allowed")
    return _canonical(dtype.kind, dtype.itemsize)


@cache
def _canonical(kind: str, itemsize: int) -> np.dtype[Any]:
    """One spelling for each type, in native byte order."""
    return np.dtype(f"{kind}{itemsize}")


DType = Annotated[np.dtype[Any], PlainValidator(_number_type)]
Size = Annotated[int, Field(ge=0)]


class Quantization(Frozen):
    """`real = scale * (stored - zero_point)`, for the whole tensor or for each index along `axis`."""

    scale: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...] = Field(min_length=1)
    zero_point: tuple[int, ...]
    axis: Size | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> None:
        try:
            with np.errstate(all="ignore"):  # files hold float32, and equal scales must compare equal
                scales = np.asarray(scale, np.float32).ravel().tolist()
                zeros = np.ravel(zero_point).tolist()
        except (TypeError, ValueError):
            raise ArmliteError("invalid Quantization: scale and zero_point must be numbers") from None
        zeros = zeros * len(scales) if len(zeros) == 1 else zeros
        super().__init__(scale=scales, zero_point=zeros, axis=axis if len(scales) > 1 else None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.scale) != len(self.zero_point):
            raise ValueError(f"{len(self.scale)} scales need as many zero points, not {len(self.zero_point)}")
        if len(self.scale) > 1 and self.axis is None:
            raise ValueError("several scales need the axis that they run along")
        return self

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale[0]:.6g}, zero point {self.zero_point[0]}"
        return f"{len(self.scale)} scales along axis {self.axis}"


class TensorInfo(Frozen):
    """A tensor's shape, type and quantisation. `None` in the shape is a size that is not known yet."""

    shape: tuple[Size | None, ...] = Field(max_length=MAX_RANK)
    dtype: DType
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
        super().__init__(shape=shape if ranked else (None,), dtype=dtype, quantization=quantization, ranked=ranked)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.extent >= 1 << 63:  # no array can be this large, and arithmetic on such sizes would overflow
            limits.check("tensor_bytes", self.extent, f"a tensor of {self}")
        if (quantization := self.quantization) is None:
            return self
        if self.dtype.kind not in "iu":
            raise ValueError(f"only integer tensors can be quantised, not {self.dtype}")
        bounds = np.iinfo(self.dtype)
        if min(quantization.zero_point) < bounds.min or max(quantization.zero_point) > bounds.max:
            raise ValueError(f"a zero point lies outside the range of {self.dtype}")
        axis, count = quantization.axis, len(quantization.scale)
        if axis is not None and self.ranked and (axis >= self.rank or self.shape[axis] not in (None, count)):
            raise ValueError(f"{count} scales along axis {axis} do not fit the shape {self.shape}")
        return self

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return None not in self.shape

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
        return math.prod(size or 1 for size in self.shape) * self.dtype.itemsize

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
        return len(shape) == self.rank and all(a is None or b is None or a == b for a, b in zip(self.shape, shape))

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

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    @property
    def contents(self) -> Array:
        """The value, for code that needs a constant."""
        if self.value is None:
            raise NotYetKnown(f"tensor {self.name!r} is not a constant")
        return self.value

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for field, value in state[1].items():
            setattr(self, field, value)
        if self.value is not None:
            self.value.flags.writeable = False  # pickle forgets this, and shared packed weights rely on it

    def __repr__(self) -> str:
        return f"<{'Tensor' if self.value is None else 'constant'} {self.name!r} {self.info}>"
