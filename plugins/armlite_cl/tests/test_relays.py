"""Many launches in one: in PTX on NVIDIA, and in plain OpenCL C on a CPU, whose threads wait for each other too."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import armlite
from armlite import ArmliteError, layers
from armlite.compiled import restoring
from armlite_cl import plugin, relaying, tuner
from armlite_cl.kernels import relay
from armlite_cl.memory import copies
from armlite_cl.running import launcher, relays
from plugins.armlite_cl.tests.support import assert_right, mixer, normal, on_cl
from support.onnx import decoders
from support.onnx.chat import Chat


@pytest.fixture
def gpu(device, monkeypatch, missing):
    if not (device.target.relay or device.handle.type & cl.device_type.CPU):
        missing(f"the work groups of {device.name} cannot wait for each other")
    traits = {"large": True, "relay": device.target.relay or "plain"}
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, **traits))
    return plugin.ClBackend


@pytest.fixture
def launched(monkeypatch):
    """For each launch that is enqueued, whether it is a relay."""
    found, prepare = [], relays.prepare

    def watched(queue, launches):
        def enqueue():
            found.extend(launch.kernel.function_name == "relay" for launch in launches if launch.items)
            prepare(queue, launches)()

        return enqueue

    for module in (relays, launcher):
        monkeypatch.setattr(module, "prepare", watched)
    return found


def test_it_gives_the_bytes_of_separate_launches_run_after_run(gpu, launched):
    together, apart = on_cl(mixer(), gpu), on_cl(mixer(), gpu, relay=False)
    for seed in range(20):
        launched.clear()
        x = normal(5, 96, seed=seed)
        np.testing.assert_array_equal(together.run(x)["y"], apart.run(x)["y"])
        assert launched == [True] + [False] * 6
    assert_right(together, mixer(), x)
    assert all(event.seconds > 0 for event in together.profile(runs=1).events)


@pytest.mark.parametrize(("limit", "value"), [("MOST_LEGS", 4), ("MOST_BUFFERS", 9), ("MOST_ADDRESSES", 14)])
def test_a_long_stretch_takes_several(monkeypatch, gpu, launched, limit, value):
    monkeypatch.setattr(relaying, limit, value)
    assert_right(on_cl(mixer(depth=6), gpu), mixer(depth=6), normal(5, 96))
    assert 1 < sum(launched) <= len(launched) < 6


def test_large_launches_go_by_themselves(device, gpu, launched):
    network = mixer(rows := 200 * device.target.compute_units)
    assert_right(on_cl(network, gpu), network, normal(rows, 96))
    assert launched == [False] * 6


def test_each_run_of_open_size_chooses_for_itself(device, gpu, launched):
    model = on_cl(network := mixer(None), gpu)
    for rows in (1, 2, 200 * device.target.compute_units, 7, 3):
        launched.clear()
        assert_right(model, network, normal(rows, 96, seed=rows))
        assert launched == ([True] if rows < 10 else [False] * 6)


def test_threads_have_relays_of_their_own(gpu):
    model, inputs = on_cl(mixer(), gpu), [normal(5, 96, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = [result["y"] for result in pool.map(model.run, inputs)]
    np.testing.assert_array_equal(results, [model.run(x)["y"] for x in inputs])


def test_a_bad_index_is_reported_and_the_next_run_is_right(gpu, launched):
    network = mixer()
    network.output(network.apply(layers.Gather(axis=0), network.results[0], network.input("at", (2,), "int32")))
    model = on_cl(network, gpu)
    with pytest.raises(ArmliteError, match="index"):
        model.run(normal(5, 96), np.int32([0, 5]))
    assert_right(model, network, normal(5, 96), np.int32([4, 0]))
    assert launched == [True, True]


def test_a_decoder_follows_its_cache_as_that_moves_and_lets_go_of_it(monkeypatch, gpu, launched):
    arenas, allocate = weakref.WeakSet(), copies.DeviceMemory.allocate
    monkeypatch.setattr(copies.DeviceMemory, "allocate", lambda *given: arenas.add(made := allocate(*given)) or made)
    chat = Chat(decoders.group_query(), backends=[gpu], fallback=False)
    chat.say(3, 1, 300, 1)
    chat.rewind(20)
    chat.say(2, 1)
    assert any(launched)
    held = len(arenas)
    chat.model.reset_state()
    gc.collect()
    assert len(arenas) < held


def test_one_that_does_not_build_is_done_without(monkeypatch, gpu, launched):
    monkeypatch.setattr(relay, "source", lambda *_: "nonsense")
    assert_right(on_cl(mixer(), gpu), mixer(), normal(5, 96))
    assert launched == [False] * 6


@pytest.mark.parametrize("is_slower", [False, True])
def test_the_tuner_chooses_and_a_file_remembers(monkeypatch, gpu, launched, tmp_path, is_slower):
    def timed(launcher):
        assert time_whole(launcher) > 0
        return 2.0 if launched[-1] == is_slower else 1.0

    time_whole = launcher.Launcher.time_whole
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    monkeypatch.setattr(launcher.Launcher, "time_whole", timed)
    armlite.compile(mixer(), path := tmp_path / "model.armlite", [gpu], options={"cl": {"tune": True}})
    launched.clear()
    assert_right(armlite.load_compiled(path), mixer(), normal(5, 96))
    assert_right(armlite.load_compiled(path, options={"cl": {"relay": False}}), mixer(), normal(5, 96))
    assert launched == ([False] * 6 if is_slower else [True]) + [False] * 6


def test_a_stored_one_is_used_where_it_suits_and_passed_over_elsewhere(monkeypatch, device, gpu, launched):
    monkeypatch.setattr(restoring.host, "machine", lambda: "aarch64")
    monkeypatch.setattr(restoring.host, "features", lambda _: frozenset())
    model = armlite.load_compiled(Path(__file__).parent / "files" / "1-relay.armlite")
    assert_right(model, mixer(None), normal(3, 96))
    assert launched == ([True] if device.target.relay == "plain" else [False] * 6)
