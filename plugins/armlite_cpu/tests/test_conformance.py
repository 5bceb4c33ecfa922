"""Seeded property tests of every target against the reference, with each buffer between guard pages."""

from types import SimpleNamespace

import pytest

from armlite.backends import HOST
from armlite.testing import CASE_TYPES, check_backend
from armlite.testing.buffers import HostBuffers
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling import addresses
from plugins.armlite_cpu.tests.support import NATIVE, WideStandIn, backend_for

REGISTERED = {kind.__name__ for kind in LAYERS.types}
IN_PARTS = {"OneHot", "Pool3d"}
TYPES = [name for name in CASE_TYPES if name in REGISTERED | IN_PARTS or name.islower()]


@pytest.fixture(autouse=True)
def guarded_constants(monkeypatch):
    """The kit guards what a workload is bound to. This guards its weights and tables too."""

    def allocate(nbytes):
        return HostBuffers(HOST, [], nbytes, guard="after").scratch

    monkeypatch.setattr(addresses, "HOST", SimpleNamespace(allocate=allocate))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("position", range(len(NATIVE)), ids=[kind.name for kind in NATIVE])
def test_a_target_agrees_with_the_reference(position, name):
    options, cases = {"target": NATIVE[position].name}, 8 if position == 0 else 3
    report = check_backend("cpu", options, 1 + position % 2, [name], cases, seed=position, guarded=True)
    report.raise_for_failures()
    assert report.types[name].passed


@pytest.mark.parametrize("name", TYPES)
def test_sixteen_lanes_and_byte_products_agree_with_the_reference(name):
    cases = 6 if name in ("Conv2d", "FullyConnected") else 2
    report = check_backend(backend_for(WideStandIn), types=[name], cases=cases, seed=9, guarded=True)
    report.raise_for_failures()
    assert report.types[name].passed


@pytest.mark.parametrize("name", ["Attention", "Conv2d", "DepthwiseConv2d", "FullyConnected", "Pool2d", "Softmax"])
def test_long_axes_agree_with_the_reference(name):
    check_backend("cpu", threads=2, types=[name], cases=range(-1, -11, -2), guarded=True).raise_for_failures()


def test_the_kit_has_cases_for_every_layer_that_the_backend_takes():
    assert REGISTERED - set(CASE_TYPES) == {"Unsuited", "ReadSizes", "SizeList"}  # which only tracing makes
