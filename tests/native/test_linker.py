"""Linking objects into an image, and mapping that into the process."""

import ctypes
import errno
import mmap
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from armlite import ArmliteError, Network, layers, optimize
from armlite.backends import MappedImage, link
from armlite.native import mapping
from armlite_cpu.native import jit, llvm
from support.objects import PROGRAMS, assemble

MACHINE = platform.machine()
pytestmark = pytest.mark.skipif(sys.platform != "linux" or MACHINE not in PROGRAMS, reason="LLVM links code here")


@pytest.fixture(scope="module")
def image(missing):
    return link(assemble(missing, MACHINE))


def remainder(mapped, x):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(mapped.addresses["remainder"])(x)


def mapping_at(address):
    """The permissions and the name of what is mapped there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= address < end:
            return permissions, " ".join(name)
    return "", ""


def refuse(*_):
    raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@pytest.mark.parametrize("machine", PROGRAMS)
def test_an_image_for_either_architecture_is_plain_data_and_the_same_each_time(missing, machine):
    objects = assemble(missing, machine)
    image = link(objects)
    assert (image.machine, image.imports, set(image.symbols)) == (machine, ("floor", "fmod"), {"remainder", "twice"})
    assert image == link(objects)


def test_no_adrp_is_left_where_cortex_a53_may_get_it_wrong(missing):
    image = link(assemble(missing, "aarch64"))
    first, last = (struct.unpack_from("<I", image.code, image.symbols["remainder"] + at)[0] for at in (8, 0xFF8))
    assert (first & 0x9F000000, last & 0x9F000000) == (0x90000000, 0x10000000)  # ADRP, and ADR


@pytest.mark.parametrize(
    ("refused", "name"), [([], ""), (["_protect"], "/memfd:"), (["_protect", "_map_memory_file"], "(deleted)")]
)
def test_code_runs_from_whatever_is_allowed_and_leaves_nothing_behind(image, monkeypatch, refused, name):
    for way in refused:
        monkeypatch.setattr(mapping, way, refuse)
    files = len(os.listdir("/proc/self/fd"))
    mapped = MappedImage(image)
    assert remainder(mapped, 12.25) == 3.5
    assert len(os.listdir("/proc/self/fd")) <= files
    permissions, found = mapping_at(address := mapped.addresses["twice"])
    assert permissions == "r-xp" and name in found and bool(name) == bool(found)
    del mapped
    assert "x" not in mapping_at(address)[0]


@pytest.mark.parametrize("page", [16 << 10, 64 << 10])
def test_the_import_table_shares_no_page_with_the_code_however_large_pages_are(image, monkeypatch, page):
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    mapped = MappedImage(image)
    assert remainder(mapped, 12.25) == 3.5
    assert mapped._memory.find(image.code) == page


def test_a_process_that_may_run_nothing_is_told_what_to_do(image, monkeypatch):
    for way in "_protect", "_map":
        monkeypatch.setattr(mapping, way, refuse)
    with pytest.raises(ArmliteError, match=r"may not run generated code.*Permission denied.*TMPDIR"):
        MappedImage(image)


@pytest.mark.parametrize(
    ("source", "problem"),
    [(".data\n.byte 1", "variables"), ("here: .quad here", "relocation of kind 1;")],
)
def test_code_that_would_have_to_be_written_to_is_refused(missing, source, problem):
    with pytest.raises(ArmliteError, match=problem):
        link(assemble(missing, "x86_64", source))


def test_a_mixture_of_architectures_and_an_unknown_import_are_refused(missing, image):
    with pytest.raises(ArmliteError, match="2 architectures"):
        link(assemble(missing, "x86_64") + assemble(missing, "aarch64"))
    with pytest.raises(ArmliteError, match="calls 'no_such_function'"):
        MappedImage(image._replace(imports=("no_such_function",)))


@pytest.mark.parametrize(("linker", "length"), [("own", 1237), ("LLVM's, as on macOS and Windows", 1239)])
def test_a_kernel_calls_the_c_library(monkeypatch, linker, length):
    if linker != "own":
        monkeypatch.setattr(jit, "_library", llvm.Library)
    network, x = Network(), np.arange(length, dtype=np.float32)
    divisor = network.constant(np.float32(7.5))
    network.output(network.apply(layers.Elementwise(op="fmod"), network.input("x", x.shape), divisor), "y")
    assert np.array_equal(optimize(network, "cpu", fallback=False).run(x)["y"], np.fmod(x, 7.5))


DENIED = """
import ctypes, sys
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, for this process alone
    sys.exit(77)
import armlite
network = armlite.Network()
network.output(network.softmax(network.input("x", (1, 2))), "y")
assert armlite.optimize(network, "cpu", fallback=False).run([[0, 0]])["y"].tolist() == [[0.5, 0.5]]
"""


def test_a_model_runs_where_memory_may_not_become_executable():
    done = subprocess.run([sys.executable, "-c", DENIED], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel is too old to deny it")
    assert done.returncode == 0, done.stderr
