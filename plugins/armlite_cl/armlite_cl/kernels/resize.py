"""Resizing, from the tables of source positions and weights that the layer itself provides."""

from __future__ import annotations

import contextlib

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite.layers.resize import WEIGHT_BITS
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Variants, c_type, vector_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.support import LAYERS, MOVABLE


def _refusal(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Resize)
    if descriptor.op == "nearest" or source.dtype == np.float32 or descriptor.is_fixed_point(source):
        return None
    return f"no exact {descriptor.op} resize of this kind for {source.dtype}"


@LAYERS.register(layers.Resize, dtypes=MOVABLE, check=_refusal)
def resize(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    x = job.layer.inputs[0]
    output = job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Resize)
    axes = descriptor.moved_axes(x.info)
    fixed = descriptor.is_fixed_point(x.info)
    taps = {axis: (descriptor.integer_taps if fixed else descriptor.taps)(axis, x.info.sizes[axis]) for axis in axes}
    width = indexing.vector_width(x.info.sizes[-1]) if axes and axes[-1] != x.info.rank - 1 else 1
    scalar = "int" if fixed else "float"

    def tables(code: Code, axis: int) -> tuple[str, str]:
        places, weights = taps[axis]
        return (
            code.table(("places", axis), lambda: places.astype(np.uint32)).name,
            code.table(("weights", axis), lambda: weights.astype(np.int32 if fixed else np.float32)).name,
        )

    def load(code: Code, positions: list[str]) -> str:
        return code.read(x).load(indexing.dot(positions, indexing.dense_strides(x.info.sizes)), width)

    def pick(code: Code, index: str) -> list[str]:
        positions = indexing.coordinates(index, output.sizes)
        for axis in axes:
            positions[axis] = f"{tables(code, axis)[0]}[{positions[axis]}]"
        return code.lanes(c_type(x.dtype), load(code, positions), width)

    def blend(code: Code, index: str) -> list[str]:
        positions, weight = indexing.coordinates(index, output.sizes), "1"
        total = code.let(vector_type(scalar, width), "0", "total")
        with contextlib.ExitStack() as loops:
            for axis in axes:
                count = taps[axis][0].shape[1]
                places, weights = tables(code, axis)
                tap = loops.enter_context(code.loop("tap", count, unroll=count == 2))
                entry = code.let("uint", f"{positions[axis]} * {count} + {tap}", "entry")
                positions[axis] = f"{places}[{entry}]"
                weight = code.let(scalar, f"{weight} * {weights}[{entry}]")
            code.line(f"{total} += convert_{vector_type(scalar, width)}({load(code, positions)}) * {weight};")
        bits = WEIGHT_BITS * len(axes)
        return code.lanes(scalar, f"({total} + {1 << bits >> 1}) >> {bits}" if fixed else total, width)

    return [job.each_output(f"{descriptor.op} resize", width, pick if descriptor.op == "nearest" else blend)]
