"""Small float networks with seeded weights, and samples for them."""

import numpy as np

from armlite import Network, layers

PICTURE = (1, 12, 12, 3)


def trained(random, *shape):
    """Weights whose outputs are as large as their inputs. The first axis runs along the outputs."""
    return (random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def pictures(count, seed=0, shape=PICTURE):
    random = np.random.default_rng(seed)
    return [random.uniform(-1, 1, shape).astype(np.float32) for _ in range(count)]


def classifier(shape=PICTURE):
    """With a residual sum, a concatenation, pooling and a depthwise convolution."""
    network, random = Network(), np.random.default_rng(0)

    def convolved(x, outputs, side, name):
        weights = trained(random, outputs, side, side, x.shape[-1])
        return network.conv2d(x, weights, random.normal(0, 0.1, outputs), padding="same", name=name)

    x = network.relu(convolved(network.input("image", shape), 16, 3, "first"))
    y = network.depthwise_conv2d(
        x, trained(random, 16, 3, 3, 1).transpose(3, 1, 2, 0), padding="same", name="depthwise"
    )
    y = network.add(x, convolved(network.apply(layers.Unary(op="silu"), y), 16, 1, "pointwise"))
    x = network.max_pool(network.concat([x, y], 3), 2)
    x = network.mean(network.relu(convolved(x, 32, 3, "last")), (1, 2))
    network.output(network.fully_connected(x, trained(random, 10, 32), name="dense"), "scores")
    return network


def text_model(tokens=300, width=64):
    """An embedding, two products and a head that shares the embedding's table, whose rows have much in common."""
    network, random = Network(), np.random.default_rng(0)
    table = network.constant((random.normal(size=(tokens, width)) + 2 * random.normal(size=width)).astype(np.float32))
    x = network.apply(layers.Gather(), table, network.input("input_ids", (None, None), "int64"))
    hidden = network.relu(network.fully_connected(x, trained(random, 2 * width + 8, width), name="up"))
    x = network.add(x, network.fully_connected(hidden, trained(random, width, 2 * width + 8), name="down"))
    network.output(network.fully_connected(x, table, name="head"), "logits")
    return network
