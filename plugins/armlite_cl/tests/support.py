"""Small networks, and backends that pretend to other limits."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import armlite
from armlite import Network, Quantization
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


def add_convolution(network, x, filters, seed=0, **options):
    """A padded 3x3 convolution with a bias, in the number format of its input."""
    shape = (filters, 3, 3, x.shape[-1] // options.get("groups", 1))
    if not x.info.quantization:
        return network.conv2d(x, normal(*shape, seed=seed), normal(filters), padding="same", **options)
    rng = np.random.default_rng(seed)
    weights = network.constant(rng.integers(-127, 128, shape, np.int8), Quantization(rng.uniform(1, 2, filters), 0, 0))
    bias = rng.integers(-999, 999, filters, np.int32)
    return network.conv2d(x, weights, bias, padding="same", output=Quantization(1500, 3), **options)


def in_python(script, *prefix, **variables):
    """Run a script in a fresh process, and give what it printed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **variables}
    command = [*prefix, sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
