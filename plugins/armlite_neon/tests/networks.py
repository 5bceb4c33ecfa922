"""Networks of one layer, each with random weights."""

import numpy as np

from armlite import Network, Quantization, TensorInfo, layers

FORMATS = {"float32": None, "int8": Quantization(0.05, -3), "uint8": Quantization(0.05, 120)}


def weighted(kind, dtype, shape, weights, **fields):
    """`kind` is a method of `Network`, and `weights` their shape or their values. uint8 ones have a zero point."""
    network, rng = Network(), np.random.default_rng(0)
    x = network.input("x", TensorInfo(shape, dtype, FORMATS[dtype]))
    if isinstance(weights, tuple):
        if dtype == "float32":
            weights = (rng.normal(size=weights) / np.sqrt(np.prod(weights[1:]))).astype(dtype)
        else:
            weights = rng.integers(-127, 128, weights).astype(dtype)
    channels = weights.shape[-1 if kind == "depthwise_conv2d" else 0]
    if dtype == "float32":
        bias = rng.normal(size=channels).astype(dtype)
    else:
        depth, bias = weights.size // channels, rng.integers(-999, 999, channels, np.int32)
        weights = network.constant(weights, Quantization(0.004 / np.sqrt(depth), 100 * (dtype == "uint8")))
        fields = {"output": FORMATS[dtype], **fields}
    network.output(getattr(network, kind)(x, weights, bias, **fields))
    return network


def pointwise(dtype, taken=96, made=64):
    return weighted("conv2d", dtype, (1, 14, 20, taken), (made, 1, 1, taken))


def depthwise(dtype, size=3, stride=1, channels=96):
    fields = {"strides": stride, "padding": "same"}
    return weighted("depthwise_conv2d", dtype, (1, 28, 28, channels), (1, size, size, channels), **fields)


def max_pool(dtype):
    network = Network()
    network.output(
        network.max_pool(network.input("x", TensorInfo((1, 28, 28, 64), dtype, FORMATS[dtype])), 3, strides=2)
    )
    return network


def logistic(count):
    network = Network()
    x = network.input("x", TensorInfo((count,), "int8", FORMATS["int8"]))
    network.output(network.logistic(x, output=Quantization(1 / 256, -128)))
    return network


def attention(tokens=67, heads=2, size=12):
    """With a few queries left over after whole blocks."""
    network = Network()
    x = network.input("x", (1, tokens, heads * size))
    weights = np.random.default_rng(0).normal(size=(3, heads * size, heads * size)).astype(np.float32) / 5
    parts = [network.fully_connected(x, each) for each in weights]
    network.output(network.apply(layers.Attention(heads=heads, scale=0.3), *parts))
    return network
