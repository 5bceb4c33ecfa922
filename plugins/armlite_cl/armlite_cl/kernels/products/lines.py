"""Loading the operands of products: as four numbers, or as the bits that a device's instructions take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from armlite import Tensor
from armlite_cl.kernels.code import Code, pack, vector_type
from armlite_cl.kernels.products.weighted import widened
from armlite_cl.kernels.sizes import common_factor, may_exceed


@dataclass(frozen=True)
class Line:
    """`size` values of a tensor, `stride` apart. If that is 1, whatever divides the size must divide the start."""

    tensor: Tensor
    start: str
    size: int
    stride: int = 1
    valid: str = "1"
    """Where this test fails, the line is all zero."""

    def four(self, code: Code, at: str, scalar: str) -> str:
        """Positions `at` to `at + 3`, with zero where there is none."""
        reader, zero_point = code.read(self.tensor), self.tensor.info.zero_point
        if self.stride == 1 and self.size % 4 == 0:
            return f"({self.valid} ? {widened(reader, f'{self.start} + {at}', 4, scalar, zero_point)} : ({scalar}4)(0))"
        lanes, spare = [], self.size % 4
        for lane in (lane for lane in range(4) if may_exceed(self.size, lane)):
            is_sure = not spare or not may_exceed(lane + 1, spare)
            exists = self.valid if is_sure else f"{self.valid} && {at} + {lane} < {self.size}"
            value = widened(reader, f"{self.start} + ({at} + {lane}) * {self.stride}", 1, scalar, zero_point)
            lanes.append(f"({exists} ? {value} : 0)")
        return pack(scalar, (lanes + ["0"] * 3)[:4])


Locate = Callable[[int], tuple[Line, str, str]]
"""For a number of elements into a load: their line, their position on it, and the test for there being any."""


def load_words(code: Code, locate: Locate, count: int, flip: bool = False) -> list[str]:
    """`count` words, each of two halves or four bytes. They are loaded in the largest pieces that the lines allow.

    A line that is not valid gives its zero point, and what does not exist gives bits of zero. `flip` turns signed
    bytes into unsigned ones or back, which moves their zero point by 128.
    """
    line = (first := locate(0))[0]
    reader, info = code.read(line.tensor), line.tensor.info
    per_word = 2 if info.dtype.kind == "f" else 4
    piece = common_factor(line.size, count * per_word, 4 * per_word) if line.stride == 1 else 1
    width = piece // per_word
    piece = piece if width else 1
    ctype = vector_type("uint", width) if width else "float" if per_word == 2 else "uchar"
    each_byte = 0x01010101 if width else 1
    found: list[str] = []
    for offset in range(0, count * per_word, piece):
        line, at, exists = locate(offset) if offset else first
        index = f"{line.start} + {at} * {line.stride}"
        value = reader.words(index, width) if width else f"({ctype}){reader.load(index)}"
        if info.zero_point or flip:
            value = f"({line.valid} ? {value} : ({ctype})({(info.zero_point & 255) * each_byte:#x}u))"
            value = f"({value} ^ {0x80 * each_byte:#x}u)" if flip else value
        else:
            exists = f"{exists} && {line.valid}"
        found += code.lanes("uint" if width else ctype, f"{exists} ? {value} : ({ctype})(0)", width or 1)
    if width:
        return found
    words = [pack(ctype, found[start : start + per_word]) for start in range(0, len(found), per_word)]
    return [f"{'pack_halves' if per_word == 2 else 'as_uint'}({word})" for word in words]


def line_words(code: Code, line: Line, at: str, count: int, overhangs: bool) -> list[str]:
    """Words of one line from `at` on, which is a multiple of the elements in them."""

    def locate(offset: int) -> tuple[Line, str, str]:
        return line, f"({at} + {offset})", f"{at} + {offset} < {line.size}" if overhangs else "1"

    return load_words(code, locate, count)
