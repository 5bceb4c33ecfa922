"""Branches and loops inside the native call."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import body


def is_positive(net, count):
    return net.apply(layers.Elementwise(op="greater"), count, net.constant(np.int32(0)))


def repeat(net, turns, values, build):
    """A loop whose `build` gives new values for the leading ones."""
    operands = [turns, *values]
    condition = body(operands, lambda inner, left, *_: [is_positive(inner, left)])
    step = body(operands, lambda inner, left, *rest: [inner.sub(left, 1), *build(inner, *rest)])
    return net.apply_all(layers.While(condition=condition, body=step), *operands)[1:]


def choose(net, flag, values, then, otherwise):
    return net.apply_all(layers.If(then_body=body(values, then), else_body=body(values, otherwise)), flag, *values)


def swap(net, turns, a, b):
    return repeat(net, turns, [a, b], lambda inner, a, b: [b, a])


def fibonacci(net, turns, a, b):
    return repeat(net, turns, [a, b], lambda inner, a, b: [inner.add(a, b), a])


def rotate(net, turns, a, b):
    def build(inner, a, b):
        head, tail = inner.apply_all(layers.Split(axis=0, parts=(1, -1)), a)
        return [inner.apply(layers.Concat(axis=0), tail, head), b]

    return repeat(net, turns, [a, b], build)


def outer_value_outlives_temporaries(net, turns, a, b):
    def build(inner, a, outside):
        flipped = inner.apply(layers.Slice(slices=((None, None, -1),) * 2), inner.add(a, outside))
        return [inner.apply(layers.Softmax(), inner.apply(layers.Softmax(axis=0), flipped))]

    return repeat(net, turns, [a, net.mul(b, b)], build)


def nested(net, turns, a, b):
    def build(inner, a, b, turns):
        a, b = fibonacci(inner, turns, a, b)
        first = inner.apply(layers.Reduce(op="max", axes=(0, 1)), a)
        large = inner.apply(layers.Elementwise(op="greater"), first, inner.constant(np.float32(20)))
        return choose(inner, large, [a, b], lambda n, a, b: [n.mul(a, 0.01), n.mul(b, 0.01)], lambda n, a, b: [b, a])

    return repeat(net, turns, [a, b, turns], build)


def branches_that_compute_nothing(net, turns, a, b):
    ones = np.ones(a.shape, np.float32)
    x, y = choose(net, is_positive(net, turns), [a, b], lambda n, a, b: [a, a], lambda n, a, b: [n.constant(ones), b])
    return [net.apply(layers.Concat(axis=0), x, y), y]


def network_of(build, shape=(40, 900)):
    net = armlite.Network()
    results = build(net, net.input("turns", (), "int32"), net.input("a", shape), net.input("b", shape))
    for number, result in enumerate(results):
        net.output(result, f"out{number}")
    return net


@pytest.mark.parametrize("turns", [0, 1, 4])
@pytest.mark.parametrize(
    "build", [swap, fibonacci, rotate, outer_value_outlives_temporaries, nested, branches_that_compute_nothing]
)
def test_control_flow_matches_the_reference(build, turns):
    a, b = np.random.default_rng(turns).uniform(0, 2, (2, 40, 900)).astype(np.float32)
    assert_matches_reference(network_of(build), "cpu", {"turns": np.int32(turns), "a": a, "b": b}, threads=2)


def test_a_loop_may_reach_its_limit_but_not_pass_it(monkeypatch):
    monkeypatch.setattr(armlite.limits, "loop_iterations", 5)
    model = armlite.optimize(network_of(swap, (2,)), ["cpu"], fallback=False)
    a, b = np.zeros(2, np.float32), np.ones(2, np.float32)
    with pytest.raises(armlite.ArmliteError, match="loop_iterations"):
        model.run(np.int32(6), a, b)
    np.testing.assert_array_equal(model.run(np.int32(5), a, b)["out0"], b)


def test_a_body_with_a_layer_that_has_no_kernel_is_refused_with_its_reason():
    def build(net, turns, a, b):
        def narrow(inner, a):
            wide = inner.apply(layers.Softmax(), inner.apply(layers.Cast(dtype="float64"), a))
            return [inner.apply(layers.Cast(dtype="float32"), wide)]

        return repeat(net, turns, [a], narrow)

    loop = next(place for place in armlite.optimize(network_of(build), ["cpu"]).placement if place.type == "While")
    assert "in its body" in loop.refusals["cpu"]
    assert "float64" in loop.refusals["cpu"]
