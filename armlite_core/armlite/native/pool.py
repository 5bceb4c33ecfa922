"""The worker threads, which every model in the process shares. They spin in native code briefly, then sleep here."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from queue import SimpleQueue
from typing import Protocol

import numpy as np

from armlite.execution.memory import HOST
from armlite.native.program import LINE, MAX_THREADS, Shared
from armlite.native.signals import HeldSignals

Native = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
"""A call through this releases the GIL."""


class Code(Protocol):
    """A function that stays mapped for as long as this lives."""

    @property
    def address(self) -> int: ...


class Pool:
    _workers: int

    def __init__(self) -> None:
        self._words = HOST.allocate(8 * (Shared.CLAIMS + MAX_THREADS * LINE)).view(np.int64)
        self.address = self._words.ctypes.data
        self._forget_workers()
        # Workers may still be spinning here while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def wake(self, threads: int, worker: Code) -> None:
        """See that the workers for a run on this many threads are spinning, or soon will be."""
        if self._workers < threads - 1:
            self._start(threads)
        if self._asleep:
            for number in range(1, threads):
                if bell := self._asleep.get(number):
                    bell.put(worker)

    def _start(self, threads: int) -> None:
        with self._lock, HeldSignals():
            for number in range(self._workers + 1, threads):
                self._workers, self._asleep[number] = number, SimpleQueue()
                try:
                    threading.Thread(target=self._serve, args=[number], name=f"armlite-{number}", daemon=True).start()
                except RuntimeError:  # short of threads, the caller does more of the work
                    del self._asleep[number]

    def _serve(self, number: int) -> None:
        while True:
            worker = self._asleep[number].get()
            del self._asleep[number]  # not left to `wake`, where a Ctrl-C could lose the bell before it is rung
            Native(worker.address)(self.address, number)
            del worker
            self._asleep[number] = SimpleQueue()

    def _forget_workers(self) -> None:
        self._lock = threading.Lock()
        self._workers = 0
        self._asleep: dict[int, SimpleQueue[Code]] = {}
        self._words[:] = 0
        with contextlib.suppress(AttributeError, OSError, TypeError):
            self._words[Shared.YIELD] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


POOL = Pool()
