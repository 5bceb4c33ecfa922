import numpy as np
import pytest

import armlite
from armlite import Quantization, layers
from armlite.optimizer.passes import tidy
from tests.optimizer.support import Sketch, labels

WHOLE = (None, None, 1)


def test_dead_layers_go():
    n = Sketch((2, 3))
    n.tanh(n.logistic(n.x))
    assert n.becomes(n.relu(n.x)) == ["Unary(clamp)"]


def test_constants_fold_and_may_be_outputs():
    n = Sketch((2, 3))
    constant = n.tanh(n.transpose(n.floats(3, 2), (1, 0)))
    graph = n.tidied(n.sub(n.x, constant), constant)
    assert labels(graph) == ["Elementwise(sub)"]
    assert graph.outputs["y1"].value is not None


def test_the_shape_of_a_static_tensor_folds():
    n = Sketch((2, 3))
    assert n.becomes(n.apply(layers.ShapeOf(), n.tanh(n.x))) == []


def test_weights_that_no_integer_layer_takes_are_dequantised_once():
    n = Sketch((2, 3))
    weights = n.dequantize(n.bytes((4, 3), [0.1, 0.2, 0.3, 0.4], 0))
    graph = n.tidied(n.mul(n.fully_connected(n.x, weights), n.floats(4)))
    assert labels(graph) == ["FullyConnected"]
    assert graph.layers[0].inputs[1].dtype == np.float32


def test_a_constant_that_would_swell_is_left_for_run_time():
    n = Sketch((1,))
    n.output(n.mul(n.apply(layers.Tile(repeats=(1 << 22,)), n.floats(4)), n.x))
    assert labels(tidy(n)) == ["Tile", "Elementwise(mul)"]


def test_folding_respects_the_limits(monkeypatch):
    n = Sketch((1,))
    n.output(n.mul(n.apply(layers.Tile(repeats=(1000,)), n.floats(4)), n.x))
    monkeypatch.setattr(armlite.limits, "tensor_bytes", 1000)
    with pytest.raises(armlite.ArmliteError, match=r"limits\.tensor_bytes"):
        tidy(n)


def test_a_broadcast_constant_shrinks_to_its_distinct_values():
    n = Sketch((5, 3))
    graph = n.tidied(n.sub(n.apply(layers.Broadcast(shape=(5, 3)), n.floats(3)), n.x))
    assert graph.layers[0].inputs[0].shape == (1, 3)


@pytest.mark.parametrize(("shape", "left"), [((5, 3), []), ((2, 5, 3), ["Broadcast"])])
def test_a_broadcast_goes_only_where_the_other_operand_implies_it(shape, left):
    n = Sketch((5, 3))
    spread = n.apply(layers.Broadcast(shape=shape), n.input("row", (3,)))
    assert n.becomes(n.mul(n.x, spread)) == ["Elementwise(mul)", *left]


def test_repeated_chains_merge():
    n = Sketch((2, 3))
    a, b = (n.tanh(n.add(n.x, 3)) for _ in range(2))
    assert n.becomes(n.sub(a, b), b) == ["Elementwise(add)", "Unary(tanh)", "Elementwise(sub)"]


def test_layers_that_differ_in_a_constant_or_in_their_output_do_not_merge():
    n = Sketch((2, 3))
    assert len(n.becomes(n.add(n.x, 3), n.add(n.x, 4))) == 2
    n = Sketch((2, 3), "int8", Quantization(0.1))
    assert len(n.becomes(*(n.tanh(n.x, output=Quantization(scale)) for scale in (0.01, 0.02)))) == 2


def test_a_descriptor_that_cannot_be_hashed_is_kept():
    class Listed(layers.Softmax):
        notes: list[int]

    n = Sketch((2, 3))
    assert n.becomes(*(n.apply(Listed(notes=[1]), n.x) for _ in range(2))) == ["Listed"] * 2


@pytest.mark.parametrize("rows", [4, None])
@pytest.mark.parametrize(
    "descriptor",
    [
        layers.Reshape(shape=(-1, 3)),
        layers.Transpose(permutation=(0, 1)),
        layers.Slice(slices=(WHOLE, (0, 99, 1))),
        layers.Cast(dtype="float32"),
        layers.Bitcast(dtype="float32"),
        layers.Pad(pads=((0, 0), (0, 0))),
        layers.Tile(repeats=(1, 1)),
        layers.Broadcast(shape=(3,)),
        layers.Concat(axis=0),
        layers.Split(axis=0, parts=1),
        layers.Unary(op="clamp", alpha=-np.inf, beta=np.inf),
    ],
    ids=lambda descriptor: descriptor.label,
)
def test_identities_go(descriptor, rows):
    n = Sketch((rows, 3))
    assert n.becomes(n.apply(descriptor, n.x)) == []


@pytest.mark.parametrize(
    ("rows", "descriptor"),
    [
        (3, layers.Transpose(permutation=(1, 0))),
        (3, layers.Slice(slices=(WHOLE, (None, None, -1)))),
        (3, layers.Bitcast(dtype="int32")),
        (3, layers.Resize(op="linear", sizes=(3, 3), scales=(1.3, 1.0))),
        (None, layers.Slice(slices=((1, None, 1), WHOLE))),
        (None, layers.Pad(pads=((1, 0), (0, 0)))),
        (None, layers.Tile(repeats=(2, 1))),
    ],
)
def test_layers_that_only_seem_to_be_identities_stay(rows, descriptor):
    n = Sketch((rows, 3))
    assert n.becomes(n.apply(descriptor, n.x)) == [descriptor.label]


@pytest.mark.parametrize(
    ("op", "a", "b", "goes"),
    [
        ("mul", 1, "x", True),
        ("div", "x", 1, True),
        ("pow", "x", 1, True),
        ("sub", "x", 0, True),
        ("add", "x", -0.0, True),
        ("add", "x", 0, False),  # would turn -0 into 0
        ("sub", 0, "x", False),
        ("div", 1, "x", False),
        ("mul", "x", 1.001, False),
    ],
)
def test_neutral_operands(op, a, b, goes):
    n = Sketch((2, 3))
    assert (n.becomes(n.binary(op, *(n.x if each == "x" else each for each in (a, b)))) == []) == goes


def test_a_neutral_operand_keeps_its_clamp_and_its_broadcast():
    n = Sketch((3,), "int32")
    outputs = n.add(n.x, 0), n.add(n.x, 0, clamp=(1, 1)), n.mul(n.x, np.ones((2, 3), np.int32))
    assert n.becomes(*outputs) == ["Unary(clamp)", "Elementwise(mul)"]


def test_a_cast_that_drops_the_quantisation_stays():
    n = Sketch((3,), "int8", Quantization(0.5))
    assert n.becomes(n.apply(layers.Cast(dtype="int8"), n.x)) == ["Cast"]


def test_random_layers_neither_merge_nor_fold():
    n = Sketch((2,))
    like = n.floats(2)
    n.output(n.sub(*(n.apply(layers.Random(op="normal"), like) for _ in range(2))))
    assert labels(tidy(n)) == ["Random(normal)", "Random(normal)", "Elementwise(sub)"]


@pytest.mark.parametrize("constant", [False, True])
def test_layers_that_differ_in_the_sign_of_a_zero_stay_apart(constant):
    n = Sketch((5000,))
    x = n.floats(5000) if constant else n.x
    graph = n.tidied(*(n.pad(x, [(1, 0)], value=zero) for zero in (0.0, -0.0)))
    assert [np.signbit(y[0]) for y in graph.evaluate(np.ones(5000, np.float32))] == [False, True]


def test_a_descriptor_that_cannot_be_hashed_folds():
    class Shift(layers.Descriptor):
        amounts: list[float]

        def infer(self, inputs):
            return inputs

        def evaluate(self, arrays, inputs, outputs):
            return [arrays[0] + sum(self.amounts)]

    n = Sketch((5000,))
    assert n.becomes(n.add(n.x, n.apply(Shift(amounts=[1, 2]), n.floats(5000)))) == ["Elementwise(add)"]
