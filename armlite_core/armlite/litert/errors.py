"""Errors that are caught both by scripts written for LiteRT and by code that expects an `ArmliteError`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from armlite.errors import ArmliteError, needs_memory


class BadValue(ArmliteError, ValueError):
    """Raised where LiteRT raises `ValueError`."""


class CannotRun(ArmliteError, RuntimeError):
    """Raised where LiteRT raises `RuntimeError`."""


@contextlib.contextmanager
def reported_as(kind: type[ArmliteError]) -> Iterator[None]:
    try:
        with needs_memory("prepare the model"):
            yield
    except ArmliteError as error:
        raise kind(str(error)) from None
