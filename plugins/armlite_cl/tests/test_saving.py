"""Compiled files that hold cl's work."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

import armlite
from armlite import ArmliteError, Network, Quantization, layers
from armlite.backends import Unavailable
from armlite.compiled import restoring
from armlite.native import cpus, host
from armlite_cl import building, memory, tuner
from armlite_cl.plugin import ClBackend
from armlite_cl.saving import needs, stored
from plugins.armlite_cl.tests.support import assert_right, dense, in_python, normal, on_cl, picture
from support.onnx import decoders
from support.onnx.chat import Chat
from support.onnx.models import ints

FILES = Path(__file__).parent / "files"
"""Compiled for an Arm board, with no machine code. They must never be written again."""


def lookup():
    """It has each kind of argument. Its weights are spelled out, as a stored file holds them."""
    network = Network()
    table = network.constant(np.arange(40, dtype=np.float32).reshape(5, 8) / 40)
    rows = network.apply(layers.Gather(), table, network.input("ids", (3,), "int32"), name="embed")
    weights = (np.arange(32, dtype=np.float32).reshape(4, 8) % 7 - 3) / 4
    network.output(network.softmax(network.fully_connected(rows, weights)), "y")
    return network


def resizing():
    network = Network()
    x = network.input("x", (1, None, None, 4), "int8", Quantization(0.5, -7))
    network.output(network.apply(layers.Resize(op="linear", sizes=(None, 5, 6, None)), x))
    network.output(network.mean(x, (1, 2)))
    return network


def bare_decoder():
    """It has no weights."""
    w = decoders.Writer()
    last = w.Cast(w.Sub(w.ReduceSum("mask", ints(1), keepdims=0), ints(1)), to=TensorProto.INT32)
    inputs = "x", None, None, "past_key", "past_value", last, w.Cast(w.size("mask", 1), to=TensorProto.INT32)
    w.GroupQueryAttention(*inputs, outputs=["y", *decoders.CARRY], num_heads=2, kv_num_heads=1, domain="com.microsoft")
    return w.model(key_heads=1)


def mixed():
    network = dense()
    network.output(network.apply_all(layers.TopK(k=2), network.outputs["y"])[0], "best")
    return network


def quantising():
    network = Network()
    network.output(network.quantize(network.input("x", (2, 8)), np.int8, Quantization(0.1)))
    return network


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.armlite"


def test_a_file_has_the_same_bytes_each_time_and_runs_with_no_compiler_or_home(path):
    armlite.compile(mixed(), path, ["cl", "cpu"])
    again = path.with_name("again.armlite")
    in_python(f"""
        import armlite
        from plugins.armlite_cl.tests.support import dense
        network = dense()
        network.output(network.apply_all(armlite.layers.TopK(k=2), network.outputs["y"])[0], "best")
        armlite.compile(network, {str(again)!r}, ["cl", "cpu"])
    """)
    assert again.read_bytes() == path.read_bytes()
    script = f"""
        import hashlib, os, sys
        for name in ("POCL_CACHE_DIR", "XDG_CACHE_HOME", "ARMLITE_CACHE_DIR", "PYOPENCL_NO_CACHE"):
            os.environ.pop(name, None)
        sys.modules.update(dict.fromkeys(["llvmlite", "armlite_cpu", "armlite_neon", "onnx"]))
        import armlite
        model = armlite.load_compiled({str(path)!r})
        results = model.run(model.sample_inputs())
        print(*sorted(model.layers), *(hashlib.sha256(y).hexdigest() for y in results.values()))
    """
    printed = in_python(script, HOME=str(path / "nowhere"), TMPDIR=str(path.parent))
    results = armlite.optimize(mixed(), ["cl", "cpu"]).run(armlite.load_compiled(path).sample_inputs())
    assert printed.split() == ["cl", "cpu", *(hashlib.sha256(y).hexdigest() for y in results.values())]
    assert set(path.parent.iterdir()) == {path, again}


@pytest.fixture
def kept(monkeypatch):
    monkeypatch.setattr(restoring.host, "machine", lambda: "aarch64")
    monkeypatch.setattr(restoring.host, "features", lambda _: frozenset())
    return lambda name: armlite.load_compiled(FILES / f"{name}.armlite")


def test_a_file_of_version_1_still_runs(kept):
    model = kept("1-lookup")
    with pytest.raises(ArmliteError, match="'embed': an index is out of range"):
        model.run([0, 5, 1])
    assert_right(model, lookup(), np.int32([4, -5, 2]))


def test_a_file_of_version_1_still_makes_its_tables(kept):
    model = kept("1-tables")
    for shape in [(1, 9, 8), (1, 2, 13)]:
        assert_right(model, resizing(), picture(*shape))


def test_a_file_of_version_1_still_finds_sizes_and_keeps_its_cache(kept):
    chat = Chat(bare_decoder(), backends=["ref"])
    chat.model = kept("1-decoder")
    chat.say(6, 1, 1)


def test_a_later_version_is_refused(monkeypatch, path):
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", stored.VERSION + 1)
        armlite.compile(dense(), path, ["cl"])
    with pytest.raises(ArmliteError, match="upgrade armlite-cl"):
        armlite.load_compiled(path)


def test_a_file_keeps_the_tuned_kernels(monkeypatch, path):
    def later_rounds_win(bench, trial):
        rounds.append([kernel.name for kernel in trial.values()])
        return dict.fromkeys(trial, 1 / len(rounds))

    rounds, launched, instance = [], [], building.Program.instance
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(path.parent / "laptop"))
    monkeypatch.setattr(tuner, "ROUNDS", 2)
    monkeypatch.setattr(tuner._Bench, "time", later_rounds_win)
    armlite.compile(dense(), path, ["cl"], options={"cl": {"tune": True}})
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(path.parent / "board"))
    monkeypatch.setattr(building.Program, "instance", lambda self, name: launched.append(name) or instance(self, name))
    assert_right(armlite.load_compiled(path), dense(), normal(3, 128))
    assert len(rounds) == 2
    assert set(launched) == set(rounds[1]) != set(rounds[0])


def test_the_plans_of_a_file_share_their_weights_on_the_device(monkeypatch, path):
    armlite.compile(dense(None), path, ["cl"], shapes=[{"x": (3, 128)}, {"x": (5, 128)}])
    uploads = []
    monkeypatch.setattr(stored, "upload", lambda *given: uploads.append(given) or memory.upload(*given))
    model = armlite.load_compiled(path)
    for rows in (3, 5):
        assert_right(model, dense(None), normal(rows, 128))
    assert len(uploads) == 3


@pytest.mark.parametrize(
    ("traits", "reason"),
    [
        ({"exact_division": False}, "lacks .* correctly rounded division"),
        ({"longs": False}, "lacks .* 64-bit integers"),
        ({"rounds_to_nearest": False}, "lacks .* rounding to the nearest"),
        ({"group_size": 2}, r"lacks .* work groups of \d+ \(it allows 2\)"),
        ({"local_bytes": -1}, "bytes of local memory"),
    ],
)
def test_a_device_that_lacks_what_the_kernels_need_is_refused(monkeypatch, device, path, traits, reason):
    armlite.compile(quantising(), path, ["cl"])
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, **traits))
    with pytest.raises(ArmliteError, match=f"{reason}.*compile the model on a machine with this device"):
        armlite.load_compiled(path)


def test_a_device_may_lack_what_the_kernels_do_not_use(monkeypatch, device, path):
    armlite.compile(dense(), path, ["cl"])
    lesser = dataclasses.replace(device.target, exact_division=False, doubles=False, half_arithmetic=False)
    monkeypatch.setattr(device, "target", lesser)
    assert_right(armlite.load_compiled(path), dense(), normal(3, 128))


def test_extensions_images_and_assembly_are_needs(device):
    source = '#pragma OPENCL EXTENSION cl_maker_own : enable\ndouble4 x; asm("");'
    found = needs.needs_of(source, (), [np.zeros((7, 9, 4))], device.target)
    lesser = dataclasses.replace(device.target, doubles=False, matrix_unit=None, image_size=(8, 8))
    assert needs.lacking(found, 1, device, lesser) == [
        "float64",
        "NVIDIA's tensor cores",
        "cl_maker_own",
        "images of 9 by 7",
    ]


def test_what_only_the_driver_knows_is_a_refusal_too(monkeypatch):
    saved = on_cl(dense())._current_plan().steps[1].workload.save()
    backend = ClBackend(ClBackend.options_model(), 1)
    with pytest.raises(Unavailable, match="could not build"):
        backend.restore(saved | {"source": b"no kernel"}, (), ())
    monkeypatch.setattr(building.Program, "limits", lambda self, name: (0, 0))
    with pytest.raises(Unavailable, match="allows a kernel work groups of 0"):
        backend.restore(saved, (), ())


def test_for_another_architecture_nothing_optional_is_used():
    board = cpus.named("x86-64-v3" if host.is_aarch64() else "rk3588")
    (layer,) = quantising().layers
    assert "division" in ClBackend.for_cpu(ClBackend.options_model(), 1, board).refusal(layer)
