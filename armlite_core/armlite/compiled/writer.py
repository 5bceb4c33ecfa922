"""Writing a compiled file: blobs as they come, and documents of JSON that refer to them."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from armlite.compiled import container
from armlite.errors import ArmliteError
from armlite.execution.memory import HOST
from armlite.sizes import Atom, Dim, Symbol
from armlite.sizes.polynomials import Terms
from armlite.storage import release
from armlite.tensor import Quantization, TensorInfo

Span = tuple[int, int]
"""The start and the length of a blob."""


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum, self._size = file, 0, container.LAYOUT.size
        self._known: dict[tuple[bytes, int], Span] = {}
        file.write(bytes(self._size))

    def blob(self, data: bytes | memoryview, alignment: int = HOST.alignment) -> Span:
        """Equal bytes are stored once. Zeros follow them, as kernels read past the end of their constants."""
        key = hashlib.sha256(data).digest(), alignment
        if key not in self._known:
            self._append(bytes(-self._size % alignment))
            self._known[key] = self._size, len(data)
            self._append(data)
            self._append(bytes(HOST.slack))
        return self._known[key]

    def document(self, value: Any) -> Span:
        """Its first line lists the atoms of its open sizes, and its second is the value."""
        encoder = _Encoder(self)
        body = encoder.encode(value)
        return self.blob("\n".join(json.dumps(part, separators=(",", ":")) for part in (encoder.atoms, body)).encode())

    def finish(self, index: Any) -> None:
        span = self.document(index)
        header = container.LAYOUT.pack(container.MAGIC, container.VERSION, self._size, *span, 0)
        self._file.seek(0)
        self._file.write(header[:-4] + container.sealed(header, self._checksum).to_bytes(4, "little"))

    def _append(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._checksum, self._size = zlib.crc32(data, self._checksum), self._size + len(data)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of any other at the end of the block, and is gone if that fails."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ArmliteError(f"cannot write {path!r}, as it is not a file; choose another name")
    partial = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")
    try:
        with _writing(path):
            file = io.BufferedWriter(_File(partial, path))
        with file:
            with _writing(path), contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
            with _writing(path):
                file.flush()
                os.fsync(file.fileno())
                file.close()
                os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


class _File(io.FileIO):
    """It words its own failures, so that those of a backend or of `progress` are not taken for them."""

    def __init__(self, partial: str, path: str) -> None:
        super().__init__(partial, "xb")
        self._path = path

    def write(self, data: Any) -> int:
        with _writing(self._path):
            return super().write(data)


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArmliteError(f"cannot write {path!r}: {error.strerror}; choose another place, or make room") from None


class _Encoder:
    """What JSON lacks becomes an object with one key, which names its kind."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._numbers: dict[Atom, int] = {}
        self.atoms: list[list[Any]] = []

    def encode(self, value: Any) -> Any:
        if isinstance(value, Dim):
            return {"size": self._terms(value.terms)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list | tuple):
            return list(map(self.encode, value))
        if isinstance(value, Mapping):
            return {"map": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, Symbol):
            return {"symbol": self._atom(value)}
        if isinstance(value, TensorInfo):
            return {"info": self.encode((value.shape, value.dtype.name, value.quantization, value.ranked))}
        if isinstance(value, Quantization):
            return {"quantization": self.encode((value.scale, value.zero_point, value.axis))}
        if isinstance(value, bytes):
            return {"bytes": self._writer.blob(value)}
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            start, _ = self._writer.blob(np.ravel(value).view(np.uint8).data)
            release(value)
            return {"array": [value.dtype.str, value.shape, start]}
        raise ArmliteError(
            f"a {type(value).__name__} cannot go in a compiled file; "
            "a backend must save numbers, text, bytes, arrays and sizes, in lists and dicts"
        )

    def _terms(self, terms: Terms) -> list[list[int]]:
        return [[factor, *map(self._atom, atoms)] for atoms, factor in terms.items()]

    def _atom(self, atom: Atom) -> int:
        if atom not in self._numbers:
            if isinstance(atom, Symbol):
                entry: list[Any] = ["symbol", atom.name, atom.high if atom.high < np.inf else None, atom.from_data]
            else:
                entry = [atom.op, *map(self._terms, atom.arguments)]
            self._numbers[atom] = len(self.atoms)
            self.atoms.append(entry)
        return self._numbers[atom]
