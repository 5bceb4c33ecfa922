import numpy as np
import pytest

import armlite
from armlite import ArmliteError, Network, Quantization, TensorInfo, layers
from armlite.graph import Graph


def test_a_small_classifier_infers_its_shapes_and_evaluates():
    n = Network()
    x = n.input("image", (None, 4, 4, 1))
    x = n.relu(n.conv2d(x, np.ones((2, 3, 3, 1)), [0, -100], padding="same"))
    x = n.mean(n.max_pool(x, 2), (1, 2))
    n.output(n.fully_connected(x, [[1, 1], [2, 0]], [0.5, 0]), "scores")
    assert n.outputs["scores"].info == TensorInfo((None, 2))
    assert n.evaluate(np.ones((3, 4, 4, 1), np.float32))[0].tolist() == [[9.5, 18]] * 3
    assert repr(n) == "<Network of 5 layers: 'image': float32[?, 4, 4, 1] -> 'scores': float32[?, 2]>"


def test_shorthand_for_shapes():
    n = Network()
    x = n.input("x", (None, 1, 6))
    assert n.squeeze(x).shape == (None, 6)
    assert n.expand_dims(x, -1).shape == (None, 1, 6, 1)
    assert n.transpose(x, (-1, 0, 1)).shape == (6, None, 1)
    assert [part.shape[2] for part in n.split(x, (1, -1, 2), -1)] == [1, 3, 2]


def test_concat_brings_its_parts_to_one_quantisation():
    n = Network()
    a, b = (n.input(name, (1,), "int8", Quantization(scale)) for name, scale in (("a", 1), ("b", 2)))
    n.output(n.concat([a, b], 0))
    assert n.evaluate(np.int8([3]), np.int8([3]))[0].tolist() == [3, 6]


def test_a_constant_is_a_snapshot():
    weights = np.ones(3, np.float32)
    views = (
        np.broadcast_to(weights, (2, 3)),
        np.lib.stride_tricks.sliding_window_view(weights, 2),
        np.frombuffer(weights.data.toreadonly(), np.float32),
    )
    constants = [Network().constant(array) for array in (weights, *views)]
    weights[:] = 0
    assert all(constant.value.all() and not constant.value.flags.writeable for constant in constants)


def test_a_read_only_array_is_not_copied():
    weights = np.frombuffer(bytes(12), np.float32)
    assert np.shares_memory(Network().constant(weights).value, weights)


MISTAKES = {
    "already an input": lambda n, x: n.input("x", (1,)),
    "already an output": lambda n, x: [n.output(x), n.output(x)],
    "another network": lambda n, x: n.add(x, Network().input("y", (2, 3))),
    "wrap arrays with constant": lambda n, x: n.apply(layers.Softmax(), np.ones(3)),
    "expected a layer descriptor": lambda n, x: n.apply(layers.Softmax, x),
    "takes 1 inputs, not 2": lambda n, x: n.apply(layers.Softmax(), x, x),
    "use apply_all": lambda n, x: n.apply(layers.Split(axis=0, parts=2), x),
    "declared as": lambda n, x: n.apply(layers.Softmax(), x, output=TensorInfo((3, 2))),
    "invalid Softmax: bogus": lambda n, x: n.softmax(x, bogus=1),
    "size 1 can be squeezed": lambda n, x: n.squeeze(x, 0),
    "nothing to concatenate": lambda n, x: n.concat([], 0),
    r"layer 'flat' \(Reshape\): cannot reshape": lambda n, x: n.reshape(x, 5, name="flat"),
    "not a state": lambda n, x: n.update(x, x),
    "state 'sum' is": lambda n, x: n.update(n.state("sum", np.zeros(2, np.float32)), x),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_its_cause(cause):
    n = Network()
    with pytest.raises(ArmliteError, match=cause):
        MISTAKES[cause](n, n.input("x", (2, 3)))


def test_the_number_of_layers_is_limited(monkeypatch):
    monkeypatch.setattr(armlite.limits, "layers", 1)
    n = Network()
    with pytest.raises(ArmliteError, match=r"limits\.layers"):
        n.tanh(n.tanh(n.input("x", (1,))))


@pytest.mark.parametrize(("folding", "left"), [("none", 2), ("import", 1), ("all", 0)])
def test_folding_on_import_keeps_quantised_weights_visible(folding, left):
    graph = Graph(folding)
    stored = graph.apply(layers.Reshape(shape=(2, 1)), graph.constant(np.int8([1, 2]), Quantization(0.5)))
    graph.output(graph.apply(layers.Dequantize(), stored))
    assert len(graph.layers) == left
    assert graph.evaluate()[0].tolist() == [[0.5], [1]]


def test_a_huge_broadcast_folds_as_a_view_but_arithmetic_on_it_does_not():
    graph = Graph("import")
    huge = graph.apply(layers.Broadcast(shape=(1 << 14, 1 << 14)), graph.constant(np.float32(1)))
    assert huge.value.strides == (0, 0)
    assert graph.apply(layers.Unary(op="exp"), huge).value is None


def test_specialising_folds_shapes_and_keeps_names():
    n = Network()
    x = n.input("x", (None, 3))
    y = n.tanh(x, name="squash")
    y.name, y.index = "hidden", 4
    n.output(y, "y")
    n.output(n.apply(layers.ShapeOf(), y), "shape")
    special = n.specialise({"x": TensorInfo((5, 3))})
    assert [layer.name for layer in special.layers] == ["squash"]
    assert (special.outputs["y"].name, special.outputs["y"].index, special.outputs["y"].shape) == ("hidden", 4, (5, 3))
    assert special.outputs["shape"].value.tolist() == [5, 3]
    assert n.outputs["y"].shape == (None, 3)


def test_a_subclass_with_its_own_arguments_can_be_optimised():
    class Doubler(Network):
        def __init__(self, size):
            super().__init__()
            self.output(self.mul(self.input("x", (None, size)), 2), "y")

    assert armlite.optimize(Doubler(2), ["ref"]).run(np.float32([[1, 2]]))["y"].tolist() == [[2, 4]]


def test_state_carries_from_run_to_run_until_it_is_reset():
    n = Network()
    total = n.state("total", np.float32([10]))
    n.update(total, n.add(total, n.input("x", (1,))))
    n.output(total, "before")
    model = armlite.optimize(n, ["ref"])
    assert [model.run(np.float32([2]))["before"].item() for _ in range(3)] == [10, 12, 14]
    model.reset_state()
    assert model.run(np.float32([2]))["before"].item() == 10
