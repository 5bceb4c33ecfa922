"""An Arm core to run tests on: this machine's own, or an emulated one."""

import pickle
import subprocess

from armlite_cpu.native import llvm
from plugins.armlite_neon.tests import guest


class NativeCore:
    """This machine, held to one tier."""

    def __init__(self, tier, has_half):
        self.tier, self.has_half, self.options = tier, has_half, {"target": tier}

    def call(self, function, *arguments, own_compiler=True, **settings):
        return function(*arguments, **settings)


class EmulatedCore:
    """A Python under qemu, which is left to find its tier for itself.

    LLVM is some thirty times slower there, so the same release of it compiles the kernels out here, unless a call asks
    for `own_compiler`.
    """

    def __init__(self, python, tier, has_half):
        self.tier, self.has_half, self.options = tier, has_half, {}
        self._command, self._process = [*python, guest.__file__], None

    def call(self, function, *arguments, own_compiler=False, **settings):
        """Call a function of `guest`."""
        self._process = self._process or subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            kind, value = self._exchange((function.__name__, arguments, settings, own_compiler))
            while kind == "compile":
                kind, value = self._exchange(cross_compile(*value))
        except BaseException:
            self.close()
            raise
        if kind == "raise":
            raise value
        return value

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _exchange(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        if not self._process.stdout.peek(1):
            raise AssertionError(f"the emulated Python ended with status {self._process.wait()}")
        return pickle.load(self._process.stdout)


def cross_compile(kernels, target):
    target.triple = "aarch64-unknown-linux-gnu"
    objects = {}
    llvm.compile_each(kernels, target, objects.__setitem__)
    return objects
