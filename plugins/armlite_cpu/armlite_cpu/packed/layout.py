"""How a packed matrix lies in memory. One layout serves every kernel, so that the weights are held once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from armlite.backends import Array, release
from armlite.layers import Packed
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.ir.types import F16, F32, I8, I32, U8, U32, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.scheduling.addresses import padded
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.codes import CodeDot

_PIECE_BYTES = 1 << 19
_SLAB_BYTES = 64 << 20
_STRETCH = 32


class Layout(Struct, frozen=True):
    """Panels of `width` columns, a column for each row of the matrix. A panel is a record for each block.

    A record has the columns' scales, their zero points unless all share one, and then their codes, word by word.
    """

    dot: CodeDot
    bits: int
    depth: int
    block: int
    columns: int
    scale_type: Type
    zero_type: Type | None
    zero_point: int
    """The one that all share, or 0."""

    @property
    def width(self) -> int:
        return self.dot.vectors * self.dot.dot.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.block)

    @property
    def stretch(self) -> int:
        """How many codes of a block the dot takes at once."""
        return math.gcd(self.block, _STRETCH)

    @property
    def word_codes(self) -> int:
        return 32 // self.bits

    @property
    def zeros_offset(self) -> int:
        return self.width * self.scale_type.itemsize

    @property
    def codes_offset(self) -> int:
        return self.zeros_offset + (self.width * self.zero_type.itemsize if self.zero_type else 0)

    @property
    def record_bytes(self) -> int:
        return self.codes_offset + self.width * self.block * self.bits // 8

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.record_bytes

    def scales(self, target: Target, record: Pointer, column: int | Value, lanes: int) -> Value:
        stored = (record.cast(self.scale_type) + column).load(lanes)
        return target.from_half(stored) if self.scale_type == F16 else stored

    def zeros(self, record: Pointer, column: int | Value, lanes: int) -> Value:
        if self.zero_type is None:
            return record.code.constant(F32.times(lanes), self.zero_point)
        return ((record + self.zeros_offset).cast(self.zero_type) + column).load(lanes).to(F32)

    def words(self, record: Pointer) -> Pointer:
        return (record + self.codes_offset).cast(I32 if self.dot.signed else U32)

    def field(self, words: Value, index: int | Value) -> Value:
        """One code of each word, as a float."""
        if self.dot.signed:
            return ((words << 32 - self.bits - index * self.bits) >> 32 - self.bits).to(F32)
        return ((words >> index * self.bits) & (1 << self.bits) - 1).to(I32).to(F32)


class Matrix(Struct, frozen=True, eq=False, weakref=True):
    layout: Layout
    data: Array


class Slabs:
    """Matrices lie end to end in blocks so large that NumPy asks for huge pages, which memory streams faster from."""

    def __init__(self, expected_bytes: int) -> None:
        self._size, self._free = min(expected_bytes, _SLAB_BYTES), np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        if nbytes > self._size // 4:
            return padded((nbytes,), np.uint8)
        if nbytes > len(self._free):
            self._free = padded((self._size,), np.uint8)
        taken, self._free = self._free[:nbytes], self._free[round_up(nbytes, 64) :]
        return taken


def has_whole_cells(form: Packed) -> bool:
    """Whether each block starts at an even word."""
    return form.blocks == 1 or form.block * form.bits % 64 == 0


def pack(dot: CodeDot, form: Packed, arrays: Sequence[Array], slabs: Slabs) -> Matrix:
    """The scales and the zero points take the narrowest type that holds them exactly."""
    codes, scales, zeros = arrays
    half = 1 << form.bits - 1
    shift = half * (form.signed - dot.signed)  # flipping the top bit of each code adds this to it
    zeros = zeros.astype(np.float32 if zeros.dtype.kind == "f" else np.int16) + shift
    is_shared = not zeros.ndim and zeros + half * dot.signed in range(2 * half)
    block = form.block if form.blocks > 1 else round_up(form.depth, _STRETCH)
    types = _narrowest(scales, F16), None if is_shared else _narrowest(zeros, U8, I8)
    layout = Layout(dot, form.bits, form.depth, block, len(codes), *types, int(zeros) if is_shared else 0)
    data = slabs.take(layout.panels * layout.panel_bytes).reshape(layout.panels, layout.blocks, -1)
    flips = np.uint32(0xFFFFFFFF // (2 * half - 1) * half if shift else 0)
    step, row_bytes = ceil_div(_PIECE_BYTES, layout.panel_bytes), layout.blocks * block * form.bits // 8
    for first in range(0, layout.panels, step):
        records, rows = data[first : first + step], slice(first * layout.width, (first + step) * layout.width)
        _fill(records[..., : layout.zeros_offset], layout.width, scales[rows].astype(layout.scale_type.dtype))
        if layout.zero_type:
            own = np.broadcast_to(zeros, scales.shape)[rows].astype(layout.zero_type.dtype)
            _fill(records[..., layout.zeros_offset : layout.codes_offset], layout.width, own)
        stored = codes[rows, :row_bytes]
        whole = np.zeros((len(stored), row_bytes), np.uint8)
        whole[:, : stored.shape[1]] = stored
        _fill(records[..., layout.codes_offset :], layout.width, whole.view(np.uint32) ^ flips)
        release(*arrays)
    return Matrix(layout, data)


def _fill(region: Array, width: int, values: Array) -> None:
    """`region` is `[panels, blocks, bytes]`, and `values` has a row for each of its columns that exists."""
    panels, blocks, _ = region.shape
    if len(values) < panels * width:
        values = np.pad(values, ((0, panels * width - len(values)), (0, 0)))
    place = region.view(values.dtype).reshape(panels, blocks, -1, width)
    place[...] = values.reshape(panels, width, blocks, -1).transpose(0, 2, 3, 1)


def _narrowest(values: Array, *types: Type) -> Type:
    return next((type for type in types if (values.astype(type.dtype) == values).all()), F32)
