"""Convolutions and pools whose batch, height and width are open."""

import numpy as np
import pytest

import armlite
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import NATIVE, Net, WideStandIn, backend_for

BEST = backend_for(NATIVE[0])
SMALL_CACHE = backend_for(NATIVE[0], 64 << 10)
WITHOUT_BYTE_PRODUCTS = backend_for(next(kind for kind in NATIVE if "vnni" not in kind.name))
PICTURES = [(2, 5, 7), (1, 1, 1), (1, 4, 8), (0, 3, 3), (3, 2, 13), (1, 9, 1), (1, 17, 30), (2, 43, 66), (1, 3, 301)]
LENGTHS = [(2, 5), (1, 1), (1, 6), (0, 9), (3, 13), (1, 97), (2, 700), (1, 5003)]


def check_one_plan(net, shapes, backend=BEST, threads=2):
    """A guess and the first shape get plans of their own, and one more serves the rest. Names its kernels."""
    model, reference = armlite.optimize(net, [backend], threads, fallback=False), armlite.optimize(net, ["ref"])
    (info,) = (tensor.info for tensor in net.inputs.values())
    for shape in shapes:
        shape = (*shape, info.shape[-1])
        x = net.rng.normal(size=shape) if info.dtype.kind == "f" else net.rng.integers(0, 256, shape)
        x = x.astype(info.dtype)
        for got, expected in zip(model.run(x).values(), reference.run(x).values(), strict=True):
            assert got.shape == expected.shape
            np.testing.assert_allclose(got, expected, atol=2e-4, err_msg=str(shape))
    assert [serves.shapes for serves in model._executor.plans._pools.values()][2:] == [None]
    assert not any(record.parts for record in model.placement)
    return " ".join(event.kernel for event in model.profile(x, runs=1).events)


def transposed(net, x, channels, kernel, **options):
    y = net.conv(x, channels, kernel)
    layer = armlite.layers.TransposeConv2d(**options)
    return net.apply(layer, *net.producer(y).inputs, output=y.info.replace(ranked=False))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_winograd_serves_every_size(dtype):
    net = Net(dtype)
    x = net.picture(None, None, None, 37)
    net.output(net.sum(net.conv(x, 37, 3), x))
    assert "winograd" in check_one_plan(net, PICTURES, WITHOUT_BYTE_PRODUCTS)
    assert_matches_reference(net, WITHOUT_BYTE_PRODUCTS, open_sizes=True, guarded=True)


@pytest.mark.parametrize(("dtype", "backend"), [("float32", SMALL_CACHE), ("int8", backend_for(WideStandIn))])
def test_bands_serve_every_size(dtype, backend):
    net = Net(dtype)
    x = net.conv(net.picture(None, None, None, 3), 16, 3, strides=2)
    x = net.conv(net.depthwise(x, 3, strides=2), 8)
    net.output(net.max_pool(x, 3, padding="same"))
    assert "bands" in check_one_plan(net, PICTURES, backend)
    assert_matches_reference(net, backend, open_sizes=True, guarded=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("options", [{"padding": "same"}, {"padding": ((1, 2), (2, 1)), "ceil_mode": True}])
def test_an_average_finds_its_divisors_in_each_run(dtype, options):
    net = Net(dtype)
    net.output(net.average_pool(net.picture(None, None, None, 5), (3, 4), strides=(2, 3), **options))
    check_one_plan(net, PICTURES)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("axis", [1, 2])
def test_signals_are_shared_by_their_pixels(dtype, axis):
    def along(size):
        return (size, 1) if axis == 1 else (1, size)

    net = Net(dtype)
    x = net.conv(net.picture(None, *along(None), 6), 16, along(5), strides=along(2))
    y = net.conv(net.sum(x, x), 16, along(7), dilations=along(12))
    net.output(net.max_pool(net.depthwise(net.sum(x, y), along(3)), along(2), padding="same"))
    names = check_one_plan(net, [(batch, *along(length)) for batch, length in LENGTHS], SMALL_CACHE)
    assert "bands" in names
    assert_matches_reference(net, SMALL_CACHE, open_sizes=True, guarded=True)


@pytest.mark.parametrize(("taps", "dilation", "channels"), [(3, 1, 64), (5, 6, 45), (7, 12, 32), (11, 5, 43)])
def test_winograd_serves_signals(taps, dilation, channels):
    net = Net()
    x = net.picture(None, 1, None, channels)
    net.output(net.sum(net.conv(x, channels, (1, taps), dilations=(1, dilation)), x))
    assert "winograd 1x" in check_one_plan(net, [(batch, 1, length) for batch, length in LENGTHS])
    assert_matches_reference(net, BEST, open_sizes=True, guarded=True)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_transposed_signal_is_written_in_place(dtype):
    net = Net(dtype)
    x = net.picture(None, 1, None, 7)
    net.output(transposed(net, x, 16, (1, 8), strides=(1, 4), padding=((0, 0), (2, 2))))
    assert "depth to space" not in check_one_plan(net, [(batch, 1, length) for batch, length in LENGTHS])


@pytest.mark.parametrize(("kernel", "padding"), [(4, ((1, 1), (1, 1))), (3, "same"), ((1, 5), ((0, 0), (3, 0)))])
def test_a_transposed_picture_serves_every_size(kernel, padding):
    net = Net()
    net.output(transposed(net, net.picture(None, None, None, 4), 5, kernel, strides=(2, 3), padding=padding))
    check_one_plan(net, PICTURES)


def test_narrow_groups_serve_every_size():
    net = Net("float32")
    x = net.picture(None, None, None, 20)
    net.output(net.conv(net.sum(net.conv(x, 20, 3, groups=5), x), 20, 3, groups=5, strides=2))
    assert "grouped" in check_one_plan(net, PICTURES, SMALL_CACHE)
