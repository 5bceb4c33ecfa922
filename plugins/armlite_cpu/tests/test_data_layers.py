"""What the conformance kit's small cases do not reach: shares for threads, views, and narrow or crowded layouts."""

import numpy as np
import pytest

import armlite
from armlite import Quantization, layers
from armlite.testing import assert_matches_reference
from armlite_cpu.backend import CpuBackend
from plugins.armlite_cpu.tests.support import kernels

ALL = (None, None, 1)


def network_of(shape, dtype, build):
    network = armlite.Network()
    quantization = Quantization(0.07, 0 if dtype == "int16" else 5) if dtype in ("int8", "uint8", "int16") else None
    network.output(build(network, network.input("x", shape, dtype, quantization)))
    return network


def resize(op, height, width, **more):
    return layers.Resize(op=op, sizes=(None, height, width, None), **more)


LARGE = [
    (layers.Transpose(permutation=(0, 2, 3, 1)), (1, 3, 301, 203)),
    (layers.Transpose(permutation=(0, 3, 1, 2)), (2, 101, 103, 21)),
    (layers.Transpose(permutation=(1, 0)), (1024, 512)),
    (layers.Transpose(permutation=(0, 2, 1)), (2001, 2, 58)),
    (layers.Slice(slices=((None, None, -1), (1, None, 2))), (5003, 48)),
    (layers.Pad(pads=((2, 3), (1, 4), (0, 1))), (201, 203, 3)),
    (layers.Pad(pads=((2, 3), (1, 4), (0, 0)), mode="reflect"), (201, 203, 3)),
    (layers.Broadcast(shape=(9001, 21)), (9001, 1)),
    (layers.Softmax(), (30001, 2)),
    (layers.Softmax(), (101, 1001)),
    (layers.Softmax(axis=1), (2, 21, 3001)),
    (layers.Reduce(op="mean", axes=(1, 2)), (3, 101, 103, 40)),
    (layers.Reduce(op="max", axes=(0, 2)), (31, 203, 101)),
    (layers.ArgReduce(op="max", axis=-1), (1, 201, 203, 21)),
    (layers.ArgReduce(op="min", axis=0, last=True), (2304, 170)),
    (layers.Normalize(op="layer"), (301, 383)),
    (layers.Normalize(op="layer", axes=(1, 2)), (2, 61, 63, 20)),
    (resize("linear", 129, 131, coordinates="align_corners"), (2, 9, 9, 21)),
    (resize("linear", 251, 249), (1, 300, 100, 1)),
    (resize("nearest", 122, 126, coordinates="asymmetric"), (1, 61, 63, 17)),
    (resize("nearest", 150, 151), (1, 61, 63, 17)),
]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("descriptor", "shape"), LARGE, ids=[f"{d.label}{s}" for d, s in LARGE])
def test_large_layers_split_among_threads(descriptor, shape, dtype):
    network = network_of(shape, dtype, lambda net, x: net.apply(descriptor, x))
    assert_matches_reference(network, "cpu", threads=3, guarded=True)


def test_a_long_float_sum_keeps_its_later_terms():
    network = network_of((1 << 20, 2), "float32", lambda net, x: net.apply(layers.Reduce(op="mean", axes=(0,)), x))
    assert_matches_reference(network, "cpu", {"x": np.full((1 << 20, 2), 0.1, np.float32)})


def test_a_mean_far_above_the_spread_does_not_spoil_a_layer_norm():
    network = network_of((4, 384), "float32", lambda net, x: net.apply(layers.Normalize(op="layer"), x))
    x = np.random.default_rng(0).normal(1e5, 1, (4, 384)).astype(np.float32)
    assert_matches_reference(network, "cpu", {"x": x})


def test_contiguous_parts_are_views():
    def build(net, x):
        top, bottom = net.apply_all(layers.Split(axis=1, parts=2), x)
        row = net.apply(layers.Slice(slices=(ALL, (1, 2, 1), ALL)), x)
        return net.apply(layers.Concat(axis=1), net.mul(top, bottom), net.add(row, row))

    network = network_of((1, 6, 40), "float32", build)
    assert set(kernels(network, CpuBackend)) == {"view", "elementwise"}
    assert_matches_reference(network, "cpu", guarded=True)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_copies_go_straight_into_a_concatenation_of_channels(dtype):
    def build(net, x):
        odd = net.apply(layers.Slice(slices=(ALL, ALL, ALL, (1, None, 2))), x)
        small = net.apply(layers.Slice(slices=(ALL, (0, None, 2), (0, None, 2), ALL)), x)
        tiled = net.apply(layers.Tile(repeats=(1, 2, 2, 3)), small)
        return net.apply(
            layers.Concat(axis=-1), odd, net.apply(resize("nearest", 6, 8, rounding="half_up"), small), tiled
        )

    network = network_of((2, 6, 8, 10), dtype, build)
    assert "concat" not in kernels(network, CpuBackend)
    assert_matches_reference(network, "cpu", guarded=True)


def test_a_transposed_picture_passes_to_its_convolution_in_bands():
    weights = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)

    def build(net, x):
        picture = net.apply(layers.Transpose(permutation=(0, 2, 3, 1)), x)
        return net.apply(layers.Conv2d(strides=(2, 2), padding="same"), picture, net.constant(weights))

    network = network_of((2, 3, 401, 403), "float32", build)
    assert kernels(network, CpuBackend)[0].startswith("bands of transpose")
    assert_matches_reference(network, "cpu", threads=2, guarded=True)


def test_a_bad_index_in_any_share_is_an_error_and_the_model_goes_on():
    table, network = np.arange(64_000, dtype=np.float32).reshape(1000, 64), armlite.Network()
    network.output(network.apply(layers.Gather(), network.constant(table), network.input("ids", (20_000,), "int64")))
    model, ids = armlite.optimize(network, ["cpu"], threads=2, fallback=False), np.arange(20_000) % 2000 - 1000
    for position, bad in ((0, 1000), (-1, -1001)):
        wrong = ids.copy()
        wrong[position] = bad
        with pytest.raises(armlite.ArmliteError, match="out of range for a size of 1000"):
            model.run(wrong)
    np.testing.assert_array_equal(*model.run(ids).values(), table[ids])


@pytest.mark.filterwarnings("error")
def test_a_constant_beyond_float32_overflows_as_silently_as_on_ref():
    network = armlite.Network()
    shapes = {"encodings": (1, 5, 4), "scores": (1, 5, 2), "anchors": (5, 4)}
    detect = layers.DetectionPostProcess(
        classes=2, detections=3, score_threshold=0.1, iou_threshold=0.5, scales=(1e300, 10, 5, 5)
    )
    for result in network.apply_all(detect, *(network.input(name, shape) for name, shape in shapes.items())):
        network.output(result)
    model = armlite.optimize(network, ["cpu"], fallback=False)
    inputs = model.sample_inputs()
    for result, expected in zip(model.run(inputs).values(), network.evaluate(*inputs.values()), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
