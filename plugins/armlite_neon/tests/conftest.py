import pytest

from armlite.native import host
from armlite_neon.targets import TARGETS
from plugins.armlite_neon.tests.cores import EmulatedCore, NativeCore
from support import emulator

EMULATED = {"cortex-a53": ("neon", False), "cortex-a76": ("dotprod", True), "max,sme=off": ("i8mm", True)}
"""Each core's tier, and whether it has half arithmetic."""

NATIVE = [tier for tier, kinds in TARGETS.items() if host.features().issuperset(kinds["fp32"].needs)]


@pytest.fixture(scope="session")
def started_cores():
    """An emulated Python takes seconds to start, so each serves the whole session, in whatever order tests come."""
    cores = {}
    yield cores
    for core in cores.values():
        core.close()


@pytest.fixture(scope="session")
def aarch64(missing):
    if reason := emulator.lacking():
        missing(reason)
    try:
        return emulator.Emulator()
    except RuntimeError as error:  # offline, or the distribution's mirror has no arm64 packages
        missing(str(error))


@pytest.fixture(params=NATIVE if host.is_aarch64() else EMULATED)
def core(request, started_cores):
    name = request.param
    if name not in EMULATED:
        return NativeCore(name, "fullfp16" in host.features())
    if name not in started_cores:
        started_cores[name] = EmulatedCore(request.getfixturevalue("aarch64").command(name), *EMULATED[name])
    return started_cores[name]
