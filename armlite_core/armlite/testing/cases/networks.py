"""Cases of several layers: the patterns that backends fuse, and random graphs with branches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from armlite import layers
from armlite.layers.window import Padding
from armlite.tensor import Tensor, TensorInfo
from armlite.testing.cases.arithmetic import unary
from armlite.testing.cases.catalogue import generates
from armlite.testing.cases.movement import cuts, margins, regrouped
from armlite.testing.cases.weighted import add_weighted
from armlite.testing.draw import CHANNELS, CLAMPS, COMMON, ROWS, Draw, format_of

# Only continuous functions: after a step, a rounding error in a float would become a large one.
_ACTIVATIONS = ("clamp", "clamp", "hard_swish", "logistic", "tanh", "leaky_relu", "silu", "gelu", "hard_sigmoid")


def _picture(draw: Draw) -> Tensor:
    draw.flavour = "ties" if draw.flavour == "ties" else "ordinary"
    reach = draw.pick(4, 9, 16, 40)
    reach = 4 if draw.large else reach
    height, width = draw.enlarged([draw.random.randint(reach // 2, reach) for _ in range(2)], (ROWS, ROWS))
    return draw.input(draw.info((draw.pick(1, 1, 2), height, width, draw.pick(*CHANNELS)), draw.form(COMMON)))


def _expose_some(draw: Draw) -> None:
    """Fusion must not lose an intermediate tensor that is also an output."""
    if draw.one_in(3):
        draw.network.output(draw.random.choice(draw.network.layers).outputs[0])


def _conv(
    draw: Draw, x: Tensor, channels: int = 0, kernel: int = 0, stride: int = 1, padding: Padding = "same"
) -> Tensor:
    kernel = kernel or draw.random.choice((1, 1, 3))
    depth = x.info.sizes[3]
    descriptor = layers.Conv2d(strides=(stride, stride), padding=padding, clamp=draw.random.choice(CLAMPS))
    return add_weighted(draw, descriptor, x, (channels or draw.random.choice(CHANNELS), kernel, kernel, depth))


def _depthwise(draw: Draw, x: Tensor, stride: int = 1) -> Tensor:
    kernel, clamp = draw.random.choice((3, 3, 5)), draw.random.choice(CLAMPS)
    dilation = draw.random.choice((1, 1, 1, 2))
    descriptor = layers.DepthwiseConv2d(strides=(stride,) * 2, dilations=(dilation,) * 2, padding="same", clamp=clamp)
    return add_weighted(draw, descriptor, x, (1, kernel, kernel, x.info.sizes[3]))


def _dense(draw: Draw, x: Tensor, width: int) -> Tensor:
    return add_weighted(draw, layers.FullyConnected(), x, (width, x.info.sizes[-1]))


def _activation(draw: Draw, x: Tensor) -> Tensor:
    return draw.rescaled(unary(draw, draw.random.choice(_ACTIVATIONS)), x)


def _combine(draw: Draw, a: Tensor, b: Tensor, op: Any = None) -> Tensor:
    op = op or draw.random.choice(("add", "add", "sub", "mul", "maximum"))
    return draw.rescaled(layers.Elementwise(op=op, clamp=draw.random.choice(CLAMPS)), *draw.random.sample([a, b], 2))


def _with_constant(draw: Draw, x: Tensor) -> Tensor:
    return _combine(draw, x, draw.constant(draw.info(draw.narrowed(x.info.sizes), format_of(x))))


def _pool(draw: Draw, x: Tensor) -> Tensor:
    op, stride = draw.pick("max", "average"), draw.pick(1, 2)
    return draw.add(layers.Pool2d(op=op, kernel=(3, 3), strides=(stride, stride), padding="same"), x)[0]


def _gate(draw: Draw, x: Tensor) -> Tensor:
    """Squeeze and excite."""
    mean = draw.rescaled(layers.Reduce(op="mean", axes=(1, 2), keep_dims=True), x)
    weight = draw.rescaled(layers.Unary(op="logistic"), _conv(draw, mean, x.info.sizes[3], 1))
    return _combine(draw, x, weight, "mul")


def _join(draw: Draw, parts: list[Tensor], axis: int) -> Tensor:
    first = parts[0]
    if common := first.info.quantization:
        requantize = layers.Quantize(dtype=first.dtype, quantization=common)
        parts = [part if part.info.quantization == common else draw.add(requantize, part)[0] for part in parts]
    return draw.add(layers.Concat(axis=axis), *parts)[0]


def _split(draw: Draw, x: Tensor, axis: int) -> list[Tensor]:
    total = x.info.sizes[axis]
    return list(draw.add(layers.Split(axis=axis, parts=tuple(cuts(draw, total, min(total, draw.pick(2, 3))))), x))


def _pad(draw: Draw, x: Tensor) -> Tensor:
    pads = ((0, 0), margins(draw), margins(draw), (0, draw.pick(0, 0, 3, 8)))
    return draw.add(layers.Pad(pads=pads), x)[0]


def _transpose(draw: Draw, x: Tensor) -> Tensor:
    return draw.add(layers.Transpose(permutation=(0, *draw.random.sample((1, 2, 3), 3))), x)[0]


@generates("residual")
def _residual(draw: Draw) -> None:
    x = _picture(draw)
    x = _conv(draw, x) if draw.one_in(2) else x
    y = _activation(draw, _conv(draw, x)) if draw.one_in(2) else x
    total = _combine(draw, _conv(draw, y, x.info.sizes[3]), x, "add")
    (_conv if draw.one_in(3) else _activation)(draw, total)
    _expose_some(draw)


@generates("bottleneck")
def _bottleneck(draw: Draw) -> None:
    x = _picture(draw)
    for _ in range(draw.pick(1, 2)):
        y = _conv(draw, x, min(x.info.sizes[3] * draw.pick(2, 3, 6), 144), 1)
        y = _depthwise(draw, _activation(draw, y) if draw.one_in(3) else y, draw.pick(1, 1, 2))
        y = _conv(draw, _gate(draw, y) if draw.one_in(4) else y, x.info.sizes[3], 1)
        x = _combine(draw, x, y, "add") if x.shape == y.shape else y
    _expose_some(draw)


@generates("chain")
def _chain(draw: Draw) -> None:
    made = [_picture(draw)]
    if draw.one_in(2):
        made = [draw.pick(_conv, _depthwise, _pool)(draw, made[0])]
    for _ in range(draw.pick(2, 3, 5)):
        step = draw.random.choice((_activation, _with_constant, None))
        made.append(step(draw, made[-1]) if step else _combine(draw, made[-1], draw.random.choice(made)))
    if made[-1].info.quantization and draw.one_in(2):
        draw.add(layers.Dequantize(), made[-1])
    _expose_some(draw)


@generates("views")
def _views(draw: Draw) -> None:
    x, axis = _picture(draw), draw.pick(3, 3, 1, 2)
    parts = _split(draw, _conv(draw, x) if draw.one_in(2) else x, axis)
    parts[0] = draw.pick(_activation, _depthwise)(draw, parts[0])
    parts += parts[:1] if draw.one_in(3) else []
    y = _join(draw, draw.random.sample(parts, len(parts)), axis)
    y = draw.pick(_pad, _transpose, _pool)(draw, y)
    y = _conv(draw, y, kernel=1 if min(y.info.sizes[1:3]) < 3 else 3, padding="valid") if draw.one_in(2) else y
    draw.add(layers.Reshape(shape=tuple(regrouped(draw, y.info.sizes))), y)
    _expose_some(draw)


@generates("classifier")
def _classifier(draw: Draw) -> None:
    y = _conv(draw, _picture(draw), stride=2)
    if draw.one_in(2):
        y = draw.rescaled(layers.Reduce(op="mean", axes=(1, 2)), y)
    else:
        (y,) = draw.add(layers.Pool2d(op="average", kernel=y.info.sizes[1:3]), y)
        (y,) = draw.add(layers.Reshape(shape=(-1, y.info.sizes[3])), y)
    draw.rescaled(layers.Softmax(), _dense(draw, y, draw.pick(2, 10, 70)))
    _expose_some(draw)


@generates("transformer")
def _transformer(draw: Draw) -> None:
    heads, size = draw.pick(1, 2, 3), draw.pick(5, 8, 32)
    width = heads * size
    x = draw.input(TensorInfo((draw.pick(1, 2), ROWS if draw.large else draw.pick(1, 7, 33), width)))
    projections = [_dense(draw, x, width) for _ in range(3)]
    (mixed,) = draw.add(layers.Attention(heads=heads, scale=0.3 * size**-0.5), *projections)
    (total,) = draw.add(layers.Elementwise(op="add"), _dense(draw, mixed, width), x)
    (y,) = draw.add(layers.Normalize(op="layer"), total, *(draw.constant(TensorInfo((width,))) for _ in range(2)))
    (hidden,) = draw.add(layers.Unary(op=draw.pick("gelu", "gelu_tanh")), _dense(draw, y, 2 * width))
    _combine(draw, _dense(draw, hidden, width), y, "add")
    _expose_some(draw)


@generates("graph")
def _graph(draw: Draw) -> None:
    steps: list[Callable[[Draw, Tensor], Tensor]] = [_conv, _depthwise, _activation, _with_constant, _pool, _pad, _gate]
    made = [_picture(draw)]
    for _ in range(draw.pick(4, 7, 10)):
        x, roll = draw.random.choice(made[-4:]), draw.random.random()
        alike = [other for other in made if other.shape[:3] == x.shape[:3]]
        if roll < 0.25:
            made.append(_combine(draw, x, draw.random.choice([other for other in alike if other.shape == x.shape])))
        elif roll < 0.35:
            made.append(_join(draw, [x, draw.random.choice(alike)], 3))
        elif roll < 0.42:
            made += _split(draw, x, 3)
        else:
            made.append(draw.random.choice(steps)(draw, x))
    _expose_some(draw)
