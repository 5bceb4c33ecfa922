"""Cases for layers with a window or with weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from armlite import layers
from armlite.layers.weighted import Weighted
from armlite.layers.window import reach
from armlite.tensor import Quantization, Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import CHANNELS, CLAMPS, COMMON, MANY, REAL, ROWS, Draw

# "dynamic" is a float input with 8-bit weights; plain "uint8" gives the int32 sums.
_FORMATS = (*COMMON, *COMMON, "qint8", "qint16", "dynamic", "dynamic", "uint8", "float16")


def add_weighted(
    draw: Draw, descriptor: Weighted, x: Tensor, shape: Sequence[int], *, dynamic: bool = False, unusual: bool = False
) -> Tensor:
    """Add the layer, with weights of this shape. The `unusual` choices are those that few model files make."""
    channels = shape[descriptor.channel_axis]
    depth = max(math.prod(shape) // channels, 1)
    if x.dtype.kind == "f" and not dynamic:
        info = TensorInfo(shape, x.dtype)
    elif x.info.quantization or dynamic:
        info = _quantised_weights(draw, x, shape, descriptor.channel_axis, depth, unusual)
    else:
        info = TensorInfo(shape, draw.pick("int8", "uint8"))
    values = draw.fill(info, depth**-0.5)
    operands = [draw.input(info, values, values) if unusual and draw.one_in(9) else draw.constant(info, values)]
    if not draw.one_in(5):
        operands.append(_bias(draw, x, info, channels, depth))
    other_type = unusual and x.dtype.itemsize == 1 and draw.one_in(8)
    return draw.rescaled(descriptor, x, *operands, dtype=draw.pick("int8", "uint8", "int16") if other_type else None)


def _quantised_weights(draw: Draw, x: Tensor, shape: Sequence[int], axis: int, depth: int, unusual: bool) -> TensorInfo:
    unsigned = (x.dtype == np.uint8) != (unusual and draw.one_in(7))
    per_channel = draw.one_in(4) == unsigned
    count = shape[axis] if per_channel else 1
    scales = [draw.scale(draw.random.uniform(0.5, 1.5) / 74 / math.sqrt(depth)) for _ in range(count)]
    offsets = draw.rng.integers(-25, 25, count) if unsigned or (unusual and draw.one_in(4)) else 0
    return TensorInfo(shape, "uint8" if unsigned else "int8", Quantization(scales, offsets + 128 * unsigned, axis))


def _bias(draw: Draw, x: Tensor, weights: TensorInfo, channels: int, depth: int) -> Tensor:
    if x.dtype.kind == "f":
        return draw.constant(TensorInfo((channels,), x.dtype))
    reach = round(math.sqrt(depth) * 20 * 256**x.dtype.itemsize)
    values = draw.rng.integers(-reach, reach, channels, np.int64 if x.dtype.itemsize > 1 else np.int32)
    quantization = None
    if weights.quantization and draw.flavour != "extreme scales":
        quantization = Quantization(np.array(weights.quantization.scale) * x.info.scale, 0, 0)
    return draw.network.constant(values, quantization)


def _one_layer(draw: Draw, kind: type[Weighted], x_shape: Sequence[int], shape: Sequence[int], **fields: Any) -> None:
    form = draw.form(_FORMATS)
    if dynamic := form == "dynamic":
        info = TensorInfo(x_shape)
        fields["dynamic"] = draw.pick("symmetric", "asymmetric", "tensor")
        x = draw.input(info, edges=np.maximum(draw.fill(info), 0) * draw.pick(0, 1, 100))  # NaN has no range
    else:
        x = draw.input(draw.info(x_shape, form))
    add_weighted(draw, kind(clamp=draw.pick(*CLAMPS), **fields), x, shape, dynamic=dynamic, unusual=not draw.plain)


def _window(draw: Draw, dimensions: int) -> tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]:
    """The sizes of the input and of the kernel, and the fields of a sliding layer. Half are the everyday kinds."""
    choice, axes = draw.random.choice, range(dimensions)
    padding: Any
    if draw.one_in(2) or draw.plain:
        extent, stride = draw.pick((1, 1), (1, 1), (3, 1), (3, 1), (3, 2), (5, 1), (5, 2), (2, 2))
        kernel = (extent,) * dimensions
        strides = (stride,) * dimensions
        dilations = (1,) * dimensions
        padding = draw.pick("same", "same", "valid")
    else:
        kernel = tuple(choice((1, 2, 3, 3, 4, 5, 7) if dimensions == 2 else (1, 2, 3)) for _ in axes)
        strides, dilations = (tuple(choice(steps) for _ in axes) for steps in ((1, 1, 2, 3, 4), (1, 1, 2, 3)))
        padding = draw.pick("same", "same_lower", "valid", "given", "given")
        if padding == "given":
            padding = tuple((choice((0, 1, 2, 4)), choice((0, 1, 2, 4))) for _ in axes)
    room = 4 if dimensions == 3 or draw.large else draw.pick(2, 6, 6, 14, 14, 40)
    least = [1 if padding in ("same", "same_lower") else reach(k, d) for k, d in zip(kernel, dilations)]
    sizes = tuple(size + draw.random.randint(0, room) for size in least)
    return sizes, kernel, {"strides": strides, "dilations": dilations, "padding": padding}


def _batched(draw: Draw, sizes: Sequence[int], *channels: int) -> tuple[int, ...]:
    """A batch, the spatial sizes and the counts of channels, of which a large case has one long."""
    return draw.enlarged((draw.batch(), *sizes, *channels), (70, *[ROWS] * len(sizes), *[MANY] * len(channels)))


def _convolution(kind: type[Weighted], dimensions: int, draw: Draw) -> None:
    sizes, kernel, fields = _window(draw, dimensions)
    groups = 1 if draw.plain else draw.pick(1, 1, 1, 1, 1, 2, 3)
    each, made = (-(-draw.pick(*CHANNELS) // groups) for _ in range(2))
    if kind in (layers.TransposeConv2d, layers.TransposeConv3d):
        sizes = tuple(min(size, 11) for size in sizes)
        if draw.one_in(3):
            fields["output_padding"] = [draw.random.randrange(stride) for stride in fields["strides"]]
    *places, each, made = _batched(draw, sizes, each, made)
    _one_layer(draw, kind, (*places, each * groups), (made * groups, *kernel, each), groups=groups, **fields)


generates(layers.Conv2d, breadth=2)(partial(_convolution, layers.Conv2d, 2))
generates(layers.Conv3d)(partial(_convolution, layers.Conv3d, 3))
generates(layers.TransposeConv2d)(partial(_convolution, layers.TransposeConv2d, 2))
generates(layers.TransposeConv3d)(partial(_convolution, layers.TransposeConv3d, 3))


@generates(layers.DepthwiseConv2d, breadth=2)
def _depthwise(draw: Draw) -> None:
    sizes, kernel, fields = _window(draw, 2)
    x_shape = _batched(draw, sizes, draw.pick(*CHANNELS))
    shape = (1, *kernel, x_shape[-1] * (1 if draw.plain else draw.pick(1, 1, 1, 1, 2, 3)))
    _one_layer(draw, layers.DepthwiseConv2d, x_shape, shape, **fields)


@generates(layers.FullyConnected, breadth=2)
def _fully_connected(draw: Draw) -> None:
    depth, made = draw.pick(*CHANNELS, 257, 1030), draw.pick(*CHANNELS, 130)
    rows = (1,) if draw.one_in(4) else draw.shape(0, 3, elements=40)
    if draw.large:
        count, depth, made = draw.enlarged((math.prod(rows), depth, made), (MANY, 4 * MANY, 4 * MANY))
        rows = (count,)
    _one_layer(draw, layers.FullyConnected, (*rows, depth), (made, depth))


@generates(layers.MatMul)
def _matmul(draw: Draw) -> None:
    batch = draw.shape(0, 3, elements=6)
    rows, depth, columns = draw.enlarged([draw.pick(*CHANNELS) for _ in range(3)], [MANY] * 3)
    form = draw.form((*REAL, "int8", "int32"))
    flip_a, flip_b = draw.one_in(4), draw.one_in(2)
    batches = draw.random.sample([batch, draw.narrowed(batch)], 2)
    a = draw.input(draw.info((*batches[0], *((depth, rows) if flip_a else (rows, depth))), form))
    b = draw.operand(draw.info((*batches[1], *((columns, depth) if flip_b else (depth, columns))), form))
    draw.rescaled(layers.MatMul(transpose_a=flip_a, transpose_b=flip_b), a, b)


def _pool(kind: type[layers.Pool2d | layers.Pool3d], draw: Draw) -> None:
    sizes, kernel, fields = _window(draw, kind.dimensions)
    shape = _batched(draw, sizes, draw.pick(*CHANNELS))
    if draw.one_in(6) and not draw.plain:
        kernel, fields = shape[1:-1], {}
    op = draw.pick("max", "max", "max", "average", "average", "average", "l2")
    x = draw.input(draw.info(shape, draw.form(REAL)))
    fields |= {"count_padding": draw.one_in(3), "ceil_mode": draw.one_in(3), "clamp": draw.pick(*CLAMPS)}
    (draw.add if draw.one_in(2) else draw.rescaled)(kind(op=op, kernel=kernel, **fields), x)


generates(layers.Pool2d, breadth=2)(partial(_pool, layers.Pool2d))
generates(layers.Pool3d)(partial(_pool, layers.Pool3d))
