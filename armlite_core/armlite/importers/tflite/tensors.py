"""Tensors as a file stores them: their types, quantisation and contents."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from armlite._limits import limits
from armlite.errors import ArmliteError, printable, require
from armlite.graph import Graph
from armlite.importers.tflite import encodings, schema
from armlite.importers.tflite.flatbuffer import Table, damaged
from armlite.layers import Unpack
from armlite.storage import set_aside
from armlite.tensor import MAX_RANK, Array, Quantization, Shape, Tensor, TensorInfo

_INFINITY = 0x7F800000
"""The bits of a float32. Those of NaN and of negative numbers are greater."""


class File(Protocol):
    """What a tensor needs of the file that it is in."""

    is_circle: bool

    def buffer(self, index: int) -> Array: ...


class StoredTensor:
    def __init__(self, file: File, sibling: Callable[[int], StoredTensor], index: int, table: Table) -> None:
        self._file, self._sibling, self.table, self.index = file, sibling, table, index
        self.name: str = printable(table["name"]) or f"tensor_{index}"
        self.is_variable = bool(table["is_variable"])
        types = schema.CIRCLE_TYPES if table["type"] < 0 and file.is_circle else schema.TYPES
        self.type: str = types.get(table["type"], f"number {table['type']}")
        shape, signature = table["shape"], table["shape_signature"]
        require(len(shape) <= MAX_RANK, f"tensor {self.name!r} has rank {len(shape)}, and the most is {MAX_RANK}")
        self.shape: tuple[int, ...] = tuple(shape.tolist())
        """The sizes that it was saved with. A few writers put -1 here too."""
        sizes = signature.tolist() if len(signature) == len(shape) else self.shape
        self.signature = tuple(None if min(size, saved) < 0 else saved for size, saved in zip(sizes, self.shape))
        self.has_rank = bool(table["has_rank"])
        """Set by converters that also keep the shapes right. Without it, no shape can mean an unknown one."""

    @property
    def known_shape(self) -> Shape | None:
        """The signature, unless the converter knew nothing: it then declares a scalar."""
        return self.signature if self.shape or self.has_rank else None

    @cached_property
    def info(self) -> TensorInfo:
        """With `None` for the sizes that may vary."""
        try:
            self._scaling.require_known()
            if self.is_blockwise:
                return TensorInfo(self.signature, np.float32)
            dtype = encodings.held_as(self.type)
            return TensorInfo(self.signature, dtype, self._quantization(dtype) if dtype.kind in "iu" else None)
        except ArmliteError as error:
            raise ArmliteError(f"tensor {self.name!r}: {error}") from None

    @cached_property
    def contents(self) -> Array | None:
        """The value of a constant: a view of the file, unless it has to be unpacked."""
        table, raw = self.table, self._raw()
        count = math.prod(self.shape)
        is_sparse = table["sparsity"].has("dim_metadata")
        if not raw.size and count and not is_sparse:
            return None
        if min(self.shape, default=0) < 0:
            raise damaged(f"the constant {self.name!r} has the shape {self.shape}")
        extent = math.prod(size or 1 for size in self.shape)
        limits.check("tensor_bytes", extent * self.info.dtype.itemsize, f"tensor {self.name!r}")
        if is_sparse:
            values = encodings.densify(raw, self.type, self.shape, table["sparsity"], self.name)
        else:
            values = encodings.decode(raw, self.type, count, self.name).reshape(self.shape)
        if self.is_blockwise:
            values = self._dequantize_blocks(values)
        return encodings.read_only(set_aside(values, [raw]))

    def _raw(self) -> Array:
        table = self.table
        if table.has("external_buffer") and table["external_buffer"]:
            raise ArmliteError(f"tensor {self.name!r} is an external_buffer, in another file; export it in the model")
        if table.has("compression_type") and table["compression_type"]:
            raise ArmliteError(f"tensor {self.name!r} has a compression_type; compile the model without Huffman coding")
        return self._file.buffer(table["buffer"])

    @property
    def is_blockwise(self) -> bool:
        return self._details == "BlockwiseQuantization"

    @property
    def has_block_size(self) -> bool:
        """Whether its blocks are given in the older way, with no `block_shape`."""
        quantization = self._scaling
        return self.is_blockwise and not quantization.table("details", "BlockwiseQuantization")["block_shape"].size

    @cached_property
    def _scaling(self) -> Table:
        table: Table = self.table["quantization"]
        return table

    @cached_property
    def _details(self) -> str | None:
        names = schema.CIRCLE_DETAILS if self._file.is_circle else schema.DETAILS
        number = self._scaling["details_type"]
        return names.get(number, f"of kind {number}") if number else None

    def _quantization(self, dtype: np.dtype[np.generic]) -> Quantization | None:
        table = self._scaling
        if self._details:
            raise ArmliteError(f"its details are {self._details}, which is not supported; quantise it per channel")
        scales, zero_points = table["scale"], table["zero_point"]
        bits = scales.view("<u4")  # since comparing a damaged float can warn
        if not (nonzero := np.count_nonzero(bits)):
            return None
        axis = 0 if len(self.shape) == 1 else table["quantized_dimension"]  # old files give a bias its weights' axis
        # A channel of nothing but zeros can have a scale of zero, and its bias one that has underflowed.
        if nonzero < len(bits):
            scales = np.where(bits == 0, np.finfo(np.float32).smallest_subnormal, scales)
        if dtype.itemsize >= 4 and bits.max() >= _INFINITY:
            return None  # no kernel reads the scale of a bias
        return Quantization(scales, zero_points if zero_points.size else 0, axis)

    def packed(self, graph: Graph) -> Tensor | None:
        """A matrix with its blocks along its rows, as layers can read it without expanding it."""
        bits, table = encodings.CODE_BITS.get(self.type), self.table
        if not self.is_blockwise or not bits or len(self.shape) != 2 or min(self.shape) < 1:
            return None
        (rows, depth), raw = self.shape, self._raw()
        if table["sparsity"].has("dim_metadata") or depth * bits % 8 or raw.size < rows * depth * bits // 8:
            return None
        block, scales, zero_points = self._blocks()
        if block[0] > 1:
            return None
        form = Unpack(bits=bits, depth=depth, block=block[1], signed=self.type.startswith("int"))
        codes = raw[: rows * depth * bits // 8].reshape(rows, -1)
        return graph.apply(form, *form.constants(graph, codes, scales, zero_points, self.name), name=self.name)

    def _dequantize_blocks(self, values: Array) -> Array:
        block, scales, zero_points = self._blocks()
        real = values.astype(np.float32)
        with np.errstate(all="ignore"):
            real -= encodings.spread(zero_points.astype(np.float32), block, values.shape)
            real *= encodings.spread(scales.astype(np.float32), block, values.shape)
        return real

    def _blocks(self) -> tuple[list[int], Array, Array]:
        """The shape of a block, the scales and the zero points. A block at the end of an axis may be cut short."""
        rank = len(self.shape)
        details = self._scaling.table("details", "BlockwiseQuantization").values()
        block = details["block_shape"].tolist() or [*[1] * (rank - 1), details["block_size"]]
        if len(block) != rank or min(block) <= 0:
            raise damaged(f"the block_shape or block_size {block[:9]} does not fit tensor {self.name!r}")
        counts = tuple(-(-size // step) for size, step in zip(self.shape, block))
        scales = self._for_each_block(details["scales"], counts)
        index = details["zero_points"]
        left_out = index < 0 or (index == 0 and not self._starts_with_zero_points(details))
        zero_points = None if left_out else self._for_each_block(index, counts)
        if scales is None or (zero_points is None and index > 0):
            raise ArmliteError(
                f"tensor {self.name!r} lacks a constant scale or zero point for each block; export the model again"
            )
        return block, scales, np.zeros((1,) * rank, np.int8) if zero_points is None else zero_points

    def _starts_with_zero_points(self, details: dict[str, Any]) -> bool:
        """A writer that leaves `zero_points` out names tensor 0, which may be an input or some layer's scales."""
        if details["block_shape"].size:
            return bool(details["scales"])
        first = self._sibling(0)
        return "int" in first.type and first.shape == self._sibling(details["scales"]).shape

    def _for_each_block(self, index: int, counts: tuple[int, ...]) -> Array | None:
        """A constant with a value for each block, or with one that the blocks along an axis share."""
        stored = self._sibling(index)
        found = None if stored.is_blockwise else stored.contents
        if found is None or found.dtype.kind not in "iuf":
            return None
        if found.size == math.prod(counts):
            return found.reshape(counts)
        shape = (1,) * len(counts) if found.size == 1 else found.shape
        fits = len(shape) == len(counts) and all(size in (1, count) for size, count in zip(shape, counts))
        return found.reshape(shape) if fits else None
