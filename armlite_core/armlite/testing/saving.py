"""Taking a workload through what a compiled file would do to it."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from armlite.compiled.writer import Writer
from armlite.sizes import Dim


def written(saved: Any) -> bytes:
    """The bytes that a file would hold. It raises an `ArmliteError` for what cannot go in one."""
    file = io.BytesIO()
    Writer(file).document(saved)
    return file.getvalue()


def read_back(saved: Any) -> Any:
    """As `restore` would get it from a file. Open sizes stay themselves, so that they still go with the subgraph's."""
    if isinstance(saved, list | tuple):
        return list(map(read_back, saved))
    if isinstance(saved, Mapping):
        return {read_back(key): read_back(value) for key, value in saved.items()}
    if isinstance(saved, np.ndarray):
        return np.frombuffer(saved.tobytes(), saved.dtype).reshape(saved.shape)
    if isinstance(saved, np.generic):
        return saved.item()
    if isinstance(saved, int | float | str) and not isinstance(saved, Dim):
        return json.loads(json.dumps(saved))  # which drops the class of an enum
    return saved
