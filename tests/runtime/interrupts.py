"""Raise from a signal handler at each place in turn where Python could, and see that nothing is left broken.

[LINKER=llvm] python -m tests.runtime.interrupts BACKEND [PART_OF_A_PATH ...]
"""

import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from armlite import optimize
from armlite_cpu.native import jit, llvm
from support.nets import counter, doubler, floats


class Interrupter:
    """A profile hook that sends one signal, at the first place where it has not sent one before."""

    def __init__(self, paths):
        self.paths, self.seen, self.place = paths, set(), None

    def __call__(self, frame, event, _):
        # Python looks for signals as it enters a function, and as it comes back from native code.
        if event in ("call", "c_return") and any(path in frame.f_code.co_filename for path in self.paths):
            callers = frame.f_back.f_code, frame.f_back.f_lasti
            place = frame.f_code, frame.f_lasti, callers
            if place not in self.seen:
                self.seen.add(place)
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    def interrupt(self, work):
        """Whether there was a place left. The signal must come out of `work`, unless it landed in a finaliser."""
        dropped = []
        self.place, sys.unraisablehook = None, lambda report: dropped.append(report.exc_type)
        try:
            sys.setprofile(self)
            work()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        assert dropped == ([KeyboardInterrupt] if self.place else []), f"a signal was lost at {self.place}"
        return bool(self.place)


def sweep(backend, paths):
    stateful, lengths = optimize(counter(), backend, fallback=False), itertools.count(1)
    other_thread = ThreadPoolExecutor(1)  # which a lock that the main thread has kept would stop

    def work():
        with optimize(doubler((None,)), backend, fallback=False) as fresh:
            models[:] = [fresh, *models[:1]]
            fresh.run(x)
            stateful.run(floats(4))

    def check():
        for model in models:
            assert "closed" in repr(model) or np.array_equal(model.run(x)["y"], 2 * x)
        with optimize(doubler(x.shape), backend, fallback=False) as model:
            assert np.array_equal(model.run(x)["y"], 2 * x)
        total = stateful.run(floats(4))["sum"]
        assert np.array_equal(total, total[1] * floats(4))

    models, x, interrupter = [], floats(next(lengths)), Interrupter(paths)
    while interrupter.interrupt(work):
        print(interrupter.place, flush=True)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        other_thread.submit(check).result(timeout=10)
        x = floats(next(lengths))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ.get("LINKER") == "llvm":
        jit._library = llvm.Library
    sweep(sys.argv[1], sys.argv[2:] or ["armlite", "llvmlite"])
