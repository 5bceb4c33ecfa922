"""Keeping a large model's original weights on disk, so that memory holds only what backends pack from them.

The user's own file is never mapped: it may be overwritten or cut short at any time. Weights go into temporary files
that have no name, which nothing else can change and no crash leaves behind. Their pages are read when they are touched,
and dropping them is always safe. Where no disk can take them, they stay in memory.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from armlite.errors import ArmliteError
from armlite.native.mapping import map_over

if TYPE_CHECKING:
    from armlite.tensor import Array

LARGE_MODEL_BYTES = 8 << 20
"""A smaller model is not worth a write to disk."""
LARGE_ARRAY_BYTES = 32 << 10
_SPARE_DISK_BYTES = 512 << 20
_LASTING_TEMPORARY_FOLDER = "/var/tmp"
_WRITE_BYTES = 64 << 10
"""Linux caches a file in pieces as large as the writes, and maps a whole piece for one row of a table."""
_COMPARED_BYTES = 4 << 20


class _Mapping(mmap.mmap):
    """One of the temporary files."""


_mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()
_snapshots: weakref.WeakValueDictionary[tuple[int, ...], _Mapping] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class FileSpan:
    """Bytes of an open file, which are read only when asked for."""

    file: BinaryIO
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, cut: slice) -> FileSpan:
        start, stop, _ = cut.indices(self.size)
        return FileSpan(self.file, self.start + start, max(stop - start, 0))

    def __bytes__(self) -> bytes:
        try:
            self.file.seek(self.start)
            data = self.file.read(self.size)
        except OSError as error:
            raise ArmliteError(f"cannot read {self.file.name!r}: {error.strerror}") from None
        if len(data) < self.size:
            raise ArmliteError(f"the file {self.file.name!r} was cut short while it was read; load it again")
        return data

    def snapshot(self) -> memoryview:
        """The bytes as they are now, aligned and read-only: on disk if they are many, and a disk can take them.

        A file that is loaded again, as for another signature, gets the same memory, and so the same packed weights.
        """
        status = os.fstat(self.file.fileno())
        place = status.st_dev, status.st_ino, self.start, self.size
        mapping = _snapshots.get(place)
        if mapping is None or not self._equals(mapping):
            if (mapping := _on_disk(self)) is None:
                return memoryview(bytes(self))
            _snapshots[place] = mapping
        return memoryview(mapping)

    def _equals(self, mapping: _Mapping) -> bool:
        for start in range(0, self.size, _COMPARED_BYTES):
            piece = slice(start, start + _COMPARED_BYTES)
            is_same = bytes(self[piece]) == mapping[piece]
            _drop_pages(mapping)
            if not is_same:
                return False
        return True


def set_aside(array: Array, sources: Iterable[Array]) -> Array:
    """An array that was computed from weights, moved to disk if they are there. A view of them stays as it is."""
    stored = [source for source in sources if _mapping_of(source)]
    if stored and not _mapping_of(array):
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        dense = array.transpose(order)
        if dense.flags.c_contiguous and (mapping := _on_disk(dense.reshape(-1).view(np.uint8).data)):
            array = np.frombuffer(mapping, array.dtype).reshape(dense.shape).transpose(np.argsort(order))
    release(*stored)
    return array


def release(*arrays: Array) -> None:
    """Give back the memory of weights that are on disk. They stay valid, and are read again if they are used."""
    for mapping in map(_mapping_of, arrays):
        _drop_pages(mapping)


def release_all() -> None:
    for reference in _mappings.valuerefs():
        _drop_pages(reference())


def _drop_pages(mapping: _Mapping | None) -> None:
    if sys.platform == "linux" and mapping:
        with contextlib.suppress(OSError):  # a process that has locked its memory
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapping_of(array: Any) -> _Mapping | None:
    while array is not None and not isinstance(array, _Mapping):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


def _on_disk(data: FileSpan | memoryview) -> _Mapping | None:
    if sys.platform != "linux" or len(data) < LARGE_ARRAY_BYTES:
        return None
    import tempfile

    for folder in (None, _LASTING_TEMPORARY_FOLDER):
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
            disk = os.fstatvfs(file.fileno())
            if disk.f_bavail * disk.f_frsize >= len(data) + _SPARE_DISK_BYTES and not _is_in_memory(file.fileno()):
                for start in range(0, len(data), _WRITE_BYTES):
                    file.write(bytes(data[start : start + _WRITE_BYTES]))
                file.flush()
                return _mapped(file.fileno(), len(data))
    return None


def _is_in_memory(descriptor: int) -> bool:
    """Only the files of a tmpfs have seals."""
    import fcntl

    try:
        fcntl.fcntl(descriptor, getattr(fcntl, "F_GET_SEALS", 1034))  # a Python for an old C library lacks the name
    except OSError:
        return False
    return True


def _mapped(descriptor: int, size: int) -> _Mapping:
    mapping = _Mapping(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    map_over(np.frombuffer(mapping, np.uint8).ctypes.data, size, descriptor)
    _mappings[id(mapping)] = mapping
    return mapping
