"""Activations and normalisations that are spelled out."""

import math

import numpy as np
import pytest

from armlite import layers
from tests.optimizer.support import Sketch

ROOT = math.sqrt(2 / math.pi)


def erf_gate(n, x, divisor=2**0.5, shift=1):
    return n.add(n.unary("erf", n.binary("div", x, divisor)), shift)


def tanh_gate(n, x, cubic=0.044715):
    return n.add(n.tanh(n.mul(n.add(x, n.mul(n.binary("pow", x, 3), cubic)), ROOT)), 1)


def factored_tanh_gate(n, x):
    return n.add(n.tanh(n.mul(n.mul(x, ROOT), n.add(n.mul(n.mul(x, 0.044715), x), 1))), 1)


def ramp(n, x, shift=3):
    return n.relu(n.add(x, shift), 6)


SPELLINGS = [
    ("gelu", lambda n, x: n.mul(n.mul(x, erf_gate(n, x)), 0.5)),
    ("gelu", lambda n, x: n.mul(n.mul(x, 0.5), erf_gate(n, x))),
    ("gelu", lambda n, x: n.mul(n.mul(erf_gate(n, x), 0.5), x)),
    ("gelu_tanh", lambda n, x: n.mul(n.mul(x, 0.5), tanh_gate(n, x))),
    ("gelu_tanh", lambda n, x: n.mul(x, n.mul(factored_tanh_gate(n, x), 0.5))),
    ("silu", lambda n, x: n.mul(n.logistic(x), x)),
    ("mish", lambda n, x: n.mul(x, n.tanh(n.unary("softplus", x)))),
    ("hard_swish", lambda n, x: n.binary("div", n.mul(x, ramp(n, x)), 6)),
    ("hard_swish", lambda n, x: n.mul(x, n.mul(ramp(n, x), 1 / 6))),
    ("hard_swish", lambda n, x: n.mul(n.mul(x, 1 / 6), n.add(x, 3, clamp=(0, 6)))),
    ("hard_swish", lambda n, x: n.mul(x, n.unary("hard_sigmoid", x, alpha=1 / 6, beta=0.5))),
    ("hard_sigmoid", lambda n, x: n.binary("div", ramp(n, x), 6)),
    ("hard_sigmoid", lambda n, x: n.relu(n.add(n.mul(x, 0.2), 0.5), 1)),
    ("square", lambda n, x: n.binary("pow", x, 2)),
    ("square", lambda n, x: n.mul(x, x)),
    ("rsqrt", lambda n, x: n.binary("div", 1, n.unary("sqrt", x))),
]


@pytest.mark.parametrize(("op", "spelling"), SPELLINGS)
def test_an_activation_is_recognised_and_takes_nothing_from_its_neighbours(op, spelling):
    n = Sketch((40, 3))
    y = spelling(n, n.fully_connected(n.x, n.floats(5, 3)))
    assert n.becomes(n.fully_connected(y, n.floats(2, 5))) == ["FullyConnected", f"Unary({op})", "FullyConnected"]


def test_an_activation_keeps_a_leftover_factor_and_a_clamp():
    n = Sketch((40,))
    y = n.mul(n.x, erf_gate(n, n.x), clamp=(0, 2))
    assert n.becomes(y) == ["Unary(gelu)", "Elementwise(mul)"]


def shared_gate(n, x):
    gate = n.logistic(x)
    return [n.mul(x, gate), gate]


NEAR_MISSES = {
    "wrong divisor": lambda n, x: [n.mul(x, erf_gate(n, x, divisor=1.41))],
    "wrong shift": lambda n, x: [n.mul(x, erf_gate(n, x, shift=2))],
    "wrong cubic": lambda n, x: [n.mul(x, tanh_gate(n, x, cubic=0.0447))],
    "wrong ramp": lambda n, x: [n.mul(x, ramp(n, x, shift=2))],
    "wrong slope": lambda n, x: [n.mul(x, n.unary("hard_sigmoid", x, alpha=0.2, beta=0.5))],
    "another input": lambda n, x: [n.mul(n.unary("abs", x), n.logistic(x))],
    "scaled argument": lambda n, x: [n.mul(x, n.logistic(n.mul(x, 1.702)))],
    "shifted input": lambda n, x: [n.mul(n.add(x, 1), n.logistic(x))],
    "shifted gate": lambda n, x: [n.mul(x, n.add(n.logistic(x), 1))],
    "clamped inside": lambda n, x: [n.mul(x, n.relu(erf_gate(n, x), 1.5))],
    "gate is an output": shared_gate,
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_are_not_activations(case):
    n = Sketch((40,))
    left = n.becomes(*NEAR_MISSES[case](n, n.x))
    assert not {f"Unary({op})" for op in ("gelu", "gelu_tanh", "silu", "hard_swish")} & set(left)


def mean(n, x, axes=-1):
    return n.mean(x, axes, keep_dims=True)


def torch_norm(n, x, axes=-1, variance_axes=None, spy=None):
    centre = mean(n, x, axes)
    centred = n.sub(x, centre)
    variance = mean(n, n.binary("pow", centred, 2), variance_axes or axes)
    root = n.unary("sqrt", n.add(variance, 0.01))
    if spy:
        n.output({"centre": centre, "centred": centred, "variance": variance, "root": root}[spy], "spy")
    return n.binary("div", centred, root)


def twice_centred_norm(n, x):
    centre = mean(n, x)
    variance = mean(n, n.mul(n.sub(x, centre), n.sub(x, centre)))
    return n.mul(n.unary("rsqrt", n.add(variance, 0.01)), n.sub(x, centre))


def difference_norm(n, x):
    centre = n.expand_dims(n.mean(x, -1), -1)
    variance = mean(n, n.binary("squared_difference", x, centre))
    return n.mul(n.sub(x, centre), n.binary("pow", n.add(variance, 0.01), -0.5))


def keras_norm(n, x, scaled=True, other=None):
    centre = mean(n, x)
    factor = n.unary("rsqrt", n.add(mean(n, n.binary("squared_difference", x, centre)), 0.01))
    factor = n.mul(factor, n.floats(5)) if scaled else factor
    return n.add(n.mul(other or x, factor), n.sub(n.floats(5), n.mul(centre, factor)))


def corrected_norm(n, x, axes=-1, clamp=(0, np.inf)):
    """What TensorFlow's `moments` and Keras 3 write."""
    centre = mean(n, x)
    centred = n.sub(x, centre)
    error = n.unary("square", mean(n, centred, axes))
    variance = n.binary("sub", mean(n, n.binary("squared_difference", x, centre)), error, clamp=clamp)
    return n.mul(centred, n.mul(n.unary("rsqrt", n.add(variance, 0.01)), n.floats(5)))


def rms_norm(n, x):
    return n.mul(x, n.binary("div", 1, n.unary("sqrt", n.add(mean(n, n.binary("pow", x, 2)), 0.01))))


@pytest.mark.parametrize(
    ("op", "spelling"),
    [
        ("layer", torch_norm),
        ("layer", lambda n, x: torch_norm(n, x, axes=(1, 2))),
        ("layer", twice_centred_norm),
        ("layer", difference_norm),
        ("layer", keras_norm),
        ("layer", lambda n, x: keras_norm(n, x, scaled=False)),
        ("layer", corrected_norm),
        ("rms", rms_norm),
    ],
)
@pytest.mark.parametrize("batch", [2, None])
def test_a_normalisation_is_recognised_with_its_scale_and_offset(op, spelling, batch):
    n = Sketch((batch, 4, 5))
    assert n.becomes(n.add(n.mul(spelling(n, n.x), n.floats(5)), n.floats(5))) == [f"Normalize({op})"]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda n, x: torch_norm(n, x, variance_axes=1),
        lambda n, x: torch_norm(n, x, spy="centre"),
        lambda n, x: torch_norm(n, x, spy="centred"),
        lambda n, x: torch_norm(n, x, spy="variance"),
        lambda n, x: torch_norm(n, x, spy="root"),
        lambda n, x: keras_norm(n, x, other=n.tanh(x)),
        lambda n, x: corrected_norm(n, x, axes=1),
        lambda n, x: corrected_norm(n, x, clamp=(3, np.inf)),
    ],
)
def test_near_misses_are_not_layer_norms(spelling):
    n = Sketch((2, 5, 5))
    assert "Normalize(layer)" not in n.becomes(spelling(n, n.x))


def test_a_layer_norm_that_keras_wrote_as_a_batch_norm_needs_no_transposes():
    n = Sketch((1, 4, 6, 1))
    x = n.transpose(n.x, (0, 2, 3, 1))
    centre = n.mean(x, (0, 1, 2))
    factor = n.unary("rsqrt", n.add(n.mean(n.binary("squared_difference", x, centre), (0, 1, 2)), 0.01))
    y = n.add(n.mul(x, factor), n.sub(n.constant(np.zeros(4, np.float32)), n.mul(centre, factor)))
    assert n.becomes(n.transpose(y, (0, 3, 1, 2))) == ["Normalize(layer)"]


def test_a_mean_that_broadcasts_along_another_axis_is_not_a_norm():
    n = Sketch((5, 5))
    y = n.binary("div", n.x, n.unary("sqrt", n.mean(n.mul(n.x, n.x), -1)))
    assert "Normalize(rms)" not in n.becomes(y)


def test_a_normalisation_keeps_a_scale_along_a_second_axis_outside():
    n = Sketch((2, 4, 5))
    y = n.apply(layers.Normalize(op="rms"), n.x, n.floats(5))
    assert n.becomes(n.mul(y, n.floats(4, 1))) == ["Normalize(rms)", "Elementwise(mul)"]
