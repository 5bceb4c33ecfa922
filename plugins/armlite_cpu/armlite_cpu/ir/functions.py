"""Float32 functions on whole vectors, good to a few units in the last place. LLVM's own would call libm per lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import F32, F64, I32, I64, Type
from armlite_cpu.ir.values import Value

_ROUNDER = 1.5 * 2**23  # adding this leaves no bits below the point
_LN2_HIGH = 0.693359375  # short, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH

# Least-maximum-error fits, highest power first:
# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXPM1_TAIL = (0.00139462596, 0.00836648384, 0.0416662859, 0.166665441, 0.500000006)
# the same, lowest power first, for as few terms as each precision needs in a logistic function
_SHORT_TAILS = {32: (0.499991707, 0.166671525, 0.041898951, 0.00831158133), 16: (0.50409554, 0.166622389)}
# 2**r for |r| <= 1/2
_EXP2 = (0.00132646928, 0.00967152273, 0.0555073392, 0.240222419, 0.693146977, 1.0)
# erf(x) / x, in x**2, for |x| <= 1
_ERF_NEAR = (7.88892178e-05, -0.000802078768, 0.00518952991, -0.0268544421, 0.112836001, -0.376126271, 1.12837917)
# log2(erfc(x)) / x for 0 <= x <= 4
_LOG2_ERFC = (0.000100186194, -0.00046136953, -0.00230268525, 0.0294529797, -0.148963903, -0.918328592, -1.62791374)
# (sin(r) / r - 1) / r**2, in r**2, for |r| <= pi / 2
_SINE_TAIL = (-2.4078592e-08, 2.75363971e-06, -0.000198410857, 0.00833333277, -0.166666667)
_PI_HIGH = round(math.pi * 2**26) / 2**26  # short, so that its product with a count of half turns is exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what `math.pi` lacks
_LARGEST_ANGLE = 2.0**23


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.mul_add(x, coefficient)
    return total


def round_small(x: Value) -> Value:
    """Round half to even, for magnitudes under 2**22."""
    return (x + _ROUNDER) - _ROUNDER


def _power_of_two(shifted: Value) -> Value:
    """`2**n` from `n + _ROUNDER + 127`, whose low bits are the biased exponent. -127 gives 0."""
    return (shifted.bitcast(I32) << 23).bitcast(F32)


def _split_exp(x: Value, extra_bias: int = 0) -> tuple[Value, Value]:
    """`scale` and `rest` with `exp(x) * 2**extra_bias = scale * (1 + rest)`."""
    shifted = x.mul_add(math.log2(math.e), _ROUNDER + 127 + extra_bias)
    exponent = shifted - (_ROUNDER + 127 + extra_bias)
    r = exponent.mul_add(-_LN2_LOW, exponent.mul_add(-_LN2_HIGH, x))
    return _power_of_two(shifted), (r * r).mul_add(polynomial(r, _EXPM1_TAIL), r)


def exp_of_negative(x: Value, halvings: int = 0) -> Value:
    """`exp(x) / 2**halvings` for `x <= 0`. Results under about 1e-38 are 0."""
    scale, rest = _split_exp(x.max(halvings * math.log(2) - 88.0), -halvings)
    return rest.mul_add(scale, scale)


def exp(x: Value) -> Value:
    # Computed at half size, as 2**128 has no float32.
    scale, rest = _split_exp(x.max(-87.3).min(89.0), extra_bias=-1)
    return rest.mul_add(scale, scale) * 2.0


def expm1_of_negative(x: Value) -> Value:
    """It holds for `x` up to 88 too."""
    scale, rest = _split_exp(x.max(-88.0))
    return rest.mul_add(scale, scale - 1.0)


def expm1(x: Value) -> Value:
    return (x > 1.0).select(exp(x) - 1.0, expm1_of_negative(x.min(1.0)))


def logistic_range(type: Type) -> tuple[float, float]:
    """The bounds for `logistic_divisor`. At the first it is infinite, and at the second 1."""
    return (-11.25, 10.25) if type.bits == 16 else (-88.9, 87.9)


def logistic_divisor(x: Value, far_tail: bool) -> Value:
    """`1 + exp(-x)`, in float32 or float16. Without `far_tail`, a huge result is a few more units off."""
    bits, mantissa = x.type.bits, 10 if x.type.bits == 16 else 23
    rounder = 1.5 * 2**mantissa + 2 ** (bits - mantissa - 2) - 1
    shifted = x.mul_add(-math.log2(math.e), rounder)
    exponent, r = shifted - rounder, x
    for part in (_LN2_HIGH, _LN2_LOW) if far_tail and bits == 32 else (math.log(2),):
        r = exponent.mul_add(part, r)
    # Terms go in pairs, since Arm must first copy each constant that a product is added to.
    tail, square = _SHORT_TAILS[bits], r * r
    pairs = [r.mul_add(-odd, even) for even, odd in zip(tail[::2], tail[1::2])]
    rest = square.mul_add(square.mul_add(pairs[1], pairs[0]) if pairs[1:] else pairs[0], 1.0 - r)
    return (shifted.bitcast(Type("i", bits)) << mantissa).bitcast(x.type.element).mul_add(rest, 1.0)


def logistic(x: Value) -> Value:
    small = exp_of_negative(-x.intrinsic("fabs"))
    return (x < 0.0).select(small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    less = expm1_of_negative(x.intrinsic("fabs") * -2.0)
    return (less / (less + 2.0)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**24, x).bitcast(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).bitcast(F32)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * polynomial(s * s, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0))
    result = tiny.select(exponent - 24, exponent).to(F32).mul_add(math.log(2), series)
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _log1p(x: Value) -> Value:
    rounded = x + 1.0
    return log(rounded) + (rounded < math.inf).select((x - (rounded - 1.0)) / rounded, 0.0)


def _log_of_sum(x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where that sum nears `2 * x` as `x` grows, and may overflow long before its logarithm."""
    is_huge = x > 2.0**24
    return _log1p(is_huge.select(x, excess)) + is_huge.select(x.like(math.log(2)), 0.0)


def asinh(x: Value) -> Value:
    size, square = x.intrinsic("fabs"), x * x
    return _log_of_sum(size, size + square / ((square + 1.0).intrinsic("sqrt") + 1.0)).intrinsic("copysign", x)


def acosh(x: Value) -> Value:
    less = (x < 1.0).select(math.nan, x - 1.0)
    return _log_of_sum(x, less + (less * (x + 1.0)).intrinsic("sqrt"))


def atanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    return (_log1p((size + size) / (1.0 - size)) * 0.5).intrinsic("copysign", x)


def softplus(x: Value) -> Value:
    small = exp_of_negative(-x.intrinsic("fabs"))
    s = small / (small + 2.0)  # log(1 + small) is 2 atanh(s)
    return s.mul_add(polynomial(s * s, [2 / n for n in range(13, 0, -2)]), x.max(0.0))


def erfc_of_positive(x: Value, halved: bool = False) -> Value:
    """Good to 2e-7 in absolute terms, and 0 from 4 on."""
    near = x.min(4.0)
    power = near.mul_add(polynomial(near, _LOG2_ERFC), -float(halved))
    shifted = power + (_ROUNDER + 127)
    fraction = polynomial(power - (shifted - (_ROUNDER + 127)), _EXP2)
    return (x > 4.0).select(0.0, fraction * _power_of_two(shifted))


def erf(x: Value) -> Value:
    size = x.intrinsic("fabs")
    far = (1.0 - erfc_of_positive(size)).intrinsic("copysign", x)
    return (size < 1.0).select(x * polynomial(x * x, _ERF_NEAR), far)


def gelu(x: Value) -> Value:
    tail = erfc_of_positive(x.intrinsic("fabs") * math.sqrt(0.5), halved=True)
    return x * (x < 0.0).select(tail, 1.0 - tail)


def gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * logistic(x * (x * x).mul_add(0.044715 * slope, slope))


def sin(x: Value) -> Value:
    return _unless_huge("sin", x, x.equals(0.0).select(x, _sine(x, 0.0)))


def cos(x: Value) -> Value:
    return _unless_huge("cos", x, -_sine(x, 0.5))


def _sine(x: Value, offset: float) -> Value:
    """`sin(x - offset * pi)`. Half turns come off in float64, which keeps the digits of what is left near a zero."""
    wide = x.to(F64)
    shifted = wide.mul_add(1 / math.pi, -offset) + 1.5 * 2**52
    turns = (shifted - 1.5 * 2**52) + offset
    rest = turns.mul_add(-_PI_LOW, turns.mul_add(-_PI_HIGH, wide)).to(F32)
    sine = (polynomial(rest * rest, _SINE_TAIL) * (rest * rest)).mul_add(rest, rest)
    return (sine.bitcast(I32) ^ (shifted.bitcast(I64).to(I32) << 31)).bitcast(F32)


def _unless_huge(name: str, x: Value, usual: Value) -> Value:
    """The C library has the many digits of pi that huge angles need."""
    b = x.code
    assert isinstance(b, Builder)
    result, is_huge = b.variable(usual), x.intrinsic("fabs") > _LARGEST_ANGLE
    with b.when(is_huge.to(I32).fold(Value.max).differs(0)):
        result.value = is_huge.select(x.intrinsic(name), usual)
    return result.value
