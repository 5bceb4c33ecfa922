"""The types of IR values."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    """A number or a vector of them. `kind` is NumPy's letter; "b" is the one-bit result of a comparison."""

    kind: str
    bits: int
    lanes: int = 1

    @classmethod
    def of(cls, dtype: Any) -> Type:
        """How a NumPy type is stored. A bool is a byte, 0 or 1."""
        dtype = np.dtype(dtype)
        return cls("u" if dtype.kind == "b" else dtype.kind, dtype.itemsize * 8)

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def element(self) -> Type:
        return Type(self.kind, self.bits)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{self.itemsize}")

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + ("f" if self.kind == "f" else "i") + str(self.bits)

    def literal(self, number: float) -> str:
        """The IR for one element with this value."""
        if self.kind != "f":
            half = 1 << (self.bits - 1)
            return str((int(number) + half) % (2 * half) - half)
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(self.dtype.type(number))).hex()

    def __str__(self) -> str:
        element = {16: "half", 32: "float", 64: "double"}[self.bits] if self.kind == "f" else f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"


F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
FLAG = Type("b", 1)
