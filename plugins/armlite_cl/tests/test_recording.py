"""Command buffers, on the default device and on Intel's driver for CPUs, which have different revisions of them."""

import importlib.metadata

import numpy as np
import pyopencl.array as cla
import pytest

import armlite
import armlite_cl
from armlite_cl import tuner
from armlite_cl.running import launcher, recording
from plugins.armlite_cl.tests.support import assert_right, dense, in_python, normal, on_cl

X = normal(3, 128)


@pytest.fixture
def replays(monkeypatch, device, missing):
    """Whether the driver took each replay."""
    if "cl_khr_command_buffer" not in device.handle.extensions:
        missing(f"{device.name} has no command buffers")
    taken, replay = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda self: taken.append(replay(self)) or taken[-1])
    return taken


def test_a_replay_sees_new_inputs_with_no_kernel_enqueued(monkeypatch, replays):
    monkeypatch.setattr(launcher, "prepare", lambda *_: None)
    model = on_cl(dense(), command_buffers=True)
    assert_right(model, dense(), normal(3, 128, seed=1))
    assert_right(model, dense(), X)
    assert replays == [True, True]


def test_runs_that_overlap_are_right_even_if_the_model_is_closed_under_them(replays):
    queue = armlite_cl.command_queue()
    inputs, results = [cla.to_device(queue, X * k) for k in range(8)], [cla.empty(queue, (3, 8), "f") for _ in range(8)]
    with on_cl(dense(), command_buffers=True) as model:
        for x, y in zip(inputs, results):
            model.run(x, out=y)
    assert replays[0]
    np.testing.assert_allclose([y.get() for y in results], [dense().evaluate(X * k)[0] for k in range(8)], atol=1e-3)


@pytest.mark.parametrize("name", list(recording._SIGNATURES)[:-1])
def test_whatever_the_driver_declines_the_kernels_still_run(monkeypatch, device, replays, name):
    failing = recording._functions(device.handle) | {name: lambda *_: None if "Create" in name else -59}
    monkeypatch.setattr(recording, "_functions", lambda _: failing)
    assert_right(on_cl(dense(), command_buffers=True), dense(), X)
    assert not any(replays)


@pytest.mark.parametrize(("is_gpu", "option", "used"), [(False, None, 0), (True, None, 1), (True, False, 0)])
def test_they_are_the_default_on_a_gpu(monkeypatch, device, replays, is_gpu, option, used):
    monkeypatch.setattr(recording, "GPU", device.handle.type * is_gpu)
    assert_right(on_cl(dense(), command_buffers=option), dense(), X)
    assert len(replays) == used


@pytest.mark.parametrize("is_slower", [False, True])
def test_the_tuner_chooses_and_a_file_remembers(monkeypatch, device, replays, tmp_path, is_slower):
    def timed(launcher):
        before = len(replays)
        assert time_whole(launcher) > 0
        return 2.0 if (len(replays) > before) == is_slower else 1.0

    time_whole = launcher.Launcher.time_whole
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(recording, "GPU", device.handle.type)
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    monkeypatch.setattr(launcher.Launcher, "time_whole", timed)
    armlite.compile(dense(), tmp_path / "model.armlite", ["cl"], options={"cl": {"tune": True}})
    replays.clear()
    for model in (on_cl(dense(), tune=True), armlite.load_compiled(tmp_path / "model.armlite")):
        assert_right(model, dense(), X)
    assert len(replays) == (0 if is_slower else 2)


def test_on_intels_driver_with_a_file_that_has_images_and_dot_products(missing, tmp_path):
    try:
        files = importlib.metadata.files("intel-opencl-rt")
    except importlib.metadata.PackageNotFoundError:
        missing("intel-opencl-rt is not installed")
    (tmp_path / "intel.icd").write_text(str(next(file.locate() for file in files if file.name == "libintelocl.so")))
    path = tmp_path / "model.armlite"
    script = f"""
        import armlite
        from armlite_cl.running import launcher
        from plugins.armlite_cl.tests.support import add_byte_products, assert_right, limited

        network = add_byte_products(armlite.Network())
        armlite.compile(network, {str(path)!r}, [limited(prefers_images=True)])
        launcher.prepare = lambda *_: None
        model = armlite.load_compiled({str(path)!r}, options={{"cl": {{"command_buffers": True}}}})
        for seed in range(2):
            assert_right(model, network, *model.sample_inputs(seed).values())
    """
    in_python(script, OCL_ICD_VENDORS=str(tmp_path), ARMLITE_CL_DEVICE="Intel(R) OpenCL")
    assert all(word in path.read_bytes() for word in (b"image2d_t", b"cl_khr_integer_dot_product"))
