"""Layers on a matrix of weights that stays as files pack it: codes of a few bits, with a scale for each block."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from armlite.constants import derive
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen import declared
from armlite.graph import Graph
from armlite.layers import numerics
from armlite.layers.checks import common_size, require_indices, require_rank
from armlite.layers.codes import Bits, narrowest_bits, pack_codes, row_pieces, unpack_codes
from armlite.layers.gather import checked_indices
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.layers.weighted import quantize_dynamically
from armlite.layers.window import Positive
from armlite.tensor import Array, Tensor, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Packed(Descriptor):
    """Takes a matrix `[rows, depth]`, whose values are `float32(code - zero_point) * scale`, as three inputs.

    - The codes are uint8 `[rows, bytes]`, the first of a byte in its lowest bits. A row may have bytes to spare.
    - The scales are float32 `[rows, blocks]`. The last block of a row may be cut short.
    - The zero points are int8, uint8 or float32: a scalar, or one for each scale.
    """

    bits: Bits
    depth: Positive
    block: Positive
    """How many neighbours in a row share a scale."""
    signed: bool = False
    """Whether the codes are in two's complement."""

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    def rows(self, codes: TensorInfo, scales: TensorInfo, zero_points: TensorInfo) -> int | None:
        """The height of the matrix, once its inputs are found to fit."""
        require_rank(codes, 2, "the codes")
        require_rank(scales, 2, "the scales")
        require(codes.dtype == np.uint8, f"the codes must be uint8, not {codes}")
        require(scales.dtype == np.float32, f"the scales must be float32, not {scales}")
        require(zero_points.dtype in ("int8", "uint8", "float32"), f"the zero points cannot be {zero_points}")
        require(not (codes.quantization or zero_points.quantization), "the codes and zero points must be plain")
        length, needed = codes.shape[1], -(-self.depth * self.bits // 8)
        require(length is None or length >= needed, f"a row of codes needs {needed} bytes, not {length}")
        common_size(scales.shape[1], self.blocks, "the numbers of scales and of blocks in a row")
        if zero_points.rank:
            require_rank(zero_points, 2, "the zero points")
            for a, b in zip(zero_points.shape, scales.shape):
                common_size(a, b, "the sizes of the zero points and of the scales")
        return common_size(codes.shape[0], scales.shape[0], "the rows of the codes and of the scales")

    def real(self, matrix: Arrays, rows: slice | Array) -> Array:
        """Some rows of the matrix, in float32."""
        codes, scales, zero_points = matrix

        def spread(each: Array) -> Array:
            return each[rows].repeat(min(self.block, self.depth), axis=1)[:, : self.depth] if each.ndim else each

        steps = unpack_codes(codes[rows], self.bits, self.signed)[:, : self.depth].astype(np.float32)
        return np.asarray((steps - spread(zero_points)) * spread(scales))

    def pieces(self, matrix: Arrays) -> Iterator[tuple[slice, Array]]:
        """All of the matrix, a few rows at a time."""
        for rows in row_pieces(matrix[0], self.depth):
            yield rows, self.real(matrix, rows)

    def constants(self, graph: Graph, codes: Array, scales: Array, zeros: Array, name: str) -> tuple[Tensor, ...]:
        """The three inputs, from scales and zero points of any type that broadcast to one for each block."""

        def for_each_block(values: Array, dtype: DTypeLike) -> Array:
            cast = derive(("cast", np.dtype(dtype)), [values], lambda: values.astype(dtype, copy=False), interim=True)
            return np.broadcast_to(cast, (len(codes), self.blocks))

        kind = zeros.dtype if zeros.dtype in ("int8", "uint8") else np.float32
        zeros = np.array(zeros.flat[0], kind) if (zeros == zeros.flat[0]).all() else for_each_block(zeros, kind)
        return tuple(graph.constant(each, name=name) for each in (codes, for_each_block(scales, np.float32), zeros))

    def format_as(self, kind: type[Packed], **fields: Any) -> Packed:
        """A layer of another type on the same matrix."""
        return kind(**{name: getattr(self, name) for name in declared(Packed)}, **fields)


class Unpack(Packed):
    """The whole of a packed matrix, in float32."""

    arity = (3, 3)
    folds_on_import = False  # the optimizer first looks for layers that can read it packed

    def infer(self, inputs: Infos) -> Infos:
        return [TensorInfo((self.rows(*inputs), self.depth), np.float32)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        result = np.empty((len(arrays[0]), self.depth), np.float32)
        for rows, values in self.pieces(arrays):
            result[rows] = values
        return [result]


class PackedGather(Packed):
    """A packed matrix and indices `[...]` give those rows, `[..., depth]`. The indices are as for `Gather`."""

    arity = (4, 4)

    def infer(self, inputs: Infos) -> Infos:
        self.rows(*inputs[:3])
        require_indices(inputs[3])
        return [TensorInfo((*inputs[3].shape, self.depth), np.float32)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        rows = checked_indices(arrays[3], len(arrays[0]))
        return [self.real(arrays[:3], rows.ravel()).reshape(*rows.shape, self.depth)]


class PackedFullyConnected(Packed):
    """A float32 input `[..., depth]`, a packed matrix of weights and an optional bias give `[..., rows]`."""

    arity = (4, 5)

    clamp: Clamp = NO_CLAMP
    dynamic: Literal["block", "symmetric", "asymmetric"] | None = None
    """How the input is first rounded to 8 bits, if at all: around zero in each "block", or in each row as for
    `FullyConnected`."""

    def infer(self, inputs: Infos) -> Infos:
        x, rows = inputs[0], self.rows(*inputs[1:4])
        require(x.rank and x.dtype == np.float32, f"the input must be float32 with at least one axis, not {x}")
        require(self.clamp[0] <= self.clamp[1], f"the clamp {self.clamp} is empty")
        common_size(x.shape[-1], self.depth, "the last sizes of the input and of the weights")
        for bias in inputs[4:]:
            require_rank(bias, 1, "the bias")
            require(bias.dtype == np.float32, f"the bias must be float32, not {bias}")
            common_size(bias.shape[0], rows, "the sizes of the bias and of the output channels")
        return [TensorInfo((*x.shape[:-1], rows), np.float32)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x = self._rounded(arrays[0].reshape(-1, self.depth))
        sums = np.empty((len(x), len(arrays[1])), np.float32)
        for columns, weights in self.pieces(arrays[1:4]):
            sums[:, columns] = x @ weights.T
        values = numerics.clamped(sums + arrays[4] if len(arrays) > 4 else sums, self.clamp)
        return [values.reshape(*arrays[0].shape[:-1], len(arrays[1]))]

    def _rounded(self, x: Array) -> Array:
        if self.dynamic is None:
            return x
        length = min(self.block, self.depth) if self.dynamic == "block" else self.depth
        whole = np.pad(x, ((0, 0), (0, -self.depth % length)))
        mode = "symmetric" if self.dynamic == "block" else self.dynamic
        steps, scale = quantize_dynamically(whole.reshape(-1, length), (1,), mode)
        return np.asarray(steps * scale).reshape(whole.shape)[:, : self.depth]

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return outputs[0].size * self.depth


def packed_matrix(
    graph: Graph, values: Array, scales: Array, zero_points: Array, block: int, name: str
) -> tuple[Unpack, tuple[Tensor, ...]]:
    """The layer and the inputs that give a matrix of int8 or uint8 its real values, with codes as narrow as can be.

    The scales and the zero points broadcast to one for each block.
    """
    bits, depth = narrowest_bits(values), values.shape[1]
    codes = derive(("codes", bits), [values], lambda: pack_codes(values, bits), interim=True)
    form = Unpack(bits=bits, depth=depth, block=min(block, depth), signed=values.dtype.kind == "i")
    return form, form.constants(graph, codes, scales, zero_points, name)
