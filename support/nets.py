"""Small networks whose answers the tests can work out for themselves."""

import numpy as np

from armlite import Network, Quantization


def two_ports():
    """total = a + b, and product = a * b."""
    network = Network()
    a, b = network.input("a", (2, 3)), network.input("b", (2, 3))
    network.output(network.add(a, b, name="add"), "total")
    network.output(network.mul(a, b, name="mul"), "product")
    return network


def doubler(shape=(None, 3)):
    network = Network()
    x = network.input("x", shape)
    network.output(network.add(x, x, name="add"), "y")
    return network


def counter(shape=(4,)):
    """The sum of all the inputs so far."""
    network = Network()
    total = network.state("total", np.zeros(shape, np.float32))
    following = network.add(total, network.input("x", shape), name="add")
    network.update(total, following)
    network.output(following, "sum")
    return network


def quantised_relu():
    network = Network()
    x = network.input("x", (4,), "int8", Quantization(0.5, -10))
    network.output(network.relu(x, output=Quantization(0.25, -128), name="relu"), "y")
    return network


def convolutions(size=16, channels=16, depth=2):
    rng, network = np.random.default_rng(0), Network()
    x = network.input("x", (1, size, size, channels))
    for index in range(depth):
        weights = rng.normal(0, 0.1, (channels, 3, 3, channels)).astype(np.float32)
        x = network.relu(network.conv2d(x, weights, name=f"conv{index}"), name=f"relu{index}")
    network.output(x, "y")
    return network


def floats(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)
