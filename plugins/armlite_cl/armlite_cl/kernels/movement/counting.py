"""Layers that turn sizes into values, and values into sizes."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite_cl.kernels.code import Code, Computed, Variants, c_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.support import INTEGERS, register


@register(layers.SizeList, dtypes=["float32", *INTEGERS])
def size_list(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    assert isinstance(descriptor, layers.SizeList)
    values = Computed("numbers", (descriptor.dtype.name, *descriptor.values))
    return [job.each_output("sizes", 1, lambda code, index: [code.computed(values, descriptor.dtype).load(index)])]


@register(layers.ReadSizes, dtypes=INTEGERS)
def read_sizes(job: Job) -> list[Variants]:
    """The host reads the copy when the kernels are done."""
    return [job.each_output("sizes", 1, lambda code, index: [code.read(job.layer.inputs[0]).load(index)])]


@register(layers.Range, dtypes=INTEGERS)
def count(job: Job) -> list[Variants]:
    start, _, step = job.layer.inputs
    wraps = c_type(np.uint64 if start.dtype.itemsize == 8 else np.uint32)

    def compute(code: Code, index: str) -> list[str]:
        return [f"({wraps}){code.read(start).load('0')} + ({wraps}){code.read(step).load('0')} * {index}"]

    return [job.each_output("range", 1, compute)]
