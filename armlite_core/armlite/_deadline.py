"""The time by which a run must end."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from numbers import Real
from typing import TypeVar

from armlite.errors import ArmliteError, TimedOut

Result = TypeVar("Result")

_deadline: ContextVar[tuple[float, float] | None] = ContextVar("deadline", default=None)
"""When the time is up, and how much was allowed."""
_is_stopped: ContextVar[Callable[[], bool]] = ContextVar("is stopped", default=bool)


def check_deadline() -> None:
    """Raise an `ArmliteError` if this thread's run has a `timeout` and it has passed. Let that error go by."""
    if (deadline := _deadline.get()) is not None and time.monotonic() >= deadline[0]:
        raise TimedOut(f"the run timed out after {deadline[1]:g} s; allow a longer timeout, or give it smaller inputs")
    if _is_stopped.get()():
        raise TimedOut("the run was stopped")


def time_left() -> float | None:
    """The seconds for which this thread's run may still wait, or `None` if it has no `timeout`."""
    deadline = _deadline.get()
    return None if deadline is None else max(deadline[0] - time.monotonic(), 0.0)


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """Do the work under a deadline. That is set in a copy of the context, so that no interrupt can leave it behind."""
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not seconds >= 0:
        raise ArmliteError(f"timeout must be a number of seconds from 0 up, or None, not {seconds!r:.80}")
    allowed = float(min(seconds, threading.TIMEOUT_MAX / 2))
    context, own = copy_context(), (time.monotonic() + allowed, allowed)
    context.run(_deadline.set, min(own, _deadline.get() or own))
    return context.run(work)


def until(is_stopped: Callable[[], bool], work: Callable[[], Result]) -> Result:
    """Do the work, which ends as at a deadline once another thread has said so."""
    context = copy_context()
    context.run(_is_stopped.set, is_stopped)
    return context.run(work)


def holding(lock: threading.Lock, work: Callable[[], Result]) -> Result:
    """Do the work with the lock held, and wait for that no longer than the deadline allows."""
    if time_left() is None:
        with lock:
            return work()
    taken: list[bool] = []
    try:
        while not any(taken):
            check_deadline()
            taken += map(lock.acquire, [True], [time_left() or 0.0])  # in one step, which no interrupt falls within
        return work()
    finally:
        if True in taken:
            lock.release()
