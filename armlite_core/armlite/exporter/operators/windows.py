"""The geometry of sliding windows, and pooling. Here the channels are first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, computes, writes
from armlite.exporter.values import NoForm, Value, cast, constant, in_floats, joined, node, padded, since, size_along
from armlite.layers.pooling import Pooling
from armlite.layers.window import Sliding, reach


def window(op: Sliding, sizes: Sequence[int | None], kernel: Sequence[int | None]) -> dict[str, Any]:
    """The attributes that convolutions and pools share. The padding is in numbers unless it follows an open size.

    Runtimes get that right only for plain windows. For others there is neither, and `with_same_padding` must add it.
    """
    strides, dilations = op.steps()
    attributes: dict[str, Any] = {"strides": strides, "dilations": dilations if max(dilations) > 1 else None}
    attributes["kernel_shape"] = None if None in kernel else kernel
    pads = []
    for axis, (size, extent) in enumerate(zip(sizes, kernel)):
        if not isinstance(op.padding, str) or op.padding == "valid":
            pads.append((0, 0) if isinstance(op.padding, str) else op.padding[axis])
        elif extent is not None and (size is not None or 1 in (strides[axis], extent)):
            pads.append(op.slide(axis, size or 1, extent)[1])
        elif None in kernel or (max(dilations) == 1 and all(step <= (n or 0) for step, n in zip(strides, kernel))):
            return attributes | {"auto_pad": "SAME_UPPER" if op.padding == "same" else "SAME_LOWER"}
        else:
            return attributes
    return attributes | {"pads": [pair[side] for side in (0, 1) for pair in pads]}


def lacks_padding(attributes: Mapping[str, Any]) -> bool:
    return attributes.keys().isdisjoint(("pads", "auto_pad"))


def with_same_padding(x: Value, op: Sliding, kernel: Sequence[int], fill: float = 0) -> Value:
    strides, dilations = (np.array(steps, np.int64) for steps in op.steps())
    sizes = node("Shape", x, start=2)
    last_start = (sizes - 1) / strides * strides
    total = node("Max", last_start + ((np.array(kernel) - 1) * dilations + 1) - sizes, 0)
    before = total / 2 if op.padding == "same" else total - total / 2
    return node("Pad", x, joined([[0, 0], before, [0, 0], total - before], 0), fill)


@writes(layers.Pool2d, layers.Pool3d)
def pool(call: Call, op: Pooling, x: Value) -> Results:
    if op.op == "average" and max(op.dilations, default=1) > 1:  # ONNX Runtime would fuse it into one that has none
        x = in_floats(x, call.x)
        return call.stored(_pooled(call, op, cast(x, np.promote_types(x.dtype, np.float32))))
    return call.stored(_pooled(call, op, *call.reals([x])))


def _pooled(call: Call, op: Pooling, x: Value) -> Value:
    attributes = window(op, call.x.shape[2:], op.kernel)
    sizes, pads = call.y.shape[2:], attributes.get("pads", ())
    is_ceil = op.ceil_mode and (None in sizes or list(sizes) != op.output_sizes(call.x.shape[2:], op.kernel))
    is_padded_apart = lacks_padding(attributes) or any(amount >= n for amount, n in zip(pads, op.kernel * 2))

    def pooled(kind: str, values: Value, fill: float = 0, **more: int) -> Value:
        if lacks_padding(attributes):
            return node(kind, with_same_padding(values, op, op.kernel, fill), **attributes)
        if is_padded_apart:  # runtimes take no padding as large as the window
            values = padded(values, call.x.rank, dict(enumerate(zip(pads, pads[op.dimensions :]), 2)), fill)
            return node(kind, _with_overhang(call, op, values, min(fill, 0)), **attributes | {"pads": None})
        y = node(kind, values, ceil_mode=int(is_ceil) or None, **attributes, **more)
        return since(22, y) if is_ceil and _drops_a_window(call, op, pads) else y

    if op.op == "max":
        if x.dtype.kind == "f":
            return pooled("MaxPool", x, -math.inf)
        real = cast(x, np.promote_types(call.x.dtype, np.float32))
        return pooled("MaxPool", real, np.iinfo(call.x.dtype).min)
    values = x * x if op.op == "l2" else x
    mean = pooled("AveragePool", values, count_include_pad=int(op.count_padding))
    if is_padded_apart:
        ones = node("Expand", constant(1, x.dtype), joined([[1, 1], node("Shape", x, start=2)], 0))
        mean = mean / node("Max", pooled("AveragePool", ones, int(op.count_padding)), 1 / math.prod(op.kernel))
    return node("Sqrt", mean) if op.op == "l2" else mean


def _drops_a_window(call: Call, op: Pooling, pads: Sequence[int]) -> bool:
    """Whether rounding up would start a last one in the padding. Older opsets count that one."""
    axes = zip(call.x.shape[2:], call.y.shape[2:], op.kernel, *op.steps(), pads, pads[op.dimensions :])
    return any(
        size and count and reach(kernel, dilation, count, stride) < before + size + after
        for size, count, kernel, stride, dilation, before, after in axes
    )


def _with_overhang(call: Call, op: Pooling, x: Value, fill: float) -> Value:
    """The padded input, made as long as the last window needs."""
    if not op.ceil_mode:
        return x
    if None in call.x.shape[2:]:
        raise NoForm("its padding is as large as its window, and its sizes are open")
    slid = op.window([call.x.with_shape((1, *call.x.shape[2:], 1))])
    ends = [slid.reach(axis, count) - slid.input[axis] - sum(slid.pads[axis]) for axis, count in enumerate(slid.output)]
    return padded(x, call.x.rank, {axis: (0, end) for axis, end in enumerate(ends, 2)}, fill)


@computes(layers.RoiAlign)
def roi_align(call: Call, op: layers.RoiAlign, x: Value, boxes: Value, pictures: Value) -> Results:
    pictures = cast(pictures, np.int64)
    return node(
        "RoiAlign",
        x,
        boxes,
        node("Where", node("Less", pictures, 0), pictures + size_along(x, 0, call.x.shape[0]), pictures),
        mode="max" if op.op == "max" else "avg",
        output_height=op.size[0],
        output_width=op.size[1],
        sampling_ratio=op.samples,
        spatial_scale=op.scale,
        coordinate_transformation_mode="half_pixel" if op.half_pixel else "output_half_pixel",
    )
