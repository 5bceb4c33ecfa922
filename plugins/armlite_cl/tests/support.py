"""Small networks, and backends that pretend to other limits."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import armlite
from armlite import Network, Quantization, layers
from armlite.backends import Subgraph
from armlite_cl.plugin import ClBackend

ROOT = Path(__file__).resolve().parents[3]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def limited(**traits):
    """The backend, told that its device has these traits."""

    class Limited(ClBackend):
        def __init__(self, options, threads):
            super().__init__(options, threads)
            self._target = dataclasses.replace(self._target, **traits)

    return Limited


def insist_on_features(patch=setattr):
    """A kernel that does not build is then a failure, and is not replaced by a plain one."""
    from armlite_cl.kernels.target import Target  # not at the top, as a test checks that the kernels load late

    patch(Target, "plain", property(lambda target: target))


def on_cl(network, backend="cl", **options):
    return armlite.optimize(network, [backend], fallback=False, options={"cl": options})


def assert_right(model, network, *arrays, tolerance=1e-4):
    for actual, expected in zip(model.run(*arrays).values(), network.evaluate(*arrays), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def kernels(model):
    return [event.kernel for event in model.profile(runs=1).events if event.backend == "cl" and event.kernel]


def dense(rows=3):
    """Two kernels with a tensor between them. Tests share it, so it is compiled once."""
    network = Network()
    hidden = network.tanh(network.fully_connected(network.input("x", (rows, 128)), normal(64, 128) / 8, normal(64)))
    network.output(network.fully_connected(hidden, normal(8, 64, seed=1)), "y")
    return network


def mixer(rows=5, depth=3):
    """Small launches that reuse each other's memory. Its weights are spelled out, as a stored file holds them."""
    network = Network()
    x, places = network.input("x", (rows, 96)), np.arange(96)
    for turn in range(depth):
        shuffled = network.apply(layers.Gather(axis=1), x, network.constant((35 * places + turn) % 96))
        x = network.add(network.softmax(network.mul(shuffled, np.float32((places + turn) % 7 - 3) / 2)), x)
    network.output(x, "y")
    return network


def add_convolution(network, x, filters, seed=0, **options):
    """A padded 3x3 convolution with a bias, in the number format of its input."""
    shape = (filters, 3, 3, x.shape[-1] // options.get("groups", 1))
    if not x.info.quantization:
        return network.conv2d(x, normal(*shape, seed=seed), normal(filters), padding="same", **options)
    rng = np.random.default_rng(seed)
    weights = network.constant(rng.integers(-127, 128, shape, np.int8), Quantization(rng.uniform(1, 2, filters), 0, 0))
    bias = rng.integers(-999, 999, filters, np.int32)
    return network.conv2d(x, weights, bias, padding="same", output=Quantization(1500, 3), **options)


def pictures():
    """With all that the host works out for each size: resize tables, and the factor of a quantised mean."""
    network = Network()
    x = network.input("x", (None, None, None, 4), "int8", Quantization(0.5, -7))
    pooled = network.average_pool(add_convolution(network, x, 8, strides=2), 3, padding="same")
    network.output(network.apply(layers.Resize(op="linear", sizes=(None, 5, 6, None)), pooled))
    network.output(network.mean(pooled, (1, 2)))
    return network


def picture(*shape):
    return np.random.default_rng(0).integers(-128, 128, (*shape, 4), np.int8)


def whole(network):
    return Subgraph(tuple(network.layers), tuple(network.sources), tuple(network.results))


def add_byte_products(network):
    """Zero points on either side, for the tensor or for each channel; a depth that no chunk divides; no constant."""
    rng = np.random.default_rng(0)
    signed = network.input("signed", (1, 3, 5, 16), "int8", Quantization(0.5, -7))
    unsigned = network.input("unsigned", (2, 5, 21), "uint8", Quantization(0.5, 120))
    weights = network.constant(rng.integers(0, 256, (6, 21), np.uint8), Quantization([1.0] * 6, range(125, 131), 0))
    network.output(add_convolution(network, signed, 20))
    network.output(network.fully_connected(unsigned, weights, output=Quantization(300, 128)))
    product = layers.MatMul(transpose_b=True)
    network.output(network.apply(product, unsigned, unsigned, output=Quantization(200, 100)))
    return network


def add_attention(network, queries, keys, size, **options):
    """Two heads that share their keys, under a mask."""
    name = f"head{len(network.inputs)}"
    shapes = {"q": (1, queries, 2 * size), "k": (1, keys, size), "v": (1, keys, size), "m": (1, 1, queries, keys)}
    inputs = [network.input(name + part, shape) for part, shape in shapes.items()]
    network.output(network.apply(layers.Attention(heads=2, key_heads=1, scale=0.1, **options), *inputs))
    return network


def in_python(script, *prefix, **variables):
    """Run a script in a fresh process, and give what it printed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **variables}
    command = [*prefix, sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
