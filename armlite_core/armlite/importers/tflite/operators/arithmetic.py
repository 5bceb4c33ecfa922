"""Elementwise operators, conversions, reductions and normalisations."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.layers.elementwise import COMPARISONS
from armlite.tensor import Tensor

_BINARY: dict[str, Any] = {
    **{op.upper(): op for op in ("pow", "squared_difference", "prelu", "atan2", *COMPARISONS)},
    "MAXIMUM": "maximum",
    "MINIMUM": "minimum",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
}
_ON_STORED_VALUES: dict[str, Any] = {"FLOOR_DIV": "floor_div", "FLOOR_MOD": "floor_mod", "BITWISE_XOR": "xor"}
_FUSING: dict[str, Any] = {"ADD": "add", "SUB": "sub", "MUL": "mul", "DIV": "div"}
_SAME_NAME = ["abs", "ceil", "cos", "exp", "floor", "hard_swish", "imag", "log", "logistic", "neg", "real", "round"]
_UNARY: dict[str, dict[str, Any]] = {
    **{op.upper(): {"op": op} for op in (*_SAME_NAME, "rsqrt", "sign", "sin", "sqrt", "square", "tanh")},
    "COMPLEX_ABS": {"op": "abs"},
    "LOGICAL_NOT": {"op": "not"},
    "ELU": {"op": "elu", "alpha": 1},
    "RELU": {"op": "clamp", "alpha": 0, "beta": math.inf},
    "RELU6": {"op": "clamp", "alpha": 0, "beta": 6},
    "RELU_N1_TO_1": {"op": "clamp", "alpha": -1, "beta": 1},
    "RELU_0_TO_1": {"op": "clamp", "alpha": 0, "beta": 1},
}
_REDUCTIONS: dict[str, Any] = {"MEAN": "mean", "SUM": "sum"} | {
    f"REDUCE_{op.upper()}": op for op in ("max", "min", "prod", "any", "all")
}


def _compute(call: Call, descriptor: layers.Descriptor, *inputs: Tensor) -> Tensor:
    """Integers of 32 bits or more are plain numbers to these operators, whatever scale the file gives them."""
    if all(x.info.quantization and x.dtype.itemsize <= 2 for x in inputs):
        return call.finish(descriptor, *inputs)
    return call.apply(descriptor, *map(call.plain, inputs))


@lowers(*_BINARY)
def binary(call: Call) -> Tensor:
    return _compute(call, layers.Elementwise(op=_BINARY[call.kind]), call[0], call[1])


@lowers("ADD", options="Add")
@lowers("SUB", options="Sub")
@lowers("MUL", options="Mul")
@lowers("DIV", options="Div")
def binary_with_activation(call: Call) -> Tensor:
    return _compute(call, layers.Elementwise(op=_FUSING[call.kind], clamp=call.clamp), call[0], call[1])


@lowers(*_ON_STORED_VALUES)
def binary_ignoring_scales(call: Call) -> Tensor:
    return call.binary(_ON_STORED_VALUES[call.kind], call.plain(call[0]), call.plain(call[1]))


@lowers("RIGHT_SHIFT")
def right_shift(call: Call) -> Tensor:
    x, count = call.plain(call[0]), call.plain(call[1])
    within = call.apply(layers.Unary(op="clamp", alpha=0, beta=8 * x.dtype.itemsize - 1), count)
    return call.binary("shift_right", x, within)


@lowers("ADD_N")
def add_n(call: Call) -> Tensor:
    return call.stored(functools.reduce(functools.partial(call.binary, "add"), map(call.real, call.all_inputs())))


@lowers(*_UNARY)
def unary(call: Call) -> Tensor:
    return _compute(call, layers.Unary(**_UNARY[call.kind]), call[0])


@lowers("LEAKY_RELU", options="LeakyRelu")
def leaky_relu(call: Call) -> Tensor:
    return call.finish(layers.Unary(op="leaky_relu", alpha=call.options["alpha"]), call[0])


@lowers("GELU", options="Gelu")
def gelu(call: Call) -> Tensor:
    return call.finish(layers.Unary(op="gelu_tanh" if call.options["approximate"] else "gelu"), call[0])


@lowers("SELECT", "SELECT_V2")
def select(call: Call) -> Tensor:
    condition, a, b = call[0], call[1], call[2]
    if call.kind == "SELECT" and condition.info.rank == 1 and a.info.rank > 1:  # it picks whole rows
        condition = call.reshape(condition, (-1,) + (1,) * (a.info.rank - 1))
    return call.apply(layers.Select(), condition, a, call.like(b, a))


@lowers("CAST")
def cast(call: Call) -> Tensor:
    return call.cast(call[0], call.output.dtype)


@lowers("QUANTIZE")
def quantize(call: Call) -> Tensor:
    require(call.output.quantization, "its output has no scale")
    return call.stored(call[0])


@lowers("DEQUANTIZE")
def dequantize(call: Call) -> Tensor:
    x = call[0]
    return call.cast(x, call.output.dtype) if x.dtype.kind == "f" else call.apply(layers.Dequantize(), x)


@lowers("DENSIFY")
def densify(call: Call) -> Tensor:
    """Sparse constants are unpacked as they are read."""
    return call[0]


@lowers("FAKE_QUANT", options="FakeQuant")
def fake_quant(call: Call) -> Tensor:
    low, high, bits = (call.options[name] for name in ("min", "max", "num_bits"))
    require(2 <= bits <= 16 and -math.inf < low < high < math.inf, f"cannot fit {low} to {high} into {bits} bits")
    require(call[0].dtype.kind == "f", f"the input must be float, not {call[0].info}")
    first, last = int(call.options["narrow_range"]), 2**bits - 1
    # Each step is in float32 and in TFLite's order, as that decides on which side of a tie a value falls.
    with np.errstate(all="ignore"):
        scale = (np.float32(high) - np.float32(low)) / np.float32(last - first)
        twice_inverse = 2 / scale
        require(np.isfinite([scale, twice_inverse]).all(), f"cannot fit {low} to {high} into {bits} bits")
        ideal = float(first - np.float32(low) / scale)
        zero_point = math.floor(min(max(ideal, first), last) + 0.5)  # the range moves to hold zero exactly
        start, end = (float((step - zero_point) * scale) for step in (first, last))
    shifted = call.binary("sub", call.apply(layers.Unary(op="clamp", alpha=start, beta=end), call[0]), start)
    half_steps = call.apply(layers.Unary(op="floor"), call.binary("mul", shifted, float(twice_inverse)))
    steps = call.apply(layers.Unary(op="ceil"), call.binary("mul", half_steps, 0.5))  # a tie goes up
    return call.binary("add", call.binary("mul", steps, float(scale)), start)


@lowers("BUCKETIZE", options="Bucketize")
def bucketize(call: Call) -> Tensor:
    x = call[0] if call[0].dtype.kind == "f" else call.cast(call[0], np.float32)
    column = call.reshape(x, (*x.shape, 1))
    passed = call.apply(
        layers.Unary(op="not"), call.binary("less", column, call.constant(call.options["boundaries"], x.dtype))
    )
    return call.apply(layers.Reduce(op="sum", axes=(-1,)), call.cast(passed, np.int32))


@lowers(*_REDUCTIONS, options="Reducer")
def reduce(call: Call) -> Tensor:
    axes = tuple(call.integers(1)) if call[0].info.rank else ()
    descriptor = layers.Reduce(op=_REDUCTIONS[call.kind], axes=axes, keep_dims=call.options["keep_dims"])
    return _compute(call, descriptor, call[0])


@lowers("ARG_MAX", "ARG_MIN")
def arg_reduce(call: Call) -> Tensor:
    (axis,) = call.integers(1, 1)
    descriptor = layers.ArgReduce(op="max" if call.kind == "ARG_MAX" else "min", axis=axis, dtype=call.output.dtype)
    return call.apply(descriptor, call[0])


@lowers("SOFTMAX", options="Softmax")
def softmax(call: Call) -> Tensor:
    return call.finish(layers.Softmax(beta=call.options["beta"]), call[0])


@lowers("LOG_SOFTMAX")
def log_softmax(call: Call) -> Tensor:
    return call.finish(layers.Softmax(log=True), call[0])


@lowers("L2_NORMALIZATION", options="L2Norm")
def l2_normalization(call: Call) -> Tensor:
    return call.activate(call.finish(layers.Normalize(op="l2", epsilon=1e-6), call[0]))


@lowers("LOCAL_RESPONSE_NORMALIZATION", options="LocalResponseNormalization")
def local_response_normalization(call: Call) -> Tensor:
    radius, bias, alpha, beta = call.options.values()
    return call.apply(layers.LocalResponseNorm(before=radius, after=radius, bias=bias, alpha=alpha, beta=beta), call[0])
