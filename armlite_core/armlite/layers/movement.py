"""Layers that move values of any type without changing them. None of them requantises."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.graph import Graph
from armlite.layers.checks import axis_index, broadcast, common_size, product, require_alike, require_rank
from armlite.tensor import Array, Size, Tensor, TensorInfo

SizeOrRest = Annotated[int, Field(ge=-1)]


class Reshape(Descriptor):
    """The same values in a new shape, in which one size may be -1 for whatever is left."""

    gives_views = True

    shape: tuple[SizeOrRest, ...]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require(self.shape.count(-1) <= 1, f"only one size of {self.shape} may be -1")
        total = product(x.shape)
        fixed = product([size for size in self.shape if size != -1]) or 0
        if total is not None and (not fixed or total % fixed if -1 in self.shape else total != fixed):
            raise ArmliteError(f"cannot reshape {x.shape}, which holds {total} values, to {self.shape}")
        rest = None if total is None else total // (fixed or 1)
        return [x.with_shape(tuple(rest if size == -1 else size for size in self.shape))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0].reshape(outputs[0].sizes)]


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

    pads: tuple[tuple[Size, Size], ...]
    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant"
    value: int | float | None = None
    """The constant as it is stored. Left out, it is the zero point."""

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.pads))
        if self.mode != "constant":
            require(all(size != 0 or pad == (0, 0) for size, pad in zip(x.shape, self.pads)), "an empty axis is padded")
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
    parts: Annotated[int, Field(gt=0, le=1 << 16)] | Annotated[tuple[SizeOrRest, ...], Field(min_length=1)]

    def sizes(self, total: int) -> list[int]:
        if isinstance(self.parts, int):
            require(total % self.parts == 0, f"{total} does not divide into {self.parts} equal parts")
            return [total // self.parts] * self.parts
        rest = total - sum(size for size in self.parts if size != -1)
        fits = rest >= 0 and self.parts.count(-1) == 1 if -1 in self.parts else rest == 0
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
    """Joins tensors of one type and quantisation along an axis."""

    arity = (1, None)

    axis: int

    def infer(self, inputs: Infos) -> Infos:
        first = inputs[0]
        require_alike(*inputs)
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
        return [np.concatenate(arrays, self.axis)]


class Slice(Descriptor):
    """Takes `start:stop:step` on each axis, with the meaning that Python gives it."""

    gives_views = True

    slices: tuple[tuple[int | None, int | None, int], ...]

    def ranges(self, sizes: Sequence[int]) -> list[range]:
        """The indices taken on each axis."""
        return [range(size)[slice(*cut)] for size, cut in zip(sizes, self.slices)]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.slices))
        require(all(step for _, _, step in self.slices), "a step is zero")
        cuts = zip(x.shape, self.slices)
        return [x.with_shape([None if size is None else len(range(size)[slice(*cut)]) for size, cut in cuts])]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [arrays[0][tuple(slice(*cut) for cut in self.slices)]]


class Broadcast(Descriptor):
    """Broadcasts the input against a shape."""

    gives_views = True

    shape: tuple[Size, ...]

    def infer(self, inputs: Infos) -> Infos:
        return [inputs[0].with_shape(broadcast(inputs[0].shape, self.shape))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.broadcast_to(arrays[0], outputs[0].sizes)]


class Tile(Descriptor):
    """Repeats the whole input along each axis."""

    repeats: tuple[Size, ...]

    def infer(self, inputs: Infos) -> Infos:
        (x,) = inputs
        require_rank(x, len(self.repeats))
        return [x.with_shape([product(pair) for pair in zip(x.shape, self.repeats)])]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.tile(arrays[0], self.repeats)]


class ShapeOf(Descriptor):
    """The input's shape, as int64."""

    def infer(self, inputs: Infos) -> Infos:
        return [TensorInfo((inputs[0].rank,), np.int64)]

    def simplify(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor] | Descriptor:
        if len(inputs) == 1 and inputs[0].info.is_static:
            return [graph.constant(np.array(inputs[0].shape, np.int64))]
        return self

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        return [np.array(arrays[0].shape, np.int64)]
