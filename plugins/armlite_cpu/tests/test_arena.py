"""Buffers share bytes with the inputs, the outputs and the kernels' own scratch, and never too early."""

import functools

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import NATIVE, Net, backend_for, body, workload

BEST = backend_for(NATIVE[0])


def shuffled(net, x, turns=3):
    for _ in range(turns):
        x = net.softmax(net.transpose(x, (1, 0)))
    return x


def working_bytes(net, threads=1):
    return armlite.optimize(net, BEST, threads, fallback=False).explanation.working_bytes["host"]


def test_a_chain_takes_the_room_of_two_tensors():
    net = Net()
    x = net.picture(128, 512)
    net.output(shuffled(net, x))
    assert working_bytes(net) < 2.2 * x.info.nbytes
    assert_matches_reference(net, BEST, guarded=True)


def test_a_chain_that_fits_the_cache_is_not_held_all_at_once():
    net = Net()
    y = x = net.picture(1, 8, 8, 64)
    for _ in range(6):
        y = net.conv(y, 64)
    net.output(y)
    assert working_bytes(net) < 2.2 * x.info.nbytes


def test_a_kernels_scratch_takes_room_only_while_it_runs():
    def network(wide_start):
        net = Net()
        x = net.picture(1, 28, 28, 128)
        if wide_start:
            x = net.mean(net.apply(layers.Tile(repeats=(16, 1, 1, 1)), x), 0, keep_dims=True)
        net.output(net.conv(x, 128, 3))
        return net, x.info.nbytes

    net, tensor = network(wide_start=False)
    assert working_bytes(net) > 2.5 * tensor
    assert working_bytes(network(wide_start=True)[0]) < 17.2 * tensor


def test_a_large_output_that_is_not_private_holds_the_tensors_that_are_finished_before_it():
    def network(repeats):
        net = Net()
        total = net.state("total", np.zeros((2048, repeats), np.float32))
        x = shuffled(net, net.picture(16, 512))
        net.update(total, net.apply(layers.Tile(repeats=(4, repeats)), net.mean(x, 1, keep_dims=True)))
        net.output(total)
        return net

    assert workload(network(16), BEST).scratch_bytes <= workload(network(1), BEST).scratch_bytes - 16 * 512 * 2
    assert_matches_reference(network(16), BEST, guarded=True)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "use", ["an output", "the next state", "read last", "read in a loop", "one of two", "made first"]
)
def test_an_input_or_output_lasts_for_as_long_as_it_is_needed(use, threads):
    net = Net()
    x = net.picture(256, 256)
    y = shuffled(net, x, 4)
    if use == "an output":
        net.output(x, "same")
    elif use == "the next state":
        previous = net.state("previous", np.ones(x.shape, np.float32))
        y = net.add(y, previous)
        net.update(previous, x)
    elif use == "read last":
        y = net.add(y, x)
    elif use == "one of two":
        y = net.add(y, net.picture(256, 256, name="late"))
    elif use == "made first":
        net.output(net.layers[1].outputs[0], "early")
    else:
        y = three_turns(net, y, x)
    net.output(y, "y")
    model, reference = (armlite.optimize(net, backend, threads) for backend in (BEST, "ref"))
    assert {record.backend for record in model.placement} == {BEST.name}
    for seed in range(3):
        inputs = model.sample_inputs(seed)
        results = model.run(inputs)
        for name, expected in reference.run(inputs).items():
            np.testing.assert_allclose(results[name], expected, rtol=1e-4, atol=1e-6)


def crowded(net, x):
    """Needs more room than anything before it, so that it takes whatever seems free."""
    turned = [x := shuffled(net, x, 1) for _ in range(4)]
    return functools.reduce(net.add, reversed(turned))


def three_turns(net, y, x):
    operands = [net.constant(np.zeros(1, np.float32)), y, x]
    less = layers.Elementwise(op="less")
    condition = body(operands, lambda g, turn, y, x: [g.apply(less, turn, g.constant(np.float32(3)))])
    step = body(operands, lambda g, turn, y, x: [g.add(turn, g.constant(np.float32(1))), crowded(g, g.add(y, x))])
    return net.apply_all(layers.While(condition=condition, body=step), *operands)[1]
