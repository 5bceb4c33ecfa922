"""The frame of a compiled file: a header, blobs, and a checksum over both. Every version of the format keeps it."""

import os
import struct
import zlib
from typing import NamedTuple

from armlite.errors import ArmliteError

MAGIC = b"\x89ARMLITE\r\n\x1a\n"
"""As in PNG, a transfer that changes line ends or drops the top bit spoils it."""
VERSION = 1
SUFFIX = ".armlite"
LAYOUT = struct.Struct("<12sIQQQ20xI")
"""The header. Its checksum comes last, and is the CRC-32 of all that follows the header and then of the rest of it."""
_PIECE_BYTES = 64 << 10


class Header(NamedTuple):
    magic: bytes
    version: int
    file_bytes: int
    index_start: int
    index_bytes: int
    checksum: int


def sealed(header: bytes, checksum_of_rest: int) -> int:
    return zlib.crc32(header[: LAYOUT.size - 4], checksum_of_rest)


def checked_header(start: bytes, file_bytes: int, title: str) -> Header:
    if not start.startswith(MAGIC[:8]):
        raise ArmliteError(
            f"{title!r} is not a compiled file, or its start is damaged; "
            "armlite.load reads models, and armlite.compile makes such files of them"
        )
    header = Header._make(LAYOUT.unpack(start.ljust(LAYOUT.size, b"\xff")))
    if header.file_bytes != file_bytes:
        written = f"{header.file_bytes:,}" if header.magic == MAGIC and file_bytes >= LAYOUT.size else "another number"
        raise ArmliteError(
            f"{title!r} is cut short or damaged: it has {file_bytes:,} bytes, and was written with {written}; "
            "copy it again, as a binary file"
        )
    return header


def checksum_of_file(descriptor: int) -> int:
    """By reading, so that the parts for other CPUs never count towards this process's memory."""
    checksum, place, piece = 0, LAYOUT.size, memoryview(bytearray(_PIECE_BYTES))
    while count := os.preadv(descriptor, [piece], place):
        checksum, place = zlib.crc32(piece[:count], checksum), place + count
    return sealed(os.pread(descriptor, LAYOUT.size, 0), checksum)


def checksum_of_memory(data: memoryview) -> int:
    return sealed(bytes(data[: LAYOUT.size]), zlib.crc32(data[LAYOUT.size :]))


def require_readable(header: Header, checksum: int, title: str) -> None:
    if checksum != header.checksum:
        raise ArmliteError(f"{title!r} is damaged: its checksum does not match; copy or compile it again")
    if header.version > VERSION:
        raise ArmliteError(
            f"{title!r} has version {header.version} of the format, and this armlite reads up to {VERSION}; "
            "upgrade armlite, or compile the model with this release"
        )
