"""Seeded random models with open axes: one `Model` over many sizes, beside the same graph fixed at each."""

import gc
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import armlite
from armlite import ArmliteError, layers
from armlite.backends import HOST
from armlite.native import regions
from armlite.testing.buffers import HostBuffers
from armlite_cpu.native import jit
from plugins.armlite_cpu.tests.support import NATIVE, Net, WideStandIn, backend_for

SEEDS = int(os.environ.get("ARMLITE_TEST_SEEDS", 6))
AROUND_TILES = (2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 49, 65)
TARGETS = [*NATIVE, WideStandIn]


def convolution(net, rng, x):
    kernel, stride = rng.choice([1, 1, 3, 3, (1, 5), (2, 3)]), rng.choice([1, 1, 2])
    padding = rng.choice(["same", "same", "valid", ((1, 1), (2, 0))])
    return net.conv(x, rng.choice([3, 8, 20, 32]), kernel, strides=(stride, stride), padding=padding)


def transposed_convolution(net, rng, x):
    weights, bias = net._weights(x, (8, 3, 3, x.shape[3]), 0)
    weights, bias = (
        each if isinstance(each, armlite.Tensor) else net.constant(narrow(each)) for each in (weights, bias)
    )
    descriptor = layers.TransposeConv2d(strides=(rng.choice([1, 2]), 2), padding=rng.choice(["same", "valid"]))
    return net.apply(descriptor, x, weights, bias, output=net.scaled(0.03))


def narrow(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def depthwise(net, rng, x):
    stride = rng.choice([1, 2])
    return net.depthwise(x, rng.choice([3, 5]), strides=(stride, stride))


def pool(net, rng, x):
    kind = rng.choice([net.max_pool, net.average_pool])
    return kind(x, rng.choice([2, 3]), strides=(2, rng.choice([1, 2])), padding=rng.choice(["same", "valid"]))


def residual(net, rng, x):
    return net.sum(x, net.conv(net.relu(net.depthwise(x)), x.shape[3]))


def gate(net, rng, x):
    means = net.mean(x, (1, 2), keep_dims=True)
    return net.mul(x, net.conv(means, x.shape[3]), output=net.scaled(0.04))


def join(net, rng, x):
    return net.concat([x, net.relu(x)], rng.choice([0, 1, 2, 3, 3]))


def turn(net, rng, x):
    return net.transpose(x, rng.choice([(0, 2, 1, 3), (1, 0, 2, 3)]))


def cut(net, rng, x):
    cuts = [(None, None, 1)] * 4
    cuts[rng.randrange(3)] = rng.choice([(1, None, 1), (None, -1, 2), (None, None, -1), (None, 9, 1), (-3, None, 1)])
    return net.apply(layers.Slice(slices=tuple(cuts)), x)


def pad(net, rng, x):
    return net.pad(x, [(0, 0), (rng.randrange(3), 1), (2, rng.randrange(2)), (0, rng.choice([0, 3]))])


def softmax(net, rng, x):
    return net.softmax(x, rng.choice([1, 2, 3]), output=net.scaled(1 / 64))


def mix(net, rng, x):
    """Each row of the picture attends to itself."""
    scores = net.apply(layers.MatMul(transpose_b=True), x, x, output=net.scaled(0.2))
    return net.apply(layers.MatMul(), net.softmax(scores, output=net.scaled(1 / 64)), x, output=net.scaled(0.03))


STEPS = [convolution, convolution, transposed_convolution, depthwise, pool, residual, gate]
STEPS += [join, turn, cut, pad, softmax, mix]


def random_network(seed, dtype):
    rng, net = random.Random(seed), Net(dtype, seed)
    x = net.picture(None, None, None, rng.choice([1, 3, 8, 19]))
    for step in rng.choices(STEPS, k=4):
        x = step(net, rng, x)
    net.output(x, "y")
    net.output(net.transpose(x, (0, 3, 1, 2)), "planes")
    return net


def shapes_to_try(rng, channels):
    sides = [(1, 1, 1), (0, 5, 7), (2, 0, 6), (1, 7, 0), (1, 1, 33), (3, 17, 1), (1, 2, 2), (1, 70, 45)]
    sides += [(rng.choice([1, 2, 3]), rng.choice(AROUND_TILES), rng.choice(AROUND_TILES)) for _ in range(8)]
    rng.shuffle(sides)
    return [(*each, channels) for each in [(1, 12, 10), (2, 9, 14), *sides]]


def outcome(model, x):
    try:
        return model.run(x)
    except ArmliteError as error:
        return str(error)


def assert_same(got, wanted, shape):
    if isinstance(got, str) or isinstance(wanted, str):
        assert got == wanted, shape
        return
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype), shape
        allowed = 1e-3 * np.abs(array[np.isfinite(array)]).max(initial=0) if array.dtype.kind == "f" else 0
        np.testing.assert_allclose(got[name], array, rtol=0, atol=allowed, err_msg=str(shape))


@pytest.fixture
def guarded_regions(monkeypatch):
    """Memory of open size is full of NaN at first, and ends at a page that faults."""

    def allocate(nbytes):
        buffers = HostBuffers(HOST, [], nbytes, guard="after")
        buffers.poison(0xFF)
        return buffers.scratch

    monkeypatch.setattr(regions, "HOST", SimpleNamespace(empty=allocate))
    monkeypatch.setattr(regions, "HEADROOM", 1)


def at_the_end_of_a_page(array):
    buffers = HostBuffers(HOST, [armlite.TensorInfo((None,), array.dtype)], 0, guard="after")
    buffers.write(0, array)
    return buffers.tensors[0].array


def values(rng, shape, dtype):
    if dtype == "float32":
        return rng.standard_normal(shape, np.float32)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_one_model_serves_every_size_from_several_threads(guarded_regions, seed, dtype):
    net, rng = random_network(seed + 1000 * (dtype == "int8"), dtype), np.random.default_rng(seed)
    backend = backend_for(TARGETS[seed % len(TARGETS)], cache_bytes=[64 << 10, 512 << 10][seed // 2 % 2])
    model, fixed = armlite.optimize(net, backend, threads=1 + seed % 2), armlite.optimize(net, "ref")
    shapes = shapes_to_try(random.Random(seed), net.inputs["x"].shape[3])
    inputs = [at_the_end_of_a_page(values(rng, shape, dtype)) for shape in shapes]
    originals = [x.copy() for x in inputs]
    wanted = [outcome(fixed, x) for x in inputs]
    for x, expected in zip(inputs, wanted):
        assert_same(outcome(model, x), expected, x.shape)
    with ThreadPoolExecutor(3) as pool:
        for x, got, expected in zip(inputs, pool.map(lambda x: outcome(model, x), inputs), wanted):
            assert_same(got, expected, x.shape)
    assert all(map(np.array_equal, inputs, originals))
    plans = model._executor.plans
    assert plans.obstacle is None
    assert len(plans._pools) <= 4  # the first shape's, the general one, and any for empty tensors


def test_ten_thousand_sizes_compile_nothing_and_take_no_more_memory(monkeypatch):
    net = Net()
    x = net.conv(net.picture(None, None, None, 3), 8, 3, strides=(2, 2))
    x = net.softmax(net.reshape(net.transpose(net.depthwise(x), (0, 3, 1, 2)), (-1, 8)))
    net.output(x)
    net.output(
        net.apply(layers.NonZero(), net.apply(layers.Elementwise(op="greater"), x, net.constant(np.float32(0.2))))
    )
    model, pixels = armlite.optimize(net, "cpu", fallback=False), values(np.random.default_rng(0), 15000, "float32")
    sizes = [(batch, height, width) for batch in range(4) for height in range(1, 51) for width in range(1, 51)]
    random.Random(0).shuffle(sizes)

    def run(shapes):
        for shape in shapes:
            model.run(np.resize(pixels, (*shape, 3)))
        gc.collect()

    run([(1, 8, 8), (2, 9, 7), (3, 50, 50)])
    monkeypatch.setattr(jit, "load", lambda *_: pytest.fail("it compiled again"))
    run(sizes[:9000])
    tracemalloc.start()
    try:
        run(sizes[9000:])
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown < 32 << 10
