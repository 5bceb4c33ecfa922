"""Weights of a few bits stay packed, and give ONNX Runtime's answers."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import armlite
from armlite.layers.codes import pack_codes
from support.onnx.models import (
    Fed,
    assert_agrees,
    assert_close,
    case,
    ints,
    layer_types,
    load,
    reals,
    session,
    steps,
    x,
)

WORDS = Fed(ints(3, -1, 0, 5).reshape(2, 2))


def agrees(built, layers, tolerance=1e-5):
    assert layer_types(assert_agrees(built.model, built.feeds, tolerance)) == layers
    results = armlite.optimize(load(built.model), ["cpu"]).run(built.feeds)
    assert_close(results, session(built.model).run(None, built.feeds), tolerance)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros", "level"),
    [
        *((4, 32, 96, zeros, level) for zeros in (None, "packed") for level in (0, 4)),
        *((8, 32, 64, zeros, level) for zeros in (None, "packed") for level in (0, 4)),
        (4, 16, 40, "packed", 4),
        (4, 128, 200, None, 4),
        (4, 32, 64, "float", 4),
        (2, 32, 96, None, 0),
    ],
)
def test_matmul_n_bits(bits, block, depth, zeros, level):
    """At level 4, a product that did not round its input as ONNX Runtime does would be off by about 3e-3."""
    blocks = -(-depth // block)
    zeros = {None: None, "packed": steps(9, -(-blocks * bits // 8)), "float": reals(9, blocks) + 8}[zeros]
    weights = steps(9, blocks, block * bits // 8), reals(9, blocks), zeros, None, reals(9)
    sizes = {"K": depth, "N": 9, "block_size": block, "bits": bits, "accuracy_level": level}
    agrees(case("ms.MatMulNBits", 21, x(2, 3, depth), *weights, **sizes), ["PackedFullyConnected"])


def test_matmul_n_bits_in_half_precision():
    rows, scales = Fed(reals(3, 64).astype(np.float16)), reals(5, 2).astype(np.float16)
    built = case("ms.MatMulNBits", 21, rows, steps(5, 2, 16), scales, K=64, N=5, block_size=32)
    agrees(built, ["Cast", "PackedFullyConnected", "Cast"], 2e-3)


def test_matmul_n_bits_of_weights_that_are_inputs():
    weights = Fed(steps(5, 3, 16)), x(5, 3), Fed(steps(5, 2))
    built = case("ms.MatMulNBits", 21, x(3, 96), *weights, K=96, N=5, block_size=32)
    assert_agrees(built.model, built.feeds)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized(bits, has_zeros):
    table = steps(6, 48 * bits // 8), WORDS, reals(6, 3), steps(6, -(-3 * bits // 8)) if has_zeros else None
    agrees(case("ms.GatherBlockQuantized", 21, *table, bits=bits, block_size=16), ["PackedGather"])


def test_gather_block_quantized_from_three_axes():
    built = case("ms.GatherBlockQuantized", 21, steps(6, 2, 16), WORDS, reals(6, 2, 2), block_size=16, quantize_axis=2)
    agrees(built, ["Gather", "PackedGather"])


def stored(name, shape, kind):
    """Random integers of an ONNX type."""
    bits, dtype = 4 if "4" in kind else 8, np.uint8 if "U" in kind else np.int8
    values = steps(*shape, dtype=dtype) >> 8 - bits
    return helper.make_tensor(
        name, getattr(TensorProto, kind), shape, pack_codes(values.reshape(1, -1), bits).tobytes(), True
    )


def with_constants(built, *tensors):
    graph = built.model.graph
    kept = [each for each in graph.initializer if each.name not in {tensor.name for tensor in tensors}]
    del graph.initializer[:]
    graph.initializer.extend([*kept, *tensors])
    return built


@pytest.mark.parametrize(("kind", "axis", "has_zeros"), [("INT4", 1, False), ("UINT4", 1, False), ("UINT4", 0, True)])
def test_gather_block_quantized_of_a_four_bit_type(kind, axis, has_zeros):
    counts = (32, 2) if axis else (2, 32)
    inputs = steps(1), WORDS, reals(*counts), steps(1) if has_zeros else None
    built = case("ms.GatherBlockQuantized", 21, *inputs, block_size=16, quantize_axis=axis)
    with_constants(built, stored("in0", (32, 32), kind), *[stored("in3", counts, kind)] * has_zeros)
    agrees(built, ["PackedGather"] if axis else ["Gather", "Transpose"])


def dequantised(built, name, kind, shape, counts, has_zeros, **attributes):
    """The model, with DequantizeLinear in place of one of its constants."""
    graph = built.model.graph
    graph.initializer.remove(next(each for each in graph.initializer if each.name == name))
    scales = numpy_helper.from_array(reals(*counts, low=0.1), "scales")
    constants = [stored("codes", shape, kind), scales, *[stored("zeros", counts, kind)] * has_zeros]
    graph.node.insert(0, helper.make_node("DequantizeLinear", [each.name for each in constants], [name], **attributes))
    return with_constants(built, *constants)


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "INT8", "UINT8"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocks_that_are_dequantised_before_a_product(kind, has_zeros):
    built = case("MatMul", 21, x(2, 3, 70), steps(1))
    dequantised(built, "in1", kind, (70, 9), (3, 9), has_zeros, axis=0, block_size=32)
    agrees(built, ["PackedFullyConnected"])


@pytest.mark.parametrize(("axis", "layer"), [(1, "PackedFullyConnected"), (0, "FullyConnected")])
def test_only_blocks_along_the_sum_stay_packed(axis, layer):
    built = case("Gemm", 21, x(3, 32), steps(1), transB=1)
    dequantised(built, "in1", "INT4", (32, 32), (32, 2) if axis else (2, 32), True, axis=axis, block_size=16)
    agrees(built, [layer])


def test_blocks_that_are_dequantised_before_a_lookup():
    built = case("Gather", 21, steps(1), WORDS)
    agrees(dequantised(built, "in0", "INT4", (6, 37), (6, 3), True, axis=1, block_size=16), ["PackedGather"])


@pytest.mark.parametrize("kind", ["INT4", "UINT8"])
def test_large_weights_with_a_scale_for_each_channel(kind):
    built = dequantised(case("MatMul", 21, x(3, 250), steps(1)), "in1", kind, (250, 270), (270,), True, axis=1)
    agrees(built, ["PackedFullyConnected"])


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_a_word_outside_the_table_is_an_error(backend):
    built = case("ms.GatherBlockQuantized", 21, steps(6, 16), WORDS, reals(6, 1), block_size=32)
    with pytest.raises(armlite.ArmliteError, match="out of range for a size of 6"):
        armlite.optimize(load(built.model), [backend]).run(ints(0, 1, 6, 2).reshape(2, 2))


def test_scales_that_do_not_fit_the_table_are_refused():
    with pytest.raises(armlite.ArmliteError, match="needs 12 float scales"):
        load(case("ms.GatherBlockQuantized", 21, steps(6, 16), WORDS, reals(6, 1), block_size=16).model)
