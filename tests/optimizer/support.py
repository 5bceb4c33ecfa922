"""Building small networks, and holding what `tidy` makes of them against the original."""

import numpy as np

from armlite import Network, Quantization, layers
from armlite.optimizer.passes import tidy

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Sketch(Network):
    """A network with one input `x`, seeded weights, and the shorthand that these tests need."""

    def __init__(self, shape, dtype="float32", quantization=None, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.x = self.input("x", shape, dtype, quantization)

    def floats(self, *shape):
        return self.constant(self.random.normal(size=shape).astype(np.float32))

    def bytes(self, shape, scale=0.01, axis=None):
        return self.constant(self.random.integers(-127, 128, shape, np.int8), Quantization(scale, 0, axis))

    def unary(self, op, x, **fields):
        return self.apply(layers.Unary(op=op, **fields), x)

    def binary(self, op, a, b, **fields):
        a, b = (self.constant(np.float32(each)) if isinstance(each, int | float) else each for each in (a, b))
        return self.apply(layers.Elementwise(op=op, **fields), a, b)

    def matmul(self, a, b, **fields):
        return self.apply(layers.MatMul(**fields), a, b)

    def gather(self, x, indices, axis=0):
        return self.apply(layers.Gather(axis=axis), x, self.constant(np.array(indices)))

    def cut(self, x, axis, start, stop, step=1):
        cuts = [(start, stop, step) if each == axis else (None, None, 1) for each in range(x.info.rank)]
        return self.apply(layers.Slice(slices=cuts), x)

    def planar_conv(self, x, channels=4, kernel=1, **options):
        """A channels-first convolution, as the ONNX importer leaves it."""
        weights = self.floats(channels, kernel, kernel, x.shape[1]).value / np.float32(kernel * x.shape[1] ** 0.5)
        y = self.conv2d(self.transpose(x, TO_LAST), weights, self.floats(channels), padding="same", **options)
        return self.transpose(y, TO_FIRST)

    def through_bytes(self, x, scale=0.05, zero_point=128, dtype="uint8"):
        """A Quantize and Dequantize pair, with the plain bytes between them that ONNX has."""
        quantization = Quantization(scale, zero_point)
        plain = self.apply(layers.Bitcast(dtype=dtype), self.quantize(x, dtype, quantization))
        return self.dequantize(self.apply(layers.Bitcast(dtype=dtype, quantization=quantization), plain))

    def tidied(self, *outputs, **tolerance):
        for tensor in outputs:
            self.output(tensor, f"y{len(self.outputs)}")
        return checked(self, **tolerance)

    def becomes(self, *outputs, **tolerance):
        """The labels of the layers that are left."""
        return labels(self.tidied(*outputs, **tolerance))


def labels(graph):
    return [layer.descriptor.label for layer in graph.layers]


def sample(info, random, unknown=3):
    shape = [unknown if size is None else size for size in info.shape]
    if info.dtype.kind == "f":
        return (random.normal(size=shape) * 2).astype(info.dtype)
    if info.dtype.itemsize == 1 and info.dtype != bool:
        return random.integers(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max, shape, info.dtype, endpoint=True)
    return random.integers(0, 2, shape).astype(info.dtype)


def checked(network, *, step=0, exact=False):
    """`tidy(network)`, once it has given the same results: floats to rounding, or to within `step`."""
    before = list(network.layers)
    graph = tidy(network)
    assert network.layers == before
    assert list(graph.outputs) == list(network.outputs)
    graph.specialise({}, "none")  # validates every layer, and the order of them
    random = np.random.default_rng(1)
    arrays = [sample(tensor.info, random) for tensor in network.sources]
    for wanted, got in zip(network.evaluate(*arrays), graph.evaluate(*arrays), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if exact or wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted)
        else:
            rounding = 2e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=step + rounding)
            assert not step or np.count_nonzero(np.abs(got - wanted) > rounding) <= 1 + got.size // 14
    return graph
