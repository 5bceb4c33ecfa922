"""Tensors that are never stored: a load from one is a load from those that it is made of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Reader, pack
from armlite_cl.kernels.sizes import common_factor


class Walk(NamedTuple):
    """An order in which to read a tensor."""

    sizes: Sequence[int]
    strides: Sequence[int]
    start: int = 0


def walks(layer: Layer) -> list[Walk]:
    """For each output of a layer that only rearranges its input."""
    descriptor, x = layer.descriptor, layer.inputs[0].info
    sizes, strides = layer.outputs[0].info.sizes, indexing.dense_strides(x.sizes)
    match descriptor:
        case layers.Transpose():
            return [Walk(sizes, [strides[axis] for axis in descriptor.permutation])]
        case layers.Slice():
            cuts = list(zip(descriptor.cuts(x.sizes), strides))
            steps = [0 if cut.length == 1 else cut.step * stride for cut, stride in cuts]
            return [Walk(sizes, steps, sum(cut.start * stride for cut, stride in cuts))]
        case layers.Tile():
            sizes = tuple(size for pair in zip(descriptor.repeats, x.sizes) for size in pair)
            return [Walk(sizes, [step for stride in strides for step in (0, stride)])]
    assert isinstance(descriptor, layers.Split)
    parts, axis = [info.sizes for info in layer.output_infos], descriptor.axis
    starts = itertools.accumulate((sizes[axis] for sizes in parts), initial=0)
    return [Walk(sizes, strides, start * strides[axis]) for sizes, start in zip(parts, starts)]


def _elements(reader: Reader, words: int) -> int:
    return words * (2 if reader.ctype == "float" else 4)


class Strided(Reader):
    def __init__(self, source: Tensor, walk: Walk, code: Code) -> None:
        self._code, self._source, self._walk = code, code.read(source), walk
        self.ctype = self._source.ctype

    def load(self, index: str, width: int = 1) -> str:
        if width == 1 or indexing.runs_in(width, *self._walk):
            return self._source.load(self._place(index), width)
        return pack(self.ctype, [self.load(f"{index} + {lane}") for lane in range(width)])

    def words(self, index: str, count: int) -> str:
        if indexing.runs_in(_elements(self, count), *self._walk):
            return self._source.words(self._place(index), count)
        return super().words(index, count)

    def _place(self, index: str) -> str:
        sizes, strides, start = self._walk
        return f"{start} + {indexing.offset(self._code.let('uint', index, 'index'), sizes, strides)}"


class Joined(Reader):
    """The output of a concatenation."""

    def __init__(self, layer: Layer, code: Code) -> None:
        assert isinstance(layer.descriptor, layers.Concat)
        self._code, self._parts = code, [code.read(part) for part in layer.inputs]
        self.ctype = self._parts[0].ctype
        self._rows = math.prod(layer.outputs[0].info.sizes[: layer.descriptor.axis])
        self._edges = [0, *itertools.accumulate(info.size // self._rows for info in layer.input_infos)]

    def load(self, index: str, width: int = 1) -> str:
        if common_factor(*self._edges) % width:
            return pack(self.ctype, [self.load(f"{index} + {lane}") for lane in range(width)])
        return self._choose(index, lambda part, place: part.load(place, width))

    def words(self, index: str, count: int) -> str:
        if common_factor(*self._edges) % _elements(self, count):
            return super().words(index, count)
        return self._choose(index, lambda part, place: part.words(place, count))

    def _choose(self, index: str, load: Callable[[Reader, str], str]) -> str:
        code, text = self._code, ""
        places = indexing.coordinates(code.let("uint", index, "index"), (self._rows, self._edges[-1]))
        row, column = (code.let("uint", place) for place in places)
        for part, (start, stop) in zip(self._parts, itertools.pairwise(self._edges)):
            value = load(part, f"{row} * {stop - start} + {column} - {start}")
            text += f"{column} < {stop} ? {value} : " if stop != self._edges[-1] else value
        return f"({text})"


class Multiplied(Reader):
    """The product of two float tensors, as a gate makes."""

    ctype = "float"

    def __init__(self, layer: Layer, code: Code) -> None:
        sizes = layer.outputs[0].info.sizes
        self._factors = [
            Strided(factor, Walk(sizes, indexing.broadcast_strides(factor.info.sizes, sizes)), code)
            for factor in layer.inputs
        ]

    def load(self, index: str, width: int = 1) -> str:
        return f"({' * '.join(factor.load(index, width) for factor in self._factors)})"


class Widened(Reader):
    """A float16 tensor as float32."""

    ctype = "float"

    def __init__(self, source: Tensor, code: Code) -> None:
        self._source = code.read(source)

    def load(self, index: str, width: int = 1) -> str:
        halves = self._source.load(index, width)
        return f"unpack_halves({halves}).x" if width == 1 else f"widen4(as_uint2({halves}))"
