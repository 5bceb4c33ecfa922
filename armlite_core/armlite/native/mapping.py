"""Mapping an image into this process, on Linux. No page is ever writable and executable at once."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import struct
import sys
from collections.abc import Callable
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import IO

from armlite.errors import ArmliteError, needs_memory
from armlite.native.linker import SLOT_BYTES, Image

_MAP_FIXED = 0x10
_REMAP_FIXED = 3
_FAILED = c_void_p(-1).value


class MappedImage:
    """An image for this process's architecture, whose functions can be called for as long as this object lives."""

    @needs_memory("load generated code")
    def __init__(self, image: Image, stored: Callable[[], tuple[int, int]] | None = None) -> None:
        """As a last resort, `stored` gives a descriptor of a file that holds the code, and the offset of a page."""
        table = struct.pack(f"{len(image.imports)}Q", *map(_imported, image.imports))
        start = SLOT_BYTES * len(image.imports)
        start += -start % mmap.PAGESIZE
        # Freeing this unmaps all of it, whatever has been mapped over it, with no Python code for a signal to stop.
        self._memory = mmap.mmap(-1, start + len(image.code), mmap.MAP_PRIVATE)
        self._memory[start - len(table) :] = table + image.code
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory, start))
        _make_executable(image, address, stored)
        self.addresses = {name: address + offset for name, offset in image.symbols.items()}


def _make_executable(image: Image, address: int, stored: Callable[[], tuple[int, int]] | None) -> None:
    """Where memory may not become executable, as under systemd's MemoryDenyWriteExecute, a file may still be run."""
    problems = []
    attempts: list[Callable[[Image, int], None]] = [_protect, _map_memory_file, _map_temporary_file]
    if stored:
        attempts.append(functools.partial(_map_stored, stored))
    for attempt in attempts:
        try:
            return attempt(image, address)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            problems.append(error.strerror or str(error))
    raise ArmliteError(
        f"this process may not run generated code, from memory ({problems[0]}) or from a file ({problems[-1]}); "
        "allow executable memory, set TMPDIR to a folder that is writable and not noexec, or use the backend ref"
    )


def _protect(image: Image, address: int) -> None:
    if image.machine == "aarch64":  # whose instruction cache does not see writes
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](c_void_p(address), c_void_p(address + len(image.code)))
    _check(_libc().mprotect(address, len(image.code), mmap.PROT_READ | mmap.PROT_EXEC) == 0)


def _map_memory_file(image: Image, address: int) -> None:
    if not hasattr(os, "memfd_create"):  # a Python that was built for an old C library
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    with open(os.memfd_create("armlite"), "wb") as file:
        _map(file, image.code, address)


def _map_temporary_file(image: Image, address: int) -> None:
    import tempfile

    with tempfile.TemporaryFile() as file:
        _map(file, image.code, address)


def _map_stored(stored: Callable[[], tuple[int, int]], image: Image, address: int) -> None:
    map_over(address, len(image.code), *stored(), executable=True)


def _map(file: IO[bytes], code: bytes, address: int) -> None:
    """The kernel brings the instruction cache up to date, as it does for any library."""
    file.write(code)
    file.flush()
    map_over(address, len(code), file.fileno(), executable=True)


def map_over(address: int, size: int, descriptor: int, offset: int = 0, *, executable: bool = False) -> None:
    """Lay a file over memory that is already mapped. Python's own mappings would each keep a descriptor open."""
    access = mmap.PROT_READ | (mmap.PROT_EXEC if executable else 0)
    _check(_libc().mmap(address, size, access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, offset) == address)


def swap_in(address: int, size: int, fill: Callable[[memoryview], bool]) -> bool:
    """Have new memory filled and, if that says so, put it at the address in one step, which no reader can see."""
    libc, flags = _libc(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    fresh = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    _check(fresh != _FAILED)
    is_moved = False
    try:
        if fill(memoryview((ctypes.c_char * size).from_address(fresh)).cast("B")):
            _check(is_moved := libc.mremap(fresh, size, size, _REMAP_FIXED, c_void_p(address)) == address)
    finally:
        if not is_moved:
            libc.munmap(fresh, size)
    return is_moved


def trim_heap() -> None:
    """Give back what has been freed. glibc otherwise keeps whatever lies among memory that is still in use."""
    if sys.platform == "linux" and (trim := getattr(_libc(), "malloc_trim", None)):
        trim(0)


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _imported(name: str) -> int | None:
    try:
        return ctypes.cast(_libc()[name], c_void_p).value
    except AttributeError:
        raise ArmliteError(f"generated code calls {name!r}, which the C library lacks; use the backend ref") from None


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's own libraries, with libm among them."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mprotect.argtypes = c_void_p, c_size_t, c_int
    libc.mmap.argtypes, libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_long), c_void_p
    libc.mremap.argtypes, libc.mremap.restype = (c_void_p, c_size_t, c_size_t, c_int), c_void_p
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc
