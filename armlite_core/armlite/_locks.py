"""Locks that a forked child can take, even if a thread that the fork left behind was holding them."""

from __future__ import annotations

import os
import weakref
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: Lock) -> Lock:
    """The same `threading.Lock` or `RLock`, which from now on starts unlocked in every forked child."""
    _locks.add(lock)
    return lock


def _unlock_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does for its own; release() fails on a lock in mid-handover


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
