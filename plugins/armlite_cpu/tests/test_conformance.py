"""Seeded property tests of every target against the reference, with each buffer between guard pages."""

from types import SimpleNamespace

import pytest

from armlite.backends import HOST
from armlite.testing import CASE_TYPES, check_backend
from armlite.testing.buffers import HostBuffers
from armlite_cpu import program
from armlite_cpu.lowering.registry import LAYERS
from plugins.armlite_cpu.tests.support import NATIVE, WideStandIn, backend_for

REGISTERED = {kind.__name__ for kind in LAYERS.types}
TYPES = [name for name in CASE_TYPES if name in REGISTERED or name.islower()]


@pytest.fixture(autouse=True)
def guarded_constants(monkeypatch):
    """The kit guards what a workload is bound to. This guards its weights and tables too."""

    def allocate(nbytes):
        return HostBuffers(HOST, [], nbytes, guard="after").scratch

    monkeypatch.setattr(program, "HOST", SimpleNamespace(allocate=allocate))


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


def test_the_kit_has_cases_for_every_layer_that_the_backend_takes():
    assert REGISTERED - set(CASE_TYPES) == {"Unsuited"}  # which gives no answer to compare
