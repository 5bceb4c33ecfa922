"""Reading at indices that come from data. A bad one raises a flag, and is read as 0 to stay within the tensor."""

from __future__ import annotations

import math

from armlite import layers
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, IndexFault, Variants, c_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.support import LAYERS, MOVABLE


@LAYERS.register(layers.Gather, dtypes=MOVABLE)
def gather(job: Job) -> list[Variants]:
    descriptor, (x, indices) = job.layer.descriptor, job.layer.input_infos
    assert isinstance(descriptor, layers.Gather)
    axis, shared = descriptor.axis % x.rank, descriptor.batch_dims
    batches, outer = math.prod(x.sizes[:shared]), math.prod(x.sizes[shared:axis])
    return [_take(job, batches, outer, x.sizes[axis : axis + 1], indices.size // batches)]


@LAYERS.register(layers.GatherNd, dtypes=MOVABLE)
def gather_nd(job: Job) -> list[Variants]:
    descriptor, (x, indices) = job.layer.descriptor, job.layer.input_infos
    assert isinstance(descriptor, layers.GatherNd)
    shared, depth = descriptor.batch_dims, indices.sizes[-1]
    batches = math.prod(x.sizes[:shared])
    return [_take(job, batches, 1, x.sizes[shared : shared + depth], indices.size // batches // depth)]


def _take(job: Job, batches: int, outer: int, indexed: tuple[int, ...], picks: int) -> Variants:
    """Data `[batches, outer, *indexed, inner]` and indices `[batches, picks, len(indexed)]` give an output of
    `[batches, outer, picks, inner]`."""
    x, indices = job.layer.inputs
    inner = x.info.size // (batches * outer * math.prod(indexed))
    width = indexing.vector_width(inner)
    sizes = f"a size of {indexed[0]}" if len(indexed) == 1 else f"the sizes {indexed}"
    fault = IndexFault(f"layer {job.layer.name!r}: an index is out of range for {sizes}; check the input")

    def compute(code: Code, index: str) -> list[str]:
        batch, row, pick, element = indexing.coordinates(index, (batches, outer, picks, inner))
        positions = []
        for axis, size in enumerate(indexed):
            given = code.read(indices).load(f"({batch} * {picks} + {pick}) * {len(indexed)} + {axis}")
            at = code.let("long", given, "at")
            if indices.dtype.kind == "i":
                code.line(f"if ({at} < 0) {at} += {size};")
            with code.block(f"if ((ulong){at} >= {size})"):
                code.line(f"atomic_or({code.argument(fault, 'int', writable=True).name}, 1);")
                code.line(f"{at} = 0;")
            positions.append(f"(uint){at}")
        strides = indexing.dense_strides((batches, outer, *indexed, inner))
        place = indexing.dot([batch, row, *positions, element], strides)
        return code.lanes(c_type(x.dtype), code.read(x).load(place, width), width)

    return job.each_output("gather", width, compute)
