"""Converting between float32 and the bits of float16, for CPUs with no instruction for it."""

from __future__ import annotations

from armlite_cpu.ir.types import F32, I32, U16
from armlite_cpu.ir.values import Value

_SHIFT = 13  # the mantissa bits that float16 lacks
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL, _INFINITY, _QUIET_NAN = 0x0400, 0x7C00, 0x7E00


def from_half(bits: Value) -> Value:
    wide = bits.to(I32)
    size = wide & 0x7FFF
    normal = (size << _SHIFT) + (size >= _INFINITY).select(2 * _REBIAS, size.like(_REBIAS))
    magnitude = (size < _SMALLEST_NORMAL).select((size.to(F32) * 2.0**-24).bitcast(I32), normal)
    return (magnitude | ((wide ^ size) << 16)).bitcast(F32)


def to_half(x: Value) -> Value:
    """Rounds half to even."""
    size = x.intrinsic("fabs")
    bits = size.bitcast(I32)
    normal = (bits - _REBIAS + (1 << (_SHIFT - 1)) - 1 + ((bits >> _SHIFT) & 1)) >> _SHIFT
    tiny = (size + 0.5).bitcast(I32) - size.like(0.5).bitcast(I32)  # a step of 0.5 is float16's smallest number
    magnitude = x.differs(x).select(_QUIET_NAN, (size < 2.0**-14).select(tiny, normal.min(_INFINITY)))
    return (magnitude | ((x.bitcast(I32) >> 16) & 0x8000)).to(U16)
