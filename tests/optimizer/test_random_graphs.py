"""Seeded random graphs, made of the layers that the passes look for, give the same results once tidied."""

import os

import numpy as np
import pytest

from armlite import ArmliteError, Quantization, layers
from armlite.layers.deferred import Operator
from armlite.optimizer.layout.cancelling import transposed_bytes
from armlite.optimizer.passes import tidy
from armlite.optimizer.simplify.redundancy import remove_dead_layers
from armlite.planning.tracing import traced
from armlite.sizes import Misfit
from tests.optimizer.support import Sketch, checked, sample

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

    def grow(self, steps, choices):
        for _ in range(steps):
            x = self.tensors[-1] if self.random.random() < 0.7 else self.pick(self.tensors)
            try:
                y = self.pick(choices)(self, x)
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
        moved = self.pick([self.transposed, self.reshaped, self.padded, self.gathered, self.halved])
        return self.quantize(moved(self.dequantize(x)), x.dtype, x.info.quantization)


_NAMES = """transposed transposed transposed reshaped reshaped with_constant with_constant with_tensor with_tensor clamp
activation padded convolved planar planar pooled multiplied attended joined halved sliced gathered reduced normalised
resized converted"""
STEPS = [getattr(Grower, name) for name in _NAMES.split()]


@pytest.mark.parametrize("quantised", [False, True], ids=["float", "int8"])
def test_random_graphs_keep_their_results_and_gain_no_transposes(quantised):
    before = after = 0
    for seed in range(SEEDS):
        n = Grower(seed, quantised)
        ends = n.grow(24, STEPS)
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


class OpenGrower(Grower):
    """Some axes are open, so a step must leave them to its layers."""

    def __init__(self, seed, quantised):
        super().__init__(seed, quantised)
        self.usual = self.x.shape
        self.is_open = [self.random.random() < 0.6 for _ in self.usual]

    def reshaped(self, x):
        """Through the tensor's own shape, as exporters write it."""
        shape = self.apply(layers.ShapeOf(), x)
        sizes = [self.cut(shape, 0, axis, axis + 1) for axis in range(x.info.rank)]
        axis, (one, two, rest) = self.axis(x), (self.constant(np.int64([n])) for n in (1, 2, -1))
        pair = sizes[axis : axis + 2]
        merged = [self.mul(*pair)] if len(pair) == 2 else pair
        middle = self.pick([merged, [*merged, one], [one, *merged], [two, rest], pair[::-1], [one, *pair]])
        target = self.concat(sizes[:axis] + middle + sizes[axis + 2 :], 0)
        return self.shaped_as(layers.Reshape, x, target)

    def spread(self, x):
        small = self.reduced(x) if self.random.random() < 0.5 else self.values(*self.pick([(), (1,)]))
        wide = self.shaped_as(layers.Broadcast, small, self.apply(layers.ShapeOf(), x))
        return self.pick([wide, self.add(x, wide, **self.result())])

    def along_sequence(self, x):
        """A 1-D convolution, and the sum with its input."""
        padded = self.pad(x, [(0, 0), (2, 0), (0, 0)])
        shape = self.apply(layers.ShapeOf(), padded)
        parts = [self.cut(shape, 0, 0, 1), self.constant(np.int64([1])), self.cut(shape, 0, 1, None)]
        row = self.shaped_as(layers.Reshape, padded, self.concat(parts, 0))
        y = self.conv2d(row, self.values(x.shape[-1], 1, 3, x.shape[-1]), **self.result())
        return self.add(self.shaped_as(layers.Reshape, y, self.apply(layers.ShapeOf(), x)), x, **self.result())

    def shaped_as(self, kind, x, target):
        """The sizes are known while the graph grows, and the layer waits for them all the same."""
        sizes = self.with_layers(self.layers)
        sizes.outputs = {"target": target}
        shape = sizes.specialise({}).outputs["target"].as_sizes
        (info,) = kind(shape=shape).infer([x.info])
        return self.apply(layers.Deferred(operator=ShapedAs(kind), results=(info,)), x, target)


class ShapedAs(Operator):
    def __init__(self, layer_type):
        self.layer_type, self.kind = layer_type, layer_type.__name__

    def lower(self, graph, inputs):
        return [graph.apply(self.layer_type(shape=inputs[1].as_sizes), inputs[0])]


OPEN_STEPS = [getattr(OpenGrower, name) for name in (*_NAMES.split(), "spread", "spread", "along_sequence")]


@pytest.mark.parametrize("quantised", [False, True], ids=["float", "int8"])
def test_random_graphs_with_open_axes_keep_their_results_at_every_size_and_gain_no_guard(quantised):
    compared = empty = 0
    for seed in range(SEEDS // 5):
        n = OpenGrower(seed, quantised)
        ends = n.grow(14, OPEN_STEPS)
        for index, tensor in enumerate(t for t in n.tensors if t in ends):
            n.output(tensor, f"y{index}")
        live = remove_dead_layers(n)
        plain = traced(live, (n.usual,), {(0, axis): axis for axis in np.flatnonzero(n.is_open).tolist()}, {})
        guards = plain.guards.sizes
        graph = tidy(plain)
        assert graph.guards.sizes == guards, seed
        for _ in range(10):
            changes = [is_open and n.random.random() < 0.6 for is_open in n.is_open]
            shape = [n.pick([0, 1, 2, 3, 4, 6, 9]) if change else size for size, change in zip(n.usual, changes)]
            x = sample(n.x.info.with_shape(shape), n.random)
            try:
                results = graph.evaluate(x)
            except Misfit:
                continue
            except ArmliteError:
                results = None
            try:
                wanted = live.specialise({"x": n.x.info.with_shape(shape)}).evaluate(x)
            except ArmliteError:
                continue  # what fails may be of no use to the outputs
            assert results is not None, (seed, shape)
            for got, answer in zip(results, wanted, strict=True):
                rounding = 0 if quantised else 2e-5 * np.abs(answer[np.isfinite(answer)]).max(initial=1)
                np.testing.assert_allclose(got, answer, 0, rounding, err_msg=f"{seed} at {shape}", strict=True)
            compared, empty = compared + (tuple(shape) != n.usual), empty + (0 in shape)
    assert compared > SEEDS // 3 and empty > SEEDS // 30
