"""ONNX's element types."""

from __future__ import annotations

from typing import Any

import numpy as np

from armlite.errors import ArmliteError

Type = np.dtype[Any]

_NAMES = (
    "undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16",
    "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz",
    "float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2",
)  # fmt: skip
_TYPES = {code: np.dtype(_NAMES[code]) for code in (*range(1, 8), *range(9, 16))}
_CODES: dict[Type, int] = {dtype: code for code, dtype in _TYPES.items()}


class Unsupported(ArmliteError):
    """Something that a sound file may hold and armlite cannot run. The message is a noun phrase that names it."""


def numpy_type(code: int) -> Type:
    if code not in _TYPES:
        raise Unsupported(f"the type {_NAMES[code] if 0 <= code < len(_NAMES) else code}")
    return _TYPES[code]


def bits_of(code: int) -> int:
    """The bits that a value is stored in. Of the types that NumPy lacks, only 4-bit integers are ever read."""
    return 8 * _TYPES[code].itemsize if code in _TYPES else 4


def type_code(dtype: Type) -> int:
    return _CODES[dtype]
