"""The structure of a TFLite or Circle file: its subgraphs, their operators, and the signatures."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from msgspec import Struct

from armlite._limits import limits
from armlite.errors import ArmliteError, did_you_mean, printable, require
from armlite.importers.tflite import schema
from armlite.importers.tflite.flatbuffer import Table, damaged, entry, span
from armlite.importers.tflite.tensors import StoredTensor
from armlite.tensor import Array

ABSENT = -1
"""The tensor index of an optional input that is left out."""
_OPTION_TABLES = {number: name for name, (number, _) in schema.OPTIONS.items()}


class StoredOperator(Struct):
    kind: str
    """A builtin's name in the schema, or a custom operator's own."""
    is_custom: bool
    inputs: list[int]
    outputs: list[int]
    intermediates: list[int]
    option_table: str | None
    option_values: dict[str, Any]
    custom_options: bytes

    def options(self, table: str | None) -> dict[str, Any]:
        """The options, or their defaults if the file has none of this kind."""
        if table == self.option_table:
            return self.option_values
        return Table(b"", None, f"{table}Options").values() if table else {}


class Signature(Struct, frozen=True):
    """A subgraph, with names for its input and output tensors."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class ModelFile:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data, self.is_circle = data, data[4:8] == b"CIR0"
        self._root = Table.root(data, "Model")
        version = self._root["version"]
        require(self.is_circle or version == 3, f"the model has schema version {version}, not 3; convert it again")
        self._buffers: list[Table] = self._root["buffers"]
        self.kinds = [self._kind(code) for code in self._root["operator_codes"]]
        tables = self._root.tables("subgraphs", "CircleSubGraph" if self.is_circle else "SubGraph")
        self._subgraphs = [Subgraph(self, index, table) for index, table in enumerate(tables)]

    @property
    def subgraph_count(self) -> int:
        return len(self._subgraphs)

    def subgraph(self, index: int) -> Subgraph:
        return entry(self._subgraphs, index, "subgraph")

    def buffer(self, index: int) -> Array:
        if index == 0 and not self._buffers:
            return span(self.data, 0, 0)
        buffer = entry(self._buffers, index, "buffer")
        return self.payload(buffer["data"], buffer["offset"], buffer["size"])

    @property
    def description(self) -> str:
        return str(self._root["description"])

    def named_buffer(self, name: str) -> bytes | None:
        found = (table["buffer"] for table in self._root["metadata"] if table["name"] == name)
        return next((self.buffer(index).tobytes() for index in found), None)

    def payload(self, inline: Array, offset: int, size: int) -> Array:
        """Bytes that lie inside the flatbuffer or, given an offset above 1, after it."""
        return span(self.data, offset, size) if offset > 1 else inline

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        def names(maps: list[Table]) -> dict[str, int]:
            return {pair["name"]: pair["tensor_index"] for pair in maps}

        return {
            table["signature_key"]: Signature(table["subgraph_index"], names(table["inputs"]), names(table["outputs"]))
            for table in self._root["signature_defs"]
        }

    def signature(self, key: str) -> Signature:
        if not isinstance(key, str) or key not in self.signatures:
            hint = did_you_mean(key, self.signatures)
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise ArmliteError(f"there is no signature {key!r}{hint}; the model has {known}")
        return self.signatures[key]

    def _kind(self, code: Table) -> tuple[str, bool]:
        # Old files fill in only the one-byte code; newer ones cap that at 127.
        old, new = code["deprecated_builtin_code"], code["builtin_code"]
        if self.is_circle and (old < 0 or new < 0):
            number = min(old, new)
            return schema.CIRCLE_BUILTINS.get(number, f"builtin {number}"), False
        name = schema.BUILTINS.get(max(old, new), f"builtin {max(old, new)}")
        return (printable(code["custom_code"]), True) if name == "CUSTOM" else (name, False)


class Subgraph:
    """Read as it is needed, so that a signature does not pay for the others."""

    def __init__(self, file: ModelFile, index: int, table: Table) -> None:
        self.file, self.index, self._table = file, index, table
        self._decoded: dict[int, StoredTensor] = {}

    @cached_property
    def inputs(self) -> list[int]:
        return [int(index) for index in self._table["inputs"]]

    @cached_property
    def outputs(self) -> list[int]:
        return [int(index) for index in self._table["outputs"]]

    @cached_property
    def operators(self) -> list[StoredOperator]:
        channels_first = self.file.is_circle and self._table["data_format"] == 1
        require(not channels_first, "the Circle model is stored channels first; compile it again with channels last")
        tables = self._table["operators"]
        limits.check("layers", len(tables), "the model")
        return [self._operator(table) for table in tables]

    @property
    def tensor_count(self) -> int:
        return len(self._tensors)

    def tensor(self, index: int) -> StoredTensor:
        if index not in self._decoded:
            self._decoded[index] = StoredTensor(self.file, self.tensor, index, entry(self._tensors, index, "tensor"))
        return self._decoded[index]

    @cached_property
    def _tensors(self) -> list[Table]:
        return self._table.tables("tensors", "CircleTensor" if self.file.is_circle else "Tensor")

    def _operator(self, table: Table) -> StoredOperator:
        kind, is_custom = entry(self.file.kinds, table["opcode_index"], "operator code")
        inputs, outputs, intermediates = lists = [table[name] for name in ("inputs", "outputs", "intermediates")]
        if max(map(len, lists)) > 1 << 16:
            raise damaged(f"an operator {kind} has {max(map(len, lists)):,} tensors")
        union, first = "builtin_options", 0
        if table["builtin_options_2_type"] and table["builtin_options_type"] not in _OPTION_TABLES:
            union, first = "builtin_options_2", schema.SECOND_UNION
        options = _OPTION_TABLES.get(first + table[f"{union}_type"])
        values = table.table(union, f"{options}Options").values() if options else {}
        custom = b""
        if is_custom:
            place = table["large_custom_options_offset"], table["large_custom_options_size"]
            custom = self.file.payload(table["custom_options"], *place).tobytes()
        return StoredOperator(
            kind, is_custom, inputs.tolist(), outputs.tolist(), intermediates.tolist(), options, values, custom
        )
