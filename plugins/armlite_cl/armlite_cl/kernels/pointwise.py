"""The formula of each layer that works element by element. Its operands are the names of scalars."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import TensorInfo, layers
from armlite.backends import Layer
from armlite_cl.kernels import rounding
from armlite_cl.kernels.code import Code, c_type, real
from armlite_cl.kernels.support import NUMBERS, ROUNDS_EXACTLY

VIEWS = (layers.Reshape, layers.Bitcast)
ARITHMETIC = (layers.Unary, layers.Elementwise, layers.Cast, layers.Quantize, layers.Dequantize)
POINTWISE = (*VIEWS, *ARITHMETIC, layers.Select)

_UNIT = "({0} < 0.0f ? 0.0f : {0} > 1.0f ? 1.0f : {0})"
_SOFTPLUS = "(fmax({x}, 0.0f) + log1p(exp(-fabs({x}))))"
# A driver's tanh or erf may stop just short of -1, and a large x would magnify what is left.
_GELU = "0.5f * {x} * ({x} < -6.0f ? 0.0f : 1.0f + %s)"
_BUILT_IN = "tanh exp log sqrt erf sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil"
_FLOAT_UNARY = {name: name + "({x})" for name in _BUILT_IN.split()} | {
    "leaky_relu": "{x} < 0.0f ? {x} * {alpha} : {x}",
    "elu": "{x} < 0.0f ? {alpha} * expm1({x}) : {x}",
    "selu": "{beta} * ({x} < 0.0f ? {alpha} * expm1({x}) : {x})",
    "celu": "{x} > 0.0f ? {x} : {alpha} * expm1({x} / {alpha})",
    "logistic": "1.0f / (1.0f + exp(-{x}))",
    "hard_sigmoid": _UNIT.format("({x} * {alpha} + {beta})"),
    "hard_swish": "{x} * " + _UNIT.format("({x} * " + real(1 / 6) + " + 0.5f)"),
    "silu": "{x} / (1.0f + exp(-{x}))",
    "gelu": _GELU % "erf({x} * M_SQRT1_2_F)",
    "gelu_tanh": _GELU % "tanh(0.7978845608f * ({x} + 0.044715f * {x} * {x} * {x}))",
    "softplus": _SOFTPLUS,
    "softsign": "{x} / (1.0f + fabs({x}))",
    "mish": "{x} * tanh(" + _SOFTPLUS + ")",
    "reciprocal": "1.0f / {x}",
    "rsqrt": "1.0f / sqrt({x})",  # the built-in is less exact than the two steps that a model spells out
    "abs": "fabs({x})",
    "neg": "-{x}",
    "sign": "{x} > 0.0f ? 1.0f : {x} < 0.0f ? -1.0f : {x}",
    "square": "{x} * {x}",
    "round": "rint({x})",
    "is_nan": "isnan({x}) != 0",
    "is_inf": "isinf({x}) != 0",
}
# Integers wrap, which C promises only for unsigned types: `u` is the unsigned type that is wide enough.
_INTEGER_UNARY = {
    "abs": "{x} < 0 ? -({u}){x} : ({u}){x}",
    "neg": "-({u}){x}",
    "sign": "({x} > 0) - ({x} < 0)",
    "square": "({u}){x} * ({u}){x}",
    "not": "~{x}",
}

_COMPARISONS = {
    "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
}  # fmt: skip
_FLOAT_BINARY = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "floor_div": "floor({a} / {b})",
    "floor_mod": "fmod({a}, {b}) + (fmod({a}, {b}) != 0.0f && ({a} < 0.0f) != ({b} < 0.0f) ? {b} : 0.0f)",
    "fmod": "fmod({a}, {b})",
    "pow": "pow({a}, {b})",
    "maximum": "{a} > {b} || isnan({a}) ? {a} : {b}",
    "minimum": "{a} < {b} || isnan({a}) ? {a} : {b}",
    "squared_difference": "({a} - {b}) * ({a} - {b})",
    "prelu": "{a} < 0.0f ? {a} * {b} : {a}",
    "atan2": "atan2({a}, {b})",
}
_INTEGER_BINARY = {
    "add": "({u}){a} + ({u}){b}",
    "sub": "({u}){a} - ({u}){b}",
    "mul": "({u}){a} * ({u}){b}",
    "maximum": "max({a}, {b})",
    "minimum": "min({a}, {b})",
    "squared_difference": "(({u}){a} - ({u}){b}) * (({u}){a} - ({u}){b})",
    "prelu": "{a} < 0 ? ({u}){a} * ({u}){b} : ({u}){a}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "shift_left": "({u}){b} < {bits} ? ({u}){a} << {b} : 0",
    "shift_right": "({u}){b} < {bits} ? {a} >> {b} : {a} < 0 ? -1 : 0",
}
_DIVISIONS = ("div", "floor_div", "floor_mod", "fmod")


def arithmetic_refusal(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    if isinstance(descriptor, layers.Cast) and {source.dtype.name, descriptor.dtype.name} == {"float16", "float32"}:
        return None
    for info in layer.input_infos + layer.output_infos:
        if info.dtype.name not in NUMBERS:
            return f"no arithmetic on {info.dtype}"
        if info.quantization and (info.quantization.axis is not None or info.dtype.itemsize > 2):
            return "quantised tensors must have one scale and at most 16 bits"
    if isinstance(descriptor, layers.Unary):
        if source.quantization and descriptor.op in ("is_nan", "is_inf"):
            return f"no quantised {descriptor.op}"
        if descriptor.op == "celu" and not source.quantization and not descriptor.alpha > 0:
            return "celu needs a positive alpha"
    if isinstance(descriptor, layers.Elementwise):
        if source.quantization and descriptor.op in ("pow", "atan2"):
            return f"a device's {descriptor.op} is not exact enough for quantised values"
        if descriptor.op == "pow" and source.dtype.kind != "f":
            return "no integer pow"
    return None


def formula(code: Code, layer: Layer, operands: Sequence[str]) -> str:
    """One element of the layer's output, before its conversion to the output's type."""
    descriptor = layer.descriptor
    source = layer.inputs[0].info
    output = layer.outputs[0].info
    x = operands[0]
    match descriptor:
        case layers.Unary():
            return _unary(code, layer, descriptor, x)
        case layers.Elementwise():
            return _binary(code, layer, descriptor, *operands)
        case layers.Select():
            return "{} ? {} : {}".format(*operands)
        case layers.Quantize():
            return rounding.rescale(x, source, output) if source.quantization else rounding.from_real(x, output)
        case layers.Dequantize():
            return rounding.to_real(x, source)
        case layers.Cast() if source.dtype == np.float16:
            return f"unpack_halves({x}).x"
        case layers.Cast() if output.dtype == np.float16:
            return f"pack_halves((float2)({x}, 0))"
        case layers.Cast() if output.dtype.kind == "b":
            return f"{x} != 0"
        case layers.Cast() if source.dtype.kind == "f" and output.dtype.kind != "f":
            return f"isnan({x}) ? 0 : convert_{c_type(output.dtype)}_sat({x})"
        case layers.Bitcast():
            return f"as_{c_type(output.dtype)}({x})"
    return x


def _unary(code: Code, layer: Layer, unary: layers.Unary, x: str) -> str:
    source, output = layer.inputs[0].info, layer.outputs[0].info
    if source.quantization:
        table = code.table(layer, lambda: unary.table(source, output))
        return table.load(f"({c_type(f'u{source.dtype.itemsize}')}){x}")
    if unary.op == "clamp":
        return rounding.clamped(x, source, (unary.alpha, unary.beta))
    if source.dtype.kind == "f":
        return _FLOAT_UNARY[unary.op].format(x=x, alpha=real(unary.alpha), beta=real(unary.beta))
    return f"!{x}" if source.dtype.kind == "b" else _INTEGER_UNARY[unary.op].format(x=x, u=_unsigned(source))


def _binary(code: Code, layer: Layer, binary: layers.Elementwise, a: str, b: str) -> str:
    inputs, output, op = layer.input_infos, layer.outputs[0].info, binary.op
    if output.quantization and op in ROUNDS_EXACTLY:
        a, b = map(rounding.centred, (a, b), inputs)
        factors = [real(factor) for factor in binary.multipliers(inputs, output)]
        if op == "mul":
            # Both factors are exact as floats, so their product rounds as the exact one would.
            product = f"{a} * {b}" if max(info.dtype.itemsize for info in inputs) == 1 else f"(float){a} * (float){b}"
            return rounding.requantize(product, factors[0], output, binary.clamp)
        return rounding.round_to(f"(float){a} * {factors[0]} + (float){b} * {factors[1]}", output, binary.clamp)
    if inputs[0].quantization:
        a, b = (code.let("float", rounding.to_real(value, info)) for value, info in zip((a, b), inputs))
    if op in _COMPARISONS:
        return f"{a} {_COMPARISONS[op]} {b}"
    if output.quantization or output.dtype.kind == "f":
        result = code.let("float", _FLOAT_BINARY[op].format(a=a, b=b))
    elif op in _DIVISIONS:
        result = code.let(c_type(output.dtype), _divide(code, op, a, b, output))
    else:
        text = _INTEGER_BINARY[op].format(a=a, b=b, u=_unsigned(output), bits=8 * output.dtype.itemsize)
        result = code.let(c_type(output.dtype), text)
    return rounding.from_real(result, output, binary.clamp)


def _divide(code: Code, op: str, a: str, b: str, info: TensorInfo) -> str:
    """Zero divides into 0, and -1 by negating: either could trap in a division."""
    ctype = c_type(info.dtype)
    negates = f"{b} == -1" if info.dtype.kind == "i" else "0"
    divisor = code.let(ctype, f"{b} == 0 || {negates} ? 1 : {b}")
    quotient = code.let(ctype, f"{b} == 0 ? 0 : {negates} ? ({ctype})(-({_unsigned(info)}){a}) : {a} / {divisor}")
    rest = code.let(ctype, f"{a} % {divisor}")
    overshot = f"({rest} != 0 && ({rest} < 0) != ({b} < 0))"
    return {
        "div": quotient,
        "fmod": rest,
        "floor_div": f"{quotient} - {overshot}",
        "floor_mod": f"{overshot} ? {rest} + {b} : {rest}",
    }[op]


def _unsigned(info: TensorInfo) -> str:
    return c_type(np.uint64 if info.dtype.itemsize == 8 else np.uint32)
