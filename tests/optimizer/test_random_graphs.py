"""Seeded random graphs, made of the layers that the passes look for, give the same results once tidied."""

import os

import numpy as np
import pytest

from armlite import ArmliteError, Quantization, layers
from armlite.optimizer.layout import transposed_bytes
from armlite.optimizer.redundancy import remove_dead_layers
from tests.optimizer.support import Sketch, checked

SEEDS = int(os.environ.get("ARMLITE_TEST_SEEDS", "250"))


class Grower(Sketch):
    """Each step adds layers after a recent tensor. One that does not suit that tensor is dropped."""

    def __init__(self, seed, quantised):
        random = np.random.default_rng(seed)
        shape = random.choice([1, 1, 2, 3, 4, 6], random.choice([2, 3, 4, 4, 4])).tolist()
        super().__init__(shape, *(("int8", Quantization(0.05, 9)) if quantised else ()), seed=seed)
        self.quantised, self.tensors = quantised, [self.x]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def axis(self, x):
        return int(self.random.integers(x.info.rank)) if x.info.rank else 0

    def values(self, *shape):
        return self.bytes(shape) if self.quantised else self.constant(self.floats(*shape).value / 2)

    def result(self):
        return {"output": Quantization(self.pick([0.05, 0.11]), self.pick([9, -128]))} if self.quantised else {}

    def grow(self, steps):
        for _ in range(steps):
            x = self.tensors[-1] if self.random.random() < 0.7 else self.pick(self.tensors)
            try:
                y = self.pick(STEPS)(self, x)
            except ArmliteError:
                continue
            if y.info.rank and 0 < y.info.size < 3000:
                self.tensors.append(y)
        return {self.tensors[-1], self.pick(self.tensors), self.pick(self.tensors[-3:])}

    def transposed(self, x):
        return self.transpose(x, self.random.permutation(x.info.rank).tolist())

    def reshaped(self, x):
        shape, axis = list(x.shape), self.axis(x)
        merged = [int(np.prod(shape[axis : axis + 2]))]
        choices = [merged, [*merged, 1], [1, *merged], [2, -1], [-1, 3], shape[axis : axis + 2][::-1]]
        return self.reshape(x, shape[:axis] + self.pick(choices) + shape[axis + 2 :])

    def with_constant(self, x):
        shape = [size if self.random.random() < 0.3 else 1 for size in x.shape][self.random.integers(x.info.rank + 1) :]
        operands = self.pick([(x, self.values(*shape)), (self.values(*shape), x)])
        return self._layer(
            layers.Elementwise, *operands, op=self.pick(["add", "sub", "mul", "maximum"]), **self.result()
        )

    def with_tensor(self, x):
        fitting = [
            t
            for t in self.tensors
            if all(1 in pair or pair[0] == pair[1] for pair in zip(t.shape[::-1], x.shape[::-1]))
        ]
        return self.pick([self.add, self.sub])(x, self.pick(fitting), **self.result())

    def clamp(self, x):
        return self.unary("clamp", x, alpha=self.pick([0, -1, 0.5]), beta=self.pick([1, 6, np.inf]))

    def activation(self, x):
        return self.pick([self.tanh, self.logistic, lambda x: self.mul(x, self.logistic(x))])(x)

    def padded(self, x):
        pads = self.random.integers(0, 2, (x.info.rank, 2))
        pads[[0, -1]] *= self.pick([0, 0, 1])
        return self.pad(x, pads.tolist(), value=self.pick([None, None, 1]))

    def convolved(self, x):
        kernel, options = self.pick([1, 3]), {"padding": self.pick(["same", "valid"]), "strides": self.pick([1, 2])}
        if self.random.random() < 0.3:
            return self.depthwise_conv2d(x, self.values(1, kernel, kernel, x.shape[-1]), **options, **self.result())
        return self.conv2d(x, self.values(self.pick([1, 4]), kernel, kernel, x.shape[-1]), **options, **self.result())

    def planar(self, x):
        return self.transpose(self.convolved(self.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))

    def pooled(self, x):
        return self.pick([self.max_pool, self.average_pool])(x, 2, padding=self.pick(["same", "valid"]))

    def multiplied(self, x):
        return self._layer(layers.MatMul, x, self.values(x.shape[-1], 3), **self.result())

    def attended(self, x):
        scores = self._layer(layers.MatMul, x, x, transpose_b=True, **self.result())
        return self._layer(layers.MatMul, self.softmax(scores, beta=0.1), x, **self.result())

    def joined(self, x):
        return self.concat([x, self.pick([t for t in self.tensors if t.shape == x.shape])], self.axis(x))

    def halved(self, x):
        return self.pick(self.split(x, 2, self.axis(x)))

    def sliced(self, x):
        return self.cut(x, self.axis(x), *self.pick([(0, 1), (1, None), (None, None, 2), (None, None, -1)]))

    def gathered(self, x):
        return self.gather(x, self.pick([0, -1, [0, -1], [0, 0], [[0], [-1]]]), self.axis(x))

    def reduced(self, x):
        op, keep = self.pick(["mean", "max"]), self.pick([True, False])
        return self.apply(layers.Reduce(op=op, axes=(self.axis(x), self.axis(x)), keep_dims=keep), x)

    def normalised(self, x):
        normalize = layers.Normalize(op="rms", axes=(self.axis(x),), epsilon=0.5)
        return self.apply(self.pick([layers.Softmax(axis=self.axis(x)), normalize]), x)

    def resized(self, x):
        axis = self.axis(x)
        sizes = [5 if each == axis else None for each in range(x.info.rank)]
        return self.apply(layers.Resize(op=self.pick(["nearest", "linear"]), sizes=sizes), x)

    def converted(self, x):
        """Conversions around a movement, where the passes must be exact."""
        moved = self.pick([Grower.transposed, Grower.reshaped, Grower.padded, Grower.gathered, Grower.halved])
        return self.quantize(moved(self, self.dequantize(x)), x.dtype, x.info.quantization)


_NAMES = """transposed transposed transposed reshaped reshaped with_constant with_constant with_tensor with_tensor clamp
activation padded convolved planar planar pooled multiplied attended joined halved sliced gathered reduced normalised
resized converted"""
STEPS = [getattr(Grower, name) for name in _NAMES.split()]


@pytest.mark.parametrize("quantised", [False, True], ids=["float", "int8"])
def test_random_graphs_keep_their_results_and_gain_no_transposes(quantised):
    before = after = 0
    for seed in range(SEEDS):
        n = Grower(seed, quantised)
        ends = n.grow(24)
        for index, tensor in enumerate(t for t in n.tensors if t in ends):
            n.output(tensor, f"y{index}")
        live = remove_dead_layers(n)
        try:
            graph = checked(n)
            assert transposed_bytes(graph) <= transposed_bytes(live)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        before, after = before + len(live.layers), after + len(graph.layers)
    assert after < 0.9 * before
