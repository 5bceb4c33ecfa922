"""The names of a model's classes: from the user's file, or else from the model's own."""

from __future__ import annotations

import os
import warnings
from functools import cache

from armlite.errors import ArmliteError, ArmliteWarning
from armlite.importers import metadata
from armlite.tools.labels import fitted, read_labels
from armlite.tools.ports import Ports


class Names:
    def __init__(self, ports: Ports, path: str | os.PathLike[str] | None) -> None:
        self.path = path
        self.own = cache(lambda output: metadata.labels(ports.metadata, output) if output in ports.outputs else None)
        self.of = cache(self._of)

    def fit(self, output: str, classes: int) -> bool:
        """Whether the user or the model has names for just so many classes."""
        try:
            return len(self.own(output) or ()) == classes or bool(self.path and self.of(output, classes))
        except ArmliteError:
            return False

    def _of(self, output: str, classes: int | None) -> list[str] | None:
        """A file of the user's that does not fit is an error. The model's own names are then left out."""
        if self.path:
            return read_labels(self.path, classes or len(self.own(output) or ()) or None)
        if not (own := self.own(output)):
            return None
        try:
            return fitted(dict(enumerate(own)), classes)
        except ValueError as error:
            warnings.warn(f"the model's own labels for {output!r} are not used: {error}", ArmliteWarning, stacklevel=2)
            return None

    def pick(self, names: list[str] | None, index: int) -> str | None:
        if names and self.path and index >= len(names):
            raise ArmliteError(f"the model found class {index}, but the labels in {self.path} end at {len(names) - 1}")
        return (names[index] or None) if names and index < len(names) else None
