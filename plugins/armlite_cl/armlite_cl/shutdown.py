"""Letting the interpreter exit while daemon threads use the driver.

Python ends such a thread as it next takes the GIL, and within pyopencl that aborts the process. So the exit waits until
no other thread is in the driver, and those that come to it later stop for good.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref

import pyopencl as cl

_inside: list[int] = []
"""A thread for each `enter` that has not had its `leave`."""
_stopped: set[int] = set()
_exiting: int | None = None
_queues: weakref.WeakKeyDictionary[object, cl.CommandQueue] = weakref.WeakKeyDictionary()


def enter() -> None:
    _inside.append(thread := threading.get_ident())
    if _exiting is not None and _exiting != thread:
        _stopped.add(thread)
        threading.Event().wait()


def leave() -> None:
    _inside.remove(threading.get_ident())


def finish_at_exit(owner: object, queue: cl.CommandQueue) -> None:
    """A driver's own threads must not be at work either, when its library is unloaded."""
    _queues[owner] = queue


class _LastAtExit:
    """`atexit` drops its arguments after it has called every function, of which any may wait for a daemon's run."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def __del__(self) -> None:
        global _exiting
        if self._process != os.getpid():  # a forked child must keep away from its parent's driver
            return
        _exiting = threading.get_ident()
        while set(_inside) - _stopped - {_exiting}:
            time.sleep(0.001)
        for owner in _queues.keyrefs():
            if (alive := owner()) is not None:
                with contextlib.suppress(cl.Error):
                    _queues[alive].finish()


def guard_exit() -> None:
    """Call once, when the process first uses the driver."""
    atexit.register(id, _LastAtExit())
