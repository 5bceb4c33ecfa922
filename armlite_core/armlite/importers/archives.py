"""Reading from zip archives that may be damaged, or may claim any size."""

from __future__ import annotations

import contextlib
import zipfile
import zlib
from collections.abc import Iterator

from armlite.errors import ArmliteError, require

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


@contextlib.contextmanager
def reading(subject: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise ArmliteError(f"{subject} is truncated or damaged ({str(error)!r}); download it again") from None


def unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more than the size that the member claims, which the caller has held against the limits."""
    # zipfile bounds the output of only these two methods while it unpacks.
    bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    require(bounded, "the zip archive uses a compression other than deflate; unpack it and load the folder")
    with archive.open(member) as stream:
        return stream.read(member.file_size)
