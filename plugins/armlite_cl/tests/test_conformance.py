"""Whatever cl takes, it answers as the reference does: alone, and sharing a graph with cpu."""

import random

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.testing import CASE_TYPES, check_backend, make_case
from armlite_cl.kernels import LAYERS
from armlite_cl.plugin import ClBackend
from plugins.armlite_cl.tests.support import assert_right, on_cl

TYPES = sorted({kind.__name__ for kind in LAYERS.types}.intersection(CASE_TYPES) - {"Range"})
"""The kit's ranges take their length from data. Those that cl takes are tested in decoders."""
PRODUCTS = ["Attention", "Conv2d", "Conv3d", "FullyConnected", "MatMul", "TransposeConv2d"]


@pytest.mark.parametrize("name", [name for name in TYPES if name not in PRODUCTS])
def test_layer(name):
    check_backend("cl", types=[name], cases=1).raise_for_failures()


@pytest.mark.parametrize(("family", "seed"), [("direct", 0), ("tiled", 1)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(name, family, seed):
    check_backend("cl", {"kernels": family}, types=[name], cases=1, seed=seed).raise_for_failures()


@pytest.mark.parametrize("name", ["residual", "bottleneck", "chain", "views", "classifier", "transformer"])
def test_fused_layers(name):
    check_backend("cl", types=[name], cases=1).raise_for_failures()


def has_one_format(network):
    """Where floats are quantised, a rounding error may become a whole step, which has no place in an exact test."""
    return len({tensor.dtype.kind == "f" for layer in network.layers for tensor in layer.outputs}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_split_at_random_between_cl_and_cpu(seed):
    cases = (make_case("graph", index, seed) for index in range(100))
    wanted = "f" if seed % 2 else "iu"
    case = next(
        case
        for case in cases
        if has_one_format(case.network)
        and len(case.network.layers) > 5
        and case.network.results[0].dtype.kind in wanted
    )
    rng, placed = random.Random(seed), []

    class Choosy(ClBackend):
        def refusal(self, layer):
            placed.append(layer)
            takes = rng.random() < 0.5 if len(placed) > 2 else len(placed) == 1
            return super().refusal(layer) if takes else "drawn for cpu"

    model = armlite.optimize(case.network, [Choosy, "cpu"])
    assert {"cl", "cpu"} <= {record.backend for record in model.placement}
    assert_right(model, case.network, *case.inputs.values())


def test_a_public_8_bit_model_gives_the_bytes_of_the_reference(models):
    network = armlite.load(models / "kws_dscnn_int8.tflite")
    sound = np.random.default_rng(0).integers(-128, 128, (1, 49, 10, 1), np.int8)
    (actual,), (expected,) = (
        model.run(sound).values() for model in (on_cl(network), armlite.optimize(network, ["ref"]))
    )
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("op", ["gelu", "gelu_tanh", "silu", "mish"])
def test_an_activation_that_tends_to_zero_gets_there(op):
    network = armlite.Network()
    network.output(network.apply(layers.Unary(op=op), network.input("x", (5,))), "y")
    np.testing.assert_allclose(on_cl(network).run(np.float32([-30, -1e3, -1e6, -3e9, -1e30]))["y"], 0, atol=1e-9)
