"""Model files to networks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from armlite.errors import ArmliteError
from armlite.network import Network


def load(
    source: str | os.PathLike[str] | bytes,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    *,
    signature: str | None = None,
) -> Network:
    raise ArmliteError("no importer recognises this file")
