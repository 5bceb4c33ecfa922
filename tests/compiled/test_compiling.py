"""The arguments of `compile`, and the bytes that it writes."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import armlite
from armlite import ArmliteError
from armlite.compiled.container import VERSION
from armlite.compiled.writer import replacing
from armlite.native import cpus, host
from armlite_cpu.backend import TARGETS
from armlite_cpu.native import llvm
from support import compiled as stored
from support import nets, toys

X86 = ["x86-64", "x86-64-v3", "x86-64-v4", "sapphirerapids"]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("threads", [1, 2])
def test_the_kept_file_of_each_version_gives_its_answers(version, threads):
    assert stored.check(stored.FOLDER / f"{version}-{host.machine()}.armlite", threads) in stored.CPUS[host.machine()]


def test_open_pictures_give_the_same_bytes_each_time(write):
    network = nets.convolutions().specialise({"x": armlite.TensorInfo((None, None, None, 16))})
    network.output(network.max_pool(network.outputs["y"], 3, strides=2, padding="same"), "small")
    assert len({write(network).read_bytes() for _ in range(4)}) == 1


def test_every_process_writes_the_same_bytes(tmp_path):
    script = "import sys, pathlib, support.compiled as c; c.write(pathlib.Path(sys.argv[1]), 'there')"
    environment = os.environ | {"PYTHONHASHSEED": "7", "ARMLITE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=environment, cwd=Path(__file__).parents[2])
    stored.write(tmp_path, "here")
    for machine in stored.CPUS:
        assert len({path.read_bytes() for path in tmp_path.glob(f"*here-{machine}.armlite")}) == 1
    assert len(list(tmp_path.glob("*.armlite"))) == 4
    stored.check(tmp_path / f"here-{host.machine()}.armlite", 2)


@pytest.mark.parametrize("name", X86)
def test_the_loader_takes_the_best_build_that_the_cpu_has(write, monkeypatch, name):
    path = write(nets.doubler((2, 3)), cpu=["cortex-a76", *X86])
    monkeypatch.setattr(host, "machine", lambda: "x86_64")
    monkeypatch.setattr(host, "features", lambda _: cpus.named(name).features)
    model = armlite.load_compiled(path)
    assert (model.cpu, model.cpus) == (name, ["cortex-a76", *X86])


@pytest.mark.parametrize("name", ["icelake-server", "znver4"])
def test_of_builds_that_need_the_same_the_loader_takes_that_for_its_kind_of_core(write, monkeypatch, name):
    path = write(nets.doubler((2, 3)), cpu=["icelake-server", "znver4"])
    monkeypatch.setattr(host, "machine", lambda: "x86_64")
    monkeypatch.setattr(host, "features", lambda _: cpus.named(name).features)
    assert armlite.load_compiled(path).cpu == name


def test_the_cpu_says_of_itself_what_llvm_does():
    wanted = {need for kind in TARGETS for need in kind.needs} | {"sse4a"}
    assert host.features() & wanted == llvm._host_by_llvm().features & wanted


def test_names_are_as_people_write_them(write):
    path = write(nets.doubler((2, 3)), cpu="Raspberry Pi 5, cortex_a76, native")
    assert armlite.load_compiled(path).cpus[0] == "raspberry-pi-5"
    assert len(armlite.load_compiled(path).cpus) <= 2


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"cpu": "cortex-a67"}, "did you mean.*raspberry-pi-4.*neoverse-v1.*x86-64-v4"),
        ({"cpu": []}, "cpu must be a name"),
        ({"cpu": "x86-64-v3", "options": {"cpu": {"target": "avx512"}}, "backends": "cpu"}, "x86-64-v3 cannot run"),
        ({"cpu": "cortex-a53", "options": {"neon": {"precision": "fp16"}}}, "cortex-a53 has no half"),
        ({"backends": "auto"}, "timings"),
        ({"backends": [toys.toy("vendor")]}, "'add'.*the backend vendor cannot save"),
        ({"threads": 0}, "threads must be"),
        ({"shapes": {"y": (1, 3)}}, "names no input"),
        ({"shapes": {"x": (1, 4)}}, "cannot have the shape"),
        ({"shapes": (1, 3)}, "shapes must map"),
        ({"attachments": {"note": "text"}}, "attachments"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(tmp_path, keywords, cause):
    with pytest.raises(ArmliteError, match=cause):
        armlite.compile(nets.doubler((2, 3)), tmp_path / "model.armlite", **keywords)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["absent/model.armlite", "."])
def test_a_place_that_cannot_be_written_is_explained(tmp_path, name):
    with pytest.raises(ArmliteError, match="cannot write"):
        armlite.compile(nets.doubler(), tmp_path / name)


def test_an_interrupt_leaves_nothing(tmp_path):
    def interrupt(stage):
        assert "native" in stage
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        armlite.compile(nets.doubler(), tmp_path / "model.armlite", progress=interrupt)
    assert not os.listdir(tmp_path)


def test_a_skipped_backend_is_named_once(write):
    with pytest.warns(armlite.ArmliteWarning) as warned:
        write(nets.convolutions(), ["absent", "cpu"], cpu=["native", "x86-64"])
    assert sum("'absent' is skipped" in str(each.message) for each in warned) == 1


def test_only_the_files_own_failures_are_failures_to_write(write, tmp_path):
    def progress(_):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        write(nets.convolutions(), progress=progress)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ArmliteError, match=r"cannot write .*too large"), replacing(str(tmp_path / "full")) as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
        try:
            file.write(bytes(1 << 20))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert not list(tmp_path.iterdir())
