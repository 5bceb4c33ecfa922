"""Layers whose every output comes from one place in each input: copies, and element-by-element arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.sizes import greatest
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Variants, c_type, literal
from armlite_cl.kernels.job import Job, apply, broadcast, strided, write
from armlite_cl.kernels.pointwise import ARITHMETIC, VIEWS, arithmetic_refusal
from armlite_cl.kernels.support import MOVABLE, NUMBERS, register
from armlite_cl.kernels.views import walks

_PARTS_PER_LAUNCH = 12

_FOLDS = {
    "edge": "clamp({at}, 0, {size} - 1)",
    "wrap": "({at} % {size} + {size}) % {size}",
    "reflect": "min(abs({at}) % {mirror}, {mirror} - abs({at}) % {mirror})",
    "symmetric": "min(max({at}, -1 - {at}) % (2 * {size}), 2 * {size} - 1 - max({at}, -1 - {at}) % (2 * {size}))",
}
"""Where each mode of padding finds the value for the position `at`, which may lie outside the axis."""


@register(*VIEWS, layers.Select, dtypes=MOVABLE)
@register(*ARITHMETIC, dtypes=(*NUMBERS, "float16"), check=arithmetic_refusal)
def pointwise(job: Job) -> list[Variants]:
    x, output = job.layer.inputs[0].info, job.layer.outputs[0].info
    # It may be widening a cache, and one with a sliding window starts at any token.
    may_slide = x.dtype == np.float16 and x.rank == 4 and not x.is_fixed
    width = indexing.vector_width(output.sizes[-1] if may_slide and output.shape == x.shape else output.size)
    return [job.each_output("pointwise", width, lambda code, index: apply(code, job.layer, index, width, {}))]


@register(layers.Broadcast, dtypes=MOVABLE)
def expand(job: Job) -> list[Variants]:
    x, output = job.layer.inputs[0], job.layer.outputs[0].info
    width = indexing.vector_width(output.size)
    return [job.each_output("copy", width, lambda code, index: broadcast(code, x, output.sizes, index, width))]


@register(layers.Transpose, layers.Slice, layers.Tile, dtypes=MOVABLE)
def rearrange(job: Job) -> list[Variants]:
    x, (walk,) = job.layer.inputs[0], walks(job.layer)
    width = indexing.vector_width(math.prod(walk.sizes))
    return [job.each_output("copy", width, lambda code, index: strided(code, x, walk, index, width))]


@register(layers.Pad, dtypes=MOVABLE)
def pad(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    x = job.layer.inputs[0].info
    output = job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Pad)
    last = descriptor.pads[-1] if x.rank else (1, 1)
    whole_vectors = descriptor.mode == "constant" or last == (0, 0)
    width = indexing.vector_width(*last, *x.sizes[-1:]) if whole_vectors else 1

    def compute(code: Code, index: str) -> list[str]:
        positions, inside = [], ["1"]
        for place, size, (before, after) in zip(indexing.coordinates(index, output.sizes), x.sizes, descriptor.pads):
            at = code.let("int", f"(int){place} - {before}", "at")
            if (before or after) and descriptor.mode == "constant":
                inside.append(f"(uint){at} < {size}")
            elif before or after:
                at = code.let("int", _FOLDS[descriptor.mode].format(at=at, size=size, mirror=greatest(2 * size - 2, 1)))
            positions.append(f"(uint){at}")
        value = code.read(job.layer.inputs[0]).load(indexing.dot(positions, indexing.dense_strides(x.sizes)), width)
        fill = f"({c_type(x.dtype, width)})({literal(descriptor.fill(x), x.dtype)})"
        return code.lanes(c_type(x.dtype), f"{' && '.join(inside)} ? {value} : {fill}", width)

    return [job.each_output("pad", width, compute)]


class _Parts:
    """Tensors that lie side by side along an axis of a whole. Each gives a run of elements to each of its rows."""

    def __init__(self, whole: Tensor, parts: Sequence[Tensor], axis: int) -> None:
        self.rows = math.prod(whole.info.sizes[: axis % whole.info.rank])
        self.row_size = whole.info.size // self.rows
        self.parts = parts
        self.edges = [0, *itertools.accumulate(part.info.size // self.rows for part in parts)]
        self.width = indexing.vector_width(*self.edges)

    def launches(self, job: Job, label: str, joining: bool) -> list[Variants]:
        numbers = range(len(self.parts))
        batches = [numbers[first : first + _PARTS_PER_LAUNCH] for first in numbers[::_PARTS_PER_LAUNCH]]
        move = functools.partial(self._join if joining else self._cut, job)
        return [job.each(label, self.rows * self._span(batch), functools.partial(move, batch)) for batch in batches]

    def _join(self, job: Job, batch: range, code: Code, item: str) -> None:
        index, cases = self._locate(code, batch, item)
        ctype = c_type(self.parts[0].dtype)
        value = code.let(c_type(self.parts[0].dtype, self.width), "0")
        for header, part, place in cases:
            with code.block(header):
                code.line(f"{value} = {code.read(part).load(place, self.width)};")
        job.store(code, index, code.lanes(ctype, value, self.width))

    def _cut(self, job: Job, batch: range, code: Code, item: str) -> None:
        index, cases = self._locate(code, batch, item)
        whole = job.layer.inputs[0]
        lanes = code.lanes(c_type(whole.dtype), code.read(whole).load(index, self.width), self.width)
        for header, part, place in cases:
            with code.block(header):
                write(part, code, place, lanes)

    def _span(self, batch: range) -> int:
        return (self.edges[batch.stop] - self.edges[batch.start]) // self.width

    def _locate(self, code: Code, batch: range, item: str) -> tuple[str, list[tuple[str, Tensor, str]]]:
        """A work item's index in the whole; and for each part, the test for being in it, and the index there."""
        row, run = indexing.coordinates(item, (self.rows, self._span(batch)))
        column = code.let("uint", f"{self.edges[batch.start]} + {run} * {self.width}", "column")
        cases = []
        for number in batch:
            start, stop = self.edges[number : number + 2]
            header = f"{'if' if number == batch.start else 'else if'} ({column} < {stop})"
            cases.append((header, self.parts[number], f"{row} * {stop - start} + {column} - {start}"))
        return f"{row} * {self.row_size} + {column}", cases


@register(layers.Concat, dtypes=MOVABLE)
def concat(job: Job) -> list[Variants]:
    layer = job.layer
    assert isinstance(layer.descriptor, layers.Concat)
    return _Parts(layer.outputs[0], layer.inputs, layer.descriptor.axis).launches(job, "concat", joining=True)


@register(layers.Split, dtypes=MOVABLE)
def split(job: Job) -> list[Variants]:
    layer = job.layer
    assert isinstance(layer.descriptor, layers.Split)
    return _Parts(layer.inputs[0], layer.outputs, layer.descriptor.axis).launches(job, "split", joining=False)
