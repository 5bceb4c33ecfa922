"""Resizing, from the tables of source positions and weights that the layer itself provides."""

from __future__ import annotations

import contextlib

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite.layers import WEIGHT_BITS
from armlite.sizes import Dim, hint, mapped, symbols_in
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Computed, Variants, c_type, vector_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.support import MOVABLE, register
from armlite_cl.kernels.tables import RESIZE_FIELDS


def _refusal(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Resize)
    axes = descriptor.moved_axes(source)
    if descriptor.antialias and any(symbols_in((source.shape[axis], descriptor.sizes[axis])) for axis in axes):
        return "how many values it blends depends on an open size"
    if descriptor.op == "nearest" or source.dtype == np.float32 or descriptor.is_fixed_point(source):
        return None
    return f"no exact {descriptor.op} resize of this kind for {source.dtype}"


@register(layers.Resize, dtypes=MOVABLE, check=_refusal)
def resize(job: Job) -> list[Variants]:
    descriptor = job.layer.descriptor
    x = job.layer.inputs[0]
    output = job.layer.outputs[0].info
    assert isinstance(descriptor, layers.Resize)
    axes = descriptor.moved_axes(x.info)
    fixed = descriptor.is_fixed_point(x.info)
    scales = descriptor.scales or (None,) * x.info.rank
    width = indexing.vector_width(x.info.sizes[-1]) if axes and axes[-1] != x.info.rank - 1 else 1
    scalar = "int" if fixed else "float"

    def table(code: Code, axis: int, dtype: str) -> str:
        """Of positions as uint32, or of weights."""
        fields = (getattr(descriptor, name) for name in RESIZE_FIELDS)
        taps = Computed("resize", (dtype, x.info.sizes[axis], output.sizes[axis], scales[axis], *fields))
        return code.computed(taps, dtype).name

    def load(code: Code, positions: list[str]) -> str:
        return code.read(x).load(indexing.dot(positions, indexing.dense_strides(x.info.sizes)), width)

    def pick(code: Code, index: str) -> list[str]:
        positions = indexing.coordinates(index, output.sizes)
        for axis in axes:
            positions[axis] = f"{table(code, axis, 'uint32')}[{positions[axis]}]"
        return code.lanes(c_type(x.dtype), load(code, positions), width)

    def blend(code: Code, index: str) -> list[str]:
        positions, weight = indexing.coordinates(index, output.sizes), "1"
        total = code.let(vector_type(scalar, width), "0", "total")
        with contextlib.ExitStack() as loops:
            for axis in axes:
                count = mapped(descriptor, hint).taps(axis, hint(x.info.sizes[axis]))[0].shape[1]
                places, weights = table(code, axis, "uint32"), table(code, axis, f"{scalar}32")
                tap = loops.enter_context(code.loop("tap", count, unroll=count == 2))
                old, new = x.info.sizes[axis], output.sizes[axis]
                if isinstance(new - old, Dim) and scales[axis] in (None, 1.0):  # a weight of 0 would spread NaN
                    code.line(f"if ({old} == {new} && {tap} != {count // 2 - 1}) continue;")
                entry = code.let("uint", f"{positions[axis]} * {count} + {tap}", "entry")
                positions[axis] = f"{places}[{entry}]"
                weight = code.let(scalar, f"{weight} * {weights}[{entry}]")
            code.line(f"{total} += convert_{vector_type(scalar, width)}({load(code, positions)}) * {weight};")
        bits = WEIGHT_BITS * len(axes)
        return code.lanes(scalar, f"({total} + {1 << bits >> 1}) >> {bits}" if fixed else total, width)

    return [job.each_output(f"{descriptor.op} resize", width, pick if descriptor.op == "nearest" else blend)]
