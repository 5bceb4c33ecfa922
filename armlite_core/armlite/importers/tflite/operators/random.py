"""Random operators. With a seed they draw the sequence that LiteRT does, from a generator that is kept as state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.layers.checks import require_rank
from armlite.layers.shapes import size_tensor
from armlite.tensor import Array, Tensor

_ALGORITHMS: dict[int, Any] = {0: "philox", 1: "philox", 2: "threefry"}


def _generator(options: dict[str, Any]) -> Array | None:
    seeds = np.array([options["seed"], 0, options["seed2"]], np.int64).astype(np.int32)  # LiteRT keeps 32 bits of each
    return seeds.astype(np.uint64) if seeds.any() else None


def _paired(call: Call, words: Tensor, high: int) -> Tensor:
    """64 bits from each two words. `high` says which of them is the upper half."""
    upper, lower = (call.cast(call.cut(words, 0, first, None, 2), np.uint64) for first in (high, 1 - high))
    return call.binary("or", call.binary("shift_left", upper, 32), lower)


def _fractions(call: Call, count: int, dtype: Any) -> tuple[Tensor, list[Tensor]]:
    """Uniform values from 0 to 1, and the generator afterwards if there is one."""
    if _generator(call.options) is None:
        like = call.apply(layers.Broadcast(shape=(count,)), call.constant(0, dtype))
        return call.apply(layers.Random(op="uniform", dtype=np.dtype(dtype)), like), []
    is_double, digits = dtype == np.float64, np.finfo(dtype).nmant
    generator, bits = call.graph.apply_all(layers.RandomBits(count=count * (1 + is_double)), call[-1])
    if is_double:
        bits = _paired(call, bits, high=0)
    return call.binary("mul", call.cast(call.binary("and", bits, 2**digits - 1), dtype), 2.0**-digits), [generator]


@lowers("RANDOM_UNIFORM", options="Random", state=_generator)
def uniform(call: Call) -> Sequence[Tensor]:
    shape = call.sizes(0)
    values, generator = _fractions(call, math.prod(shape), np.float32)
    return [call.reshape(values, shape), *generator]


@lowers("RANDOM_STANDARD_NORMAL", options="Random", state=_generator)
def normal(call: Call) -> Sequence[Tensor]:
    """The Box-Muller transform makes two values from each two uniform ones."""
    shape = call.sizes(0)
    count = math.prod(shape)
    pairs = (count + 1) // 2
    values, generator = _fractions(call, 2 * pairs, np.float32)
    first, second = call.graph.apply_all(layers.Split(axis=1, parts=2), call.reshape(values, (pairs, 2)))
    logarithm = call.apply(layers.Unary(op="log"), call.binary("maximum", first, 1e-7))
    radius = call.apply(layers.Unary(op="sqrt"), call.binary("mul", logarithm, -2))
    angle = call.binary("mul", second, math.tau)
    sine, cosine = call.apply(layers.Unary(op="sin"), angle), call.apply(layers.Unary(op="cos"), angle)
    points = call.binary("mul", call.apply(layers.Concat(axis=1), sine, cosine), radius)
    return [call.reshape(call.cut(call.reshape(points, (2 * pairs,)), 0, 0, count), shape), *generator]


@lowers("MULTINOMIAL", options="Random", state=_generator)
def multinomial(call: Call) -> Sequence[Tensor]:
    """A sample is the number of classes whose running total a uniform value has passed."""
    require_rank(call[0].info, 2, "the logits")
    require(call[0].dtype.kind == "f", f"the logits must be float, not {call[0].info}")
    (batch, classes), (samples,) = call[0].info.sizes, call.sizes(1, 1)
    require(classes > 0, "there are no classes to draw from")
    logits = call.cast(call[0], np.float64)
    finite = call.binary("less", call.apply(layers.Unary(op="abs"), logits), math.inf)
    logits = call.apply(layers.Select(), finite, logits, call.constant(-math.inf, np.float64))
    totals = call.apply(layers.Cumulative(axis=1), call.apply(layers.Softmax(), logits))
    totals = call.cut(call.reshape(totals, (batch, 1, classes)), 2, None, -1)
    values, generator = _fractions(call, batch * samples, np.float64)
    passed = call.binary("less_equal", totals, call.reshape(values, (batch, samples, 1)))
    if generator:  # TensorFlow sets aside far more of the sequence than it uses
        reserved = batch * ((samples + 3) // 4 * 4) * 512
        generator = [call.binary("add", call[-1], size_tensor(call.graph, [0, reserved, 0], dtype=np.uint64))]
    return [call.apply(layers.Reduce(op="sum", axes=(2,)), call.cast(passed, call.output.dtype)), *generator]


@lowers("STABLEHLO_RNG_BIT_GENERATOR", options="StablehloRngBitGenerator")
def bit_generator(call: Call) -> Sequence[Tensor]:
    algorithm, dtype = call.options["algorithm"], call.node.outputs[-1].dtype
    require(algorithm in _ALGORITHMS, f"there is no algorithm number {algorithm}")
    require(dtype.kind in "iu" and dtype.itemsize >= 4, f"it gives integers of 32 or 64 bits, not {dtype}")
    shape = call.node.output_shapes[-1] or ()
    require(None not in shape, "the shape of its output is not fixed")
    count = math.prod(size or 0 for size in shape) * dtype.itemsize // 4
    generator, bits = call.graph.apply_all(layers.RandomBits(algorithm=_ALGORITHMS[algorithm], count=count), call[0])
    if dtype.itemsize == 8:
        bits = _paired(call, bits, high=1)
    return generator, call.reshape(call.apply(layers.Bitcast(dtype=dtype), bits), shape)
