"""Instructions that multiply several packed values at once: tensor cores, and the dot products of phones.

A work item holds each operand in chunks of 16 bytes, which run along the depth. The order of the depth does not matter
to a sum, so a chunk is loaded straight from memory, wherever the instruction believes its elements to be.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from armlite_cl.kernels.code import Code
from armlite_cl.kernels.target import Target

CHUNK_BYTES = 16


class Operands(NamedTuple):
    """The names of private arrays: `sums[rows][vectors]` of four columns, and chunks `left[rows]` and
    `right[vectors][columns]`."""

    sums: str
    left: str
    right: str
    rows: int
    vectors: int


@dataclass(frozen=True)
class Unit:
    """`down` by `across` neighbouring work items that multiply together.

    The one at (y, x) brings chunk x of each of its own rows, and gets the sums of those rows with its own vectors of
    four columns. For each vector it also brings chunk x of some columns of the team's, which `column` names.
    """

    down: int
    across: int
    left: np.dtype[Any]
    right: np.dtype[Any]
    spelling: Callable[[Unit, Code, Operands], None]

    @property
    def lanes(self) -> int:
        return self.down * self.across

    @property
    def columns(self) -> int:
        """The chunks that a work item brings for each of its vectors."""
        return 4 * self.across // self.down

    @property
    def chunk(self) -> int:
        """The elements in a chunk."""
        return CHUNK_BYTES // self.left.itemsize

    @property
    def depth(self) -> int:
        """Of one multiplication."""
        return self.chunk * self.across

    def column(self, y: Any, number: Any) -> Any:
        """Among the team's `4 * across` columns, the one whose chunk is the given number of those at height y."""
        run = 4 // self.columns
        return y // run * 4 + number * run + y % run

    def column_in_c(self, y: str, number: str) -> str:
        run = 4 // self.columns
        return f"({y} / {run} * 4 + {number} * {run} + {y} % {run})"

    def multiply(self, code: Code, operands: Operands) -> None:
        """Add to the sums. Every work item of the group must come here together."""
        self.spelling(self, code, operands)


def find_unit(target: Target, left: np.dtype[Any], right: np.dtype[Any]) -> Unit | None:
    """For operands of these types. It may want bytes of the other signedness."""
    if left.kind == "f":
        left = right = np.dtype(np.float16)
        if not target.half_storage:
            return None
    if target.matrix_unit:
        return Unit(8, 4, left, right, _mma_in_ptx if target.matrix_unit == "ptx" else _mma_in_c)
    if left.kind == "f" or not target.dot_product:
        return None
    both = np.dtype(np.uint8) if target.dot_product == "qualcomm" else left
    return Unit(1, 1, both, both, _dot)


def from_neighbour(code: Code, value: str, distance: int) -> str:
    """The float of the team's work item whose number differs in the given bit."""
    if code.target.matrix_unit == "ptx":
        found = code.let("float", "0", "found")
        code.line(f'asm volatile("shfl.sync.bfly.b32 %0, %1, {distance}, 31, -1;" : "=f"({found}) : "f"({value}));')
        return found
    board = _board(code, 1)
    code.line(f"{board}[get_local_id(0)].x = as_uint({value});")
    code.barrier()
    found = code.let("float", f"as_float({board}[get_local_id(0) ^ {distance}].x)", "found")
    code.barrier()
    return found


_DOTS = {
    "khronos": "{sum} + (int)dot_4x8packed_{form}({a}, {b})",
    "arm": "{sum} + (int)arm_dot(as_{u}char4({a}), as_{u}char4({b}))",
    "arm accumulating": "(int)arm_dot_acc(as_{u}char4({a}), as_{u}char4({b}), ({u}int){sum})",
    "qualcomm": "qcom_udot8_acc({a}, {b}, {sum})",
}
DOT_EXTENSIONS = {
    "arm": "cl_arm_integer_dot_product_int8",
    "arm accumulating": "cl_arm_integer_dot_product_accumulate_int8",
    "qualcomm": "cl_qcom_dot_product8",
}


def _dot(unit: Unit, code: Code, o: Operands) -> None:
    kind = str(code.target.dot_product)
    if kind in DOT_EXTENSIONS:
        code.enable(DOT_EXTENSIONS[kind])
    names = {"form": "uu_uint", "u": "u"} if unit.left.kind == "u" else {"form": "ss_int", "u": ""}
    with code.loop("j", o.vectors, unroll=True) as j, code.loop("i", o.rows, unroll=True) as i:
        for word, column in np.ndindex(4, 4):
            total, a, b = f"{o.sums}[{i}][{j}].s{column}", f"{o.left}[{i}].s{word}", f"{o.right}[{j}][{column}].s{word}"
            code.line(f"{total} = {_DOTS[kind].format(sum=total, a=a, b=b, **names)};")


def _mma_in_ptx(unit: Unit, code: Code, o: Operands) -> None:
    """Each instruction takes two of a work item's rows, half of each chunk, and gives two columns of a vector."""
    if unit.left.kind == "f":
        form, scalar, register = "m16n8k16.row.col.f32.f16.f16.f32", "float", "f"
    else:
        left, right = ("s8" if dtype.kind == "i" else "u8" for dtype in (unit.left, unit.right))
        form, scalar, register = f"m16n8k32.row.col.s32.{left}.{right}.s32", "int", "r"
    text = f"mma.sync.aligned.{form} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
    for word in (0, 2):
        with code.loop("i", o.rows, step=2, unroll=True) as i, code.loop("j", o.vectors, unroll=True) as j:
            for number in range(2):
                places = [f"{o.sums}[{i} + {row}][{j}].s{2 * number + lane}" for row, lane in np.ndindex(2, 2)]
                sums = [code.let(scalar, place) for place in places]
                words = [f"{o.left}[{i} + {row}].s{word + part}" for part, row in np.ndindex(2, 2)]
                words += [f"{o.right}[{j}][{number}].s{word + part}" for part in range(2)]
                updated, read = ", ".join(f'"+{register}"({s})' for s in sums), ", ".join(f'"r"({w})' for w in words)
                code.line(f'asm volatile("{text}" : {updated} : {read});')
                code.line(" ".join(f"{place} = {total};" for place, total in zip(places, sums)))


def _mma_in_c(unit: Unit, code: Code, o: Operands) -> None:
    """The team pins its chunks up in local memory, and each work item takes those that the instruction would."""
    each = o.rows + 2 * o.vectors
    board = _board(code, each)
    item = code.let("uint", "get_local_id(0)", "item")
    with code.loop("i", o.rows) as i:
        code.line(f"{board}[{item} * {each} + {i}] = {o.left}[{i}];")
    with code.loop("j", 2 * o.vectors) as j:
        code.line(f"{board}[{item} * {each} + {o.rows} + {j}] = {o.right}[{j} / 2][{j} % 2];")
    code.barrier()
    with code.loop("i", o.rows) as i, code.loop("j", o.vectors) as j, code.loop("x", 4) as x:
        a = code.let("uint4", f"{board}[({item} / 4 * 4 + {x}) * {each} + {i}]")
        for number, lane in np.ndindex(2, 2):
            holder = f"{item} / 32 * 32 + ({item} % 4 * 2 + {lane}) * 4 + {x}"
            b = code.let("uint4", f"{board}[({holder}) * {each} + {o.rows} + 2 * {j} + {number}]")
            code.line(f"{o.sums}[{i}][{j}].s{2 * number + lane} += {_chunk_product(unit, a, b)};")
    code.barrier()


def _chunk_product(unit: Unit, a: str, b: str) -> str:
    if unit.left.kind == "f":
        return " + ".join(f"dot(unpack_halves({a}.s{word}), unpack_halves({b}.s{word}))" for word in range(4))
    left, right = ("char16" if dtype.kind == "i" else "uchar16" for dtype in (unit.left, unit.right))
    return f"add_up(convert_int16(as_{left}({a})) * convert_int16(as_{right}({b})))"


def _board(code: Code, chunks: int) -> str:
    return code.shared_array("uint4", chunks * code.target.largest_group, "board")
