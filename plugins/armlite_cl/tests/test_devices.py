"""Choosing a device, and carrying on without one."""

import dataclasses
import itertools
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import armlite
from armlite import ArmliteError, Network
from armlite.testing import CASE_TYPES, make_case
from armlite_cl import compiler
from armlite_cl import device as devices
from armlite_cl.kernels import LAYERS
from armlite_cl.kernels.support import device_refusal, size_refusal
from plugins.armlite_cl.tests.support import assert_right, dense, in_python, limited, normal, on_cl, whole


class Fake(SimpleNamespace):
    __hash__ = object.__hash__
    available = compiler_available = endian_little = True
    max_clock_frequency = 1000
    platform = SimpleNamespace(name="Maker")


def platform(*members):
    return SimpleNamespace(name="Maker", get_devices=lambda: list(members))


@pytest.fixture
def machine(monkeypatch):
    """A CPU, an integrated GPU and a card; one driver is listed twice, and one has no device."""
    cpu = Fake(name="Some CPU", type=cl.device_type.CPU, host_unified_memory=True, max_compute_units=64)
    integrated = Fake(name="Mali-G610", type=cl.device_type.GPU, host_unified_memory=True, max_compute_units=24)
    card = Fake(name="Card 3060", type=cl.device_type.GPU, host_unified_memory=False, max_compute_units=20)
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform(cpu, integrated), platform(), *[platform(card)] * 2])
    monkeypatch.setattr(devices, "_opened", lambda handle: handle)
    monkeypatch.delenv(devices.DEVICE_VARIABLE, raising=False)


def test_devices_are_listed_once_each_and_best_first(machine):
    assert devices.device_names() == ["0: Card 3060 (Maker)", "1: Mali-G610 (Maker)", "2: Some CPU (Maker)"]


@pytest.mark.parametrize(
    ("choice", "name"), [(None, "Card 3060"), ("mali", "Mali-G610"), (2, "Some CPU"), ("3060", "Card 3060")]
)
def test_a_device_is_chosen_by_name_or_number(machine, choice, name):
    assert devices.open_device(choice).name == name


def test_the_option_outranks_the_environment(machine, monkeypatch):
    monkeypatch.setenv(devices.DEVICE_VARIABLE, "Mali")
    assert (devices.open_device(None).name, devices.open_device(0).name) == ("Mali-G610", "Card 3060")


@pytest.mark.parametrize("choice", ["Adreno", 3])
def test_a_device_that_is_not_there_is_answered_with_those_that_are(machine, choice):
    with pytest.raises(ArmliteError, match=r"no OpenCL device matches.*1: Mali-G610"):
        on_cl(dense(), device=choice)


def test_a_driver_without_a_device_hints_at_permissions(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform()])
    with pytest.raises(ArmliteError, match=r"find no device.*groups video and render"):
        on_cl(dense())


def test_the_status_names_the_device(device):
    status = next(status for status in armlite.available_backends() if status.name == "cl")
    assert (status.available, status.device) == (True, device.name)
    assert any(device.name in listed for listed in status.devices)


def test_the_driver_is_loaded_only_on_request_and_its_absence_stops_nothing_else(tmp_path):
    script = """
        import sys, warnings
        import armlite
        from plugins.armlite_cl.tests.support import assert_right, dense, normal

        assert {record.backend for record in armlite.optimize(dense()).placement}.isdisjoint({"cl"})
        assert "pyopencl" not in sys.modules and "armlite_cl.kernels" not in sys.modules
        with warnings.catch_warnings(record=True) as caught:
            assert_right(armlite.optimize(dense(), ["cl", "ref"]), dense(), normal(3, 128))
        print(caught[0].message)
    """
    printed = in_python(script, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert "no OpenCL driver is installed" in printed
    assert "pocl-opencl-icd" in printed


def test_a_cache_folder_that_cannot_be_written_to_costs_only_a_build(tmp_path):
    script = """
        import os
        os.environ.pop("PYOPENCL_NO_CACHE", None)  # inherited from the tests' own process
        import armlite
        from plugins.armlite_cl.tests.support import assert_right, dense, normal
        model = armlite.optimize(dense(), ["cl"], fallback=False)
        assert_right(model, dense(), normal(3, 128))
        print(*{record.backend for record in model.placement})
    """
    (tmp_path / "file").touch()
    folders = dict.fromkeys(("XDG_CACHE_HOME", "ARMLITE_CACHE_DIR"), str(tmp_path / "file" / "cache"))
    assert in_python(script, POCL_CACHE_DIR=str(tmp_path / "driver"), **folders).split() == ["cl"]


def test_an_idle_rusticl_is_answered_with_its_variable(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(name="rusticl", get_devices=list)])
    with pytest.raises(ArmliteError, match=r"RUSTICL_ENABLE.*panfrost") as caught:
        on_cl(dense())
    assert "install" not in str(caught.value)


def test_what_a_device_has_is_asked_of_its_driver(device):
    class Embedded:
        profile, version, single_fp_config = "EMBEDDED_PROFILE", "OpenCL 2.0 Adreno", cl.device_fp_config.ROUND_TO_ZERO
        extensions, half_fp_config = "cl_khr_fp16 cl_qcom_dot_product8", cl.device_fp_config.ROUND_TO_ZERO

        def __getattr__(self, name):
            return getattr(device.handle, name)

    target = devices._target(Embedded())
    assert not any([target.longs, target.rounds_to_nearest, target.infinities, target.half_arithmetic])
    assert (target.dot_product, target.prefers_images) == ("qualcomm", True)


def test_without_64_bit_integers_no_kernel_names_one(device):
    target, written = dataclasses.replace(device.target, longs=False), 0
    for name, index in itertools.product({kind.__name__ for kind in LAYERS.types} & set(CASE_TYPES), range(6)):
        subgraph = whole(make_case(name, index, 0).network)
        refusals = (LAYERS.refusal, partial(size_refusal, target=target), partial(device_refusal, target=target))
        if not any(refusal(layer) for layer in subgraph.layers for refusal in refusals):
            for launch in compiler.lower(subgraph, target).launches:
                assert not re.search(r"long|[0-9a-f]U?L\b", launch.default.source)
                written += 1
    assert written > 100


def test_a_device_without_64_bit_integers_takes_32_bit_offsets(monkeypatch, device):
    monkeypatch.setattr(device, "offset_type", np.uint32)
    assert_right(on_cl(dense(), limited(longs=False)), dense(), normal(3, 128))


@pytest.mark.parametrize(
    ("lacking", "dtype", "reason"),
    [
        ("longs", "int64", "64-bit integers"),
        ("rounds_to_nearest", "float32", "towards zero"),
        ("infinities", "float32", "NaN"),
    ],
)
def test_what_an_embedded_profile_lacks_is_the_reason_for_refusing(lacking, dtype, reason):
    network = Network()
    x = network.input("x", (2, 8), dtype)
    network.output(network.add(x, x))
    assert reason in armlite.optimize(network, [limited(**{lacking: False})]).placement[0].refusals["cl"]
