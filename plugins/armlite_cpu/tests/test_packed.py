"""Products and lookups on packed weights."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.testing import assert_matches_reference
from armlite_cpu.packed import lowering
from plugins.armlite_cpu.tests.support import NATIVE, VnniStandIn, backend_for, kernels
from support import packed
from support.onnx.models import Fed, case, ints, load, reals, steps


@pytest.mark.parametrize("dynamic", [None, "block", "asymmetric"])
def test_one_plan_serves_every_number_of_rows(dynamic):
    """The cache is so small that a band of rows is eight tiles."""
    network, rng = packed.product(None, 37, 72, dynamic, zeros="each"), np.random.default_rng(0)
    model = armlite.optimize(network, [backend_for(NATIVE[0], 1 << 10)], threads=2, fallback=False)
    reference = armlite.optimize(network, ["ref"])
    for rows in (2, 1, 0, 3, 4, 5, 6, 7, 9, 31, 32, 33, 47, 49, 65, 1001):
        x = rng.standard_normal((rows, 72), np.float32)
        np.testing.assert_allclose(*model.run(x).values(), *reference.run(x).values(), atol=2e-5)
    assert len(model._executor.plans._pools) <= 3  # a size or two may have their own


@pytest.mark.parametrize("kind", [NATIVE[0], VnniStandIn] if len(NATIVE) > 1 else NATIVE)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_saturate(kind, bits):
    for network, inputs in packed.largest_sums(bits):
        assert_matches_reference(network, backend_for(kind), inputs)


def test_two_products_round_their_input_once_and_take_in_what_follows():
    network = armlite.Network()
    x = network.input("x", (3, 64))
    gate, gated = (
        network.apply(layers.PackedFullyConnected(**fields, dynamic="block"), x, *weights)
        for fields, weights in (packed.matrix(network, 20, 64), packed.matrix(network, 20, 64))
    )
    network.output(network.apply(layers.Elementwise(op="mul"), gate, gated))
    names = " ".join(kernels(network, backend_for(NATIVE[0])))
    assert (names.count("round"), names.count("packed"), names.count("element")) == (1, 2, 0), names
    assert_matches_reference(network, "cpu", guarded=True)


def test_tied_embeddings_are_packed_once_for_all_plans(monkeypatch):
    codes, scales, zeros = steps(600, 2, 16), reals(600, 2), steps(600, 1)
    built = case("ms.MatMulNBits", 21, Fed(ints(5, 7)), codes, scales, zeros, K=64, N=600, block_size=32)
    graph = built.model.graph
    lookup = case("ms.GatherBlockQuantized", 21, ints(600, 32), block_size=32).model.graph
    lookup.node[0].input[:], lookup.node[0].output[:] = ["table", "in0", "in2", "in3"], ["words"]
    reshape = case("Reshape", 21).model.graph.node[0]
    reshape.input[:], reshape.output[:], lookup.initializer[0].name = ["in1", "shape"], ["table"], "shape"
    graph.node[0].input[0], graph.input[0].type.tensor_type.shape.dim[0].dim_param = "words", "length"
    graph.node.extend([reshape, *lookup.node])
    graph.initializer.extend(lookup.initializer)
    made, pack = [], lowering.pack
    monkeypatch.setattr(lowering, "pack", lambda *arguments: made.append(pack(*arguments)) or made[-1])
    model, reference = (armlite.optimize(load(built.model), [name]) for name in ("cpu", "ref"))
    for words in (ints(5, 599), ints(0), np.arange(9)):
        np.testing.assert_allclose(*model.run(words).values(), *reference.run(words).values(), atol=1e-3)
    assert len(made) == 1
    assert made[0].data.nbytes < 1.1 * (codes.nbytes + scales.nbytes + 2 * zeros.nbytes)


@pytest.mark.parametrize(("rows", "last", "stays_half"), [(1, 1.0, True), (7, 2.0**-24, True), (7, 2.0**17, False)])
def test_weights_that_float16_holds_exactly_stay_in_it(rows, last, stays_half):
    network = packed.half_product(rows, last=last)
    (name,) = kernels(network, backend_for(NATIVE[0]))
    assert ("float16" in name) == (stays_half and NATIVE[0].name != "portable")
    assert_matches_reference(network, "cpu", guarded=True)
