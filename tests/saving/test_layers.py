"""Every layer type, in the conformance kit's cases, against ONNX Runtime."""

import os

import numpy as np
import pytest

import armlite
from armlite import Network, Quantization, layers
from armlite.layers import numerics
from armlite.optimizer.passes import tidy
from armlite.testing.cases import make_case
from support.onnx.saving import assert_kept, in_onnxruntime, kinds, saved

CASES = int(os.environ.get("ARMLITE_TEST_SEEDS", "6"))
ELSEWHERE = {"Deferred", "Fft", "Random", "RandomBits", "ReadSizes", "SizeList"}
RANDOM = np.random.default_rng(0)


def is_usual(case):
    """Without what ONNX lacks or leaves undefined, and what ONNX Runtime cannot take."""
    network, layer = case.network, case.network.layers[-1]
    tensors = [tensor for each in network.layers for tensor in each.inputs + each.outputs]
    scales = [scale for t in tensors if t.info.quantization for scale in t.info.quantization.scale]
    is_plain = layer.inputs and layer.inputs[0].dtype.kind in "iu" and not layer.inputs[0].info.quantization
    return not (
        any(tensor.dtype.kind == "c" or 0 in tensor.shape or tensor.dtype == np.uint16 for tensor in tensors)
        or any(not 1e-11 < scale < 1e11 for scale in scales)
        or getattr(layer.descriptor, "sigma", 0)
        or (is_plain and (layer.type.startswith("TransposeConv") or "div" in layer.descriptor.label))
    )


@pytest.mark.parametrize("kind", sorted(set(layers.TYPES) - ELSEWHERE))
def test_each_layer_type(kind):
    count = CASES * (5 if kind in ("Unary", "Elementwise") else 1)
    cases = [case for index in range(count) if is_usual(case := make_case(kind, index))]
    assert cases
    for case in cases:
        is_integer_lstm = kind == "Lstm" and case.network.layers[-1].inputs[0].info.quantization
        assert_kept(case.network, list(case.inputs.values()), steps=64 if is_integer_lstm else 1)


@pytest.mark.parametrize("index", range(8))
def test_fourier_transforms_between_real_tensors(index):
    fft = make_case("Fft", index).network.layers[0]
    network = Network()
    real, imaginary = (network.input(name, fft.inputs[0].shape) for name in "ab")
    x = real
    if fft.inputs[0].dtype.kind == "c":
        real, imaginary = (network.apply(layers.Cast(dtype="complex64"), part) for part in (real, imaginary))
        x = network.add(real, network.mul(imaginary, np.complex64(1j)))
    y = network.apply(fft.descriptor, x)
    for op in ("real", "imag", "abs") if y.dtype.kind == "c" else ("neg",):
        network.output(network.apply(layers.Unary(op=op), network.reshape(y, -1)), op)
    assert_kept(network, [RANDOM.normal(size=fft.inputs[0].shape).astype(np.float32) for _ in "ab"])


def test_noise_is_noise_and_keeps_its_seed():
    network = Network()
    network.output(network.apply(layers.Random(op="normal", seed=7), network.input("x", (4000,))))
    data, x = saved(network), np.zeros(4000, np.float32)
    (noise,) = in_onnxruntime(data)(x)
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1
    first, again = (armlite.optimize(each, ["ref"]) for each in (network, armlite.load(data)))
    for _ in range(2):
        np.testing.assert_array_equal(*first.run(x).values(), *again.run(x).values())


def block(quantised):
    """A convolution, a depthwise one and a pool, with a residual sum, a pad and a join between them."""
    scale = Quantization(0.05, -3) if quantised else None

    def weights(*shape, axis=0):
        real = RANDOM.normal(size=shape).astype(np.float32) / 8
        each = Quantization(np.full(shape[axis], 0.004), 0, axis)
        return (
            network.constant(numerics.from_real(real, armlite.TensorInfo(shape, "int8", each)), each) if scale else real
        )

    network = Network()
    x = network.input("x", (1, 12, 12, 8), "int8" if scale else "float32", scale)
    bias = np.arange(8, dtype=np.int32 if scale else np.float32)
    a = network.conv2d(x, weights(8, 3, 3, 8), bias, padding="same", clamp=(0, 6), output=scale, name="first")
    b = network.depthwise_conv2d(a, weights(1, 3, 3, 8, axis=3), padding="same", output=scale, name="second")
    joined = network.concat([network.add(a, b, output=scale), b], 3)
    pooled = network.max_pool(network.pad(joined, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="reflect"), 2)
    c = network.conv2d(pooled, weights(4, 1, 1, 16), output=scale, name="third")
    network.output(network.fully_connected(c, weights(8, 4), bias, output=scale, name="fourth"), "y")
    sample = RANDOM.uniform(-60, 60, x.shape)
    return network, (sample if scale else sample / 60).astype(x.dtype)


@pytest.mark.parametrize("quantised", [False, True])
def test_only_the_ends_of_a_network_are_transposed(quantised):
    network, x = block(quantised)
    data = assert_kept(network, [x], steps=2)
    assert kinds(data).count("Transpose") == 2
    before, after = (
        [(layer.name, layer.type, layer.inputs[0].dtype) for layer in tidy(each).layers if layer.macs]
        for each in (network, armlite.load(data))
    )
    assert after == before and len(before) == 4


def test_onnx_runtime_fuses_the_pairs(tmp_path):
    in_onnxruntime(saved(block(quantised=True)[0]), optimised_to=tmp_path / "fused.onnx")
    fused = kinds((tmp_path / "fused.onnx").read_bytes())
    assert fused.count("QLinearConv") >= 1 and "QGemm" in fused


@pytest.mark.parametrize(("bits", "dynamic"), [(4, None), (4, "block"), (8, None)])
def test_tied_weights_in_blocks_stay_packed_and_are_stored_once(bits, dynamic):
    network, form = Network(), {"bits": bits, "depth": 128, "block": 32, "signed": True}
    codes = network.constant(RANDOM.integers(0, 256, (512, 16 * bits), np.uint8))
    scales = network.constant(RANDOM.uniform(0.001, 0.002, (512, 4)).astype(np.float32))
    matrix = codes, scales, network.constant(np.int8(0))
    rows = network.apply(layers.PackedGather(**form), *matrix, network.input("ids", (None,), "int64"))
    network.output(
        network.apply(
            layers.PackedFullyConnected(**form, dynamic=dynamic), network.tanh(network.mul(rows, 90)), *matrix
        )
    )
    data = assert_kept(network, [np.array([3, 500, 7])])
    assert len(data) < codes.info.nbytes + scales.info.nbytes + 2000
    assert [layer.type for layer in tidy(armlite.load(data)).layers][::3] == ["PackedGather", "PackedFullyConnected"]


def test_weights_alone_stay_as_small_as_they_were():
    network, values = Network(), RANDOM.normal(size=(64, 3, 3, 32))
    each = Quantization(np.linspace(0.01, 0.02, 64), 0, 0)
    x = network.input("x", (1, 4, 4, 32))
    network.output(network.conv2d(x, network.dequantize(network.constant((values * 20).astype(np.int8), each))), "a")
    network.output(network.conv2d(x, values.astype(np.float16).astype(np.float32)), "b")
    data = assert_kept(network, [RANDOM.normal(size=x.shape).astype(np.float32)])
    assert len(data) < 3 * values.size + 2000
