"""Locks that a forked child can take, even if a thread that the fork left behind was holding them."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_importing: list[int] = []
_PATIENCE_SECONDS = 10
"""The import may itself be waiting for the thread that forks."""


def fork_safe(lock: Lock) -> Lock:
    """The same `threading.Lock` or `RLock`, which from now on starts unlocked in every forked child."""
    _locks.add(lock)
    return lock


def import_whole(name: str) -> ModuleType:
    with importing(name):
        return importlib.import_module(name)


@contextlib.contextmanager
def importing(name: str) -> Iterator[None]:
    """A fork waits for this import, as its child would wait for ever for a module that was half imported."""
    _importing.append(threading.get_ident())
    try:
        with contextlib.nullcontext() if name in sys.modules else _uncollected():
            yield
    finally:
        _importing.remove(threading.get_ident())


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """What an import makes is there to stay. The collector would go through all of it twice to find that out."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
            if not gc.get_freeze_count():  # what the program has frozen must stay so
                gc.freeze()
                gc.unfreeze()  # into the oldest generation


def _await_imports() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while set(_importing) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _unlock_all() -> None:
    _importing[:] = [thread for thread in _importing if thread == threading.get_ident()]
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does for its own; release() fails on a lock in mid-handover


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_await_imports, after_in_child=_unlock_all)
