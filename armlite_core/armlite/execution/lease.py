"""Closing backends: once, and never under a run."""

from __future__ import annotations

import os
import warnings
from typing import Protocol, Self, TypeVar

from armlite.errors import ArmliteWarning


class Closable(Protocol):
    @property
    def name(self) -> str: ...

    def close(self) -> None: ...


Backend = TypeVar("Backend", bound=Closable)


class Lease:
    """Owns started backends. They are closed when it has been ended and the last `with` block on it is left."""

    def __init__(self) -> None:
        self._backends: list[Closable] = []
        self._process = os.getpid()
        self._ended = False
        self.users: list[None] = []
        """An entry for each use under way. Threads can add to a list and take from it without a lock."""

    def add(self, backend: Backend) -> Backend:
        self._backends.append(backend)
        return backend

    def close(self) -> None:
        self._ended = True
        # A forked child must leave its parent's device alone.
        while not self.users and os.getpid() == self._process:
            try:
                backend = self._backends.pop()
            except IndexError:
                return
            try:
                backend.close()
            except Exception as error:  # the others must still be closed, and there may be no caller to raise to
                problem = f"backend {backend.name!r} failed to close ({type(error).__name__}: {error})"
                warnings.warn(problem, ArmliteWarning, stacklevel=2)

    def __enter__(self) -> Self:
        self.users.append(None)
        return self

    def __exit__(self, *_: object) -> None:
        self.users.pop()
        if self._ended:
            self.close()
