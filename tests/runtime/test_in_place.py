"""Large inputs and outputs of fixed shape, which are read and written where they lie."""

import ctypes
import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from armlite import ArmliteError, Network, layers, optimize
from armlite.execution import in_place
from support.nets import floats

SHAPE = (1031, 521)


def mirroring():
    """`y` is written from its start while `x` is read from its end, so the two must not overlap."""
    network = Network()
    x = network.input("x", SHAPE)
    mirrored = network.apply(layers.Gather(axis=0), x, network.constant(np.arange(SHAPE[0])[::-1].copy()))
    network.output(y := network.add(mirrored, x), "y")
    network.output(network.apply(layers.Elementwise(op="maximum"), y, mirrored), "z")
    return network


def placed(values, slack):
    """With so many bytes between its end and a page that cannot be read."""
    size = -(-(values.nbytes + slack) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    array = memory[size - slack - values.nbytes : size - slack].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.fixture(scope="module", params=[{}, {layers.Gather: "ref"}], ids=["whole", "in parts"])
def model(request):
    return optimize(mirroring(), ["cpu"], threads=2, pins=request.param)


def check(model, x, **keywords):
    before = x.copy()
    results = model.run(x, **keywords)
    assert_array_equal(results["y"], before[::-1] + before)
    assert_array_equal(results["z"], np.maximum(results["y"], before[::-1]))
    return results


def test_suitable_arrays_never_pass_through_the_frame():
    model, x = optimize(mirroring(), ["cpu"]), placed(floats(*SHAPE), 260)
    check(model, x)
    check(model, x, out={"z": placed(x, 260)})
    (frame,) = model._executor._idle
    assert not any(frame._buffer(tensor).any() for tensor in model._current_plan().graph.results)


@pytest.mark.parametrize("keywords", [{}, {"timeout": 60}], ids=str)
def test_any_array_gives_the_same(model, keywords, monkeypatch):
    monkeypatch.setattr(in_place, "_PIECE_BYTES", 2000)
    x = floats(*SHAPE)
    for each in (placed(x, 260), placed(x + 1, 0), np.asfortranarray(x + 2), placed(x + 3, 258), x.astype(">f4")):
        before = each.copy()
        check(model, each, **keywords)
        assert_array_equal(each, before)


def test_results_are_the_callers_own(model):
    x = floats(*SHAPE)
    first, target = check(model, x), placed(x, 260)
    assert check(model, x + 1, out={"y": target})["y"] is target
    check(model, x + 2)
    model.profile(x + 3, runs=1)
    assert_array_equal(first["y"], x[::-1] + x)
    assert_array_equal(target, x[::-1] + x + 2)


def test_out_may_be_anything_that_can_be_written(model):
    x = placed(floats(*SHAPE), 260)
    check(model, x, out=[placed(x, 0), np.empty(SHAPE, np.float32, order="F")])
    check(model, x, out={"y": x})
    wanted, both = check(model, x)["z"], placed(x, 260)
    model.run(x, out=[both, both])
    assert_array_equal(both, wanted)


def test_a_copy_stops_when_the_time_is_up():
    model, x = optimize(mirroring(), ["cpu"]), np.asfortranarray(floats(*SHAPE, start=1))
    with pytest.raises(ArmliteError, match="timed out"):
        model.run(x, timeout=0)
    (frame,) = model._executor._idle
    assert not frame._buffer(model._current_plan().graph.inputs["x"]).any()
