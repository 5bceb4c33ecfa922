"""Signal handlers wait while LLVM is in use, and are afterwards exactly what they were."""

import faulthandler
import signal
import subprocess
import sys

import pytest

from armlite.native import HeldSignals

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX signals")


@pytest.fixture
def heard():
    """The first signal is recorded, and the second raises as well."""
    numbers = []

    def handle(number, _):
        numbers.append(number)
        if number == signal.SIGUSR2:
            raise TimeoutError

    before = {number: signal.signal(number, handle) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield numbers
    after = [signal.signal(number, handler) for number, handler in before.items()]
    assert after == [handle, handle]


def test_every_signal_arrives_at_the_end_of_the_outermost_block_though_one_raises(heard):
    with pytest.raises(TimeoutError), HeldSignals():
        with HeldSignals():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
        during = list(heard)
    assert during == []
    assert sorted(heard) == [signal.SIGUSR1, signal.SIGUSR2]


def test_a_signal_that_is_delivered_early_arrives_once(heard):
    with HeldSignals() as held:
        signal.raise_signal(signal.SIGUSR1)
        held.deliver()
        assert heard == [signal.SIGUSR1]
    assert heard == [signal.SIGUSR1]


def test_a_native_handler_in_front_of_pythons_stays_there(heard, tmp_path):
    with open(tmp_path / "dump", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            with HeldSignals():
                pass
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "dump").read_text()
    assert heard == [signal.SIGUSR1]


INTERRUPTED_IMPORT = """
import signal, numpy as np, pytest, armlite
from armlite.backends import LayerRegistry

def interrupt_once_registered(self, *types, register=LayerRegistry.register, **settings):
    def add(factory):
        register(self, *types, **settings)(factory)
        if type(network.layers[0].descriptor) in types:
            LayerRegistry.register = register
            signal.raise_signal(signal.SIGINT)
        return factory
    return add

signal.signal(signal.SIGINT, signal.default_int_handler)
LayerRegistry.register = interrupt_once_registered
network = armlite.Network()
network.output(network.conv2d(network.input("x", (1, 1, 1, 4)), np.ones((1, 1, 1, 4), np.float32)), "y")
with pytest.raises(KeyboardInterrupt):
    armlite.optimize(network, "cpu", fallback=False)
assert armlite.optimize(network, "cpu", fallback=False).run(np.ones((1, 1, 1, 4), np.float32))["y"] == 4
"""


def test_ctrl_c_leaves_no_family_of_kernels_half_imported():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
