"""Networks on packed weights, for the tests of each backend."""

import numpy as np

from armlite import Network, layers


def matrix(network, columns, depth, bits=4, block=32, zeros="middle", codes=None):
    """The fields and the constants. `zeros` is "middle", "each" for one a block, or a number."""
    rng, shape = np.random.default_rng(0), (columns, -(-depth // block))
    stored = rng.integers(0, 256, (columns, -(-depth * bits // 8)), np.uint8)
    scales = rng.uniform(0.5, 1, shape).astype(np.float16).astype(np.float32) / 2**bits
    zeros = {"middle": 2 ** (bits - 1), "each": rng.integers(0, 2**bits, shape)}.get(zeros, zeros)
    arrays = stored if codes is None else np.full_like(stored, codes), scales, np.asarray(zeros, np.uint8)
    return {"bits": bits, "depth": depth, "block": block}, [network.constant(array) for array in arrays]


def product(rows, columns, depth, dynamic="block", **form):
    network = Network()
    fields, weights = matrix(network, columns, depth, **form)
    x = network.input("x", (rows, depth))
    network.output(network.apply(layers.PackedFullyConnected(**fields, dynamic=dynamic), x, *weights))
    return network


def largest_sums(bits):
    """Networks and inputs whose codes and steps lie at the ends of their ranges, where a narrow sum would overflow."""
    x = np.ones((5, 64), np.float32)
    x[1], x[2, 1:], x[3, 1:] = -1, 0, -1e3
    for codes, zeros in ((0, 2**bits - 1), (255, 0)):
        yield product(5, 8, 64, "asymmetric", bits=bits, block=64, zeros=zeros, codes=codes), {"x": x}


def half_product(rows, columns=270, depth=250, last=1.0):
    """A float32 product whose weights came from float16, unless the last does not."""
    network, rng = Network(), np.random.default_rng(0)
    weights = (rng.standard_normal((columns, depth)) / 16).astype(np.float16).astype(np.float32)
    weights[-1, -1] = last
    network.output(network.fully_connected(network.input("x", (rows, depth)), weights, weights[:, 0] / 3))
    return network
