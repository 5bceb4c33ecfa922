"""A norm that is done as a product loads its rows. Each work group first finds the moments of its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite.sizes import Dim, hint
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Reader, ceil_div, real
from armlite_cl.kernels.target import Target

LOCAL_BYTES = 4096
"""Enough for the moments of any block of rows, and for its work items' shares of them."""
_MOST_LOADS = 1 << 19
"""Every block of columns repeats the norm. Beyond so many floats, or twice the halves, a launch is cheaper."""
_COLUMNS_PER_BLOCK = 128


def is_simple(norm: Layer) -> bool:
    """Whether it is a float norm along rows of whole vectors."""
    op, x = norm.descriptor, norm.outputs[0].info
    if not isinstance(op, layers.Normalize) or op.op == "l2" or [axis % x.rank for axis in op.axes] != [x.rank - 1]:
        return False
    by_column = all(info.size == info.sizes[-1] == x.sizes[-1] for info in norm.input_infos[1:] if info.rank)
    floats = all(info.dtype == np.float32 and info.rank for info in norm.input_infos + norm.output_infos)
    return floats and by_column and not isinstance(x.sizes[-1], Dim) and x.sizes[-1] % 8 == 0


def pays(norm: Layer, products: Sequence[Layer], target: Target) -> bool:
    blocks = sum(ceil_div(product.inputs[1].info.sizes[0], _COLUMNS_PER_BLOCK) for product in products)
    is_small = hint(norm.inputs[0].info.size) * blocks <= _MOST_LOADS * (2 if target.half_storage else 1)
    return is_small and all(_has_its_rows(product, norm) for product in products)


def _has_its_rows(product: Layer, norm: Layer) -> bool:
    """Whether the rows of a product with constant weights are those of the norm."""
    op, (x, weights, *_) = product.descriptor, product.input_infos
    if isinstance(op, layers.Conv2d):
        window = op.window(product.input_infos)
        if {*window.kernel, *window.strides} != {1} or window.input != window.output:
            return False
    return x.sizes[-1] == weights.sizes[-1] == norm.inputs[0].info.sizes[-1]


class Normalised(Reader):
    ctype = "float"

    def __init__(self, norm: Layer, code: Code) -> None:
        assert isinstance(norm.descriptor, layers.Normalize)
        self._code, self._op = code, norm.descriptor
        self._x, *self._affine = map(code.read, norm.inputs)
        self._length = norm.inputs[0].info.sizes[-1]
        self._rows = norm.inputs[0].info.size // self._length

    def prepare(self, first_row: str, rows: int, group_size: int) -> None:
        code, vectors, size = self._code, self._length // 4, max(group_size // rows, 1)
        self._first_row, self._moments = first_row, code.local_array("float2", rows, "moments")
        shares, item = code.local_array("float", rows * size, "shares"), "(uint)get_local_id(0)"
        code.line(f"for (uint row = {item}; row < {rows}; row += {group_size}) {self._moments}[row] = 0;")
        for power in (1, 2) if self._op.op == "layer" else (2,):
            code.barrier()
            with code.loop("place", rows * size, item, group_size) as place:
                row, member = indexing.coordinates(place, (rows, size))
                start = code.let("uint", f"min({first_row} + {row}, {self._rows - 1}u) * {self._length}", "start")
                mean, total = code.let("float", f"{self._moments}[{row}].x", "mean"), code.let("float4", "0", "total")
                with code.loop("turn", ceil_div(vectors, size), unroll=min(ceil_div(vectors, size), 16)) as turn:
                    at = code.let("uint", f"{turn} * {size} + {member}", "at")
                    value = code.let(
                        "float4", f"{self._x.load(f'{start} + min({at}, {vectors - 1}u) * 4', 4)} - {mean}"
                    )
                    code.line(f"{total} += {at} < {vectors} ? {' * '.join([value] * power)} : (float4)(0);")
                code.line(f"{shares}[{place}] = ({total}.x + {total}.y) + ({total}.z + {total}.w);")
            code.barrier()
            with code.loop("row", rows, item, group_size) as row:
                total = code.let("float", "0", "total")
                with code.loop("member", size, unroll=min(size, 16)) as member:
                    code.line(f"{total} += {shares}[{row} * {size} + {member}];")
                average = f"{total} / {self._length}"
                moment = f"x = {average}" if power == 1 else f"y = 1 / sqrt({average} + {real(self._op.epsilon)})"
                code.line(f"{self._moments}[{row}].{moment};")
        code.barrier()

    def load(self, index: str, width: int = 1) -> str:
        index = self._code.let("uint", index, "index")
        moments = f"{self._moments}[{index} / {self._length} - {self._first_row}]"
        value = f"({self._x.load(index, width)} - {moments}.x) * {moments}.y"
        for operator, operand in zip("*+", self._affine):
            value += f" {operator} {operand.load(f'{index} % {self._length}', width)}"
        return f"({value})"
