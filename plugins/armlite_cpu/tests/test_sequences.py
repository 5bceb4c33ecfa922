"""Recurrent layers, Fourier transforms and suppression, at sizes and in corners that seeded cases seldom reach."""

import numpy as np
import pytest

import armlite
from armlite import Quantization, TensorInfo, layers
from armlite.testing import assert_matches_reference
from armlite_cpu.lowering import rounds
from plugins.armlite_cpu.tests.support import NATIVE, Net, WideStandIn, backend_for

pytestmark = pytest.mark.parametrize("target", [NATIVE[0], WideStandIn], ids=lambda kind: kind.name)


def agrees(net, descriptor, inputs, target, feeds=None, **options):
    for place, tensor in enumerate(net.apply_all(descriptor, *inputs)):
        net.output(tensor, str(place))
    assert_matches_reference(net, backend_for(target), feeds, guarded=True, **options)


def recurrent_inputs(net, layer, units, width, batch=3, steps=4):
    def matrix(rows, columns):
        if net.dtype.kind == "f":
            return net.constant(np.float32(net.rng.normal(size=(rows, columns)) / columns**0.5))
        scales = net.rng.uniform(0.5, 1, rows) / (50 * columns**0.5)
        return net.constant(net.rng.integers(-128, 128, (rows, columns), np.int8), Quantization(scales, 0, 0))

    def operand(role, shape):
        if role == "cell" and net.dtype.kind == "i":
            return net.input(role, shape, np.int16, Quantization(2.0**-12))
        if role in ("hidden", "cell"):
            return net.input(role, shape, net.dtype, net.scaled(1 / 128))
        if role == "lengths":
            return net.input(role, shape, np.int64)
        if len(shape) == 2:
            return matrix(*shape)
        values = net.rng.normal(size=shape)
        return net.constant(np.float32(values) if net.dtype.kind == "f" else np.int32(values * 3000))

    shapes = layer.shapes(units, width, batch)
    x = net.picture(batch, steps, 9)
    others = [operand(role, shapes[role]) for role in (layer.roles + layer.extras)[2:]]
    return [x, matrix(layer.gates * units, 9), *others]


@pytest.mark.parametrize(
    ("dtype", "layer", "width"),
    [
        ("float32", layers.Lstm(extras=("peepholes", "projection", "projection_bias"), projection_clip=0.5), 150),
        ("float32", layers.Gru(extras=("recurrent_bias",), reverse=True), 75),
        ("int8", layers.Lstm(unprojected=TensorInfo((), np.int8, Quantization(0.004, 20))), 75),
        ("int8", layers.Lstm(extras=("projection", "projection_bias"), projection_clip=0.5, coupled="input"), 33),
    ],
)
def test_matrices_of_several_panels_and_states_that_wait_between_rounds(dtype, layer, width, target, monkeypatch):
    monkeypatch.setattr(rounds, "ROUND_CYCLES", 1)
    net = Net(dtype)
    agrees(net, layer, recurrent_inputs(net, layer, 75, width), target, threads=2)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_bad_sequence_length_is_an_error(length, target):
    net, layer = Net(), layers.Rnn(extras=("lengths",))
    net.output(net.apply_all(layer, *recurrent_inputs(net, layer, 5, 5))[0])
    model = armlite.optimize(net, [backend_for(target)], fallback=False)
    with pytest.raises(armlite.ArmliteError, match="not within 0 to 4"):
        model.run(np.zeros((3, 4, 9), np.float32), np.zeros((3, 5), np.float32), np.array([4, length, 0]))


@pytest.mark.parametrize(
    ("shape", "dtype", "fields"),
    [
        ((5, 1, 400), "float32", {"lengths": (1, 512), "real": True}),
        ((3, 400), "float32", {"lengths": (400,), "real": True}),
        ((2, 5, 9), "float32", {"lengths": (8, 4), "real": True}),
        ((2, 3, 70), "complex64", {"lengths": (2, 64), "inverse": True}),
        ((4, 3), "float32", {"lengths": (1,)}),
    ],
)
def test_fourier_transforms(shape, dtype, fields, target):
    net = Net()
    agrees(net, layers.Fft(**fields), [net.input("x", shape, dtype)], target)


def test_soft_suppression(target):
    net = Net()
    feeds = {"boxes": net.rng.random((2, 70, 4), np.float32), "scores": net.rng.random((2, 3, 70), np.float32)}
    layer = layers.NonMaxSuppression(limit=40, iou_threshold=0.8, score_threshold=0.4, sigma=0.3)
    agrees(net, layer, [net.input(name, array.shape) for name, array in feeds.items()], target, feeds)


@pytest.mark.parametrize("inclusive", [False, True])
def test_suppression_with_equal_scores_and_overlaps_on_the_threshold(inclusive, target):
    net = Net()
    feeds = {"boxes": net.rng.integers(0, 4, (2, 70, 4)), "scores": net.rng.integers(0, 5, (2, 3, 70))}
    feeds = {name: array.astype(np.float32) for name, array in feeds.items()}
    layer = layers.NonMaxSuppression(limit=60, iou_threshold=0.5, score_threshold=1, inclusive=inclusive)
    agrees(net, layer, [net.input(name, array.shape) for name, array in feeds.items()], target, feeds)
