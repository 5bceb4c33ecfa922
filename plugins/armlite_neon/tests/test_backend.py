"""The choice of a target, with the operating system mocked, so that it runs on any machine."""

import ctypes
import platform
import sys
from types import SimpleNamespace

import pytest

import armlite
from armlite.native import host
from armlite_neon.plugin import NeonBackend, NeonOptions
from plugins.armlite_neon.tests import networks

A53, A76, V1 = set(), {"dotprod", "fullfp16"}, {"dotprod", "fullfp16", "i8mm"}


@pytest.fixture
def pretend(monkeypatch):
    def pretend(machine="aarch64", system="Linux", **libc):
        monkeypatch.setattr(host, "architecture", lambda: machine)
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(
            host, "ctypes", SimpleNamespace(**{**vars(ctypes), "CDLL": lambda _: SimpleNamespace(**libc)})
        )

    return pretend


@pytest.fixture
def create(pretend, monkeypatch):
    def create(features, **options):
        pretend()
        monkeypatch.setattr(host, "features", lambda: frozenset(features))
        return NeonBackend(NeonOptions(**options), 1)

    return create


def status():
    return next(status for status in armlite.available_backends() if status.name == "neon")


def test_it_is_unavailable_off_arm_and_says_why(pretend):
    pretend("x86_64")
    assert not status().available
    assert "64-bit Arm" in status().reason and "x86_64" in status().reason
    with pytest.warns(UserWarning, match="'neon' is skipped"):
        model = armlite.optimize(networks.logistic(8), backends=["neon", "ref"])
    assert [record.backend for record in model.placement] == ["ref"]


@pytest.mark.parametrize(
    ("system", "build", "machine", "expected"),
    [
        ("win32", "win-amd64", "ARM64", False),
        ("win32", "win32", "ARM64", False),
        ("win32", "win-arm64", "ARM64", True),
        ("linux", "x86_64-linux-gnu", "aarch64", False),
        ("linux", "arm-linux-gnueabihf", "aarch64", False),
        ("linux", "aarch64-linux-musl", "aarch64", True),
        ("darwin", "darwin", "arm64", True),
        ("darwin", "darwin", "x86_64", False),
    ],
)
def test_the_process_decides_and_not_the_machine(monkeypatch, system, build, machine, expected):
    implementation = SimpleNamespace() if system == "win32" else SimpleNamespace(_multiarch=build)
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform=system, implementation=implementation, maxsize=2**63 - 1))
    monkeypatch.setattr("sysconfig.get_platform", lambda: build)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert host.is_aarch64() == expected


def test_a_32_bit_python_on_a_64_bit_kernel_is_refused(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr(host, "sys", SimpleNamespace(maxsize=2**31 - 1))
    assert "32-bit Python" in status().reason
    monkeypatch.setattr(host, "sys", sys)
    assert status().available


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(0x8FF, 0, A53), (0x10119FFF, 0, A76), (0xDFFFFFFF, 0x1F201, V1), (0x2FF, 0, A53)],
    ids=["a53", "a76", "v1", "half precision for scalars alone"],
)
def test_features_come_from_the_auxiliary_vector(pretend, first, second, expected):
    pretend(getauxval=lambda entry: {16: first, 26: second}[entry.value])
    assert host.features() == expected


def test_features_come_from_sysctl_on_macos(pretend):
    known = {b"hw.optional.arm.FEAT_DotProd": 1, b"hw.optional.arm.FEAT_FP16": 0}

    def sysctlbyname(name, answer, *_):
        answer.contents.value = known.get(name, 1)
        return 0 if name in known else -1

    pretend("arm64", "Darwin", sysctlbyname=sysctlbyname)
    assert host.features() == {"dotprod"}


def test_a_system_that_cannot_be_asked_gets_plain_neon(pretend):
    pretend("ARM64", "Windows")
    assert status().device == "AArch64 (neon)"


@pytest.mark.parametrize(
    ("features", "options", "allowed"),
    [
        (A53, {}, "+neon"),
        (A76, {}, "+neon,+dotprod"),
        (V1, {}, "+neon,+dotprod,+i8mm"),
        ({"i8mm"}, {}, "+neon"),
        (V1, {"target": "dotprod"}, "+neon,+dotprod"),
        (V1, {"target": "neon", "precision": "fp16"}, "+neon,+fullfp16"),
        (A76, {"precision": "fp16"}, "+neon,+dotprod,+fullfp16"),
    ],
)
def test_llvm_is_allowed_only_what_the_core_has_and_the_options_ask(create, features, options, allowed):
    target = create(features, **options).target
    assert (target.cpu, target.features) == ("generic", allowed)


def test_a_tier_that_the_core_lacks_is_refused(create):
    with pytest.raises(armlite.ArmliteError, match=r"cannot run neon's target 'i8mm'; choose from dotprod, neon"):
        create(A76, target="i8mm")


def test_half_precision_that_the_core_lacks_is_an_error_even_if_no_backend_is_named(pretend):
    pretend(getauxval=lambda entry: 0)
    with pytest.raises(armlite.ArmliteError, match="no half-precision arithmetic"):
        armlite.optimize(networks.logistic(8), options={"neon": {"precision": "fp16"}})
