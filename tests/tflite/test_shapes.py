"""Sizes that vary, `shapes=`, signatures, and what is kept of the file's tensors."""

import pickle

import numpy as np
import pytest

import armlite
from support.tflite import cases_computing, cases_moving
from support.tflite.formats import Maker, usual_format
from support.tflite.judge import assert_agrees, assert_close, compiled, litert, outputs
from support.tflite.writer import RELU, VALID, Graph, Op, const, given, like, result, write

CASES = cases_computing.CASES | cases_moving.CASES


@pytest.mark.parametrize("kind", CASES)
def test_no_operator_bakes_in_a_size_that_may_vary(kind):
    for op in CASES[kind](kind, Maker(usual_format(kind), 0)):
        graph = Graph.around(op)
        wanted = outputs(graph)
        for tensor in graph.inputs:
            tensor.shape, tensor.signature = (1,) * len(tensor.shape), (-1,) * len(tensor.shape)
        for tensor, array in zip(graph.outputs, wanted):
            tensor.shape, tensor.signature = array.shape, (-1,) * array.ndim
        network = pickle.loads(pickle.dumps(armlite.load(write(graph))))
        for found, array in zip(armlite.optimize(network, ["ref"]).run(*graph.feeds).values(), wanted, strict=True):
            assert_close(found, array)


def flatten(signature=None):
    """Reshapes to `[batch, -1]` by way of shape arithmetic."""
    x = given(np.zeros((1, 2, 3), np.float32), name="x", signature=signature)
    shape, batch, target = result("int32", shape=(3,)), result("int32"), result("int32", shape=(2,))
    return Graph.around(
        Op("SHAPE", [x], [shape], out_type=2),
        Op("STRIDED_SLICE", [shape, const([0]), const([1]), const([1])], [batch], shrink_axis_mask=1),
        Op("PACK", [batch, const(-1)], [target], values_count=2),
        Op("RESHAPE", [x, target], [result(name="y", shape=(1, 6), signature=signature and (-1, 6))]),
    )


def test_shape_arithmetic_folds_away():
    network = armlite.load(write(flatten()))
    assert [layer.type for layer in network.layers] == ["Reshape"]
    assert network.folding == "none"


def test_a_dynamic_input_takes_any_size():
    data = write(flatten((-1, 2, 3)))
    model, theirs = compiled(data), litert(data)
    assert (model.inputs["x"].shape, model.outputs["y"].shape) == ((None, 2, 3), (None, 6))
    for batch in 4, 1, 7:
        x = Maker("float32", batch).x(batch, 2, 3).value
        assert_close(model.run(x)["y"], theirs(x)[0])
        assert {place.type for place in model.placement} <= {"Reshape"}


def test_shapes_override_a_fixed_size():
    assert compiled(write(flatten()), shapes={"x": (5, 4, 3)}).outputs["y"].shape == (5, 12)
    model = compiled(write(flatten()), shapes={"x": (None, None, 3)})
    assert model.run(np.zeros((2, 5, 3), np.float32))["y"].shape == (2, 15)


@pytest.mark.parametrize("batch", [4, None])
def test_a_baked_in_batch_is_an_error_that_names_the_layer(batch):
    op = Op("RESHAPE", [given(np.zeros((1, 2, 3), np.float32), name="x"), const([1, 6])], [result(name="flatten")])
    with pytest.raises(armlite.ArmliteError, match=r"layer 'flatten'.*cannot reshape"):
        compiled(write(Graph.around(op)), shapes={"x": (batch, 2, 3)}).run(np.zeros((4, 2, 3), np.float32))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"xx": (1, 2, 3)}, "did you mean 'x'"), ({"x": (-1, 2, 3)}, "None"), ({"x": 3}, "must map"), ([1], "must map")],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.load(write(flatten()), shapes)


def test_a_trustworthy_declared_shape_is_checked():
    y = result(shape=(3,), name="y")
    graph = Graph.around(Op("ABS", [given(np.float32([1, 2]), name="x")], [y]))
    assert armlite.load(write(graph)).outputs["y"].shape == (2,)
    y.fields = {"has_rank": True}
    with pytest.raises(armlite.ArmliteError, match=r"layer 'y'.*gives float32\[2\].*declares float32\[3\]"):
        armlite.load(write(graph))
    assert armlite.load(write(graph), {"x": (5,)}).outputs["y"].shape == (5,)


def test_tensors_keep_their_names_indices_and_stored_shapes():
    network = armlite.load(write(flatten((-1, 2, 3))))
    kept = [(t.name, t.index, t.stored_shape) for t in (network.inputs["x"], network.outputs["y"])]
    assert kept == [("x", 0, (1, 2, 3)), ("y", 8, (1, 6))]


def test_signatures():
    a, b, c = (given(np.float32([value]), name=f"arg{value}") for value in (1, 2, 3))
    first, second = Graph.around(Op("SUB", [a, b], [result(name="out")])), Graph.around(Op("NEG", [c], [result()]))
    signatures = {
        "subtract": (0, {"less": b, "more": a}, {"difference": first.outputs[0]}),
        "negate": (1, {"x": c}, {"y": second.outputs[0], "again": second.outputs[0]}),
    }
    data = write(first, second, signatures=signatures)
    assert compiled(data).run({"arg1": a.value, "arg2": b.value}) == {"out": -1}
    assert compiled(data, signature="subtract").run({"more": b.value, "less": a.value}) == {"difference": 1}
    assert compiled(data, signature="negate", shapes={"x": ()}).run({"x": np.float32(2)}) == {"y": -2, "again": -2}
    with pytest.raises(armlite.ArmliteError, match=r"did you mean 'negate'.*has 'subtract', 'negate'"):
        armlite.load(data, signature="negated")


@pytest.mark.parametrize("format", ["float32", "qint8"])
@pytest.mark.parametrize(("kind", "layer"), [("CONV_2D", "Conv2d"), ("DEPTHWISE_CONV_2D", "DepthwiseConv2d")])
def test_space_to_batch_around_a_convolution_is_a_dilation(kind, layer, format):
    m = Maker(format, 0)
    x, y = m.x(2, 9, 10, 4), m.y(-9, 9)
    weights = m.weights(x, 5, 3, 3, 4) if kind == "CONV_2D" else m.weights(x, 1, 3, 3, 4, axis=3)
    options = {"padding": VALID, "stride_h": 1, "stride_w": 1, "fused_activation_function": RELU}
    spread = Op("SPACE_TO_BATCH_ND", [x, const([2, 3]), const([[2, 3], [3, 5]])], [like(x)])
    middle = Op(kind, [*spread.outputs, *weights], [like(y)], **options)
    joined = Op("BATCH_TO_SPACE_ND", [*middle.outputs, const([2, 3]), const([[0, 1], [0, 2]])], [y])
    assert [place.type for place in assert_agrees(spread, middle, joined).placement] == [layer]
    assert len(armlite.load(write(Graph.around(spread, middle, joined))).layers) == 1
    shown = Graph([x], [y, *middle.outputs], [spread, middle, joined])
    assert len(assert_agrees(shown).placement) > 1
