"""The names of compiled files. Only by its name does one come to be run where several kinds of model are taken."""

from __future__ import annotations

import contextlib
import os

from armlite.compiled.container import SUFFIX
from armlite.errors import ArmliteError, require


def names_compiled_file(source: object) -> bool:
    """Only the name counts, never the content: a file that claims to be a model must not get to run its own code."""
    if not isinstance(source, str | os.PathLike) or not (name := os.fsdecode(source)).endswith(SUFFIX):
        return False
    problem = f"{name!r} would be a compiled file, which is code, so it is never fetched"
    require(not name.startswith("hf://"), f"{problem}; name the original model, or compile that yourself")
    return True


def checked_path(path: object, function: str) -> str:
    if isinstance(path, str | os.PathLike):
        with contextlib.suppress(UnicodeError):
            if b"\0" not in (spelt := os.fsencode(path)) and os.path.basename(spelt):
                return os.fsdecode(path)
    raise ArmliteError(f"{function} takes the path of a file, not {path!r:.60}")
