"""Layers that run as one: epilogues, tables and bands."""

import numpy as np
import pytest

import armlite
from armlite import Quantization, layers
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import NATIVE, Net, backend_for, kernels, workload

BEST = backend_for(NATIVE[0])
SMALL_CACHE = backend_for(NATIVE[0], cache_bytes=96 << 10)


def bottlenecks(dtype, batch, stride, kernel=3, dilation=1):
    net = Net(dtype)
    x = net.conv(net.picture(batch, 101, 38, 3), 8, 3, strides=(1, 2))
    y = net.conv(net.depthwise(net.conv(x, 44, clamp=(0, 6)), kernel, dilations=dilation), 8)
    y = net.depthwise(net.tanh(net.conv(net.sum(x, y), 40), output=net.scaled(0.01)), kernel, strides=stride)
    net.output(net.conv(net.max_pool(y, 2, padding="same"), 9), "y")
    return net


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("batch", "stride", "kernel", "dilation", "threads"),
    [(1, 2, 3, 1, 1), (3, 1, 3, 2, 2), (2, 4, 2, 1, 3), (1, 2, 5, 1, 2)],
)
def test_bands_agree_with_the_reference(dtype, batch, stride, kernel, dilation, threads):
    net = bottlenecks(dtype, batch, stride, kernel, dilation)
    assert any(name.startswith("bands") for name in kernels(net, SMALL_CACHE, threads))
    assert_matches_reference(net, SMALL_CACHE, threads=threads, guarded=True)


def test_a_tensor_inside_a_band_takes_no_room_of_its_own():
    net = Net()
    wide = net.conv(net.picture(1, 112, 112, 16), 96)
    net.output(net.conv(net.depthwise(wide, strides=2), 24))
    ports = sum(tensor.info.nbytes for tensor in net.sources + net.results)
    assert workload(net, BEST).scratch_bytes < ports + wide.info.nbytes / 8


def test_a_tensor_that_is_also_an_output_is_stored_whole():
    net = Net()
    wide = net.conv(net.picture(1, 64, 64, 8), 96)
    net.output(wide, "wide")
    net.output(net.depthwise(wide), "y")
    assert_matches_reference(net, SMALL_CACHE, guarded=True)


def test_8_bit_results_do_not_depend_on_threads():
    net = bottlenecks("int8", 2, 2)
    models = [armlite.optimize(net, ["cpu"], threads) for threads in (1, 2, 5, 16)]
    inputs = models[0].sample_inputs()
    first, *others = (model.run(inputs)["y"] for model in models)
    assert len(np.unique(first)) > 20
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("value", [None, 7])
def test_a_residual_with_padded_channels_joins_the_convolution(dtype, value):
    net = Net(dtype)
    x = net.picture(2, 9, 7, 21)
    y = net.conv(x, 42)
    net.output(net.relu(net.sum(y, net.pad(x, [(0, 0)] * 3 + [(0, 21)], value=value))))
    assert len([name for name in kernels(net, BEST) if name != "view"]) == 1
    assert_matches_reference(net, BEST, guarded=True)


def test_a_padded_tensor_is_made_when_no_convolution_takes_it_in():
    net = Net()
    padded = net.pad(net.picture(1, 4, 5, 3), [(0, 0)] * 3 + [(0, 6)], value=2)
    net.output(net.mul(padded, net.picture(1, 4, 5, 9, name="other")))
    assert_matches_reference(net, BEST, guarded=True)


def test_a_chain_on_one_8_bit_tensor_is_one_lookup():
    net = armlite.Network()
    x = net.input("x", (3, 256), "int8", Quantization(0.05, -7))
    gate = net.logistic(x, output=Quantization(1 / 256, -128))
    half = net.constant(np.int8(64), Quantization(1 / 128))
    net.output(net.sub(net.mul(x, gate, output=Quantization(0.03, -100)), half, output=Quantization(0.03, -80)))
    assert kernels(net, BEST) == ["table"]
    assert_matches_reference(net, BEST, {"x": np.resize(np.arange(256).astype(np.int8), (3, 256))})


def test_a_float_chain_with_broadcasting_is_one_loop():
    net = Net()
    x = net.picture(2, 5, 7, 19)
    scaled = net.mul(net.sub(x, net.picture(2, 1, 1, 19, name="mean")), net.picture(5, 1, 1, name="gain"))
    net.output(net.apply(layers.Unary(op="gelu"), net.add(scaled, 0.5)))
    assert kernels(net, BEST) == ["elementwise"]
    assert_matches_reference(net, BEST, guarded=True)


def test_convolutions_write_straight_into_a_concatenation():
    net = Net()
    x = net.picture(2, 6, 6, 5)
    net.output(net.concat([net.conv(x, 3), net.depthwise(x), net.conv(x, 17, 2)], -1))
    assert kernels(net, BEST)[-1] == "view"
    assert_matches_reference(net, BEST, guarded=True)
