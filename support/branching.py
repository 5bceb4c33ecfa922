"""Seeded convolutional networks that cut, join and reuse their channels, as detectors and dense networks do."""

import numpy as np

from armlite import Network, layers

ACTIVATIONS = ("silu", "logistic", "hard_swish", "tanh", "gelu")


class Branching(Network):
    """Every tensor has the input's height and width, and values of about 1."""

    def __init__(self, seed, shape, steps=10):
        super().__init__()
        self.rng = rng = np.random.default_rng(seed)
        self.made = [self.input("x", shape)]
        self.made.append(self.convolved(self.made[0]))
        kinds = [self.convolved, self.convolved, self.cut, self.cut, self.joined, self.joined, self.joined]
        kinds += [self.activated, self.added, self.scaled, self.pooled, self.filtered, self.upsampled, self.shuffled]
        for _ in range(steps):
            self.made.append(kinds[rng.integers(len(kinds))](self.made[-rng.integers(1, 3)]))
        read = {tensor for layer in self.layers for tensor in layer.inputs}
        self.output(self.convolved(self.concat([tensor for tensor in self.made if tensor not in read], axis=3)), "y")

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def weights(self, *shape, terms):
        return (self.rng.normal(size=shape) / np.sqrt(terms)).astype(np.float32)

    def convolved(self, x, made=None, stride=1):
        made, size, taken = made or self.choice(8, 16, 19, 32, 48), self.choice(1, 1, 3), x.shape[3]
        weights = self.weights(made, size, size, taken, terms=size * size * taken)
        y = self.conv2d(x, weights, self.weights(made, terms=9), strides=stride, padding="same")
        return self.choice(self.activated, lambda y: y)(y)

    def activated(self, x):
        return self.apply(layers.Unary(op=self.choice(*ACTIVATIONS)), x)

    def cut(self, x):
        if x.shape[3] < 2:
            return x
        first = self.choice(x.shape[3] // 2, int(self.rng.integers(1, x.shape[3])))
        head, tail = self.split(x, (first, -1), 3)
        self.made.append(head)
        return tail

    def joined(self, x):
        parts = self.made[-self.choice(2, 3, 4) :]
        parts = self.choice(parts, parts, parts[::-1], [x, *parts])
        return self.concat(parts, axis=3) if sum(part.shape[3] for part in parts) < 200 else self.convolved(x)

    def added(self, x):
        return self.add(self.convolved(x, x.shape[3]), x)

    def scaled(self, x):
        return self.relu(self.mul(x, self.constant(self.weights(x.shape[3], terms=1))))

    def pooled(self, x):
        return self.choice(self.max_pool, self.average_pool)(x, 3, strides=1, padding="same")

    def filtered(self, x):
        size = self.choice(3, 5)
        return self.depthwise_conv2d(x, self.weights(1, size, size, x.shape[3], terms=size * size), padding="same")

    def upsampled(self, x):
        """Twice as high and wide, and back."""
        if None not in x.shape and self.choice(True, False):
            sizes = None, 2 * x.shape[1], 2 * x.shape[2], None
            resize = layers.Resize(op=self.choice("nearest", "linear"), sizes=sizes)
            return self.convolved(self.apply(resize, x), stride=2)
        weights = self.constant(self.weights(16, 2, 2, x.shape[3], terms=x.shape[3]))
        return self.convolved(self.apply(layers.TransposeConv2d(strides=(2, 2)), x, weights), stride=2)

    def shuffled(self, x):
        mode, turn = self.choice("constant", "edge"), layers.Transpose(permutation=(0, 2, 1, 3))
        padded = self.apply(layers.Pad(pads=((0, 0), (1, 0), (0, 1), (0, 0)), mode=mode), self.apply(turn, x))
        return self.apply(turn, self.max_pool(padded, 2, strides=1))


def branching(seed, shape):
    """As a plain network, which another process can unpickle."""
    made, plain = Branching(seed, shape), Network()
    plain.output(*plain.inline(made, [plain.input("x", shape)]))
    return plain
