"""Cases for layers that compute element by element, or along an axis."""

from __future__ import annotations

import math
from typing import Any, get_args

import numpy as np

from armlite import layers
from armlite.layers import numerics
from armlite.layers.elementwise import COMPARISONS, BinaryOp
from armlite.layers.unary import UnaryOp
from armlite.tensor import Quantization, Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import ANY, CLAMPS, COMMON, NUMBERS, REAL, Draw

_UNARY_OPS = (*get_args(UnaryOp), "clamp", "clamp", "logistic", "tanh")
_BINARY_OPS = ("add", "mul", "sub") * 3 + get_args(BinaryOp)
_UNARY_FORMATS = (*COMMON, "float32", "qint16", "float32", "float16")
_BINARY_FORMATS = ("float32", "qint8", "int32", "float32", "quint8", "int64", "float32", "qint16", "uint8", "float16")
_ONLY = {
    **dict.fromkeys(("real", "imag"), ("complex64",)),
    **dict.fromkeys(("is_nan", "is_inf", "atan2"), ("float32",)),
    **dict.fromkeys(("not", "and", "or", "xor"), ("bool", "int32", "uint8")),
    **dict.fromkeys(("shift_left", "shift_right"), ("int32", "uint8", "int64")),
}
_PARAMETERS: dict[str, list[tuple[float, float]]] = {
    "clamp": [(0, math.inf), (0, 6), (-1, 1), (-math.inf, 2)],
    "leaky_relu": [(0.2, 0), (1.5, 0)],
    "elu": [(1, 0), (0.7, 0)],
    "celu": [(1, 0), (0.7, 0)],
    "selu": [(1.6732632, 1.050701)],
    "hard_sigmoid": [(0.2, 0.5), (1 / 6, 0.5)],
}


def unary(draw: Draw, op: Any) -> layers.Unary:
    alpha, beta = draw.random.choice(_PARAMETERS.get(op, [(0, 0)]))
    return layers.Unary(op=op, alpha=alpha, beta=beta)


@generates(layers.Unary, breadth=len(_UNARY_OPS) // 6)
def _unary(draw: Draw) -> None:
    op, form = draw.sweep(_UNARY_OPS, _UNARY_FORMATS)
    if op in _ONLY:
        form = draw.random.choice(_ONLY[op])
    elif op in ("clamp", "abs", "neg", "sign", "square") and draw.one_in(4):
        form = draw.random.choice(("int32", "int64", "int8"))
    draw.rescaled(unary(draw, op), draw.pointwise(draw.info(draw.shape(), form)))


@generates(layers.Elementwise, breadth=len(_BINARY_OPS) // 4)
def _elementwise(draw: Draw) -> None:
    op, form = draw.sweep(_BINARY_OPS, _BINARY_FORMATS)
    form = draw.random.choice(_ONLY.get(op, (form,)))
    shape = draw.shape(most_rank=6)
    first = draw.info(draw.narrowed(shape) if draw.one_in(6) else shape, form)
    second = draw.info(draw.narrowed(shape), form)
    operands = [draw.pointwise(first), draw.constant(second) if draw.one_in(3) else draw.pointwise(second)]
    if draw.one_in(3):
        operands.reverse()
    if op in COMPARISONS or form == "bool":
        draw.add(layers.Elementwise(op=op), *operands)
    else:
        draw.rescaled(layers.Elementwise(op=op, clamp=draw.pick(*CLAMPS, numerics.NO_CLAMP)), *operands)


@generates(layers.Select)
def _select(draw: Draw) -> None:
    a = draw.tensor(draw.pick(*ANY))
    condition = draw.input(TensorInfo(draw.narrowed(a.info.sizes), bool))
    choices = [a, draw.operand(a.info.with_shape(draw.narrowed(a.info.sizes)))]
    draw.add(layers.Select(), condition, *draw.random.sample(choices, 2))


@generates(layers.Cast, breadth=2)
def _cast(draw: Draw) -> None:
    types = ("float32", "float32", "int32", "int64", "uint8", "int8", "int16", "bool", "float16")
    source = draw.pick(*types, "qint8")
    draw.add(layers.Cast(dtype=draw.pick(*types)), draw.pointwise(draw.info(draw.shape(), source)))


@generates(layers.Bitcast)
def _bitcast(draw: Draw) -> None:
    source, target = draw.pick(("int8", "qint8"), ("quint8", "uint8"), ("quint8", "qint8"), ("int32", "uint32"))
    x, result = draw.tensor(source), draw.info((), target)
    draw.add(layers.Bitcast(dtype=result.dtype, quantization=result.quantization), x)


@generates(layers.Quantize, breadth=2)
def _quantize(draw: Draw) -> None:
    x = draw.pointwise(draw.info(draw.shape(), draw.pick(*COMMON, "qint16")))
    dtype = draw.pick("int8", "int8", "uint8", "uint8", "int16")
    quantization = draw.fitted(numerics.to_real(draw.value(x), x.info), dtype)
    if x.dtype.itemsize == 1 and dtype != "int16" and draw.one_in(3):  # as at the ends of a model
        shift = np.iinfo(dtype).min - np.iinfo(x.dtype).min
        quantization = Quantization(x.info.scale, x.info.zero_point + shift)
    elif x.info.quantization and draw.one_in(2):  # every odd value lands halfway between two steps
        quantization = Quantization(2 * x.info.scale, quantization.zero_point)
    elif draw.one_in(7):
        quantization = _per_channel(draw, x.info, quantization)
    if x.dtype.kind == "f":  # and so do these, or nearly, which tells a division from a multiplication
        halves = (draw.rng.integers(-100, 100, x.info.sizes) + 0.5) * quantization.scale[0]
        draw.edges[x] = np.where(draw.rng.random(x.info.sizes) < 0.5, halves, draw.edges[x]).astype(x.dtype)
    draw.add(layers.Quantize(dtype=dtype, quantization=quantization), x)


@generates(layers.Dequantize)
def _dequantize(draw: Draw) -> None:
    info = draw.info(draw.shape(), draw.pick("qint8", "quint8", "qint16"))
    if info.quantization and draw.one_in(5):
        info = info.replace(quantization=_per_channel(draw, info, info.quantization))
    draw.add(layers.Dequantize(), draw.input(info))


def _per_channel(draw: Draw, info: TensorInfo, base: Quantization) -> Quantization:
    if not info.rank or not info.size:
        return base
    axis = draw.random.randrange(info.rank)
    return Quantization(draw.rng.uniform(0.5, 2, info.sizes[axis]) * base.scale[0], base.zero_point[0], axis)


@generates(layers.DynamicQuantize)
def _dynamic_quantize(draw: Draw) -> None:
    info = TensorInfo(draw.shape())
    one_sided = np.asarray(np.abs(draw.fill(info)) * draw.pick(0, 1, -100))
    draw.add(layers.DynamicQuantize(), draw.input(info, edges=one_sided))


def _axes(draw: Draw, x: Tensor) -> tuple[int, ...]:
    rank = x.info.rank
    if rank == 4 and draw.one_in(2):
        return 1, 2
    if rank > 2 and draw.one_in(3):
        return 0, -1, -rank  # apart, and one of them twice
    return (-1,) if draw.one_in(3) else tuple(draw.random.sample(range(-rank, 0), draw.random.randint(1, rank)))


@generates(layers.Reduce, breadth=3)
def _reduce(draw: Draw) -> None:
    op, form = draw.sweep(("mean", "sum", "max", "mean", "min", "prod", "mean", "any", "sum", "all"), NUMBERS)
    info = draw.info(draw.shape(1, 5, 24 if op == "prod" else 4000), "bool" if op in ("any", "all") else form)
    if info.dtype.kind == "b":
        x = draw.input(info, edges=(draw.rng.random(info.sizes) < 0.02) != (op == "all"))
    else:
        x = draw.input(info)
    descriptor = layers.Reduce(op=op, axes=_axes(draw, x), keep_dims=draw.one_in(2))
    (draw.add if op in ("max", "min") and draw.one_in(2) else draw.rescaled)(descriptor, x)


@generates(layers.ArgReduce)
def _arg_reduce(draw: Draw) -> None:
    x = draw.tensor(draw.pick(*NUMBERS), 1)
    fields = {"keep_dims": draw.one_in(2), "last": draw.one_in(3), "dtype": draw.pick("int32", "int64")}
    draw.add(layers.ArgReduce(op=draw.pick("max", "min"), axis=draw.axis(x.info.rank), **fields), x)


@generates(layers.Softmax)
def _softmax(draw: Draw) -> None:
    form = draw.pick(*REAL)
    info = draw.info((draw.batch(), 1001) if draw.one_in(5) and not draw.large else draw.shape(1), form)
    far_apart = draw.fill(info, 60) if info.dtype == np.float32 and draw.one_in(2) else None
    x = draw.input(info, edges=far_apart)
    axis = -1 if draw.one_in(2) else draw.axis(info.rank)
    draw.rescaled(layers.Softmax(axis=axis, beta=draw.pick(1, 1, 0.5, 2.5), log=draw.one_in(5)), x)


@generates(layers.Normalize)
def _normalize(draw: Draw) -> None:
    form = draw.pick(*REAL, "float32", "float32")
    x = draw.tensor(form, 1)
    shape = x.info.sizes[-1:] if draw.one_in(2) else draw.narrowed(x.info.sizes)
    affine = [draw.constant(draw.info(shape, form)) for _ in range(draw.pick(0, 1, 2, 2))]
    axes = (-1,) if draw.one_in(2) else _axes(draw, x)
    op, epsilon = draw.pick("layer", "layer", "rms", "l2"), draw.pick(1e-5, 1e-2)
    draw.rescaled(layers.Normalize(op=op, axes=axes, epsilon=epsilon), x, *affine)


@generates(layers.LocalResponseNorm)
def _local_response_norm(draw: Draw) -> None:
    before, after = draw.pick((2, 2), (0, 1), (5, 3), (100, 100))
    descriptor = layers.LocalResponseNorm(before=before, after=after, bias=2, alpha=0.1, beta=draw.pick(0.5, 0.75))
    draw.add(descriptor, draw.tensor("float32", 1))


@generates(layers.RandomBits)
def random_bits(draw: Draw) -> None:
    count = math.prod(draw.shape(1, 1))
    descriptor = layers.RandomBits(algorithm=draw.pick("philox", "threefry"), count=count)
    draw.add(descriptor, draw.input(TensorInfo((2,), np.uint64)))


@generates(layers.Random)
def _random(draw: Draw) -> None:
    draw.add(layers.Random(op=draw.pick("normal", "uniform"), seed=draw.index), draw.tensor("float32"))
