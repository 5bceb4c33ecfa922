"""Reading at indices that come from data. A bad one raises a flag, and is read as 0 to stay within the tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from armlite import layers
from armlite.sizes import symbols_in
from armlite_cl.kernels import indexing
from armlite_cl.kernels.blocks import BlockMatrix, matrix_refusal
from armlite_cl.kernels.code import Code, IndexFault, Variants, c_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.support import MOVABLE, register


@register(layers.Gather, dtypes=MOVABLE)
def gather(job: Job) -> list[Variants]:
    descriptor, (x, indices) = job.layer.descriptor, job.layer.input_infos
    assert isinstance(descriptor, layers.Gather)
    axis, shared = descriptor.axis % x.rank, descriptor.batch_dims
    batches, outer = math.prod(x.sizes[:shared]), math.prod(x.sizes[shared:axis])
    return [_take(job, batches, outer, x.sizes[axis : axis + 1], indices.size // batches)]


@register(layers.GatherNd, dtypes=MOVABLE)
def gather_nd(job: Job) -> list[Variants]:
    descriptor, (x, indices) = job.layer.descriptor, job.layer.input_infos
    assert isinstance(descriptor, layers.GatherNd)
    shared, depth = descriptor.batch_dims, indices.sizes[-1]
    batches = math.prod(x.sizes[:shared])
    return [_take(job, batches, 1, x.sizes[shared : shared + depth], indices.size // batches // depth)]


@register(layers.PackedGather, check=matrix_refusal)
def packed_gather(job: Job) -> list[Variants]:
    form, indices = job.layer.descriptor, job.layer.inputs[3]
    assert isinstance(form, layers.PackedGather)
    matrix = BlockMatrix(form, job.layer.inputs[:3])
    fault = _index_fault(job, (matrix.rows,))

    def compute(code: Code, index: str) -> list[str]:
        pick, depth = indexing.coordinates(index, (indices.info.size, form.depth))
        row = _checked(code, code.read(indices).load(pick), indices.dtype, matrix.rows, fault)
        return [matrix.load(code, row, depth)]

    return [job.each_output(f"gather of {form.bits} bits", 1, compute)]


def _take(job: Job, batches: int, outer: int, indexed: tuple[int, ...], picks: int) -> Variants:
    """Data `[batches, outer, *indexed, inner]` and indices `[batches, picks, len(indexed)]` give an output of
    `[batches, outer, picks, inner]`."""
    x, indices = job.layer.inputs
    inner = x.info.size // (batches * outer * math.prod(indexed))
    width = indexing.vector_width(inner)
    fault = _index_fault(job, indexed)

    def compute(code: Code, index: str) -> list[str]:
        batch, row, pick, element = indexing.coordinates(index, (batches, outer, picks, inner))
        positions = []
        for axis, size in enumerate(indexed):
            given = code.read(indices).load(f"({batch} * {picks} + {pick}) * {len(indexed)} + {axis}")
            positions.append(_checked(code, given, indices.dtype, size, fault))
        strides = indexing.dense_strides((batches, outer, *indexed, inner))
        place = indexing.dot([batch, row, *positions, element], strides)
        return code.lanes(c_type(x.dtype), code.read(x).load(place, width), width)

    return job.each_output("gather", width, compute)


def _index_fault(job: Job, indexed: tuple[int, ...]) -> IndexFault:
    sizes = f"a size of {indexed[0]}" if len(indexed) == 1 else f"the sizes {indexed}"
    bound = "" if symbols_in(indexed) else f" for {sizes}"
    return IndexFault(f"layer {job.layer.name!r}: an index is out of range{bound}; check the input")


def _checked(code: Code, index: str, dtype: np.dtype[Any], size: int, fault: IndexFault) -> str:
    """An index from data as a position on its axis."""
    signed = "long" if dtype.itemsize == 8 else "int"
    at = code.let(signed, index, "at")
    if dtype.kind == "i":
        code.line(f"if ({at} < 0) {at} += {size};")
    with code.block(f"if ((u{signed}){at} >= {size})"):
        code.fail(fault)
        code.line(f"{at} = 0;")
    return f"(uint){at}"
