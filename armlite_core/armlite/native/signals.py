"""Making Python's signal handlers wait, around code that an exception from one of them would leave broken."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_SIGACTION_BYTES = 512
"""More than `struct sigaction` takes on any system."""


class HeldSignals:
    """Within this block a signal is only noted. Its handler runs at `deliver`, or as the block ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._noted: dict[int, FrameType | None] = {}
        self._holding_in: int | None = None

    def __enter__(self) -> HeldSignals:
        if threading.current_thread() is threading.main_thread():  # handlers run in no other
            try:
                for number in range(1, signal.NSIG):
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        _set_handler(number, self._note)
                self._holding_in = os.getpid()
            except ValueError:  # an embedded interpreter, to which Python gives no signals
                self._handlers.clear()
            except BaseException:
                self._restore()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        finally:
            self._holding_in = None
            self.deliver()

    def deliver(self) -> None:
        if self._noted:
            number, frame = self._noted.popitem()
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._holding_in == os.getpid():  # a child that another thread forks never reaches the end of the block
            self._noted[number] = frame
        else:
            self._handlers[number](number, frame)

    def _restore(self) -> None:
        with contextlib.ExitStack() as each:  # one that is back may raise before the others are
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._note:  # a handler may have set another
                    each.callback(_set_handler, number, handler)


def _set_handler(number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
    """Change Python's handler alone: `signal.signal` also displaces one that a native library put in front of it."""
    native = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, native)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, native, None)
