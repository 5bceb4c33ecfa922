"""Weights are packed piece by piece, in whichever order they are stored."""

import tracemalloc

import numpy as np
import pytest

import armlite
from armlite import Network, Quantization, TensorInfo
from armlite_cpu.gemm import matrices, packing
from armlite_cpu.ir.types import U8
from armlite_cpu.targets.x86 import Avx2, Avx512Vnni


def packed(target, weights, groups=1):
    bias = np.arange(len(weights))
    if weights.dtype.kind == "f":
        return packing.pack_floats(target.layer_dot(), weights, bias, groups, False)
    zeros = (bias % 3 + 120).astype(np.int16)
    return packing.pack_integers(target, weights, zeros, bias, groups, U8, 7, 255, 2)


@pytest.mark.parametrize("target", [Avx2(), Avx512Vnni()], ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("order", "CF")
def test_pieces_give_the_bytes_that_the_whole_does(target, dtype, order, monkeypatch):
    weights = np.random.default_rng(0).integers(0, 250, (2 * 171, 37)).astype(dtype, order)
    whole = packed(target, weights, 2)
    monkeypatch.setattr(packing, "_PIECE", 50)
    pieces = packed(target, weights, 2)
    assert (pieces.panels, pieces.zero_point, pieces.largest_sum) == (whole.panels, whole.zero_point, whole.largest_sum)
    np.testing.assert_array_equal(pieces.data, whole.data)
    np.testing.assert_array_equal(pieces.totals, whole.totals)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("order", "CF")
def test_packing_makes_no_copy_of_the_whole(dtype, order):
    weights = np.ones((4001, 3001), dtype, order)
    tracemalloc.start()
    try:
        size = packed(Avx512Vnni(), weights).data.nbytes
        assert tracemalloc.get_traced_memory()[1] - size < weights.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dynamic", ["symmetric", "asymmetric"])
def test_a_large_model_packs_bytes_once_for_one_row_and_for_many(dynamic, monkeypatch):
    made, models = [], []

    def pack(*arguments):
        made.append(packing.pack_integers(*arguments))
        return made[-1]

    monkeypatch.setattr(matrices, "_LARGE_MODEL_WEIGHTS", 1)
    monkeypatch.setattr(matrices, "pack_integers", pack)
    rng = np.random.default_rng(0)
    data = rng.integers(-127, 128, 1003 * 701, np.int8).tobytes()
    for rows in (1, 9):
        network, x = Network(), rng.normal(size=(rows, 701)).astype(np.float32)
        weights = network.constant(np.frombuffer(data, np.int8).reshape(1003, 701), Quantization(0.01, 0))
        network.output(network.fully_connected(network.input("x", TensorInfo(x.shape)), weights, dynamic=dynamic))
        models.append(armlite.optimize(network, ["cpu"], 1))
        (got,), (wanted,) = models[-1].run(x).values(), armlite.optimize(network, ["ref"]).run(x).values()
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-4)
    (only,) = made
    assert only.data.nbytes < 1.1 * len(data)
