"""Tensors as a file stores them: their types, quantisation and contents."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from armlite._limits import limits
from armlite.errors import ArmliteError, printable, require
from armlite.importers.tflite import encodings, schema
from armlite.importers.tflite.flatbuffer import Table, damaged
from armlite.tensor import MAX_RANK, Array, Quantization, TensorInfo

if TYPE_CHECKING:
    from armlite.importers.tflite.file import Subgraph

_BLOCKWISE = {False: 2, True: 3}  # its number in TFLite's union of details, and in Circle's


class StoredTensor:
    def __init__(self, subgraph: Subgraph, index: int, table: Table) -> None:
        self._subgraph, self.table, self.index = subgraph, table, index
        self.name: str = printable(table["name"]) or f"tensor_{index}"
        self.is_variable = bool(table["is_variable"])
        types = schema.CIRCLE_TYPES if table["type"] < 0 and subgraph.file.is_circle else schema.TYPES
        self.type: str = types.get(table["type"], f"number {table['type']}")
        shape, signature = table["shape"], table["shape_signature"]
        require(len(shape) <= MAX_RANK, f"tensor {self.name!r} has rank {len(shape)}, and the most is {MAX_RANK}")
        self.shape: tuple[int, ...] = tuple(shape.tolist())
        """The sizes that it was saved with. A few writers put -1 here too."""
        sizes = signature.tolist() if len(signature) == len(shape) else self.shape
        self.signature = tuple(None if min(size, saved) < 0 else saved for size, saved in zip(sizes, self.shape))
        self.has_rank = bool(table["has_rank"])
        """Set by converters that also keep the shapes right. Without it, no shape can mean an unknown one."""

    @cached_property
    def info(self) -> TensorInfo:
        """With `None` for the sizes that may vary."""
        try:
            if self._is_blockwise:
                return TensorInfo(self.signature, np.float32)
            dtype = encodings.held_as(self.type)
            return TensorInfo(self.signature, dtype, self._quantization(dtype) if dtype.kind in "iu" else None)
        except ArmliteError as error:
            raise ArmliteError(f"tensor {self.name!r}: {error}") from None

    @cached_property
    def contents(self) -> Array | None:
        """The value of a constant: a view of the file, unless it has to be unpacked."""
        table = self.table
        if table.has("external_buffer") and table["external_buffer"]:
            raise ArmliteError(f"tensor {self.name!r} is kept in another file; export the model with its weights")
        if table.has("compression_type") and table["compression_type"]:
            raise ArmliteError(f"tensor {self.name!r} is Huffman-coded; compile the model without compression")
        raw = self._subgraph.file.buffer(table["buffer"])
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
        if self._is_blockwise:
            values = self._dequantize_blocks(values)
        return encodings.read_only(values)

    @property
    def _is_blockwise(self) -> bool:
        return bool(self.table["quantization"]["details_type"] == _BLOCKWISE[self._subgraph.file.is_circle])

    def _quantization(self, dtype: np.dtype[np.generic]) -> Quantization | None:
        table = self.table["quantization"]
        require(not table["details_type"], "its kind of quantisation is not supported; quantise it per channel")
        scales, zero_points = table["scale"], table["zero_point"]
        if not scales.view("<u4").any():  # by its bits, since comparing a damaged float can warn
            return None
        axis = 0 if len(self.shape) == 1 else table["quantized_dimension"]  # old files give a bias its weights' axis
        # A channel of nothing but zeros can have a scale of zero, and its bias one that has underflowed.
        scales = np.where(scales.view("<u4") == 0, np.finfo(np.float32).smallest_subnormal, scales)
        if dtype.itemsize >= 4 and not (np.isfinite(scales).all() and scales.min() > 0):
            return None  # no kernel reads the scale of a bias
        return Quantization(scales, zero_points if zero_points.size else 0, axis)

    def _dequantize_blocks(self, values: Array) -> Array:
        """Weights with a scale for each block along their last axis become floats."""
        details = self.table["quantization"].table("details", "BlockwiseQuantization")
        size = details["block_size"]
        if size <= 0 or not values.ndim or values.shape[-1] % size:
            raise damaged(f"blocks of {size} do not fit tensor {self.name!r}")
        blocks = values.reshape(-1, size).astype(np.float32)

        def of_each_block(index: int) -> Array:
            stored = self._subgraph.tensor(index)
            found = None if stored._is_blockwise else stored.contents
            if found is None or found.size != len(blocks) or found.dtype.kind == "c":
                raise damaged(f"tensor {self.name!r} lacks a scale or zero point for each block")
            return found.reshape(-1, 1).astype(np.float32)

        with np.errstate(all="ignore"):
            if details["zero_points"] >= 0:
                blocks -= of_each_block(details["zero_points"])
            return (blocks * of_each_block(details["scales"])).reshape(values.shape)
