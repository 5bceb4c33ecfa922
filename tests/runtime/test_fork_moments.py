"""Forking at the worst moments: while another thread is inside something that has a lock of its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import importlib.machinery, os, signal, sys, threading, time
import numpy as np, armlite

def answer(length):
    network = armlite.Network()
    network.output(network.softmax(network.input("x", (length,))), "y")
    model = armlite.optimize(network, ["cpu"], threads=1, fallback=False)
    assert np.allclose(model.run(np.ones(length, np.float32))["y"], 1 / length)
    return model

inside = threading.Event()

def linger():
    if threading.current_thread() is not threading.main_thread() and not inside.is_set():
        inside.set()
        time.sleep(0.5)

def slow_down(owner, name, when=lambda *_: True):
    original = getattr(owner, name)
    def slowed(*arguments, **keywords):
        if when(*arguments):
            linger()
        return original(*arguments, **keywords)
    setattr(owner, name, slowed)

work = lambda: answer(4)
if sys.argv[1] == "importing kernels":
    loader = importlib.machinery.SourceFileLoader
    slow_down(loader, "exec_module", lambda _, module: module.__name__.endswith("conv.convolution"))
elif sys.argv[1] == "importing core":
    loader = importlib.machinery.SourceFileLoader
    slow_down(loader, "exec_module", lambda _, module: module.__name__ == "armlite.runtime.model")
elif sys.argv[1] == "building a schema":
    from armlite.frozen import schemas
    slow_down(schemas, "SchemaValidator")
else:
    from llvmlite.binding import ffi
    from armlite_cpu.native import jit, llvm
    jit._library = llvm.Library  # as on macOS and Windows
    work = answer(5).close
    ffi.register_lock_callback(linger, lambda: None)
threading.Thread(target=work).start()
assert inside.wait(60)
if not (pid := os.fork()):
    signal.alarm(30)
    answer(4)
    os._exit(0)
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
"""


@pytest.mark.parametrize("moment", ["importing kernels", "importing core", "building a schema", "unloading code"])
def test_a_child_can_compile_whatever_another_thread_was_doing(moment):
    done = subprocess.run([sys.executable, "-c", SCRIPT, moment], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
