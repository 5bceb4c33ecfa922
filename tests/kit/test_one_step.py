"""A backend that says it requantises within one step is held to that."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.testing import check_backend, make_case
from armlite.tools.comparison import compare
from support.nets import doubler, quantised_relu
from support.toys import spoiling

REQUANTISING = ("Conv2d", "DepthwiseConv2d", "FullyConnected", "Elementwise", "Reduce", "Softmax", "Quantize")


def stepping(steps, types=REQUANTISING, **attributes):
    """Moves each 8-bit result of these types by `steps`, in turn."""

    def move(array):
        bounds = np.iinfo(array.dtype)
        return np.clip(array + np.resize(steps, array.shape), bounds.min, bounds.max).astype(array.dtype)

    def when(layer, _):
        info = layer.outputs[0].info
        return layer.type in types and info.quantization and info.dtype.itemsize == 1

    return spoiling(move, when, **attributes)


def failures(backend, name):
    return check_backend(backend, types=[name], cases=6).failures


@pytest.mark.parametrize("steps", [[1], [-1, 0, 1, 1, -1]])
@pytest.mark.parametrize("name", ["Conv2d", "Quantize", "bottleneck", "chain", "classifier"])
def test_a_step_passes_only_if_it_is_declared(name, steps):
    assert not failures(stepping(steps, within_one_step=True), name)
    assert failures(stepping(steps), name)


@pytest.mark.parametrize(("name", "steps"), [("Conv2d", 2), ("bottleneck", 40)])
def test_more_does_not(name, steps):
    assert failures(stepping([steps], within_one_step=True), name)


def test_a_layer_that_only_moves_values_stays_exact():
    assert failures(stepping([1], ["Transpose"], within_one_step=True), layers.Transpose)


def test_compare_holds_it_to_the_same():
    cases = (make_case("bottleneck", index).network for index in range(12))
    network = next(network for network in cases if network.results[0].info.quantization)
    assert not compare(network, stepping([1], within_one_step=True)).faults
    for backend, error in (stepping([1]), 1), (stepping([2], within_one_step=True), 2):
        assert {(fault.kind, fault.error) for fault in compare(network, backend).faults} == {("layer", error)}


def test_explain_says_so_where_it_matters():
    loose, exact = stepping([1], within_one_step=True), stepping([0])
    for network, backend, said in (quantised_relu(), loose, 1), (quantised_relu(), exact, 0), (doubler(), loose, 0):
        assert armlite.optimize(network, [backend]).explain().count("its bytes may differ") == said
