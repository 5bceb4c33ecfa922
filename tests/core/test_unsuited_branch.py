"""A model may hold a branch for each input size, of which only one suits any given input."""

import numpy as np
import pytest

import armlite
from armlite import layers


def summing(length):
    body = armlite.Network()
    body.output(body.fully_connected(body.input("x", (None,)), np.ones((1, length))))
    return body


def either_length():
    network = armlite.Network()
    branch = layers.If(then_body=summing(4), else_body=summing(6))
    network.output(network.apply(branch, network.input("short", (), bool), network.input("x", (None,))), "y")
    return network


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_only_the_branch_that_is_taken_must_suit_the_input(backend):
    model = armlite.optimize(either_length(), [backend])
    assert model.run(np.True_, np.ones(4, np.float32))["y"].tolist() == [4]
    assert model.run(np.False_, np.ones(6, np.float32))["y"].tolist() == [6]
    assert {place.backend for place in model.placement} == {backend}
    with pytest.raises(armlite.ArmliteError, match=r"branch that was taken does not suit.*6 and 4"):
        model.run(np.True_, np.ones(6, np.float32))
    with pytest.raises(armlite.ArmliteError, match="5 and 4"):
        model.run(np.True_, np.ones(5, np.float32))
