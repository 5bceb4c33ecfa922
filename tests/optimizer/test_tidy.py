"""What holds for the passes as a whole: names, results, bodies, cost, and real models."""

import cProfile
import pstats

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.optimizer.passes import PASSES, tidy
from tests.optimizer.support import TO_FIRST, Sketch, checked, labels


def test_a_fused_layer_keeps_its_name_and_lists_its_origins():
    n = Sketch((1, 4, 4, 3))
    y = n.conv2d(n.pad(n.x, [(0, 0), (1, 1), (1, 1), (0, 0)], name="pad"), n.floats(2, 3, 3, 3), name="conv")
    y = n.relu(n.mul(y, n.floats(2), name="scale"), name="relu")
    y.name, y.index = "features", 7
    (layer,) = n.tidied(y).layers
    assert (layer.name, layer.origins) == ("conv", ("pad", "scale", "relu"))
    assert (layer.outputs[0].name, layer.outputs[0].index) == ("features", 7)


def test_origins_outlive_a_factor_that_cancels_and_a_specialisation():
    n = Sketch((None,))
    y = n.mul(n.mul(n.mul(n.x, 2, name="double"), n.logistic(n.x, name="gate"), name="gated"), 0.5, name="halve")
    (layer,) = tidy(n.tidied(y).specialise({"x": armlite.TensorInfo((4,))})).layers
    assert {layer.name, *layer.origins} == {"double", "gate", "gated", "halve"}


def test_a_tensor_in_another_layout_does_not_claim_the_index():
    n = Sketch((1, 5, 4, 3))
    y = n.tanh(n.transpose(n.x, TO_FIRST))
    y.index = 3
    graph = n.tidied(n.planar_conv(y))
    assert [layer.outputs[0].index for layer in graph.layers if layer.type == "Unary"] == [None]


def test_a_state_update_counts_as_a_reader_and_follows_its_replacement():
    n = Sketch((2, 3))
    first, second = (n.state(name, np.zeros((2, 4), np.float32)) for name in "ab")
    y = n.add(n.fully_connected(n.x, n.floats(4, 3)), first)
    n.update(first, y)
    n.update(second, n.relu(n.mul(n.fully_connected(second, n.floats(4, 4)), 2)))
    assert n.becomes(n.relu(y)) == ["FullyConnected", "Elementwise(add)", "FullyConnected", "Unary(clamp)"]


def test_bodies_are_tidied():
    def branch(seed):
        body = Sketch((2, 3), seed=seed)
        body.output(body.relu(body.fully_connected(body.x, body.floats(3, 3))))
        return body

    n = Sketch((2, 3))
    choice = layers.If(then_body=branch(1), else_body=branch(2))
    (layer,) = n.tidied(n.apply(choice, n.input("flag", (), bool), n.x)).layers
    assert [labels(body) for body in layer.descriptor.bodies] == [["FullyConnected"]] * 2
    assert len(choice.then_body.layers) == 2
    (layer,) = tidy(n, without=["fold_clamp"]).layers
    assert [labels(body) for body in layer.descriptor.bodies] == [["FullyConnected", "Unary(clamp)"]] * 2


def test_passes_can_be_left_out_by_name():
    n = Sketch((1, 4, 3, 3))
    n.output(n.planar_conv(n.relu(n.mul(n.planar_conv(n.x), 2))))
    assert labels(tidy(n, without=PASSES)) == labels(n) != labels(tidy(n))
    with pytest.raises(armlite.ArmliteError, match="no pass named 'fold'"):
        tidy(n, without=["fold"])


def residual_blocks(n, count):
    x = n.x
    for _ in range(count):
        x = n.relu(n.add(x, n.mul(n.planar_conv(x), n.floats(4, 1, 1))))
    return x


def slices_of_one_tensor(n, count):
    planar = n.transpose(n.apply(layers.Tile(repeats=(1, count, 1, 1)), n.x), TO_FIRST)
    return n.concat([n.tanh(n.cut(planar, 2, index, index + 1)) for index in range(count)], 2)


def wide_concatenation(n, count):
    parts = [n.conv2d(n.x, n.floats(2, 1, 1, 2)) for _ in range(count)]
    large = [n.apply(layers.Resize(op="nearest", sizes=(None, 16, 16, None)), part) for part in parts]
    return n.conv2d(n.concat(large, 3), n.floats(1, 1, 1, 2 * count))


def one_long_chain(n, count):
    x = n.x
    for index in range(count):
        x = n.reshape(n.transpose(n.unary("neg", x), (0, 1, 3, 2)), (1, 4, 2, 2) if index % 2 else (1, 2, 4, 2))
    return x


def unrolled_products(n, count):
    x = n.fully_connected(n.x, n.floats(2, 2))
    for _ in range(count):
        x = n.add(n.reshape(x, (-1, 2) if x.info.rank == 4 else n.x.shape), n.floats(2))
    return x


@pytest.mark.parametrize(
    "build", [residual_blocks, slices_of_one_tensor, wide_concatenation, one_long_chain, unrolled_products]
)
def test_the_work_grows_linearly(build):
    def calls(count):
        n = Sketch((1, 4, 2, 2))
        n.output(build(n, count))
        profile = cProfile.Profile()
        profile.runcall(tidy, n)
        return pstats.Stats(profile).total_calls

    calls(2)  # the first run builds pydantic's schemas
    assert calls(150) < 12 * calls(15)


@pytest.mark.parametrize(
    ("name", "shape", "transposes"),
    [
        ("fastestdet_f32.onnx", None, 3),
        ("ultraface_rfb320_f32.onnx", None, 1),
        ("yunet_n_dynamic_f32.onnx", (2, 3, 64, 96), 1),
        ("blazeface_short_f16.tflite", None, 0),
    ],
)
def test_real_models_are_fused_and_keep_transposes_only_at_their_edges(models, name, shape, transposes):
    network = armlite.load(models / name)
    if shape:
        network = tidy(network).specialise(dict.fromkeys(network.inputs, armlite.TensorInfo(shape)))
    left = labels(checked(network))
    assert left.count("Transpose") == transposes
    assert not {"Unary(clamp)", "Gather", "ShapeOf", "Dequantize", "Cast"} & set(left)
