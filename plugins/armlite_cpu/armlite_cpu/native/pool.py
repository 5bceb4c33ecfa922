"""The worker threads, which every model in the process shares. They spin in native code briefly, then sleep here."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from queue import SimpleQueue

import numpy as np

from armlite_cpu.native import jit
from armlite_cpu.native.runner import LINE, MAX_THREADS, Shared, Worker
from armlite_cpu.native.signals import HeldSignals
from armlite_cpu.program import padded
from armlite_cpu.targets.base import Target

Native = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
"""A call through this releases the GIL."""


class Pool:
    _workers: int

    def __init__(self) -> None:
        self._words = padded((Shared.CLAIMS + MAX_THREADS * LINE,), np.int64)
        self.address = self._words.ctypes.data
        self._code: jit.Function | None = None
        self._forget_workers()
        # Workers may still be spinning here while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def prepare(self, target: Target) -> None:
        if self._code is None:
            code = jit.load([Worker()], target)[Worker()]
            with self._lock:
                self._code = self._code or code

    def wake(self, threads: int) -> None:
        """See that the workers for a run on this many threads are spinning, or soon will be."""
        if self._workers < threads - 1:
            self._start(threads)
        if self._asleep:
            for number in range(1, threads):
                if bell := self._asleep.get(number):
                    bell.put(None)

    def _start(self, threads: int) -> None:
        with self._lock, HeldSignals():
            for number in range(self._workers + 1, threads):
                self._workers = number
                with contextlib.suppress(RuntimeError):  # short of threads, the caller does more of the work
                    threading.Thread(target=self._serve, args=[number], name=f"armlite-{number}", daemon=True).start()

    def _serve(self, number: int) -> None:
        assert self._code is not None
        spin = Native(self._code.address)
        while True:
            spin(self.address, number)
            bell = self._asleep[number] = SimpleQueue()
            bell.get()
            del self._asleep[number]  # not left to `wake`, where a Ctrl-C could lose the bell before it is rung

    def _forget_workers(self) -> None:
        self._lock = threading.Lock()
        self._workers = 0
        self._asleep: dict[int, SimpleQueue[None]] = {}
        self._words[:] = 0
        with contextlib.suppress(AttributeError, OSError, TypeError):
            self._words[Shared.YIELD] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


POOL = Pool()
