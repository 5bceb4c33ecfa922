"""Compiling for one run at a time, and past the end of a run that times out."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, TypeVar

from armlite._deadline import check_deadline, time_left
from armlite._locks import fork_safe
from armlite.execution.lease import Lease

if TYPE_CHECKING:
    from concurrent.futures import Future

Result = TypeVar("Result")


class CompilerLock:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._lock = fork_safe(threading.Lock())

    def holding(self, work: Callable[[], Result]) -> Result:
        """Do the work, which keeps its own result. It sees nothing of the run that asks for it.

        Compiling cannot be paused, and to drop it would leave every later run to time out too. So with a deadline it
        gets a thread, which goes on when the run stops waiting.
        """
        if time_left() is None:
            with self._lock:
                return Context().run(work)
        from concurrent.futures import Future, wait

        check_deadline()
        future: Future[Result] = Future()
        claim = threading.Lock()
        thread = threading.Thread(target=self._finish, args=(work, future, claim), name="armlite compiler")
        thread.start()
        try:
            while not wait([future], time_left()).done:
                check_deadline()
        finally:
            claim.acquire(blocking=False)  # work that has not begun is dropped
        return future.result()

    def _finish(self, work: Callable[[], Result], future: Future[Result], claim: threading.Lock) -> None:
        with self._lease:  # taken before the claim, and so while the run still holds it
            while not self._lock.acquire(timeout=0.02):
                if claim.locked():
                    return
            try:
                if claim.acquire(blocking=False):
                    future.set_result(Context().run(work))
            except BaseException as error:
                future.set_exception(error)
            finally:
                self._lock.release()
