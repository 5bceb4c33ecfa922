"""Layers that move values of any type without changing them. None of them requantises."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.frozen.fields import OR_OPEN, Length, Position, Size, Within
from armlite.layers.checks import (
    axis_index,
    broadcast,
    common_size,
    divides,
    is_empty,
    product,
    require_alike,
    require_rank,
)
from armlite.sizes import agree, at_least, greatest, least
from armlite.tensor import Array, TensorInfo

SizeOrRest = Annotated[int, Within(ge=-1), OR_OPEN]


class Reshape(Descriptor):
    """The same values in a new shape, in which one size may be -1 for whatever is left."""

    gives_views = True

    shape: tuple[SizeOrRest, ...]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require(self.shape.count(-1) <= 1, f"only one size of {self.shape} may be -1")
        total = product(x.shape)
        fixed = product([size for size in self.shape if size != -1]) or 0
        if total is not None and not _fills(total, fixed, -1 in self.shape):
            raise ArmliteError(f"cannot reshape {x.shape}, which holds {total} values, to {self.shape}")
        rest = None if total is None else total // (fixed or 1)
        return [x.with_shape(tuple(rest if size == -1 else size for size in self.shape))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0].reshape(outputs[0].sizes)]


def _fills(total: int, fixed: int, has_rest: bool) -> bool:
    return fixed > 0 and divides(fixed, total) if has_rest else agree(total, fixed)


class Transpose(Descriptor):
    """Axis `i` of the output is axis `permutation[i]` of the input."""

    per_channel_inputs = (0,)
    gives_views = True

    permutation: tuple[Size, ...]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require(sorted(self.permutation) == list(range(x.rank)), f"{self.permutation} does not permute {x.rank} axes")
        quantization = x.quantization
        if quantization and quantization.axis is not None:
            quantization = quantization.replace(axis=self.permutation.index(quantization.axis))
        return [TensorInfo([x.shape[axis] for axis in self.permutation], x.dtype, quantization)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0].transpose(self.permutation)]


class Pad(Descriptor):
    """Adds `(before, after)` values on each axis. "reflect" mirrors without the edge value, "symmetric" with it."""

    pads: tuple[tuple[Length, Length], ...]
    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant"
    value: int | float | None = None
    """The constant as it is stored. Left out, it is the zero point."""

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.pads))
        if self.mode != "constant":
            padded = [size for size, pad in zip(x.shape, self.pads) if pad != (0, 0)]
            require(not is_empty(*padded), "an empty axis is padded")
        if self.value is not None and x.dtype.kind in "iu":
            bounds = np.iinfo(x.dtype)
            require(bounds.min <= self.value <= bounds.max and self.value % 1 == 0, f"{self.value} is no {x.dtype}")
        return [x.with_shape([None if size is None else size + sum(pad) for size, pad in zip(x.shape, self.pads)])]

    def fill(self, info: TensorInfo) -> Array:
        """The constant, in the tensor's type."""
        with np.errstate(over="ignore"):
            return np.array(info.zero_point if self.value is None else self.value, info.dtype)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        if not self.pads:
            return arrays
        constant: dict[str, Any] = {"constant_values": self.fill(inputs[0])} if self.mode == "constant" else {}
        return [np.pad(arrays[0], self.pads, self.mode, **constant)]


class Split(Descriptor):
    """Cuts along an axis, into a number of equal parts or into given sizes, of which one may be -1."""

    axis: int
    parts: Annotated[int, Within(gt=0, le=1 << 16)] | Annotated[tuple[SizeOrRest, ...], Within(min_length=1)]

    def sizes(self, total: int) -> list[int]:
        """The size of each part, for an axis of this length."""
        if isinstance(self.parts, int):
            require(divides(self.parts, total), f"{total} does not divide into {self.parts} equal parts")
            return [total // self.parts] * self.parts
        rest = total - sum(size for size in self.parts if size != -1)
        fits = at_least(rest, 0) and self.parts.count(-1) == 1 if -1 in self.parts else agree(rest, 0)
        require(fits, f"the sizes {self.parts} do not add up to {total}")
        return [rest if size == -1 else size for size in self.parts]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        axis = axis_index(self.axis, x.rank)
        sizes: Sequence[int | None]
        if (total := x.shape[axis]) is not None:
            sizes = self.sizes(total)
        else:
            sizes = [None] * self.parts if isinstance(self.parts, int) else [None if n < 0 else n for n in self.parts]
        return [x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        ends = list(itertools.accumulate(self.sizes(arrays[0].shape[self.axis])))
        return np.split(arrays[0], ends[:-1], self.axis)


class Concat(Descriptor):
    """Joins tensors of one type and quantisation along an axis.

    The other sizes of a part that is empty along the axis need not match. That is the feature "misfit".
    """

    arity = (1, None)

    axis: int

    def infer(self, inputs: Infos) -> Infos:
        require_alike(*inputs)
        axis = axis_index(self.axis, inputs[0].rank)
        try:
            return self._joined(inputs)
        except ArmliteError:
            if any(info.rank != inputs[0].rank for info in inputs):
                raise
            filled = [info for info in inputs if (size := info.shape[axis]) is None or not agree(size, 0)]
            return self._joined(filled or inputs[:1])

    def features(self, inputs: Infos) -> set[str]:
        axis = axis_index(self.axis, inputs[0].rank)
        differ = len({info.shape[:axis] + info.shape[axis + 1 :] for info in inputs}) > 1
        return {"misfit"} if differ and any(info.shape[axis] == 0 for info in inputs) else set()

    def _joined(self, inputs: Infos) -> Infos:
        first = inputs[0]
        axis, shape = axis_index(self.axis, first.rank), list(first.shape)
        for other in inputs[1:]:
            require_rank(other, first.rank, "each input")
            for index, (size, more) in enumerate(zip(shape, other.shape)):
                if index == axis:
                    shape[index] = None if size is None or more is None else size + more
                else:
                    shape[index] = common_size(size, more, f"the sizes of axis {index}")
        return [first.with_shape(shape)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.concatenate([array for array in arrays if array.shape[self.axis]] or arrays[:1], self.axis)]


class Cut(NamedTuple):
    """The indices that a slice takes on one axis. The start means nothing if the length is 0."""

    start: int
    length: int
    step: int


def _cut(size: int, start: int | None, stop: int | None, step: int) -> Cut:
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clipped(index: int) -> int:
        if type(index) is int and abs(index) >= 1 << 62:  # what files write for "to the end"
            return first if index < 0 else last
        return greatest(index + size, first) if index < 0 else least(index, last)

    near, far = (first, last) if step > 0 else (last, first)
    start, stop = near if start is None else clipped(start), far if stop is None else clipped(stop)
    return Cut(start, greatest(-((start - stop) // step), 0), step)


class Slice(Descriptor):
    """Takes `start:stop:step` on each axis, with the meaning that Python gives it."""

    gives_views = True

    slices: tuple[tuple[Position | None, Position | None, int], ...]

    def cuts(self, sizes: Sequence[int]) -> list[Cut]:
        """What is taken on each axis, whose size may be open."""
        return [_cut(size, *cut) for size, cut in zip(sizes, self.slices)]

    def ranges(self, sizes: Sequence[int]) -> list[range]:
        """The indices taken on each axis."""
        return [range(size)[slice(*cut)] for size, cut in zip(sizes, self.slices)]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.slices))
        require(all(step for _, _, step in self.slices), "a step is zero")
        cuts = zip(x.shape, self.slices)
        return [x.with_shape([None if size is None else _cut(size, *cut).length for size, cut in cuts])]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0][tuple(slice(*cut) for cut in self.slices)]]


class Broadcast(Descriptor):
    """Broadcasts the input against a shape."""

    gives_views = True

    shape: tuple[Length, ...]

    def infer(self, inputs: Infos) -> Infos:
        return [inputs[0].with_shape(broadcast(inputs[0].shape, self.shape))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.broadcast_to(arrays[0], outputs[0].sizes)]


class Tile(Descriptor):
    """Repeats the whole input along each axis."""

    repeats: tuple[Length, ...]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.repeats))
        return [x.with_shape([product(pair) for pair in zip(x.shape, self.repeats)])]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.tile(arrays[0], self.repeats)]
