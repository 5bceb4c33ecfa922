"""A workload that keeps the network's inputs and outputs in its own scratch memory."""

import numpy as np
import pytest

from armlite import ArmliteError, Network, layers, optimize
from armlite.backends import Backend, LayerRegistry, Task, Workload
from armlite.testing import assert_matches_reference
from support.nets import floats


def housing(input_at, output_at, ask_first=True):
    """A backend that transposes 4 by 4 floats a row at a time, and so needs its input and its output apart."""

    class RowByRow(Workload):
        scratch_bytes = 128

        def bind(self, inputs, outputs, scratch):
            def run():
                for row in range(4):
                    outputs[0][row] = inputs[0][:, row]
                if inputs[0].ctypes.data - scratch.ctypes.data == input_at:
                    inputs[0][...] = 0

            return Task(run)

    class Housing(Backend):
        name, contract, layers = "housing", 1, LayerRegistry()

        def compile(self, subgraph):
            workload, places = RowByRow(), {subgraph.inputs[0]: input_at, subgraph.outputs[0]: output_at}
            workload.housed = {t: at for t, at in places.items() if t in subgraph.private or not ask_first}
            return workload

    Housing.layers.register(layers.Transpose)(lambda layer: None)
    return Housing


def transposition(read_again=False):
    network = Network()
    x = network.input("x", (4, 4))
    y = network.transpose(x, (1, 0))
    network.output(network.add(x, y) if read_again else y, "y")
    return network


def test_housed_tensors_take_no_other_room_and_the_callers_array_is_safe():
    model, x = optimize(transposition(), housing(64, 0), fallback=False), floats(4, 4)
    assert model.explanation.working_bytes == {"host": 128}
    for _ in range(2):
        assert np.array_equal(model.run(x)["y"], floats(4, 4).T)
    assert np.array_equal(x, floats(4, 4))
    assert_matches_reference(transposition(), housing(64, 0))


def test_an_input_that_another_backend_reads_is_not_private():
    x = floats(4, 4)
    assert np.array_equal(optimize(transposition(read_again=True), housing(64, 0)).run(x)["y"], x + x.T)
    with pytest.raises(ArmliteError, match="cannot house 'x'"):
        optimize(transposition(read_again=True), housing(64, 0, ask_first=False))


@pytest.mark.parametrize("offset", [-64, 4, 128])
def test_a_place_outside_the_scratch_or_unaligned_is_refused(offset):
    with pytest.raises(ArmliteError, match=f"cannot house 'x' at {offset}"):
        optimize(transposition(), housing(offset, 64))


def test_the_kit_finds_housed_tensors_that_clash():
    with pytest.raises(AssertionError, match="differ"):
        assert_matches_reference(transposition(), housing(0, 0))
