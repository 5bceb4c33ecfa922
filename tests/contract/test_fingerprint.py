"""A subgraph's fingerprint changes with what it computes, and with nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from armlite import Network, Quantization, layers
from armlite.backends import Subgraph

WEIGHTS = np.arange(40 * 40, dtype=np.float32).reshape(40, 40)
ONE_OFF = np.where(WEIGHTS == 820, 0, WEIGHTS)


class Tagged(layers.Descriptor):
    tags: frozenset[str]

    def infer(self, inputs):
        return inputs


def branch(op, name):
    body = Network()
    body.output(body.apply(layers.Unary(op=op), body.input(name, (None, 40)), name=name))
    return body


def fingerprint(name="n", rows=2, weights=WEIGHTS, swap=False, op="sin", beta=1.0, scale=0.1, dtype="int8", also=False):
    network = Network()
    x, flag = network.input(f"{name}x", (rows, 40)), network.input(f"{name}flag", (), bool)
    y = network.fully_connected(x, weights, name=name)
    z = network.apply(Tagged(tags=frozenset("abcdefg")), network.sub(*((x, y) if swap else (y, x))))
    z = network.apply(layers.If(then_body=branch(op, name), else_body=branch("cos", name)), flag, z)
    z = network.quantize(network.softmax(z, beta=beta), dtype, Quantization(scale))
    return Subgraph(tuple(network.layers), (x, flag), (z, y) if also else (z,)).fingerprint


def test_names_and_the_layout_of_weights_do_not_count():
    assert fingerprint() == fingerprint(name="other") == fingerprint(weights=np.asfortranarray(WEIGHTS))


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 3},
        {"weights": ONE_OFF},
        {"swap": True},
        {"op": "tan"},
        {"beta": 2.0},
        {"scale": np.nextafter(np.float32(0.1), np.float32(1))},
        {"dtype": "uint8"},
        {"also": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_everything_else_does(change):
    assert fingerprint(**change) != fingerprint()


def test_it_is_the_same_in_other_processes():
    code = f"import runpy; print(runpy.run_path({str(Path(__file__))!r}, run_name={__name__!r})['fingerprint']())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert printed.strip() == fingerprint()
