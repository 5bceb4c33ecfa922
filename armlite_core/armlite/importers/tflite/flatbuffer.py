"""A FlatBuffers reader that trusts no offset or length."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from armlite.errors import ArmliteError
from armlite.importers.tflite.schema import METADATA, TABLES
from armlite.tensor import Array

Item = TypeVar("Item")


class Field(NamedTuple):
    slot: int
    type: str
    default: int


class Damaged(ArmliteError):
    problem = ""


def damaged(problem: str) -> ArmliteError:
    error = Damaged(f"the model file is truncated or damaged: {problem}; download or export it again")
    error.problem = problem
    return error


def entry(items: Sequence[Item], index: int, what: str) -> Item:
    """`items[index]`, for an index that comes from the file."""
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def span(data: bytes | memoryview, start: int, count: int, code: str = "B") -> Array:
    """A read-only view of `count` numbers."""
    dtype = np.dtype(f"<{code}")
    if start + count * dtype.itemsize > len(data):
        raise _outside(data)
    return np.frombuffer(data, dtype, count, start)


@functools.cache
def fields(table: str) -> dict[str, Field]:
    found = {}
    for slot, field in enumerate((TABLES.get(table) or METADATA[table]).split()):
        if field[0] not in "_-":
            name, kind, default, *_ = [*field.replace("=", ":").split(":"), "0"]
            found[name] = Field(slot, kind, int(default))
    return found


@functools.cache
def _slot_count(table: str) -> int:
    return len(TABLES[table].split())


class Table:
    """One table of the kind that `schema.TABLES` describes. Without a position, each field has its default."""

    __slots__ = ("_data", "_fields", "_kind", "_offsets", "_position")

    def __init__(self, data: bytes | memoryview, position: int | None, kind: str) -> None:
        self._data, self._kind = data, kind
        self._position = position or 0
        self._fields = fields(kind)
        self._offsets: tuple[int, ...] = ()
        if position is not None:
            vtable = position - self._read("<i", position)[0]
            slots = min(max(self._read("<H", vtable)[0] // 2 - 2, 0), 16)
            self._offsets = self._read(f"<{slots}H", vtable + 4)

    @classmethod
    def root(cls, data: bytes | memoryview, kind: str) -> Table:
        return cls(data, int(span(data, 0, 1, "I")[0]), kind)

    def __getitem__(self, name: str) -> Any:
        """A number, a string, an array, a table or a list of tables."""
        field = self._fields[name]
        kind, place = field.type, self._place(field)
        if kind == "s":
            return span(self._data, *self._vector(place)).tobytes().decode(errors="replace")
        if len(kind) == 1:
            return field.default if place is None else self._read(f"<{kind}", place)[0]
        if kind[0] != "[":
            return self.table(name, kind)
        return span(self._data, *self._vector(place), kind[1]) if len(kind) == 2 else self.tables(name, kind[1:])

    def has(self, name: str) -> bool:
        return name in self._fields and self._place(self._fields[name]) is not None

    def table(self, name: str, kind: str) -> Table:
        place = self._place(self._fields[name])
        return Table(self._data, None if place is None else self._follow(place), kind)

    def tables(self, name: str, kind: str) -> list[Table]:
        start, count = self._vector(self._place(self._fields[name]))
        offsets = span(self._data, start, count, "I").tolist()
        return [Table(self._data, start + 4 * index + offset, kind) for index, offset in enumerate(offsets)]

    def values(self) -> dict[str, Any]:
        self.require_known()
        return {name: self[name] for name in self._fields}

    def require_known(self) -> None:
        """Writers leave out a field that has its default, so one from a later schema is there to change something."""
        for slot in range(_slot_count(self._kind), len(self._offsets)):
            if self._offsets[slot]:
                raise ArmliteError(
                    f"the model sets field number {slot} of {self._kind}, which is newer than this armlite; "
                    "upgrade armlite, or export the model with an earlier converter"
                )

    def _place(self, field: Field) -> int | None:
        offset = self._offsets[field.slot] if field.slot < len(self._offsets) else 0
        return self._position + offset if offset else None

    def _follow(self, place: int) -> int:
        return place + int(self._read("<I", place)[0])

    def _vector(self, place: int | None) -> tuple[int, int]:
        """Where the items start, and how many there are."""
        if place is None:
            return 0, 0
        start = self._follow(place)
        return start + 4, self._read("<I", start)[0]

    def _read(self, layout: str, position: int) -> tuple[Any, ...]:
        try:
            if position >= 0:
                return struct.unpack_from(layout, self._data, position)
        except struct.error:
            pass
        raise _outside(self._data)


def _outside(data: bytes | memoryview) -> ArmliteError:
    return damaged(f"it points past its own {len(data):,} bytes")
