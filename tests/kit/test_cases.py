"""The generated cases are what they claim to be."""

import functools
from typing import get_args

import numpy as np
import pytest

from armlite import ArmliteError, layers
from armlite.layers.elementwise import BinaryOp
from armlite.layers.unary import UnaryOp
from armlite.testing import CASE_TYPES, make_case

LAYER_TYPES = layers.TYPES.keys() - {"Deferred", "ReadSizes", "SizeList"}


@functools.cache
def cases(name, count=12):
    return [make_case(name, index) for index in range(count)]


def layers_of(name, count=12):
    return [layer for case in cases(name, count) for layer in case.network.layers]


def test_every_layer_type_has_cases():
    assert {name for name in CASE_TYPES if not name.islower()} == LAYER_TYPES


@pytest.mark.parametrize("name", sorted(LAYER_TYPES))
def test_a_case_is_one_layer_of_its_type_that_reads_an_input(name):
    for case in cases(name):
        (layer,) = case.network.layers
        assert layer.type == name
        assert any(tensor.value is None for tensor in layer.inputs)
        assert set(case.network.outputs.values()) == set(layer.outputs)


def test_the_seed_and_the_index_settle_a_case():
    def fingerprint(case):
        return [array.tobytes() for array in case.network.evaluate(*case.inputs.values())]

    assert fingerprint(make_case("graph", 3, seed=1)) == fingerprint(make_case("graph", 3, seed=1))
    assert fingerprint(make_case("graph", 3, seed=1)) != fingerprint(make_case("graph", 3, seed=2))


def test_a_few_cases_are_already_diverse():
    convolutions = layers_of("Conv2d", 24)
    assert {"float32", "int8", "uint8", "int16"} <= {layer.inputs[0].dtype.name for layer in convolutions}
    assert len({layer.outputs[0].shape[-1] for layer in convolutions}) >= 10
    assert any(len(set(layer.descriptor.strides)) > 1 for layer in convolutions)
    assert any(layer.descriptor.groups > 1 for layer in convolutions)
    assert any(layer.inputs[1].value is None for layer in convolutions)
    assert any(not layer.outputs[0].info.size for layer in convolutions)
    assert {layer.inputs[0].info.rank for layer in layers_of("Transpose", 13)} == set(range(9))


@pytest.mark.parametrize(("name", "ops"), [("Unary", UnaryOp), ("Elementwise", BinaryOp)])
def test_the_default_count_covers_every_operator(name, ops):
    assert {layer.descriptor.op for layer in layers_of(name, 96)} == set(get_args(ops))


@pytest.mark.parametrize("name", ["Conv2d", "DepthwiseConv2d", "FullyConnected", "Pool2d", "bottleneck", "graph"])
def test_quantised_results_use_their_range(name):
    spreads = []
    for case in cases(name, 48 if name == "Pool2d" else 24):
        for result in case.network.evaluate(*case.inputs.values()):
            if result.dtype.itemsize == 1 and result.size > 200:
                spreads.append(len(np.unique(result)))
    assert len(spreads) >= 4
    assert np.median(spreads) > 80


@pytest.mark.parametrize("name", ["Gather", "GatherNd"])
def test_edge_inputs_hold_bad_indices(name):
    refused = 0
    for case in cases(name):
        case.network.evaluate(*case.inputs.values())
        try:
            case.network.evaluate(*case.edge_inputs.values())
        except ArmliteError:
            refused += 1
    assert refused >= 6


def test_an_unknown_type_names_the_nearest():
    with pytest.raises(ArmliteError, match="did you mean 'Conv2d'"):
        make_case("Conv2D")


@pytest.mark.parametrize("name", CASE_TYPES)
def test_large_cases_have_a_long_axis_and_stay_cheap(name):
    tensors = [
        [tensor.info for layer in make_case(name, ~index).network.layers for tensor in layer.inputs]
        for index in range(3)
    ]
    assert (
        name in ("Range", "RandomBits") or max(size for infos in tensors for info in infos for size in info.sizes) > 256
    )
    assert max(info.size for infos in tensors for info in infos) < 4e6
